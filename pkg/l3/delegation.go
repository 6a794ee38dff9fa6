package l3

import (
	"slices"

	"netagent/pkg/guest"
	"netagent/pkg/guest/monitor"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/neutron"
)

func (r *router) delegates(planned *plan.Router) bool { return planned.VRRP == nil || r.ha.Active() }

// delegate asks upstream for the prefixes of the subnets that want one.
func (r *router) delegate(planned *plan.Router) error {
	if len(planned.Delegations) == 0 {
		return nil
	}
	if !r.delegates(planned) {
		r.stopDelegating(planned)
		return nil
	}
	return r.node.delegation.Want(monitor.Namespace(planned.GatewayNS.Namespace), planned.Delegations)
}

// releasePrefixes gives back those of the subnets that are about to go.
func (r *router) releasePrefixes(router *neutron.Router, before, planned *plan.Router) error {
	if before == nil || len(before.Delegations) == 0 {
		return nil
	}
	// The gateway is on another host, which has the say over its prefixes.
	if planned.GatewayNS == nil && router.GatewayPort != nil || !r.delegates(before) {
		r.stopDelegating(before)
		return nil
	}
	var kept []guest.Delegation
	for _, old := range before.Delegations {
		if slices.ContainsFunc(planned.Delegations, func(now guest.Delegation) bool { return now.Subnet == old.Subnet && now.Device == old.Device }) {
			kept = append(kept, old)
		} else {
			r.node.reports.prefixDelegated(old.Subnet, plan.Undelegated)
		}
	}
	if len(kept) == len(before.Delegations) {
		return nil
	}
	return namespace.IgnoreMissing(r.node.delegation.Want(monitor.Namespace(before.GatewayNS.Namespace), kept))
}

// stopDelegating leaves a router's prefixes to another host.
func (r *router) stopDelegating(planned *plan.Router) {
	if planned == nil || len(planned.Delegations) == 0 {
		return
	}
	r.node.delegation.Stop(monitor.Namespace(planned.GatewayNS.Namespace))
	for _, delegation := range planned.Delegations {
		r.node.reports.forgetPrefix(delegation.Subnet)
	}
}
