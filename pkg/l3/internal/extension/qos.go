package extension

import (
	"context"
	"errors"
	"net/netip"
	"slices"

	"netagent/pkg/l3/internal/plan"
	"netagent/pkg/netutil"
	"netagent/pkg/neutron"
)

type policies map[neutron.ID]neutron.QoSPolicy

// fetch gets a policy once. One that was deleted meanwhile limits nothing.
func (p policies) fetch(ctx context.Context, server neutron.L3Server, id neutron.ID) error {
	if _, have := p[id]; have || id == "" {
		return nil
	}
	policy, err := server.QoSPolicy(ctx, id)
	if errors.Is(err, neutron.ErrNotFound) {
		return nil
	}
	p[id] = policy
	return err
}

func limit(link *netutil.Link, address netip.Addr, policy neutron.QoSPolicy) {
	add := func(limit neutron.BandwidthLimit, inbound bool) {
		if limit.MaxKbps > 0 {
			link.Limits = append(link.Limits,
				netutil.RateLimit{Address: address, Inbound: inbound, Kbps: limit.MaxKbps, BurstKbit: limit.MaxBurstKbit})
		}
	}
	add(policy.Ingress, true)
	add(policy.Egress, false)
}

func floatingIPQoS(ctx context.Context, server neutron.L3Server, routers []*neutron.Router) (map[neutron.ID]plan.Addition, error) {
	known, additions := policies{}, map[neutron.ID]plan.Addition{}
	for _, router := range routers {
		for _, floating := range slices.Concat(router.FloatingIPs, router.PortForwardingIPs) {
			if err := known.fetch(ctx, server, floating.QoSPolicyID); err != nil {
				return nil, err
			}
		}
		additions[router.ID] = func(to *plan.Router) {
			for _, floating := range to.FloatingIPs {
				if floating.QoSPolicyID == "" {
					continue
				}
				if to.Attachment != nil && slices.Contains(to.Attachment.FloatingIPs, floating.Address) {
					limit(plan.Link(to.Main, to.UplinkDevice), floating.Address, known[floating.QoSPolicyID])
				} else {
					limit(plan.Link(to.Edge, to.GatewayDevice), floating.Address, known[floating.QoSPolicyID])
				}
			}
		}
	}
	return additions, nil
}

func gatewayQoS(ctx context.Context, server neutron.L3Server, routers []*neutron.Router) (map[neutron.ID]plan.Addition, error) {
	known, additions := policies{}, map[neutron.ID]plan.Addition{}
	for _, router := range routers {
		if router.GatewayQoSPolicyID == "" || router.GatewayPort == nil {
			continue
		}
		if err := known.fetch(ctx, server, router.GatewayQoSPolicyID); err != nil {
			return nil, err
		}
		additions[router.ID] = func(to *plan.Router) {
			for _, fixed := range router.GatewayPort.FixedIPs {
				if to.Edge != nil && fixed.Address.Is4() {
					limit(plan.Link(to.Edge, to.GatewayDevice), fixed.Address, known[router.GatewayQoSPolicyID])
				}
			}
		}
	}
	return additions, nil
}
