package standalone

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"

	"netagent/pkg/neutron"
)

type router struct {
	identity
	up, snat    bool
	gateway     *port
	interfaces  []*port
	routes      []neutron.Route
	floatingIPs []neutron.FloatingIP

	// forwardings lead in from the gateway's own address.
	forwardings   []forwardingEntry
	forwardingIPs []neutron.FloatingIP
	qosPolicyID   neutron.ID
	objects       map[neutron.ID]neutron.RouterObject
}

type floatingIP struct {
	identity
	entry floatingIPEntry
	// own is the port that holds the address on the external network.
	own       *port
	qosPolicy *neutron.QoSPolicy
}

func (b *builder) externalNetwork(reference located[string]) *network {
	n := b.networks.find(b.checker, reference)
	if n != nil && !n.external {
		b.fail(reference.line, "the network %s lacks `router:external: true`", n.identity)
		return nil
	}
	return n
}

func (b *builder) addRouter(e routerEntry) {
	const maxInterfaces = 256
	r := &router{up: e.up.or(true), snat: e.snat.or(true), routes: distinct(b.checker, "route", e.routes)}
	r.identity = b.routers.add(b, e.entry, "", r)
	r.forwardings, r.objects = e.forwardings, map[neutron.ID]neutron.RouterObject{}
	r.qosPolicyID = r.limitBy(b.qosPolicy(e.qosPolicy))
	if len(e.interfaces) > maxInterfaces {
		b.fail(e.interfaces[maxInterfaces].line, "a router has at most %d interfaces", maxInterfaces)
	}
	var connected []*subnet
	if e.externalNetwork.set() {
		n := b.externalNetwork(e.externalNetwork)
		if n == nil {
			return
		}
		r.gateway = b.impliedPort(r.identity, "gateway", n, neutron.OwnerRouterGateway, string(r.id))
		b.addAddresses(r.gateway, e.externalIPs)
		if len(r.gateway.FixedIPs) == 0 {
			b.fail(e.externalNetwork.line, "the gateway gets no address in the network %s", n.identity)
		}
		connected = slices.Clone(n.subnets)
	}
	each(b.checker, e.interfaces, func(fixed fixedIPEntry) {
		if s := b.addInterface(r, fixed, connected); s != nil {
			connected = append(connected, s)
		}
	})
	each(b.checker, e.routes, func(route located[neutron.Route]) {
		if hop := route.value.NextHop; containing(connected, hop) == nil {
			b.fail(route.line, "the nexthop %s is in no subnet of the router %s", hop, r.identity)
		}
	})
}

func (b *builder) addInterface(r *router, fixed fixedIPEntry, connected []*subnet) *subnet {
	if !fixed.subnet.set() {
		b.fail(fixed.line, "an interface needs subnet")
		return nil
	}
	s := b.subnets.find(b.checker, fixed.subnet)
	if s == nil {
		return nil
	}
	address := located[netip.Addr]{fixed.address.or(s.GatewayIP), fixed.line}
	switch at := slices.IndexFunc(connected, func(other *subnet) bool { return other.CIDR.Overlaps(s.CIDR) }); {
	case at >= 0 && connected[at] == s:
		b.fail(fixed.line, "the router %s is on the subnet %s already", r.identity, s.identity)
	case at >= 0:
		b.fail(fixed.line, "%s overlaps %s, on line %d, which the router %s is on too", s.CIDR, connected[at].CIDR, connected[at].line, r.identity)
	case !address.value.IsValid():
		b.fail(fixed.line, "the subnet %s has no gateway_ip, so the interface needs ip_address", s.identity)
	}
	p := b.impliedPort(r.identity, string(s.network.id)+" "+s.CIDR.String(), s.network, neutron.OwnerRouterInterface, string(r.id))
	b.takeAddress(p, s, address)
	r.interfaces = append(r.interfaces, p)
	if r.gateway != nil && (s.exits[r.gateway.network] == nil || address.value == s.GatewayIP) {
		s.exits[r.gateway.network] = r
	}
	return s
}

func (b *builder) addFloatingIP(e floatingIPEntry) {
	n := b.externalNetwork(e.network)
	if n == nil {
		return
	}
	var fallback string
	if e.address.set() {
		fallback = string(n.id) + " " + e.address.value.String()
	} else if e.port.set() {
		fallback = string(n.id) + " " + e.port.value + " " + e.fixedAddress.value.String()
	}
	f := &floatingIP{entry: e, qosPolicy: b.qosPolicy(e.qosPolicy)}
	f.identity = b.floatingIPs.add(b, e.entry, fallback, f)
	f.own = b.impliedPort(f.identity, "floating", n, neutron.OwnerFloatingIP, string(f.id))
	switch at := slices.IndexFunc(n.subnets, func(s *subnet) bool { return s.CIDR.Addr().Is4() }); {
	case e.address.value.Is6():
		b.fail(e.address.line, "a floating IP is an IPv4 address")
	case e.address.set():
		b.addAddress(f.own, fixedIPEntry{line: e.address.line, address: e.address})
	case at < 0:
		b.fail(e.network.line, "the network %s has no IPv4 subnet", n.identity)
	default:
		b.leaveAddressOpen(f.own, n.subnets[at], e.line)
	}
}

// mapping is a fixed address as seen from one external network. It has one floating IP at most.
type mapping struct {
	external, port neutron.ID
	fixed          netip.Addr
}

// associate gives a floating IP to the router between its ports and its network. One without any is only reserved.
func (b *builder) associate(f *floatingIP) {
	e := f.entry
	if len(e.forwardings) > 0 {
		b.forwardFromFloatingIP(f)
	}
	if !e.port.set() {
		return
	}
	p, at := b.fixedIPv4(e.port, e.fixedAddress)
	if p == nil {
		return
	}
	fixed := p.FixedIPs[at].Address
	key := mapping{f.own.network.id, p.id, fixed}
	if first, mapped := b.mappings[key]; mapped {
		b.fail(e.port.line, "%s of the port %s has a floating IP on line %d already", fixed, p.identity, first)
	}
	b.mappings[key] = e.line
	if r := b.routerFor(f, p, p.subnets[at]); r != nil {
		floating := f.describe(r)
		floating.FixedAddress, floating.PortID = fixed, p.id
		r.floatingIPs = append(r.floatingIPs, floating)
	}
}

// routerFor returns the router by which a floating IP leads to a port in a subnet, or nil after a fault.
func (b *builder) routerFor(f *floatingIP, p *port, s *subnet) *router {
	e, external := f.entry, f.own.network
	chosen := s.exits[external]
	if e.router.set() {
		chosen = b.routers.find(b.checker, e.router)
		if chosen != nil && !chosen.joins(s, external) {
			chosen = nil
		}
	}
	if chosen == nil {
		b.fail(max(e.line, e.router.line), "no router joins %s, the subnet of the port %s, to the network %s", s.CIDR, p.identity, external.identity)
	}
	return chosen
}

func (f *floatingIP) describe(on *router) neutron.FloatingIP {
	return neutron.FloatingIP{ID: f.id, Address: f.own.FixedIPs[0].Address, Status: neutron.FloatingIPDown, QoSPolicyID: on.limitBy(f.qosPolicy)}
}

func (r *router) joins(s *subnet, external *network) bool {
	return r.gateway != nil && r.gateway.network == external &&
		slices.ContainsFunc(r.interfaces, func(p *port) bool { return p.subnets[0] == s })
}

func (r *router) finish() *neutron.Router {
	finished := &neutron.Router{
		ID: r.id, Name: r.name, ProjectID: defaultProject, EnableSNAT: r.snat, Routes: r.routes, FloatingIPs: r.floatingIPs,
		PortForwardingIPs: r.forwardingIPs, GatewayQoSPolicyID: r.qosPolicyID,
	}
	for _, id := range slices.Sorted(maps.Keys(r.objects)) {
		finished.Objects = append(finished.Objects, r.objects[id])
	}
	if len(r.interfaces) > 0 {
		finished.ProjectID = r.interfaces[0].ProjectID
	}
	if r.gateway != nil {
		finished.GatewayPort = new(r.gateway.forRouter())
	}
	for _, p := range r.interfaces {
		finished.Interfaces = append(finished.Interfaces, p.forRouter())
	}
	slices.SortFunc(finished.Interfaces, func(a, b neutron.RouterPort) int { return cmp.Compare(a.ID, b.ID) })
	byID := func(a, b neutron.FloatingIP) int { return cmp.Compare(a.ID, b.ID) }
	slices.SortFunc(finished.FloatingIPs, byID)
	slices.SortFunc(finished.PortForwardingIPs, byID)
	return finished
}

// forRouter adds what sync_routers tells of a port's network, and no more, so that a change that matters only to
// DHCP leaves routers alone.
func (p *port) forRouter() neutron.RouterPort {
	routerPort := neutron.RouterPort{Port: p.Port, AdminStateUp: true, MTU: p.network.MTU}
	routerPort.FixedIPs = slices.Clone(p.FixedIPs)
	for i, s := range p.subnets {
		routerPort.FixedIPs[i].PrefixLen = s.CIDR.Bits()
	}
	for _, s := range p.network.subnets {
		told := neutron.Subnet{ID: s.id, CIDR: s.CIDR, GatewayIP: s.GatewayIP, DNSNameservers: s.DNSNameservers, IPv6RAMode: s.IPv6RAMode}
		if slices.Contains(p.subnets, s) {
			routerPort.Subnets = append(routerPort.Subnets, told)
		} else {
			routerPort.ExtraSubnets = append(routerPort.ExtraSubnets, told)
		}
	}
	return routerPort
}
