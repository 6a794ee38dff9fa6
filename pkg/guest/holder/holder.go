// Package holder finds out which machine holds an address that several ports may use.
//
// A distributed router cannot leave that to the kernel. Every host has the router's MAC, so the answer to its ARP
// request or neighbour solicitation stops at the host of the machine that answers. A permanent entry avoids asking, but
// ignores announcements. So this package listens for those, and asks from a MAC that only this host has.
package holder

import (
	"context"
	"crypto/sha256"
	"net/netip"

	"netagent/pkg/guest/budget"
	"netagent/pkg/neutron"
)

// Found is told the MACs that answered for an address, or the one that announced it, and reports whether that was news.
// It may block until ctx ends, while the kernel keeps what arrives.
type Found func(ctx context.Context, address netip.Addr, holders []neutron.MAC) (changed bool)

// readRates bound the frames that are read. The kernel drops the rest.
var readRates = budget.Rates{Assured: 5, Each: 200, Shared: 2500}

// Finder watches any number of devices. Calls for different devices may run concurrently.
type Finder struct {
	host  string
	reads *budget.RatePool
}

// New returns a finder for the host of that name, which watches nothing yet.
func New(host string) *Finder {
	return &Finder{host: host, reads: budget.NewRatePool(readRates)}
}

// askingMAC is this host's alone, and the same after a restart.
func (f *Finder) askingMAC(device string) neutron.MAC {
	sum := sha256.Sum256([]byte(f.host + "/" + device))
	const locallyAdministered = 0x02
	return neutron.MAC{locallyAdministered, sum[0], sum[1], sum[2], sum[3], sum[4]}
}
