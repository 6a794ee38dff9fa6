package guest

import (
	"net/netip"

	"netagent/pkg/neutron"
)

// Advert is what one device says in its router advertisements. It is part of the saved state.
type Advert struct {
	Device string  `json:"device"`
	MAC    [6]byte `json:"mac"`
	// MTU is advertised if IPv6 allows it.
	MTU      int            `json:"mtu,omitempty"`
	Prefixes []AdvertPrefix `json:"prefixes,omitempty"`
	// Managed and Other send guests to DHCPv6, for addresses and for other settings.
	Managed bool `json:"managed,omitempty"`
	Other   bool `json:"other,omitempty"`
	// Resolvers beyond the third are left out.
	Resolvers []netip.Addr `json:"resolvers,omitempty"`
}

// AdvertPrefix is on the link. Guests form their own addresses in it if it is Autonomous.
type AdvertPrefix struct {
	Prefix     netip.Prefix `json:"prefix"`
	Autonomous bool         `json:"autonomous,omitempty"`
}

// Delegation asks for one subnet's prefix.
type Delegation struct {
	Subnet neutron.ID
	// Device is the gateway, and Source a link-local address on it. The address need not exist yet.
	Device string
	Source netip.Addr
	// Current is the prefix that Neutron has now. The zero prefix and ::/64 mean none.
	Current netip.Prefix
}

// Adverts is the endpoint of a router's interface.
type Adverts struct {
	Advert
	Router neutron.ID
	// Standby marks an HA router's interface on a host that is not active. Its link-local address is missing there, so
	// nothing can be sent until keepalived raises that.
	Standby bool
}

// SharedAddresses is a distributed router's interface, with the addresses behind it that several ports may use.
type SharedAddresses struct {
	Device string
	MAC    neutron.MAC
	// Claims has the MACs that may hold each address. What any other says of it is ignored.
	Claims map[netip.Addr][]neutron.MAC
}
