// Package spec describes what a network namespace should hold. It has only plain values, and touches nothing.
package spec

import "net/netip"

// The starts of namespaces' names, which are the stock agents'.
const (
	RouterPrefix = "qrouter-"
	SNATPrefix   = "snat-"
	FIPPrefix    = "fip-"
	DHCPPrefix   = "qdhcp-"
)

// Namespace is the name of a network namespace, as `ip netns` lists it.
type Namespace string

// Plan is all that one namespace should hold. Whatever else is found there goes, except what a plan never owns:
// unlisted devices with foreign names (see [Link]), the MAC-derived link-local addresses, what the kernel learned
// (connected and advertised routes, SLAAC addresses, dynamic neighbours), foreign firewall chains and an OVS port's
// tag. Every plan implies a loopback device that is up, promote_secondaries and the kernel's own policy rules.
type Plan struct {
	Namespace Namespace
	// Sysctls are written before any link comes up. Those that are left out keep their value.
	Sysctls    []Sysctl
	Links      []Link
	Routes     []Route
	Rules      []Rule
	Neighbours []Neighbour
	Firewall   Firewall
	// ForeignRoutes leaves the main routing table alone, because keepalived keeps it.
	ForeignRoutes bool
	// ForeignTables are routing tables that a daemon keeps, together with the rules that lead to them.
	ForeignTables []uint32
}

// Sysctl is a setting, by its path below /proc/sys/net, such as "ipv4/ip_forward".
type Sysctl struct {
	Path  string
	Value int
}

// Link returns one of the plan's, to add to, or nil.
func (p *Plan) Link(name string) *Link {
	for i := range p.Links {
		if p.Links[i].Name == name {
			return &p.Links[i]
		}
	}
	return nil
}

// Link is a device. With neither Port nor Peer it is the far end of another plan's veth: it is configured here once
// it exists, and is an error until then.
type Link struct {
	// Name marks a device as ours if it starts with tap, ns-, qr-, qg-, ha-, sg-, fg-, rfp- or fpr-. Only such a
	// device is removed when a plan no longer lists it.
	Name string
	// MAC and MTU are left to the kernel when zero.
	MAC [6]byte
	MTU int
	// Port has the interface driver plug the device into a network. It needs a MAC, and a name that is ours.
	Port *Port
	// Peer makes the device one end of a veth.
	Peer *Peer
	// Sysctls are written before the device comes up or gets an address.
	Sysctls   []Sysctl
	Addresses []netip.Prefix
	// KeptAddresses belong to someone else, keepalived for one: they are neither added nor removed. Any address in
	// neither list goes.
	KeptAddresses []netip.Prefix
	// Announce has each address that is added told to the neighbours, by gratuitous ARP or neighbour advertisement.
	Announce bool
	// Proxied addresses are answered for by proxy on this device. Each is announced when the route to it is added,
	// and when the device comes up.
	Proxied []netip.Addr
	Limits  []RateLimit
}

// Port is what an L2 agent needs to recognise a device.
type Port struct {
	ID        string
	NetworkID string
}

// Peer is the far end of a veth. Its namespace must exist.
type Peer struct {
	Namespace Namespace
	Name      string
	MAC       [6]byte
}

// RateLimit holds the traffic to or from one IPv4 address, on one device, to a rate.
type RateLimit struct {
	Address netip.Addr
	// Inbound limits what the device receives for Address. Otherwise it limits what the device sends from Address.
	Inbound bool
	// Kbps of zero means no limit.
	Kbps uint64
	// BurstKbit of zero means 80% of Kbps.
	BurstKbit uint64
}

// Route is a static route. Those with the same destination and table are merged into one.
type Route struct {
	Destination netip.Prefix
	// Via holds the next hops; several share the traffic. With none, the destination is on the link of Device.
	Via []netip.Addr
	// Device may be empty when the next hops tell it.
	Device string
	// Table of zero means the main table.
	Table uint32
}

// Rule is a policy routing rule. It selects by Source and Destination, or by InputDevice for the family that IPv6 says.
type Rule struct {
	Priority    uint32
	Source      netip.Prefix
	Destination netip.Prefix
	InputDevice string
	IPv6        bool
	// Table of zero means the main table.
	Table uint32
}

// Neighbour is a permanent ARP or NDP entry or, with Proxy, an address that the device answers solicitations for.
type Neighbour struct {
	Device  string
	Address netip.Addr
	MAC     [6]byte
	Proxy   bool
}

// DisableIPv6 returns the setting that turns IPv6 off on a device.
func DisableIPv6(device string) Sysctl {
	return Sysctl{Path: "ipv6/conf/" + device + "/disable_ipv6", Value: 1}
}
