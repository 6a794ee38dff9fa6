package explain

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"netagent/pkg/directory"
	"netagent/pkg/inspect"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil/trace"
	"netagent/pkg/neutron"
)

// maxLegs ends a loop. The longest true way leads from one distributed router through the fip- namespace to another.
const maxLegs = 4

// leg is a packet's way through one namespace.
type leg struct {
	place
	walk trace.Walk
}

// exit is the device by which the packet left.
func (l leg) exit() place { return place{l.router, l.plan, l.walk.Left.Out} }

// path is a packet's way through this host.
type path struct {
	legs []leg
	// whole is set if the last leg has delivered the packet, or has put it on a link.
	whole bool
}

func (p path) last() leg { return p.legs[len(p.legs)-1] }

// follow walks a packet from a port that it has entered, through as many namespaces as it passes here.
func (r *report) follow(at place, packet trace.Packet, hosts portHosts) (way path) {
	for range maxLegs {
		packet.In = at.device
		current := leg{at, r.namespaceAt(at).Receive(packet)}
		way.legs = append(way.legs, current)
		if !r.tell(current) {
			return way
		}
		next, goesOn, stopped := r.nextPlace(current, hosts)
		if !goesOn {
			way.whole = !stopped
			return way
		}
		at, packet = next, current.walk.Left
	}
	r.about(inspect.KindRouter, at.router.ID, inspect.HopRoute).problem("no-route", "check the router's extra routes", "%s goes round in a loop", r.describe(packet))
	return way
}

// nextPlace returns where a packet enters another namespace of this host. stopped is set if it gets no further here.
func (r *report) nextPlace(from leg, hosts portHosts) (next place, goesOn, stopped bool) {
	if from.walk.Fate != trace.Forwarded {
		return next, false, false
	}
	t, of, out := r.about(inspect.KindRouter, from.router.ID, inspect.HopRouter), from.router, from.walk.Left.Out
	switch {
	case of.unplanned && strings.HasPrefix(out, "rfp-"):
		return next, false, true
	case out == of.Plan.RFPDevice:
		next = r.fipPlace(of)
		next.device = plan.FPRDevice(of.ID)
		t.checkRouter(next)
		return next, true, false
	case from.inFIPNamespace() && !from.exit().external():
		for _, other := range r.allRouters() {
			if plan.FPRDevice(other.ID) == out {
				next = place{other, other.Plan.RouterNS, other.Plan.RFPDevice}
				r.about(inspect.KindRouter, other.ID, inspect.HopRouter).checkRouter(next)
				return next, true, false
			}
		}
	case from.plan == of.Plan.RouterNS:
		for _, port := range of.SNATInterfaces {
			if len(from.walk.Route.Via) > 0 && port.HasAddress(from.walk.Route.Via[0]) {
				next, goesOn = r.enterSNAT(of, port, hosts)
				return next, goesOn, !goesOn
			}
		}
	}
	return next, false, !t.checkWiring(from.exit())
}

// enterSNAT reports whether a distributed router's central part is here, and takes the packet.
func (r *report) enterSNAT(of *router, port neutron.RouterPort, hosts portHosts) (at place, entered bool) {
	host := hosts[port.ID]
	if host == "" {
		host = of.GatewayPortHost
	}
	t := r.about(inspect.KindRouter, of.ID, inspect.HopNAT)
	switch {
	case of.Plan.SNATNS != nil:
		at = place{of, of.Plan.SNATNS, port.ID.Device("sg-")}
		return at, r.enter(at, host)
	case of.GatewayPortHost == "" && !of.HA:
		t.problem("router-absent", "give it a dvr_snat agent with `openstack network agent add router --l3`", "no host does the SNAT of %s", r.call(t.kind, t.id))
	default:
		t.elsewhere(host, listRouterAgents(of.ID), "the path goes on at the router's SNAT")
	}
	return at, false
}

// followAnswer walks the reply back, as far as it passes the same namespaces. It returns the last leg if all let it by.
func (r *report) followAnswer(way path) (last leg, passed bool) {
	for _, first := range slices.Backward(way.legs) {
		last = leg{first.exit(), r.namespaceAt(first.place).Answer(first.walk)}
		t := r.about(inspect.KindRouter, first.router.ID, inspect.HopAnswer)
		if !t.tellForeign(last) || !t.tellFate(last) || !t.tellKernelRoute(last) {
			return last, false
		}
		if last.walk.Left.Out != first.device {
			t.problem("no-route", "check the router's extra routes with `netagent show "+string(t.id)+"`",
				"%s is not routed back by %s, where the first packet came in", r.describe(last.walk.Left), first.device)
			return last, false
		}
		// A distributed router's central part answers a guest directly.
		if first.plan == first.router.Plan.SNATNS {
			break
		}
	}
	if !last.router.unplanned {
		r.about(inspect.KindRouter, last.router.ID, inspect.HopAnswer).ok("an answer would be routed back by %s", last.walk.Left.Out)
	}
	return last, true
}

// askNextHops asks whoever gets a packet that has left this host. It returns their addresses.
func (r *report) askNextHops(last leg) []netip.Addr {
	exit, hops := last.exit(), last.walk.NextHops()
	t := r.about(inspect.KindRouter, last.router.ID, inspect.HopGateway)
	var network neutron.ID
	if port := exit.port(); port != nil {
		network = port.NetworkID
	}
	for _, hop := range hops {
		switch {
		case hop == r.outside:
			t.unchecked("name a destination", "the route to the outside has no next hop to ask")
		case len(last.walk.Route.Via) == 0:
			t.ask(exit.vantage(), r.machineAt(network, hop, "the destination"))
		case exit.external():
			t.ask(exit.vantage(), upstreamGateway(hop))
		default:
			t.ask(exit.vantage(), r.machineAt(network, hop, "the next hop"))
		}
	}
	return hops
}

// checkSource is for a packet that has left by the external network: an answer must find its way back to the source.
func (r *report) checkSource(way path) {
	first, last := way.legs[0], way.last()
	of, source := last.router, last.walk.Left.Source.Addr()
	t := r.about(inspect.KindRouter, of.ID, inspect.HopNAT)
	switch {
	case of.unplanned || last.walk.Left.IPsec != "" && r.tunnelFor(of, source, last.walk.Left.Destination.Addr()) != nil:
	case source != first.walk.Arrived.Source.Addr():
		t.askForRivals(last.exit().vantage(), source, "the router's")
	case source.Is6() || sharesScope(of, source) || !isPrivate(source):
		t.ok("%s is not translated, so the upstream network must route it back to the router", source)
	case !of.EnableSNAT:
		t.problem("snat-off", fmt.Sprintf("give the guest a floating IP, or run `openstack router set --enable-snat --external-gateway %s %s`", of.GatewayPort.NetworkID, of.ID),
			"SNAT is off on %s, so packets leave with the private source %s, which only a route upstream could answer", r.call(t.kind, t.id), source)
	default:
		t.problem("snat-off", "give its gateway an IPv4 address", "%s has no address to translate %s to", r.call(t.kind, t.id), source)
	}
}

// sharedAddressSpace is RFC 6598's.
var sharedAddressSpace = netip.MustParsePrefix("100.64.0.0/10")

func isPrivate(address netip.Addr) bool {
	return address.IsPrivate() || sharedAddressSpace.Contains(address)
}

// sharesScope reports whether a guest's IPv4 subnet is routed on the external network, as it is in the same address scope.
func sharesScope(of *router, address netip.Addr) bool {
	return of.GatewayPort != nil && slices.ContainsFunc(of.Interfaces, func(port neutron.RouterPort) bool {
		_, behind := directory.SubnetOf(port.Subnets, address)
		return behind && port.AddressScopes.IPv4 != "" && port.AddressScopes.IPv4 == of.GatewayPort.AddressScopes.IPv4
	})
}
