package fwaas

import (
	"fmt"
	"net/netip"
	"testing"

	"netagent/internal/nettest"
	"netagent/pkg/l3/plan"
	"netagent/pkg/neutron"
)

func TestMain(m *testing.M) { nettest.Main(m) }

var (
	ip     = netip.MustParseAddr
	prefix = netip.MustParsePrefix
)

// id differs early, since the names of devices and chains keep only the start.
func id(n int) neutron.ID { return neutron.ID(fmt.Sprintf("%08d-0000-4000-8000-000000000000", n)) }

func port(n, network int, addresses ...string) neutron.RouterPort {
	made := neutron.RouterPort{
		Port:         neutron.Port{ID: id(n), NetworkID: id(network), MAC: neutron.MAC{0xfa, 0x16, 0x3e, 0, 0, byte(n)}},
		AdminStateUp: true, MTU: 1500,
	}
	for i, text := range addresses {
		address := prefix(text)
		subnet := neutron.Subnet{ID: id(network*10 + i), CIDR: address.Masked(), GatewayIP: address.Masked().Addr().Next()}
		made.Subnets = append(made.Subnets, subnet)
		made.FixedIPs = append(made.FixedIPs, neutron.FixedIP{SubnetID: subnet.ID, Address: address.Addr(), PrefixLen: address.Bits()})
	}
	return made
}

// The router's two interfaces, and the groups that tests put on them.
const eastPort, westPort, eastGroup, westGroup = 11, 12, 71, 72

// newRouter has a floating IP, and a network behind a machine of its western subnet.
func newRouter() *neutron.Router {
	return &neutron.Router{
		ID: id(1), GatewayPort: new(port(10, 90, "203.0.113.2/24", "2001:db8:ffff::2/64")),
		Interfaces: []neutron.RouterPort{
			port(eastPort, 91, "10.0.1.1/24", "2001:db8:1::1/64"), port(westPort, 92, "10.0.2.1/24", "2001:db8:2::1/64"),
		},
		Routes:      []neutron.Route{{Destination: prefix("10.9.0.0/16"), NextHop: ip("10.0.2.5")}},
		FloatingIPs: []neutron.FloatingIP{{ID: id(50), Address: ip("203.0.113.50"), FixedAddress: ip("10.0.1.5"), Host: "here"}},
	}
}

func group(n, port int, ingress ...neutron.FirewallRule) *neutron.FirewallGroup {
	return &neutron.FirewallGroup{ID: id(n), AdminStateUp: true, Ports: []neutron.ID{id(port)}, Ingress: ingress}
}

func tcpRule(action neutron.FirewallAction, port uint16) neutron.FirewallRule {
	return neutron.FirewallRule{ID: id(int(port)), Action: action, Protocol: 6, DestinationPorts: neutron.PortRange{First: port, Last: port}}
}

func planWith(router *neutron.Router, resolved plan.Resolved, groups ...*neutron.FirewallGroup) *plan.Router {
	settings := plan.Settings{HostName: "here", CentralSNAT: true, ExternalIngressMark: 2}
	return plan.Build(router, settings, resolved, func(to *plan.Router) { Guard(to, router, groups) })
}
