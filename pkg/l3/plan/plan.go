// Package plan turns a router into all that it should be on this host. It is pure: legacy, HA and distributed
// routers differ in the value that comes out, not in how that value is applied.
package plan

import (
	"net/netip"
	"slices"

	"netagent/pkg/guest"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// ChainPrefix is the stock agent's, so that either agent can change what the other wrote.
const ChainPrefix = "neutron-l3-agent"

// RouterNamespace is where a router's interfaces are.
func RouterNamespace(router neutron.ID) spec.Namespace {
	return spec.Namespace(spec.RouterPrefix + router)
}

// SNATNamespace is where the central part of a distributed router is.
func SNATNamespace(router neutron.ID) spec.Namespace {
	return spec.Namespace(spec.SNATPrefix + router)
}

// Settings are the same for every router of a host.
type Settings struct {
	HostName string
	// CentralSNAT lets the host run the central part of distributed routers.
	CentralSNAT bool
	// MetadataPort is zero when routers serve no metadata.
	MetadataPort                            uint16
	MetadataAccessMark, ExternalIngressMark uint32
	RandomFully                             bool
	IPv6Gateway                             netip.Addr
}

// Resolved is what a plan needs that is neither a setting nor in the server's answer.
type Resolved struct {
	// ScopeMarks has a mark for each of Scopes.
	ScopeMarks map[neutron.ID]uint32
	State      State
	// Drained keeps this host out of an HA router's election.
	Drained bool
	// InUse is what the last plan chose or, before the first, what the kernel shows.
	InUse Egress
	// FIPLink is set for a distributed router that reaches the outside from this host.
	FIPLink *FIPLink
	// Neighbours are the ports on a distributed router's subnets, in the order of their addresses and without a device.
	Neighbours map[neutron.ID][]spec.Neighbour
}

// Router is a router's plan.
type Router struct {
	RouterNS *spec.Plan
	// SNATNS is set on the host that runs a distributed router's central part.
	SNATNS *spec.Plan
	// FIPShare is the router's share of the fip- namespace.
	FIPShare *FIPShare
	// GatewayNS is RouterNS or SNATNS, whichever holds the gateway port, or nil.
	GatewayNS     *spec.Plan
	GatewayDevice string
	Egress        Egress
	// RFPDevice, in RouterNS, carries a distributed router's local floating IPs.
	RFPDevice string
	// FloatingIPs are those that this host serves. The list may be the router's own, so a Part must not change it in place.
	FloatingIPs []neutron.FloatingIP
	Adverts     []guest.Advert
	Delegations []guest.Delegation
	VRRP        *VRRP
	// FirewallGroups are those that have a port of the router, and Guards are where they filter on this host.
	FirewallGroups []*neutron.FirewallGroup
	Guards         []Guard

	direct []directSubnet
}

// Part is an extension's part of a plan.
type Part func(*Router)

// Namespaces lists the router's own plans.
func (r *Router) Namespaces() []*spec.Plan {
	if r.SNATNS == nil {
		return []*spec.Plan{r.RouterNS}
	}
	return []*spec.Plan{r.RouterNS, r.SNATNS}
}

// SetIPv6Sysctl changes a setting that a link's plan has already.
func SetIPv6Sysctl(link *spec.Link, name string, value int) {
	wanted := deviceSysctl("ipv6", link.Name, name, value)
	for i := range link.Sysctls {
		if link.Sysctls[i].Path == wanted.Path {
			link.Sysctls[i] = wanted
		}
	}
}

type builder struct {
	Settings
	Resolved
	router *neutron.Router
	plan   *Router
	// withIPv6 are the namespaces in which a port has an IPv6 address.
	withIPv6             map[*spec.Plan]bool
	hasSeveralIPv4Scopes bool
}

// Build plans a router.
func Build(router *neutron.Router, settings Settings, resolved Resolved, parts ...Part) *Router {
	b := &builder{Settings: settings, Resolved: resolved, router: router, plan: &Router{}, withIPv6: map[*spec.Plan]bool{}}
	b.hasSeveralIPv4Scopes = severalIPv4Scopes(router)
	b.chooseEgress()
	interfaces := Interfaces(router)
	b.plan.RouterNS = b.namespace(RouterNamespace(router.ID), "qr-", interfaces)
	b.plan.Adverts = adverts(interfaces)
	if router.Distributed {
		b.distribute(interfaces)
	} else {
		b.gateway(b.plan.RouterNS, router.FloatingIPs)
	}
	b.metadata(b.plan.RouterNS)
	for _, add := range parts {
		add(b.plan)
	}
	for _, ns := range b.plan.Namespaces() {
		ns.Routes = withExtraRoutes(ns.Routes, ns.Links, router.Routes)
	}
	if ns := HANamespace(router, settings); ns != "" {
		b.vrrp(ns)
	}
	for _, ns := range b.plan.Namespaces() {
		ns.Firewall.Confines = ns.Firewall.Confines || len(ns.Firewall.Guarded) > 0 || len(b.ScopeMarks) > 0
		// No forwarded packet could match, and each family with rules costs two programs to run. The rules in OUTPUT
		// stay, because they keep an HA standby silent. So do firewall groups: an advert can still give a way out.
		if !b.withIPv6[ns] {
			ns.Firewall.IPv6 = slices.DeleteFunc(ns.Firewall.IPv6, func(rule spec.FirewallRule) bool {
				guards := len(ns.Firewall.Guarded) > 0 && rule.Table == spec.Filter && rule.Chain != scopeChain
				return rule.Chain != "OUTPUT" && !guards
			})
		}
	}
	return b.plan
}

// HasIPv6 reports whether a planned namespace routes IPv6.
func HasIPv6(in *spec.Plan) bool {
	return slices.ContainsFunc(in.Firewall.IPv6, func(rule spec.FirewallRule) bool { return rule.Chain == scopeChain })
}

// Interfaces lists a router's interfaces that are administratively up.
func Interfaces(router *neutron.Router) []neutron.RouterPort {
	return slices.DeleteFunc(slices.Clone(router.Interfaces), func(port neutron.RouterPort) bool { return !port.AdminStateUp })
}

func routerSysctls() []spec.Sysctl {
	return []spec.Sysctl{
		{Path: "ipv4/conf/all/promote_secondaries", Value: 1},
		{Path: "ipv4/conf/all/arp_ignore", Value: 1},
		{Path: "ipv4/conf/all/arp_announce", Value: 2},
		{Path: "ipv4/ip_forward", Value: 1},
		{Path: "ipv6/conf/all/forwarding", Value: 1},
		{Path: "netfilter/nf_conntrack_tcp_be_liberal", Value: 1},
	}
}

// namespace plans a namespace that routes between inner ports.
func (b *builder) namespace(name spec.Namespace, devicePrefix string, ports []neutron.RouterPort) *spec.Plan {
	ns := &spec.Plan{Namespace: name, Sysctls: routerSysctls(), Firewall: baseFirewall()}
	for i := range ports {
		link := portLink(devicePrefix, &ports[i])
		ns.Links = append(ns.Links, link)
		b.scope(ns, link.Name, &ports[i], false)
	}
	return ns
}

func portLink(devicePrefix string, port *neutron.RouterPort) spec.Link {
	return spec.Link{
		Name: port.ID.Device(devicePrefix), MAC: port.MAC, MTU: port.MTU, Addresses: addresses(port), Announce: true,
		Port: &spec.Port{ID: string(port.ID), NetworkID: string(port.NetworkID)},
	}
}

func addresses(port *neutron.RouterPort) []netip.Prefix {
	var all []netip.Prefix
	for _, fixed := range port.FixedIPs {
		if address := netip.PrefixFrom(fixed.Address, fixed.PrefixLen); !awaitsDelegation(address) {
			all = append(all, address)
		}
	}
	return all
}

// Undelegated is the prefix of a subnet that waits for one.
var Undelegated = netip.MustParsePrefix("::/64")

func awaitsDelegation(prefix netip.Prefix) bool { return Undelegated.Contains(prefix.Addr()) }

func deviceSysctl(family, device, name string, value int) spec.Sysctl {
	return spec.Sysctl{Path: family + "/conf/" + device + "/" + name, Value: value}
}
