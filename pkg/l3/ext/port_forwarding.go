package ext

import (
	"context"

	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

func fetchPortForwardings(ctx context.Context, server neutron.L3Server, routers []*neutron.Router, into map[neutron.ID]Objects) error {
	owners := map[neutron.ID]Objects{}
	for _, router := range routers {
		for _, floating := range router.PortForwardingIPs {
			owners[floating.ID] = into[router.ID]
		}
	}
	return pull(ctx, server.PortForwardings, owners, func(forwarding neutron.PortForwarding) neutron.ID { return forwarding.FloatingIPID })
}

func addPortForwardings(to *plan.Router, router *neutron.Router, objects Objects) {
	forwardings := map[neutron.ID][]neutron.PortForwarding{}
	for _, forwarding := range ofType[neutron.PortForwarding](objects) {
		forwardings[forwarding.FloatingIPID] = append(forwardings[forwarding.FloatingIPID], forwarding)
		to.SendToSNATHost(forwarding.InternalAddress)
	}
	if to.GatewayNS == nil || len(router.PortForwardingIPs) == 0 {
		return
	}
	const chain = "fip-pf"
	gateway, rules := plan.Link(to.GatewayNS, to.GatewayDevice), &to.GatewayNS.Firewall.IPv4
	*rules = append(*rules, plan.Jump(spec.NAT, "PREROUTING", chain))
	for _, floating := range router.PortForwardingIPs {
		if len(forwardings[floating.ID]) == 0 {
			continue
		}
		gateway.Addresses = append(gateway.Addresses, plan.Single(floating.Address))
		to.FloatingIPs = append(to.FloatingIPs, floating)
		for _, f := range forwardings[floating.ID] {
			own := "pf-" + string(f.ID[:8])
			match := spec.Match{Destination: plan.Single(floating.Address), Protocol: f.Protocol, Ports: spec.Ports(f.ExternalPorts)}
			*rules = append(*rules, plan.Jump(spec.NAT, chain, own),
				plan.Rule(spec.NAT, own, match, spec.DNAT{To: f.InternalAddress, Ports: spec.Ports(f.InternalPorts)}))
		}
	}
}
