package conntrack

import (
	"net/netip"
	"slices"

	"netagent/pkg/netutil/spec"
)

// deleteFlows walks the conntrack table once for all filters. The library's own call would hold the whole table in
// memory, try every filter on every flow, and miss the ports of SCTP and DCCP.
func deleteFlows(ns spec.Namespace, filters []Filter) error {
	byAddress := map[netip.Addr][]Filter{}
	for _, filter := range filters {
		byAddress[filter.Address] = append(byAddress[filter.Address], filter)
	}
	selected := func(flow Flow) bool {
		for _, end := range [...]netip.AddrPort{flow.Destination, flow.ReplySource, flow.ReplyDestination, {}} {
			if slices.ContainsFunc(byAddress[end.Addr()], func(f Filter) bool { return f.Matches(flow) }) {
				return true
			}
		}
		return false
	}
	return withTable(ns, func(t *table) {
		t.walk(func(e entry) {
			if selected(e.flow()) {
				t.delete(e)
			}
		})
	})
}
