package l3

import (
	"slices"

	"netagent/pkg/guest"
	"netagent/pkg/guest/monitor"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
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
	return r.wantPrefixes(planned.GatewayNS.Namespace, planned.Delegations)
}

// wantPrefixes first releases those of the subnets that are no longer listed. A router has one gateway device.
func (r *router) wantPrefixes(ns spec.Namespace, delegations []guest.Delegation) error {
	if len(delegations) == 0 {
		r.node.Guests.WithdrawOthers(guest.Delegating, ns)
		return nil
	}
	key := guest.Key{Service: guest.Delegating, Namespace: string(ns), Device: delegations[0].Device}
	r.node.Guests.StopOthers(guest.Delegating, ns, key.Device)
	return r.node.Guests.Serve(monitor.Endpoint{
		Endpoint: guest.Endpoint{Key: key, Delegations: delegations}, Delegated: r.node.reports.prefixDelegated,
	})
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
	return namespace.IgnoreMissing(r.wantPrefixes(before.GatewayNS.Namespace, kept))
}

// stopDelegating leaves a router's prefixes to another host.
func (r *router) stopDelegating(planned *plan.Router) {
	if planned == nil || len(planned.Delegations) == 0 {
		return
	}
	r.node.Guests.StopOthers(guest.Delegating, planned.GatewayNS.Namespace)
	for _, delegation := range planned.Delegations {
		r.node.reports.forgetPrefix(delegation.Subnet)
	}
}
