package trace

import (
	"cmp"
	"net/netip"
	"slices"

	"netagent/pkg/netutil/spec"
)

// The kernel's own rule for the main table.
const mainPriority, mainTable = 32766, 254

func (n Namespace) route(packet Packet) (spec.Route, bool) {
	source := packet.Source.Addr()
	rules := append([]spec.Rule{{Priority: mainPriority, IPv6: source.Is6()}}, n.Plan.Rules...)
	slices.SortStableFunc(rules, func(a, b spec.Rule) int { return cmp.Compare(a.Priority, b.Priority) })
	for _, rule := range rules {
		byAddress := rule.Source.IsValid() || rule.Destination.IsValid()
		selects := inPrefix(rule.Source, source) && inPrefix(rule.Destination, packet.Destination.Addr()) && (byAddress || rule.IPv6 == source.Is6())
		if !selects || rule.InputDevice != "" && rule.InputDevice != packet.In {
			continue
		}
		route, found := n.lookUp(rule.Table, packet.Destination.Addr())
		if found && route.Device == "" && len(route.Via) > 0 {
			toNextHop, _ := n.lookUp(0, route.Via[0])
			route.Device = toNextHop.Device
		}
		if found && route.Device != "" {
			return route, true
		}
	}
	return spec.Route{}, false
}

// lookUp finds the longest prefix in a table. Of equal ones a connected route wins, and then the plan's.
func (n Namespace) lookUp(table uint32, destination netip.Addr) (best spec.Route, found bool) {
	if table == mainTable {
		table = 0
	}
	consider := func(route spec.Route) {
		if route.Table == table && route.Destination.Contains(destination) && (!found || route.Destination.Bits() > best.Destination.Bits()) {
			best, found = route, true
		}
	}
	for _, link := range n.Plan.Links {
		for _, address := range link.Addresses {
			consider(spec.Route{Destination: address.Masked(), Device: link.Name})
		}
	}
	for _, route := range slices.Concat(n.Plan.Routes, n.Learned) {
		consider(route)
	}
	return best, found
}
