package vpnaas

import (
	"fmt"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"netagent/internal/addr"
	"netagent/pkg/l3/ext"
	"netagent/pkg/l3/ext/vpnaas/strongswan"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

const (
	// guardChain sees all that is forwarded, and pairsChain what a tunnel carries. Neither accepts anything, so firewall
	// groups still have their say.
	guardChain = "vpn"
	pairsChain = "vpn-pairs"
	// tunDevices are those of kernel-libipsec, by which charon does ESP where the kernel cannot.
	tunDevices = "ipsec+"
)

// inTunnel selects, in either direction, what the kernel or charon encrypts.
var inTunnel = []spec.Match{{IPsec: spec.IPsecIn}, {IPsec: spec.IPsecOut}, {In: tunDevices}, {Out: tunDevices}}

func (*extension) AddTo(to *plan.Router, router *neutron.Router, objects ext.Objects) {
	connections := vpnIn(objects).connections(router)
	if len(connections) == 0 {
		return
	}
	if router.Distributed {
		for _, c := range connections {
			for _, pair := range c.pairs() {
				to.SendSubnetToSNATHost(router, pair.local, pair.peer)
			}
		}
	}
	if ns := to.GatewayNS; ns != nil {
		ns.Firewall.Confines = true
		ns.ForeignTables = append(ns.ForeignTables, strongswan.RoutingTable)
		ns.Firewall.IPv4 = slices.Concat(ownTraffic(to, connections), rules(to, connections, netip.Addr.Is4), ns.Firewall.IPv4)
		ns.Firewall.IPv6 = append(rules(to, connections, netip.Addr.Is6), ns.Firewall.IPv6...)
	}
}

// ownTraffic keeps SNAT off charon's packets. With a random port they would look to the peer as if they had crossed a
// NAT, which AH cannot do and some peers refuse.
func ownTraffic(to *plan.Router, connections []connection) (rules []spec.FirewallRule) {
	for _, c := range connections {
		if !c.enabled() || !c.LocalAddress.Is4() {
			continue
		}
		rule := plan.Rule(spec.NAT, "POSTROUTING", spec.Match{Source: addr.Single(c.LocalAddress), Out: to.GatewayDevice}, spec.Accept{})
		if !slices.Contains(rules, rule) {
			rules = append(rules, rule)
		}
	}
	return rules
}

// rules go before the router's own.
func rules(to *plan.Router, connections []connection, inFamily func(netip.Addr) bool) (rules []spec.FirewallRule) {
	add := func(table spec.Table, chain string, match spec.Match, target spec.Target, reason string) {
		rule := plan.Rule(table, chain, match, target)
		rule.Reason = reason
		rules = append(rules, rule)
	}
	for _, match := range inTunnel {
		add(spec.Filter, guardChain, match, spec.Goto{Chain: pairsChain}, "")
		add(spec.Filter, "scope", match, spec.Return{}, "a tunnel joins subnets of any address scope")
	}
	pairs := 0
	for _, c := range connections {
		for _, pair := range c.pairs() {
			if !inFamily(pair.peer.Addr()) {
				continue
			}
			pairs++
			outbound, inbound := spec.Match{Source: pair.local, Destination: pair.peer}, spec.Match{Source: pair.peer, Destination: pair.local}
			if c.enabled() {
				reason := fmt.Sprintf("VPN connection %s carries it", c.ID)
				for _, match := range []spec.Match{outbound, inbound} {
					add(spec.Filter, pairsChain, match, spec.Return{}, reason)
					if mss, clamps := maxSegment(to.GatewayNS, c.MTU, pair); clamps {
						match.Protocol = unix.IPPROTO_TCP
						add(spec.Mangle, "FORWARD", match, spec.ClampMSS{To: mss}, fmt.Sprintf("the mtu of VPN connection %s", c.ID))
					}
				}
				if pair.peer.Addr().Is4() {
					untranslated := outbound
					untranslated.IPsec = spec.IPsecOut
					add(spec.NAT, "POSTROUTING", untranslated, spec.Accept{}, reason)
				}
			}
			// What reaches a floating IP from the peer's addresses is not meant for the tunnel.
			outbound.Out, outbound.NotDNATed = to.GatewayDevice, true
			inbound.In, inbound.NotDNATed = to.GatewayDevice, true
			reason := fmt.Sprintf("it may pass only in the tunnel of VPN connection %s", c.ID)
			add(spec.Filter, guardChain, outbound, spec.Drop{}, reason)
			add(spec.Filter, guardChain, inbound, spec.Drop{}, reason)
		}
	}
	if pairs == 0 {
		return nil
	}
	// An SA that is being deleted carries until the peer agrees.
	add(spec.Filter, pairsChain, spec.Match{}, spec.Drop{}, "no VPN connection joins these addresses")
	add(spec.Filter, "FORWARD", spec.Match{}, spec.Jump{Chain: guardChain}, "")
	return rules
}

// maxSegment is the most that TCP may send in a packet of the connection's MTU, if any link could carry a larger one.
func maxSegment(ns *spec.Plan, mtu int, of pair) (size uint16, clamps bool) {
	const tcpOverIPv4, tcpOverIPv6 = 40, 60
	headers := tcpOverIPv6
	if of.peer.Addr().Is4() {
		headers = tcpOverIPv4
	}
	return uint16(mtu - headers), mtu > headers && slices.ContainsFunc(ns.Links, func(link spec.Link) bool { return link.MTU > mtu })
}
