package plan

import (
	"net/netip"
	"slices"
	"strings"

	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

const fprPrefix = "fpr-"

// FIPNamespace is shared by this host's distributed routers on one external network.
func FIPNamespace(network neutron.ID) spec.Namespace {
	return spec.Namespace(spec.FIPPrefix + network)
}

// FIPShare is one router's share of the fip- namespace.
type FIPShare struct {
	// Port is nil in a share that SharesInKernel made.
	Port        *neutron.RouterPort
	Link        spec.Link
	Routes      []spec.Route
	Rules       []spec.Rule
	Neighbours  []spec.Neighbour
	FloatingIPs []netip.Addr
}

// SharesInKernel describes each router's share as it stands in the kernel, by device. The share of a router that has no
// plan, because its turn has not come or its data is bad, is kept like this.
func SharesInKernel(observed spec.Observed) map[string]*FIPShare {
	found := map[string]*FIPShare{}
	byTable := map[uint32]*FIPShare{}
	for _, link := range observed.Links {
		if strings.HasPrefix(link.Name, fprPrefix) {
			ipv4 := slices.DeleteFunc(slices.Clone(link.Addresses), func(prefix netip.Prefix) bool { return prefix.Addr().Is6() })
			found[link.Name] = &FIPShare{Link: spec.Link{Name: link.Name, MTU: link.MTU, Addresses: ipv4}}
		}
	}
	for _, rule := range observed.Rules {
		if owner := found[rule.InputDevice]; owner != nil {
			owner.Rules = append(owner.Rules, rule)
			byTable[rule.Table] = owner
		}
	}
	for _, route := range observed.Routes {
		owner := byTable[route.Table]
		if owner == nil {
			owner = found[route.Device]
		}
		// A route without a next hop is the kernel's own.
		if owner != nil && len(route.Via) > 0 {
			owner.Routes = append(owner.Routes, route)
		}
	}
	for _, neighbour := range observed.Neighbours {
		if owner := found[neighbour.Device]; owner != nil {
			owner.Neighbours = append(owner.Neighbours, neighbour)
		}
	}
	return found
}

// AgentGatewayLink is this host's device on an external network.
func AgentGatewayLink(port *neutron.RouterPort) spec.Link {
	link := portLink("fg-", port)
	link.Sysctls = []spec.Sysctl{
		deviceSysctl("ipv4", link.Name, "proxy_arp", 1),
		deviceSysctl("ipv4", link.Name, "rp_filter", 0),
		{Path: "ipv4/neigh/" + link.Name + "/proxy_delay", Value: 0},
	}
	return link
}

// BuildFIPNamespace plans the fip- namespace. It holds no floating IP: it answers for them by proxy ARP.
func BuildFIPNamespace(port *neutron.RouterPort, shares []*FIPShare) spec.Plan {
	outer := AgentGatewayLink(port)
	ns := spec.Plan{
		Namespace: FIPNamespace(port.NetworkID),
		Sysctls: append(routerSysctls(), spec.Sysctl{Path: "ipv4/ip_nonlocal_bind", Value: 1},
			deviceSysctl("ipv4", "all", "rp_filter", 0), deviceSysctl("ipv4", "default", "rp_filter", 0)),
		Routes: onLinkRoutes(port, outer.Name),
		Firewall: spec.Firewall{
			Prefix: ChainPrefix,
			IPv4:   []spec.FirewallRule{Rule(spec.Raw, "PREROUTING", spec.Match{}, spec.NoTrack{})},
		},
	}
	// For a moment two routers may claim a floating IP that moves between them. The later share has it.
	routes := 0
	for _, share := range shares {
		routes += len(share.Routes)
	}
	claimed := make(map[netip.Prefix]bool, routes)
	ns.Routes = slices.Grow(ns.Routes, routes)
	for _, share := range slices.Backward(shares) {
		link := share.Link
		link.Sysctls = []spec.Sysctl{deviceSysctl("ipv4", link.Name, "rp_filter", 0)}
		ns.Links = append(ns.Links, link)
		for _, route := range share.Routes {
			if route.Table != 0 || !claimed[route.Destination] {
				ns.Routes = append(ns.Routes, route)
			}
			if route.Table == 0 {
				claimed[route.Destination] = true
			}
		}
		ns.Rules = append(ns.Rules, share.Rules...)
		ns.Neighbours = append(ns.Neighbours, share.Neighbours...)
		outer.Proxied = append(outer.Proxied, share.FloatingIPs...)
	}
	ns.Links = append(ns.Links, outer)
	return ns
}
