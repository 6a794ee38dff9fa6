package fwaas

import (
	"net/netip"
	"slices"
	"strings"

	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil/conntrack"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// layout tells by which devices a namespace reaches an address, which a conntrack entry does not.
type layout struct {
	own      map[netip.Addr]bool
	networks []network
}

type network struct {
	prefix netip.Prefix
	device string
}

func layoutOf(ns *spec.Plan, router *neutron.Router) layout {
	l := layout{own: map[netip.Addr]bool{}}
	for _, link := range ns.Links {
		for _, address := range slices.Concat(link.Addresses, link.KeptAddresses) {
			l.own[address.Addr()] = true
			if !address.IsSingleIP() && !isLinkLocal6(address.Addr()) {
				l.networks = append(l.networks, network{address.Masked(), link.Name})
			}
		}
	}
	connected := l
	for _, route := range router.Routes {
		for _, device := range connected.devicesOf(route.NextHop) {
			l.networks = append(l.networks, network{route.Destination.Masked(), device})
		}
	}
	return l
}

func (l layout) behind(device string) (prefixes []netip.Prefix) {
	for _, n := range l.networks {
		if n.device == device {
			prefixes = append(prefixes, n.prefix)
		}
	}
	return prefixes
}

// devicesOf has several if they share the best route, and none for an address beyond the gateway.
func (l layout) devicesOf(address netip.Addr) (devices []string) {
	longest := -1
	for _, n := range l.networks {
		if n.prefix.Bits() < longest || !n.prefix.Contains(address) {
			continue
		}
		if n.prefix.Bits() > longest {
			longest, devices = n.prefix.Bits(), devices[:0]
		}
		devices = append(devices, n.device)
	}
	return devices
}

// isLocal reports whether a packet with this address at either end is never forwarded.
func (l layout) isLocal(address netip.Addr) bool {
	return l.own[address] || address.IsMulticast() || isLinkLocal6(address)
}

func isLinkLocal6(address netip.Addr) bool { return address.Is6() && address.IsLinkLocalUnicast() }

// forbidden returns a test of whether a namespace's guards would refuse a flow's first packet.
func forbidden(ns *spec.Plan, guards []plan.Guard, router *neutron.Router) func(conntrack.Flow) bool {
	l := layoutOf(ns, router)
	return func(flow conntrack.Flow) bool {
		// The filter sees a packet after DNAT and before SNAT.
		from, to := flow.Source, flow.ReplySource
		if l.isLocal(from.Addr()) || l.isLocal(to.Addr()) {
			return false
		}
		in, out := l.devicesOf(from.Addr()), l.devicesOf(to.Addr())
		return slices.ContainsFunc(guards, func(guard plan.Guard) bool {
			return crosses(guard, in, out) && !egress.allows(guard.Group, flow.Protocol, from, to) ||
				crosses(guard, out, in) && !ingress.allows(guard.Group, flow.Protocol, from, to)
		})
	}
}

// crosses reports whether a guard stands between the near end of a flow and its far end.
func crosses(guard plan.Guard, near, far []string) bool {
	isInner := func(device string) bool { return strings.HasPrefix(device, "qr-") }
	return slices.Contains(near, guard.Device) && (guard.Outer == "" || !slices.ContainsFunc(far, isInner))
}

func (d direction) allows(group *neutron.FirewallGroup, protocol uint8, from, to netip.AddrPort) bool {
	if isClosed(group) {
		return false
	}
	rules := d.rules(group)
	for i := range rules {
		rule := &rules[i]
		if rule.IPv6 == from.Addr().Is6() && (rule.Protocol == 0 || rule.Protocol == protocol) &&
			selects(rule.Destination, rule.DestinationPorts, to) && selects(rule.Source, rule.SourcePorts, from) {
			return rule.Action == neutron.FirewallAllow
		}
	}
	return false
}

func selects(network netip.Prefix, ports neutron.PortRange, end netip.AddrPort) bool {
	return (ports == neutron.PortRange{} || ports.First <= end.Port() && end.Port() <= ports.Last) &&
		(!network.IsValid() || network.Contains(end.Addr()))
}
