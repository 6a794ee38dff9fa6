package plan

import (
	"net/netip"
	"slices"

	"netagent/internal/addr"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

func defaultPrefix(family netip.Addr) netip.Prefix { return netip.PrefixFrom(family, 0).Masked() }

// onLinkRoutes reach the external network's other subnets, and gateways that lie outside their own.
func onLinkRoutes(port *neutron.RouterPort, device string) []spec.Route {
	var routes []spec.Route
	for _, subnet := range port.ExtraSubnets {
		if !awaitsDelegation(subnet.CIDR) {
			routes = append(routes, spec.Route{Destination: subnet.CIDR, Device: device})
		}
	}
	for _, subnet := range port.Subnets {
		if gateway := subnet.GatewayIP; gateway.IsValid() && !gateway.IsLinkLocalUnicast() && !subnet.CIDR.Contains(gateway) {
			routes = append(routes, spec.Route{Destination: addr.Single(gateway), Device: device})
		}
	}
	return routes
}

// withExtraRoutes adds a router's extra routes to the main table, where they take the place of any route to the same
// destination. A next hop that no link reaches is left out: its interface is down, or lives in another namespace.
func withExtraRoutes(routes []spec.Route, links []spec.Link, extra []neutron.Route) []spec.Route {
	if len(extra) == 0 {
		return routes
	}
	connected := map[netip.Prefix]string{}
	for _, link := range links {
		for _, address := range link.Addresses {
			if !address.IsSingleIP() && !address.Addr().IsLinkLocalUnicast() {
				connected[address.Masked()] = link.Name
			}
		}
	}
	reaching := func(hop netip.Addr) string {
		for bits := hop.BitLen(); bits > 0; bits-- {
			if device, ok := connected[netip.PrefixFrom(hop, bits).Masked()]; ok {
				return device
			}
		}
		return ""
	}
	for _, route := range routes {
		if route.Table == 0 && len(route.Via) == 0 {
			connected[route.Destination] = route.Device
		}
	}

	var added []spec.Route
	place := map[netip.Prefix]int{}
	for _, route := range extra {
		device := reaching(route.NextHop)
		if device == "" {
			continue
		}
		destinations := []netip.Prefix{route.Destination.Masked()}
		if connected[destinations[0]] != "" {
			destinations = halves(destinations[0])
		}
		for _, destination := range destinations {
			i, ok := place[destination]
			if !ok {
				i, place[destination] = len(added), len(added)
				added = append(added, spec.Route{Destination: destination, Device: device})
			}
			if added[i].Device != device {
				added[i].Device = ""
			}
			added[i].Via = append(added[i].Via, route.NextHop)
		}
	}
	for i := range added {
		slices.SortFunc(added[i].Via, netip.Addr.Compare)
		added[i].Via = slices.Compact(added[i].Via)
	}
	return append(slices.DeleteFunc(routes, func(route spec.Route) bool {
		_, replaced := place[route.Destination]
		return replaced && route.Table == 0
	}), added...)
}

// halves outrank a route to a connected subnet without replacing it, so that it is there when they are withdrawn.
func halves(prefix netip.Prefix) []netip.Prefix {
	if prefix.IsSingleIP() {
		return nil
	}
	bytes := prefix.Addr().AsSlice()
	bytes[prefix.Bits()/8] |= 0x80 >> (prefix.Bits() % 8)
	upper, _ := netip.AddrFromSlice(bytes)
	return []netip.Prefix{netip.PrefixFrom(prefix.Addr(), prefix.Bits()+1), netip.PrefixFrom(upper, prefix.Bits()+1)}
}
