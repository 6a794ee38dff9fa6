package explain

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"netagent/pkg/directory"
	"netagent/pkg/guest"
	"netagent/pkg/inspect"
	"netagent/pkg/netutil/trace"
	"netagent/pkg/neutron"
)

func (r *report) explainWayOut(target inspect.Target, question inspect.Question) error {
	destinations, port, err := r.destinationOf(target, question.Destination)
	if err != nil {
		return err
	}
	if len(target.Addresses) == 0 {
		r.about(inspect.KindNetwork, target.NetworkID, inspect.HopPort).problem("no-address",
			"give it one with `openstack port set --fixed-ip subnet=SUBNET "+string(target.ID)+"`", "%s has no address", target)
		return nil
	}
	source, destination := choosePair(target, question.Text, destinations)
	if !source.IsValid() {
		return badQuestion("%s has no address of the destination's IP version", target)
	}
	protocol, err := protocolOf(question.Protocol, port, source.Is6())
	if err != nil {
		return err
	}
	if !destination.IsValid() {
		r.outside = outsideOf(source.Is6(), r.prefixesNear(target.NetworkID))
		destination = r.outside
	}
	m := r.lookUp(target, source)
	r.subject = m.String()
	r.checkPort(m)
	r.checkLease(m)
	r.beyond = append(r.beyond, "security groups")
	if question.Destination == "" && slices.ContainsFunc(target.Addresses, func(other netip.Addr) bool { return other.Is6() != source.Is6() }) {
		r.beyond = append(r.beyond, "the other IP version")
	}

	packet := newPacket(source, destination, protocol, port)
	if destination == guest.MetadataIPv4 {
		r.askGuest(m, r.vantageOn(m))
		r.checkMetadata(m, true)
		r.success = "its requests reach the metadata listener"
		return nil
	}
	r.send(m, packet)
	if question.Destination == "" {
		r.checkDNS(m)
		r.checkMetadata(m, false)
	}
	return nil
}

// destinationOf returns no address for somewhere outside.
func (r *run) destinationOf(from inspect.Target, text string) (addresses []netip.Addr, port uint16, err error) {
	if text == "" {
		return nil, 0, nil
	}
	text, port, err = inspect.CutPort(text, true)
	if err != nil {
		return nil, 0, badQuestion("%v", err)
	}
	subject, err := inspect.ParseSubject(text)
	switch address := subject.Address; {
	case err != nil:
		return nil, 0, badQuestion("%v", err)
	case address.IsMulticast() || address.IsUnspecified() || address.IsLoopback() || address.Is6() && address.IsLinkLocalUnicast():
		return nil, 0, badQuestion("no router forwards a packet to %s", address)
	case address.IsValid():
		return []netip.Addr{address}, port, nil
	}
	target, err := r.known.Resolve(r.ctx, inspect.Query{Text: text, Kinds: []string{inspect.KindPort}, Project: from.ProjectID})
	if err != nil {
		return nil, 0, fmt.Errorf("a destination is an address, or a guest of the same project, and no name in DNS: %w", err)
	}
	if len(target.Addresses) == 0 {
		return nil, 0, badQuestion("%s has no address", target)
	}
	return target.Addresses, port, nil
}

// choosePair prefers the address by which the guest was named, and then IPv4.
func choosePair(target inspect.Target, named string, destinations []netip.Addr) (source, destination netip.Addr) {
	sources := slices.Clone(target.Addresses)
	slices.SortStableFunc(sources, func(a, b netip.Addr) int { return a.BitLen() - b.BitLen() })
	if subject, _ := inspect.ParseSubject(named); slices.Contains(sources, subject.Address) {
		sources = slices.Insert(sources, 0, subject.Address)
	}
	if len(destinations) == 0 {
		return sources[0], destination
	}
	for _, source := range sources {
		for _, destination := range destinations {
			if source.Is6() == destination.Is6() {
				return source, destination
			}
		}
	}
	return source, destination
}

// prefixesNear lists what a network and its routers reach other than by a default route.
func (r *run) prefixesNear(network neutron.ID) (prefixes []netip.Prefix) {
	subnets := r.known.Subnets()[network]
	for _, of := range r.allRouters() {
		ports := of.Ports()
		if !slices.ContainsFunc(ports, func(port neutron.RouterPort) bool { return port.NetworkID == network }) {
			continue
		}
		for _, port := range ports {
			subnets = slices.Concat(subnets, port.Subnets, port.ExtraSubnets)
		}
		for _, route := range of.Routes {
			prefixes = append(prefixes, route.Destination)
		}
	}
	for _, subnet := range subnets {
		prefixes = append(prefixes, subnet.CIDR)
		for _, route := range subnet.HostRoutes {
			prefixes = append(prefixes, route.Destination)
		}
	}
	return prefixes
}

// firstHop returns where a guest that follows its lease sends a packet. That is invalid if it has no route.
func (m *machine) firstHop(destination netip.Addr) (hop netip.Addr, onLink bool) {
	best := -1
	for _, route := range m.subnet.HostRoutes {
		if route.Destination.Contains(destination) && route.Destination.Bits() > best && (route.Destination.Bits() > 0 || !m.subnet.GatewayIP.IsValid()) {
			hop, best = route.NextHop, route.Destination.Bits()
		}
	}
	if subnet, near := directory.SubnetOf(m.subnets, destination); near && subnet.SegmentID == m.subnet.SegmentID && subnet.CIDR.Bits() >= best || hop.IsUnspecified() {
		return destination, true
	}
	if !hop.IsValid() {
		hop = m.subnet.GatewayIP
	}
	return hop, false
}

// hasOwnOption reports whether the port overrides one of these DHCP options.
func (m *machine) hasOwnOption(names ...string) bool {
	return m.port != nil && slices.ContainsFunc(m.port.ExtraDHCPOptions, func(option neutron.DHCPOption) bool {
		return slices.Contains(names, strings.ToLower(option.Name[strings.LastIndex(option.Name, ":")+1:]))
	})
}

// send follows a packet from the guest on, and says what success is.
func (r *report) send(m *machine, packet trace.Packet) {
	t := r.about(inspect.KindNetwork, m.NetworkID, inspect.HopRoute)
	if m.hasOwnOption("router", "3", "classless-static-route", "121", "249") {
		t.unchecked("compare the guest's routes with its subnet's", "its port has routes of its own in extra_dhcp_opts, and the subnet's are followed")
	}
	destination := packet.Destination.Addr()
	hop, onLink := m.firstHop(destination)
	if entry, found := r.routerAt(m, hop); found {
		r.sendByRouter(m, entry, packet)
		return
	}
	from := r.vantageOn(m)
	r.askGuest(m, from)
	routerPort := m.routerPortAt(hop)
	switch {
	case !m.subnet.CIDR.IsValid():
		t.unchecked("run this on the host of its network's DHCP agent", "the subnet of %s is not known here", m.address)
	case !hop.IsValid():
		t.problem("no-subnet-gateway", "run `openstack subnet set --gateway ADDRESS "+string(m.subnet.ID)+"`, and add the subnet to a router",
			"the subnet %s has no gateway_ip, so the guest has no route to %s", m.subnet.CIDR, r.address(destination))
	case routerPort != nil:
		r.sendByRemoteRouter(m, routerPort, hop, from)
	case onLink:
		r.sendOnLink(m, packet, from)
	default:
		r.sendByOther(m, hop, from)
	}
}

func (m *machine) routerPortAt(address netip.Addr) *neutron.Port {
	for _, port := range m.services {
		if port.IsRouterInterface() && port.HasAddress(address) {
			return port
		}
	}
	return nil
}

// entry is a router's interface on a guest's network.
type entry struct {
	place
	portID  neutron.ID
	address netip.Addr
	up      bool
}

// routerAt finds the router of this host that has an address on the guest's network.
func (r *run) routerAt(m *machine, address netip.Addr) (entry, bool) {
	for _, of := range r.allRouters() {
		for _, port := range of.Interfaces {
			if port.NetworkID == m.NetworkID && port.HasAddress(address) {
				return entry{place{of, of.Plan.RouterNS, port.ID.Device("qr-")}, port.ID, address, port.AdminStateUp}, true
			}
		}
	}
	if port := m.routerPortAt(address); port != nil {
		if of := r.router(neutron.ID(port.DeviceID)); of != nil && of.unplanned {
			of.Distributed = port.DeviceOwner == neutron.OwnerDistributedInterface
			return entry{place{of, of.Plan.RouterNS, port.ID.Device("qr-")}, port.ID, address, true}, true
		}
	}
	return entry{}, false
}

func (r *report) sendOnLink(m *machine, packet trace.Packet, from vantage) {
	t, destination := r.about(inspect.KindNetwork, m.NetworkID, inspect.HopRoute), packet.Destination.Addr()
	t.ok("%s is on the guest's own network, so no router is on the way", destination)
	r.success = fmt.Sprintf("it and %s are both on the link", destination)
	if iface, served := r.dhcpInterface(m); served && iface.Address == destination {
		t.at(inspect.HopFirewall).deliverToDHCP(iface, packet)
	} else {
		t.at(inspect.HopGateway).ask(from, r.machineAt(m.NetworkID, destination, "the destination"))
	}
}

// sendByOther is for a next hop that is no router of Neutron's: a physical one, a machine, or nothing at all.
func (r *report) sendByOther(m *machine, hop netip.Addr, from vantage) {
	n := r.machineAt(m.NetworkID, hop, "the next hop")
	if hop == m.subnet.GatewayIP && !slices.ContainsFunc(r.known.Ports(m.NetworkID), func(port *neutron.Port) bool { return port.HasAddress(hop) }) {
		n.title = fmt.Sprintf("the gateway %s, which is no router of Neutron's,", hop)
		n.silence = fmt.Sprintf("no router is on the subnet %s: no port has its gateway %s, and nothing else answers for that", m.subnet.CIDR, hop)
		n.cause, n.advice = "no-router", "run `openstack router add subnet ROUTER "+string(m.subnet.ID)+"`, or check the physical gateway if it has one"
	}
	r.about(inspect.KindNetwork, m.NetworkID, inspect.HopRouter).ask(from, n)
	r.success = fmt.Sprintf("it and its next hop %s are both on the link", hop)
	r.beyond = append(r.beyond, fmt.Sprint("all beyond ", hop))
}

func (r *report) sendByRemoteRouter(m *machine, port *neutron.Port, hop netip.Addr, from vantage) {
	id, _ := neutron.ParseID(port.DeviceID)
	t := r.about(inspect.KindRouter, id, inspect.HopRouter)
	if port.DeviceOwner == neutron.OwnerDistributedInterface {
		host := ""
		if m.fresh {
			host = m.port.BindingHost
		}
		if host == r.HostName {
			r.explainAbsent(id, host, true)
		} else {
			t.elsewhere(host, showHostOf(m), "a distributed router routes the guest where it runs,")
		}
		return
	}
	r.explainAbsent(id, port.BindingHost, m.servicesFresh)
	t.askRemoteRouter(from, hop, port.BindingHost)
}

func showHostOf(m *machine) string {
	return "openstack port show -c binding_host_id " + cmp.Or(string(m.ID), "PORT")
}

func (t topic) askRemoteRouter(from vantage, address netip.Addr, host string) {
	n := neighbour{
		address: address, title: fmt.Sprint("the router's ", address), cause: "router-silent",
		advice: "see that " + agentsOfRouter(t.id) + " lists a live and active agent",
	}
	if host != "" && host != t.HostName {
		n.advice = "run this on " + inspect.Text(host) + ", and check the network between the hosts"
	}
	if from != (vantage{}) {
		t.ask(from, n)
	}
}

// enterFrom returns where a guest's packet enters a router here, and reports whether it does.
func (r *report) enterFrom(m *machine, e entry, destination netip.Addr) (at place, entered bool) {
	t := r.about(inspect.KindRouter, e.router.ID, inspect.HopRouter)
	if !e.up {
		t.sayAdminDown(e.portID)
		return at, false
	}
	if !e.router.Distributed {
		return e.place, r.enter(e.place, m.hosts[e.portID])
	}
	host := r.hostOf(m, e.router)
	if host == "" {
		t.unchecked("find it with `"+showHostOf(m)+"`", "the guest's host, where a distributed router routes it, is not known and is taken to be this one")
	}
	if host == "" || host == r.HostName {
		return e.place, r.enter(e.place, "")
	}
	t.elsewhere(host, showHostOf(m), "a distributed router routes the guest where it runs,")
	if port := centralPortFor(e, m.address, destination); port != nil && e.router.Plan.SNATNS != nil {
		return r.enterSNAT(e.router, *port, m.hosts)
	}
	return at, false
}

// centralPortFor returns the SNAT port to which another host would send a guest's packet, or nil.
func centralPortFor(e entry, source, destination netip.Addr) *neutron.RouterPort {
	of := e.router
	ownFloatingIP := slices.ContainsFunc(of.FloatingIPs, func(f neutron.FloatingIP) bool { return f.FixedAddress == source && !f.SNATBound })
	if ownFloatingIP || source.Is4() && sharesScope(of, source) || directory.NetworkBehind(of.Router.Router, destination) != "" || destination.IsLinkLocalUnicast() {
		return nil
	}
	for i, port := range of.SNATInterfaces {
		if _, behind := directory.SubnetOf(port.Subnets, source); behind {
			return &of.SNATInterfaces[i]
		}
	}
	return nil
}

func (r *report) sendByRouter(m *machine, e entry, packet trace.Packet) {
	t := r.about(inspect.KindRouter, e.router.ID, inspect.HopRouter)
	t.ok("the guest's next hop %s is %s", e.address, r.call(t.kind, t.id))
	at, entered := r.enterFrom(m, e, packet.Destination.Addr())
	if !entered {
		from := r.vantageOn(m)
		r.askGuest(m, from)
		if !e.router.Distributed && r.standsBy(e.place) {
			t.askRemoteRouter(from, e.address, m.hosts[e.portID])
		}
		return
	}
	r.askGuest(m, at.vantage())
	if !e.router.Distributed {
		from := at.vantage()
		from.shared = e.router.HA
		t.askForRivals(from, e.address, "the router's")
	}
	if detail, _ := r.Routers.Show(r.ctx, t.id); len(detail.FloatingIPs) > 0 {
		t.at(inspect.HopNAT).sayFloatingIPs(detail, m.address)
	}
	way := r.follow(at, packet, m.hosts)
	if !way.whole {
		return
	}
	if way.last().walk.Fate == trace.Delivered {
		r.success = fmt.Sprintf("%s reaches the router itself", r.describe(packet))
		return
	}
	if way.last().exit().external() {
		r.checkSource(way)
	}
	hops := r.askNextHops(way.last())
	r.followAnswer(way)
	r.success = fmt.Sprintf("%s gets there, and an answer would get back", r.describe(packet))
	if len(way.last().walk.Route.Via) > 0 || way.last().exit().external() {
		r.success = fmt.Sprintf("%s gets as far as %s, and an answer would get back", r.describe(packet), listOf(hops))
		r.beyond = append(r.beyond, "all beyond "+listOf(hops))
	}
	for _, other := range r.known.Routers {
		if _, has := floatingAt(other, hops[0]); has && way.last().exit().external() {
			r.about(inspect.KindRouter, other.ID, inspect.HopNAT).unchecked("run `netagent explain "+r.endpoint(way.last().walk.Left.Destination)+"`",
				"%s is a floating IP of %s, and the way in from there was not followed", hops[0], r.call(inspect.KindRouter, other.ID))
		}
	}
}

// sayFloatingIPs tells of those that this host serves for an address, floating or fixed.
func (t topic) sayFloatingIPs(detail inspect.Detail, address netip.Addr) {
	for _, floating := range detail.FloatingIPs {
		if floating.Address != address && floating.FixedAddress != address {
			continue
		}
		target := "its port forwardings"
		if floating.FixedAddress.IsValid() {
			target = floating.FixedAddress.String()
		}
		switch floating.Status {
		case neutron.FloatingIPError:
			t.problem("floating-ip", "see `netagent show "+string(t.id)+"`", "floating IP %s leads to %s, and is %s here", floating.Address, target, floating.Status)
		case neutron.FloatingIPActive:
			t.ok("floating IP %s leads to %s, and is %s here", floating.Address, target, floating.Status)
		}
	}
}
