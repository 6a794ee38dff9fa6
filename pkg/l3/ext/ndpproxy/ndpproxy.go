// Package ndpproxy publishes chosen inner IPv6 addresses on the external network.
package ndpproxy

import (
	"context"

	"netagent/internal/addr"
	"netagent/pkg/l3/ext"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// Server is what the extension asks of Neutron.
type Server interface {
	NDPProxies(ctx context.Context, routers []neutron.ID) ([]neutron.NDPProxy, error)
}

type extension struct{ server Server }

// New returns the extension.
func New(server Server) ext.Extension { return extension{server} }

func (e extension) Fetch(ctx context.Context, routers []*neutron.Router, into map[neutron.ID]ext.Objects) error {
	owners := map[neutron.ID]ext.Objects{}
	for _, router := range routers {
		if router.EnableNDPProxy {
			owners[router.ID] = into[router.ID]
		}
	}
	return ext.Pull(ctx, e.server.NDPProxies, owners, func(proxy neutron.NDPProxy) neutron.ID { return proxy.RouterID })
}

// AddTo answers for the proxied addresses on the gateway, and shuts the outside out of all others.
func (extension) AddTo(to *plan.Router, router *neutron.Router, objects ext.Objects) {
	if to.GatewayNS == nil || !router.EnableNDPProxy {
		return
	}
	const chain = "NDP"
	gateway := to.GatewayNS.Link(to.GatewayDevice)
	rules := &to.GatewayNS.Firewall.IPv6
	plan.SetIPv6Sysctl(gateway, "proxy_ndp", 1)
	for _, proxy := range ext.OfType[neutron.NDPProxy](objects) {
		to.GatewayNS.Neighbours = append(to.GatewayNS.Neighbours, spec.Neighbour{Device: gateway.Name, Address: proxy.Address, Proxy: true})
		*rules = append(*rules,
			plan.Rule(spec.Filter, chain, spec.Match{In: gateway.Name, Destination: addr.Single(proxy.Address)}, spec.Accept{}))
	}
	*rules = append(*rules, plan.Rule(spec.Filter, chain, spec.Match{In: gateway.Name}, spec.Drop{}))
	for _, port := range plan.Interfaces(router) {
		for _, subnet := range port.Subnets {
			reachable := subnet.Delegated() || port.AddressScopes.IPv6 == router.GatewayPort.AddressScopes.IPv6
			if subnet.CIDR.Addr().Is6() && reachable {
				*rules = append(*rules,
					plan.Rule(spec.Filter, "FORWARD", spec.Match{In: gateway.Name, Destination: subnet.CIDR}, spec.Jump{Chain: chain}))
			}
		}
	}
}
