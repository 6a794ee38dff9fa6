package plan

import (
	"net/netip"
	"slices"

	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// Both come before the main table, which has the IPv6 route to the FIP link.
const (
	betweenSubnetsPriority = 32764
	toTunnelPriority       = 32765
)

// LeadsToTunnel reports whether a policy rule is one that SendSubnetToSNATHost makes.
func LeadsToTunnel(rule spec.Rule) bool {
	return rule.Priority == toTunnelPriority && rule.Destination.IsValid()
}

// SendSubnetToSNATHost has what a distributed router's subnet sends to a destination go to the SNAT host, also from
// machines that have a way out from here. An invalid source stands for every subnet. The router's own subnets are still
// reached directly.
func (r *Router) SendSubnetToSNATHost(router *neutron.Router, source, destination netip.Prefix) {
	ns := r.RouterNS
	add := func(rule spec.Rule) {
		if !slices.Contains(ns.Rules, rule) {
			ns.Rules = append(ns.Rules, rule)
		}
	}
	b := builder{router: router}
	for _, port := range Interfaces(router) {
		for _, fixed := range port.FixedIPs {
			own := netip.PrefixFrom(fixed.Address, fixed.PrefixLen)
			if own.Overlaps(destination) && !awaitsDelegation(own) {
				add(spec.Rule{Priority: betweenSubnetsPriority, Destination: own.Masked()})
			}
			snat, _, hasSNAT := b.snatAddress(fixed.SubnetID)
			if !hasSNAT || own.Addr().Is4() != destination.Addr().Is4() || source.IsValid() && !source.Overlaps(own) {
				continue
			}
			table := tableOf(own)
			add(spec.Rule{Priority: toTunnelPriority, Source: own.Masked(), Destination: destination, Table: table})
			if !slices.ContainsFunc(ns.Routes, func(route spec.Route) bool { return route.Table == table }) {
				ns.Routes = append(ns.Routes, spec.Route{Destination: defaultPrefix(snat), Via: []netip.Addr{snat}, Device: port.ID.Device("qr-"), Table: table})
			}
		}
	}
}
