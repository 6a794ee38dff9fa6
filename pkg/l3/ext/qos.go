package ext

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// fetchPolicies asks once for each policy, whichever routers use it. One that was deleted meanwhile limits nothing.
func fetchPolicies(used func(*neutron.Router) []neutron.ID) fetcher {
	return func(ctx context.Context, server neutron.L3Server, routers []*neutron.Router, into map[neutron.ID]Objects) error {
		users := map[neutron.ID][]neutron.ID{}
		for _, router := range routers {
			for _, policy := range used(router) {
				users[policy] = append(users[policy], router.ID)
			}
		}
		delete(users, "")
		for id, routers := range users {
			policy, err := server.QoSPolicy(ctx, id)
			if errors.Is(err, neutron.ErrNotFound) {
				policy = neutron.QoSPolicy{ID: id}
			} else if err != nil {
				return fmt.Errorf("QoS policy %s: %w", id, err)
			}
			for _, router := range routers {
				into[router][id] = policy
			}
		}
		return nil
	}
}

func floatingIPPolicies(router *neutron.Router) (policies []neutron.ID) {
	for _, floating := range slices.Concat(router.FloatingIPs, router.PortForwardingIPs) {
		policies = append(policies, floating.QoSPolicyID)
	}
	return policies
}

func gatewayPolicies(router *neutron.Router) []neutron.ID {
	if router.GatewayPort == nil {
		return nil
	}
	return []neutron.ID{router.GatewayQoSPolicyID}
}

func limit(link *spec.Link, address netip.Addr, policy neutron.QoSPolicy) {
	add := func(limit neutron.BandwidthLimit, inbound bool) {
		if limit.MaxKbps > 0 {
			link.Limits = append(link.Limits,
				spec.RateLimit{Address: address, Inbound: inbound, Kbps: limit.MaxKbps, BurstKbit: limit.MaxBurstKbit})
		}
	}
	add(policy.Ingress, true)
	add(policy.Egress, false)
}

func addFloatingIPLimits(to *plan.Router, _ *neutron.Router, objects Objects) {
	for _, floating := range to.FloatingIPs {
		policy, limited := objects[floating.QoSPolicyID].(neutron.QoSPolicy)
		if !limited {
			continue
		}
		if to.FIPShare != nil && slices.Contains(to.FIPShare.FloatingIPs, floating.Address) {
			limit(plan.Link(to.RouterNS, to.RFPDevice), floating.Address, policy)
		} else {
			limit(plan.Link(to.GatewayNS, to.GatewayDevice), floating.Address, policy)
		}
	}
}

func addGatewayLimits(to *plan.Router, router *neutron.Router, objects Objects) {
	policy, limited := objects[router.GatewayQoSPolicyID].(neutron.QoSPolicy)
	if to.GatewayNS == nil || !limited {
		return
	}
	for _, fixed := range router.GatewayPort.FixedIPs {
		if fixed.Address.Is4() {
			limit(plan.Link(to.GatewayNS, to.GatewayDevice), fixed.Address, policy)
		}
	}
}
