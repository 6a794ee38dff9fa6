package explain

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strconv"

	"netagent/pkg/directory"
	"netagent/pkg/inspect"
	"netagent/pkg/l3/ext"
	"netagent/pkg/netutil/trace"
	"netagent/pkg/neutron"
)

// forwardingsFollowed bounds the answer for a floating IP that is named without a port.
const forwardingsFollowed = 8

func (r *report) explainWayIn(target inspect.Target, port uint16, question inspect.Question) error {
	address := target.Floating
	protocol, err := protocolOf(question.Protocol, port, false)
	if err != nil {
		return err
	}
	client := question.From.Unmap()
	if client.IsValid() && !client.Is4() {
		return badQuestion("a floating IP is reached from an IPv4 address")
	}
	of, floating := r.ownerOf(target.ID, address)
	if of == nil {
		for _, described := range r.known.Routers {
			if _, has := floatingAt(described, address); has {
				r.explainAbsent(described.ID, r.HostName, true)
			}
		}
		return nil
	}
	t := r.about(inspect.KindRouter, of.ID, inspect.HopNAT)
	if of.GatewayPort == nil {
		t.problem("no-gateway", "run `openstack router set --external-gateway NETWORK "+string(of.ID)+"`", "floating IP %s is not served: the router has no gateway", address)
		return nil
	}
	if !client.IsValid() {
		r.outside = outsideOf(false, r.prefixesNear(of.GatewayPort.NetworkID))
		client = r.outside
	}
	r.subject = fmt.Sprint("floating IP ", address)
	r.beyond = append(r.beyond, "security groups", "whether the guest listens")

	packets := []trace.Packet{newPacket(client, address, protocol, port)}
	fixed := floating.FixedAddress
	if !fixed.IsValid() {
		packets, fixed = t.forwardedPackets(of, packets[0], question.Protocol == "")
	}
	if len(packets) == 0 {
		return nil
	}
	m := r.machineBehind(of, target, fixed)
	at, entered := r.enterFromOutside(of, floating, m)
	if !entered {
		return nil
	}
	detail, _ := r.Routers.Show(r.ctx, of.ID)
	t.sayFloatingIPs(detail, address)
	t.askForRivals(at.vantage(), address, "the floating IP")
	for _, packet := range packets {
		r.receive(at, packet, m)
	}
	return nil
}

func floatingAt(router *neutron.Router, address netip.Addr) (neutron.FloatingIP, bool) {
	for _, floating := range slices.Concat(router.FloatingIPs, router.PortForwardingIPs) {
		if floating.Address == address {
			return floating, true
		}
	}
	return neutron.FloatingIP{}, false
}

// ownerOf returns nil if the floating IP's router has no plan yet.
func (r *run) ownerOf(id neutron.ID, address netip.Addr) (*router, neutron.FloatingIP) {
	for _, of := range r.allRouters() {
		if floating, has := floatingAt(of.Router.Router, address); has && (of.ID == id || floating.PortID == id) {
			return of, floating
		}
	}
	return nil, neutron.FloatingIP{}
}

// forwardedPackets returns the packets that a floating IP's port forwardings take, and the machine of the first. If the
// question names no port, there is one for each forwarding.
func (t topic) forwardedPackets(of *router, asked trace.Packet, anyProtocol bool) (packets []trace.Packet, machine netip.Addr) {
	address, port := asked.Destination.Addr(), asked.Destination.Port()
	var forwarded []string
	for _, forwarding := range ext.OfType[neutron.PortForwarding](of.Objects) {
		if forwarding.FloatingAddress != address {
			continue
		}
		ports := forwarding.ExternalPorts
		packet := newPacket(asked.Source.Addr(), address, forwarding.Protocol, cmp.Or(port, ports.First))
		forwarded = append(forwarded, strconv.Itoa(int(ports.First))+"/"+protocolNames[forwarding.Protocol])
		inRange := ports.First <= packet.Destination.Port() && packet.Destination.Port() <= max(ports.First, ports.Last)
		if inRange && (anyProtocol || forwarding.Protocol == asked.Protocol) {
			packets = append(packets, packet)
			machine = cmp.Or(machine, forwarding.InternalAddress)
		}
	}
	advice := "add one with `openstack floating ip port forwarding create`"
	switch {
	case len(forwarded) == 0:
		t.problem("no-forwarding", advice+", and see that [agent] extensions has port_forwarding", "floating IP %s has no port forwarding here", address)
	case len(packets) == 0:
		t.problem("no-forwarding", advice, "no port forwarding takes %s: there are only %s", t.describe(asked), list(forwarded[:min(len(forwarded), forwardingsFollowed)]))
	case len(packets) > forwardingsFollowed:
		t.unchecked("name one as FLOATING_IP:PORT", "only %d of the %d port forwardings are followed", forwardingsFollowed, len(packets))
		packets = packets[:forwardingsFollowed]
	}
	return packets, machine
}

// machineBehind looks up the guest that has a fixed address behind a router.
func (r *run) machineBehind(of *router, target inspect.Target, address netip.Addr) *machine {
	if target.Kind != inspect.KindPort {
		target = inspect.Target{Kind: inspect.KindPort, NetworkID: directory.NetworkBehind(of.Router.Router, address), Addresses: []netip.Addr{address}}
	}
	return r.lookUp(target, address)
}

// enterFromOutside returns where a floating IP's packets come in, and reports whether that is here and works.
func (r *report) enterFromOutside(of *router, floating neutron.FloatingIP, m *machine) (at place, entered bool) {
	t := r.about(inspect.KindRouter, of.ID, inspect.HopNAT)
	central := !of.Distributed || floating.SNATBound || !floating.FixedAddress.IsValid()
	served := fmt.Sprintf("floating IP %s is served", floating.Address)
	switch share := of.Plan.FIPShare; {
	case central && of.Plan.GatewayNS != nil:
		at = place{of, of.Plan.GatewayNS, of.Plan.GatewayDevice}
	case central:
		t.elsewhere(of.GatewayPortHost, listRouterAgents(of.ID), served)
		return at, false
	case share != nil && slices.Contains(share.FloatingIPs, floating.Address):
		at = r.fipPlace(of)
	case floating.Host == r.HostName:
		t.problem("floating-ip", "see `netagent show "+string(of.ID)+"`", "floating IP %s is not served: this host has no port on the external network", floating.Address)
		return at, false
	default:
		t.elsewhere(floating.Host, showHostOf(m), served)
		return at, false
	}
	var activeHost string
	for _, port := range slices.Concat(of.Interfaces, of.SNATInterfaces) {
		activeHost = cmp.Or(m.hosts[port.ID], activeHost)
	}
	return at, r.enter(at, activeHost)
}

// receive follows a packet from the external network to the guest, and its answer back. first is the first guest that
// the floating IP leads to.
func (r *report) receive(at place, packet trace.Packet, first *machine) {
	way := r.follow(at, packet, first.hosts)
	if !way.whole {
		return
	}
	last := way.last()
	t, reached := r.about(inspect.KindRouter, last.router.ID, inspect.HopRoute), last.walk.Left.Destination
	if last.walk.Fate == trace.Delivered || last.exit().external() {
		t.problem("no-route", "see that the router has an interface on the guest's subnet, and that it is up", "%s leads to %s, which is on none of the router's interfaces",
			r.describe(packet), reached.Addr())
		return
	}
	m := first
	if reached.Addr() != first.address {
		m = r.machineBehind(last.router, inspect.Target{}, reached.Addr())
	}
	if len(last.walk.Route.Via) > 0 {
		r.askNextHops(last)
	} else {
		r.checkPort(m)
		r.checkLease(m)
		r.askGuest(m, last.exit().vantage())
	}
	if port := last.exit().port(); port != nil && !last.router.Distributed && m.subnet.CIDR.IsValid() {
		if hop, _ := m.firstHop(packet.Source.Addr()); !port.HasAddress(hop) && !last.walk.Left.SNATed {
			t.at(inspect.HopAnswer).problem("no-route", "make the router's address the subnet's gateway_ip, or give the subnet a host route",
				"the guest's lease does not send its answers to this router, which alone can translate them")
		}
	}
	if host := r.hostOf(m, last.router); last.plan == last.router.Plan.SNATNS && host != r.HostName {
		t.at(inspect.HopAnswer).elsewhere(host, showHostOf(m), "the answer first passes the distributed router")
	}
	if back, passed := r.followAnswer(way); passed {
		hops := r.askNextHops(back)
		r.success = fmt.Sprintf("%s reaches %s, and an answer would get as far as %s", r.describe(packet), r.endpoint(reached), listOf(hops))
	}
}
