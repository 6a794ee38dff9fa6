package spec

import "net/netip"

// Observed is what a namespace holds now.
type Observed struct {
	// Links are all but the loopback device.
	Links []ObservedLink
	// Routes are the unicast routes of every table but the local one, the connected routes included.
	Routes []Route
	// Rules are all but those that every namespace starts with.
	Rules []Rule
	// Neighbours are the permanent and the proxy entries.
	Neighbours []Neighbour
	// Flows counts the namespace's tracked connections, and MaxFlows is the limit on them.
	Flows, MaxFlows int
}

// Link finds a device by name.
func (o Observed) Link(name string) (ObservedLink, bool) {
	for _, link := range o.Links {
		if link.Name == name {
			return link, true
		}
	}
	return ObservedLink{}, false
}

// ObservedLink is a device with its counters.
type ObservedLink struct {
	Name                                   string
	MAC                                    [6]byte
	MTU                                    int
	Up                                     bool
	Addresses                              []netip.Prefix
	RxBytes, TxBytes, RxPackets, TxPackets uint64
}
