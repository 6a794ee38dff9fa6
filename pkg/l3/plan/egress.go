package plan

import (
	"net/netip"
	"slices"

	"netagent/internal/addr"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// Egress is what a router has chosen where its external ports offer a choice. The server lists addresses and subnets
// in an order of its own, so a choice is kept for as long as the port has it: connections depend on it.
type Egress struct {
	// SNATAddress is invalid if the gateway port has no IPv4 address.
	SNATAddress netip.Addr
	// DefaultRoutes are those of the gateway port and of this host's port on the external network.
	DefaultRoutes []spec.Route
}

// OffersChoice reports whether a port, which may be nil, has several addresses of one family.
func OffersChoice(port *neutron.RouterPort) bool {
	if port == nil {
		return false
	}
	ipv4 := len(ipv4Addresses(port))
	return ipv4 > 1 || len(port.FixedIPs)-ipv4 > 1
}

func ipv4Addresses(port *neutron.RouterPort) (addresses []netip.Addr) {
	for _, fixed := range port.FixedIPs {
		if fixed.Address.Is4() {
			addresses = append(addresses, fixed.Address)
		}
	}
	return addresses
}

// chooseEgress also runs on hosts that do not hold the gateway port, so that they agree when it comes to them. With
// nothing in use it takes the server's first address, as a stock peer does.
func (b *builder) chooseEgress() {
	port := b.router.GatewayPort
	egress := &b.plan.Egress
	if port == nil {
		return
	}
	if addresses := ipv4Addresses(port); slices.Contains(addresses, b.InUse.SNATAddress) {
		egress.SNATAddress = b.InUse.SNATAddress
	} else if len(addresses) > 0 {
		egress.SNATAddress = addresses[0]
	}
	egress.DefaultRoutes = b.defaultRoutes(port, port.ID.Device("qg-"))
	if b.FIPLink != nil {
		egress.DefaultRoutes = append(egress.DefaultRoutes, b.defaultRoutes(b.FIPLink.Port, AgentGatewayLink(b.FIPLink.Port).Name)...)
	}
}

// defaultRoutes has at most one route a family: by the gateway that is in use, else by that of the SNAT address's
// subnet, else by the first.
func (b *builder) defaultRoutes(port *neutron.RouterPort, device string) []spec.Route {
	var inUse, ofSNAT, all []netip.Addr
	for _, subnet := range port.Subnets {
		leadsThere := func(route spec.Route) bool {
			return route.Device == device && slices.Contains(route.Via, subnet.GatewayIP)
		}
		if slices.ContainsFunc(b.InUse.DefaultRoutes, leadsThere) {
			inUse = append(inUse, subnet.GatewayIP)
		}
		if subnet.CIDR.Contains(b.plan.Egress.SNATAddress) {
			ofSNAT = append(ofSNAT, subnet.GatewayIP)
		}
		all = append(all, subnet.GatewayIP)
	}
	all = append(all, b.IPv6Gateway)
	preferred := slices.DeleteFunc(slices.Concat(inUse, ofSNAT, all), func(gateway netip.Addr) bool {
		return !gateway.IsValid() || awaitsDelegation(addr.Single(gateway))
	})
	var routes []spec.Route
	for _, gateway := range all {
		inFamily := func(other netip.Addr) bool { return other.BitLen() == gateway.BitLen() }
		if best := slices.IndexFunc(preferred, inFamily); best >= 0 && preferred[best] == gateway {
			routes = append(routes, spec.Route{Destination: defaultPrefix(gateway), Via: []netip.Addr{gateway}, Device: device})
			preferred = slices.DeleteFunc(preferred, inFamily)
		}
	}
	return routes
}
