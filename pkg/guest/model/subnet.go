package model

import (
	"fmt"
	"math"
	"net/netip"
	"slices"
	"time"

	"netagent/pkg/neutron"
)

const (
	// maxResolvers bounds the DHCP ports that are offered as resolvers.
	maxResolvers = 16
	// maxNameservers bounds dns_nameservers, so that the option fits the smallest reply, and a line of dnsmasq's.
	maxNameservers = 22
)

var (
	metadataRoute  = netip.MustParsePrefix("169.254.169.254/32")
	metadataSubnet = netip.MustParsePrefix("169.254.0.0/16")
	defaultRoute   = netip.MustParsePrefix("0.0.0.0/0")
)

// Subnet is a subnet with what its guests are told.
type Subnet struct {
	neutron.Subnet
	// Local is false for a subnet of another segment, whose guests come through a relay.
	Local bool
	// Isolated means that no router holds the gateway's address.
	Isolated bool
	// Self is our DHCP port's address in the subnet, if it has one.
	Self netip.Addr
	// Options yield to a port's own. Without a resolver among them, the server names itself.
	Options []Option

	problems []error
}

// Served reports whether DHCP answers on the subnet, with addresses or with options alone. It is then a dhcp-range.
func (s *Subnet) Served() bool {
	if s == nil || !s.EnableDHCP || !s.CIDR.IsValid() {
		return false
	}
	if s.CIDR.Addr().Is4() {
		return true
	}
	// A delegated subnet is ::/64 until it has its prefix.
	if s.CIDR.Bits() < 64 || s.CIDR.Addr().IsUnspecified() {
		return false
	}
	mode := s.IPv6AddressMode
	return mode == neutron.DHCPv6Stateful || mode == neutron.DHCPv6Stateless || mode == "" && s.IPv6RAMode == ""
}

// Leases reports whether DHCP hands out the subnet's addresses.
func (s *Subnet) Leases() bool { return s.Served() && s.IPv6AddressMode != neutron.DHCPv6Stateless }

// IsMetadataSubnet reports whether a subnet lies in 169.254.0.0/16, by which enable_metadata_network knows its networks.
func IsMetadataSubnet(subnet neutron.Subnet) bool {
	return metadataSubnet.Contains(subnet.CIDR.Addr()) && subnet.CIDR.Bits() >= metadataSubnet.Bits()
}

func networkOptions(mtu int, settings Settings) (options []Option) {
	if mtu > 0 {
		options = append(options, Option{Code: CodeMTU, value: numberValue(int64(min(mtu, math.MaxUint16)), 2)})
	}
	timer := func(code uint16, after time.Duration) {
		if after > 0 {
			options = append(options, Option{Code: code, value: secondsValue(uint32(min(after/time.Second, math.MaxInt32)))})
		}
	}
	timer(CodeRenewalTime, settings.RenewalTime)
	timer(CodeRebindingTime, settings.RebindingTime)
	return options
}

// describeSubnets fills in all that depends on the service ports. The network must own both slices.
func (n *Network) describeSubnets() {
	slices.SortFunc(n.servicePorts, byPortID)
	own := n.Own()
	for i := range n.Subnets {
		subnet := &n.Subnets[i]
		*subnet = Subnet{Subnet: subnet.Subnet, Local: subnet.Local}
		subnet.Isolated = !slices.Contains(n.serviceAddresses(routerInterface, i), subnet.GatewayIP)
		if own != nil {
			if at := slices.IndexFunc(own.Addresses, func(a Address) bool { return a.subnet == i }); at >= 0 {
				subnet.Self = own.Addresses[at].IP
			}
		}
		if !subnet.Served() {
			continue
		}
		n.addResolvers(i)
		if subnet.CIDR.Addr().Is4() {
			n.addRoutes(i)
		} else if n.Settings.Domain != "" {
			search := namesValue([]string{n.Settings.Domain}, nil)
			subnet.Options = append(subnet.Options, Option{IPv6: true, Code: CodeDomainSearch6, value: search})
		}
	}
}

func (n *Network) serviceAddresses(kind role, subnet int) (found []netip.Addr) {
	for _, host := range n.servicePorts {
		for _, address := range host.Addresses {
			if host.role == kind && address.subnet == subnet {
				found = append(found, address.IP)
			}
		}
	}
	slices.SortFunc(found, netip.Addr.Compare)
	return found
}

func (n *Network) addResolvers(at int) {
	subnet := &n.Subnets[at]
	option := Option{Code: CodeDNSServer, IPv6: subnet.CIDR.Addr().Is6()}
	if option.IPv6 {
		option.Code = CodeDNSServer6
	}
	var servers []netip.Addr
	for _, server := range subnet.DNSNameservers {
		if server.IsValid() && server.Is6() == option.IPv6 {
			servers = append(servers, server.WithZone(""))
		} else {
			subnet.problems = append(subnet.problems, fmt.Errorf("resolver %s is skipped: it is of the other family", server))
		}
	}
	if len(servers) > maxNameservers {
		servers = servers[:maxNameservers]
		subnet.problems = append(subnet.problems, fmt.Errorf("resolvers after the first %d are skipped", maxNameservers))
	}
	if len(servers) == 0 {
		servers = n.serviceAddresses(dhcpPort, at)
		if len(servers) < 2 && n.ownPort != "" {
			return
		}
		servers = servers[:min(len(servers), maxResolvers)]
	}
	// A lone unspecified address asks for no resolver at all.
	if len(servers) > 1 || len(servers) == 1 && !servers[0].IsUnspecified() {
		option.value = addressesValue(servers)
	}
	subnet.Options = append(subnet.Options, option)
}

func (n *Network) addRoutes(at int) {
	subnet := &n.Subnets[at]
	var routes []neutron.Route
	for _, other := range slices.Backward(n.Subnets) {
		if other.CIDR.Addr().Is4() && other.CIDR != subnet.CIDR && other.SegmentID == subnet.SegmentID {
			routes = append(routes, neutron.Route{Destination: other.CIDR, NextHop: netip.IPv4Unspecified()})
		}
	}
	gateway := subnet.GatewayIP
	for _, route := range subnet.HostRoutes {
		switch {
		case !route.Destination.IsValid() || !route.Destination.Addr().Is4() || !route.NextHop.Is4():
			subnet.problems = append(subnet.problems,
				fmt.Errorf("the route to %s via %s is skipped: it is not IPv4", route.Destination, route.NextHop))
		case route.Destination.Bits() > 0:
			routes = append(routes, route)
		case !gateway.Is4():
			gateway = route.NextHop
		}
	}
	if via := n.metadataNextHop(at); via.Is4() {
		routes = append(routes, neutron.Route{Destination: metadataRoute, NextHop: via})
	}
	if len(routes) > 0 {
		// A client that is given these routes ignores the router option (RFC 3442).
		if gateway.Is4() {
			routes = append(routes, neutron.Route{Destination: defaultRoute, NextHop: gateway})
		}
		value := routesValue(routes)
		subnet.Options = append(subnet.Options, Option{Code: CodeRoutes, value: value}, Option{Code: CodeRoutesMicrosoft, value: value})
	}
	router := Option{Code: CodeRouter}
	if gateway.Is4() {
		router.value = addressesValue([]netip.Addr{gateway})
	}
	subnet.Options = append(subnet.Options, router)
}

func (n *Network) metadataNextHop(at int) netip.Addr {
	subnet := &n.Subnets[at]
	if ovn := n.serviceAddresses(ovnMetadata, at); len(ovn) > 0 {
		return ovn[0]
	}
	if n.Settings.ForceMetadata || n.Settings.IsolatedMetadata && subnet.Isolated {
		if n.ownPort != "" {
			return subnet.Self
		}
		// Distributed DHCP has no port, and answers as a central agent would.
		if central := n.serviceAddresses(dhcpPort, at); len(central) > 0 {
			return central[0]
		}
	}
	if !subnet.Isolated {
		return subnet.GatewayIP
	}
	return netip.Addr{}
}
