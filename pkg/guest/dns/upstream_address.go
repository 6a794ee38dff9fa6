package dns

import "net/netip"

// Address is the entry's server. It is invalid for an entry that names none.
func (u Upstream) Address() netip.AddrPort { return u.address }
