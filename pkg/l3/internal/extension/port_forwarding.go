package extension

import (
	"context"

	"netagent/pkg/l3/internal/plan"
	"netagent/pkg/netutil"
	"netagent/pkg/neutron"
)

func portForwarding(ctx context.Context, server neutron.L3Server, routers []*neutron.Router) (map[neutron.ID]plan.Addition, error) {
	var ids []neutron.ID
	for _, router := range routers {
		for _, floating := range router.PortForwardingIPs {
			ids = append(ids, floating.ID)
		}
	}
	forwardings, err := pull(ctx, server.PortForwardings, ids, func(f neutron.PortForwarding) (_, _ neutron.ID) { return f.FloatingIPID, f.ID })
	additions := map[neutron.ID]plan.Addition{}
	for _, router := range routers {
		if len(router.PortForwardingIPs) > 0 {
			additions[router.ID] = func(to *plan.Router) { forward(to, router.PortForwardingIPs, forwardings) }
		}
	}
	return additions, err
}

func forward(to *plan.Router, floatingIPs []neutron.FloatingIP, forwardings map[neutron.ID][]neutron.PortForwarding) {
	if to.Edge == nil {
		return
	}
	const chain = "fip-pf"
	gateway, rules := plan.Link(to.Edge, to.GatewayDevice), &to.Edge.Firewall.IPv4
	*rules = append(*rules, plan.Jump(netutil.NAT, "PREROUTING", chain))
	for _, floating := range floatingIPs {
		if len(forwardings[floating.ID]) == 0 {
			continue
		}
		gateway.Addresses = append(gateway.Addresses, plan.Single(floating.Address))
		to.FloatingIPs = append(to.FloatingIPs, floating)
		for _, f := range forwardings[floating.ID] {
			own := "pf-" + string(f.ID[:8])
			match := netutil.Match{Destination: plan.Single(floating.Address), Protocol: f.Protocol, Ports: netutil.Ports(f.ExternalPorts)}
			*rules = append(*rules, plan.Jump(netutil.NAT, chain, own),
				plan.Rule(netutil.NAT, own, match, netutil.DNAT{To: f.InternalAddress, Ports: netutil.Ports(f.InternalPorts)}))
		}
	}
}
