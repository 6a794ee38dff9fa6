package plan

import (
	"net/netip"
	"slices"

	"netagent/internal/addr"
	"netagent/pkg/guest"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// gateway adds the gateway port, and the floating IPs that it holds, to a namespace.
func (b *builder) gateway(ns *spec.Plan, floatingIPs []neutron.FloatingIP) {
	port := b.router.GatewayPort
	if port == nil {
		return
	}
	link := portLink("qg-", port)
	b.plan.GatewayNS = ns
	b.plan.GatewayDevice = link.Name

	defaults := b.defaultRoutes(port, link.Name)
	ns.Routes = slices.Concat(ns.Routes, onLinkRoutes(port, link.Name), defaults)
	const ignoreAdverts, acceptWhileForwarding = 0, 2
	acceptRA := acceptWhileForwarding
	if slices.ContainsFunc(defaults, func(route spec.Route) bool { return route.Destination.Addr().Is6() }) {
		acceptRA = ignoreAdverts
	}
	link.Sysctls = []spec.Sysctl{
		// Neutron assigns every address. One that the kernel formed from an advert would be removed again.
		deviceSysctl("ipv6", link.Name, "autoconf", 0),
		deviceSysctl("ipv6", link.Name, "accept_ra", acceptRA),
		deviceSysctl("ipv6", link.Name, "proxy_ndp", 0),
	}

	b.outerScope(ns, link.Name)
	b.translate(ns, link)
	b.floatingIPs(ns, floatingIPs, "")
	link.Addresses = slices.Grow(link.Addresses, len(floatingIPs))
	for _, floating := range floatingIPs {
		link.Addresses = append(link.Addresses, addr.Single(floating.Address))
	}
	b.delegate(&link)
	ns.Links = append(ns.Links, link)
}

// delegate asks the upstream router for the prefixes of subnets that take one.
func (b *builder) delegate(gateway *spec.Link) {
	for _, port := range Interfaces(b.router) {
		for _, subnet := range port.Subnets {
			if !subnet.Delegated() {
				continue
			}
			request := guest.Delegation{Subnet: subnet.ID, Device: gateway.Name, Source: addr.LinkLocal(port.MAC)}
			if !awaitsDelegation(subnet.CIDR) {
				request.Current = subnet.CIDR
			}
			b.plan.Delegations = append(b.plan.Delegations, request)
			if source := netip.PrefixFrom(request.Source, 64); !slices.Contains(gateway.Addresses, source) {
				gateway.Addresses = append(gateway.Addresses, source)
			}
		}
	}
}
