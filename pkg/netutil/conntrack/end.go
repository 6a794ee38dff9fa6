package conntrack

import "netagent/pkg/netutil/spec"

// End deletes the selected flows, in one walk of the table.
func End(ns spec.Namespace, selected func(Flow) bool) error {
	return deleteFlows(ns, []Filter{{selected: selected}})
}
