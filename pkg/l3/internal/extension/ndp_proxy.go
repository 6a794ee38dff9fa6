package extension

import (
	"context"

	"netagent/pkg/l3/internal/plan"
	"netagent/pkg/netutil"
	"netagent/pkg/neutron"
)

func ndpProxy(ctx context.Context, server neutron.L3Server, routers []*neutron.Router) (map[neutron.ID]plan.Addition, error) {
	var ids []neutron.ID
	for _, router := range routers {
		if router.EnableNDPProxy {
			ids = append(ids, router.ID)
		}
	}
	proxies, err := pull(ctx, server.NDPProxies, ids, func(p neutron.NDPProxy) (_, _ neutron.ID) { return p.RouterID, p.ID })
	additions := map[neutron.ID]plan.Addition{}
	for _, router := range routers {
		if router.EnableNDPProxy {
			additions[router.ID] = func(to *plan.Router) { publish(to, router, proxies[router.ID]) }
		}
	}
	return additions, err
}

// publish answers for the proxied addresses on the gateway, and shuts the outside out of all others.
func publish(to *plan.Router, router *neutron.Router, proxies []neutron.NDPProxy) {
	if to.Edge == nil {
		return
	}
	const chain = "NDP"
	gateway, rules := plan.Link(to.Edge, to.GatewayDevice), &to.Edge.Firewall.IPv6
	plan.SetIPv6Sysctl(gateway, "proxy_ndp", 1)
	for _, proxy := range proxies {
		to.Edge.Neighbours = append(to.Edge.Neighbours, netutil.Neighbour{Device: gateway.Name, Address: proxy.Address, Proxy: true})
		*rules = append(*rules,
			plan.Rule(netutil.Filter, chain, netutil.Match{In: gateway.Name, Destination: plan.Single(proxy.Address)}, netutil.Accept{}))
	}
	*rules = append(*rules, plan.Rule(netutil.Filter, chain, netutil.Match{In: gateway.Name}, netutil.Drop{}))
	for _, port := range plan.Interfaces(router) {
		for _, subnet := range port.Subnets {
			if subnet.CIDR.Addr().Is6() && port.AddressScopes.IPv6 == router.GatewayPort.AddressScopes.IPv6 {
				*rules = append(*rules,
					plan.Rule(netutil.Filter, "FORWARD", netutil.Match{In: gateway.Name, Destination: subnet.CIDR}, netutil.Jump{Chain: chain}))
			}
		}
	}
}
