package l3

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"netagent/internal/addr"
	"netagent/internal/nettest"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

const servedPort = 7000

// connection has both ends of a TCP connection.
type connection struct{ client, server net.Conn }

// tryConnection goes from one machine to an address that should lead to another. It returns nil if it does not.
func tryConnection(t *testing.T, from nettest.Place, address string, to nettest.Place) *connection {
	t.Helper()
	var listener *net.TCPListener
	err := namespace.Do(spec.Namespace(to), func() (err error) {
		network := map[bool]string{true: "tcp4", false: "tcp6"}[ip(address).Is4()]
		listener, err = net.ListenTCP(network, &net.TCPAddr{Port: servedPort})
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	var made connection
	err = namespace.Do(spec.Namespace(from), func() (err error) {
		made.client, err = net.DialTimeout("tcp", netip.AddrPortFrom(ip(address), servedPort).String(), 200*time.Millisecond)
		return err
	})
	if err != nil {
		return nil
	}
	t.Cleanup(func() { _ = made.client.Close() })
	_ = listener.SetDeadline(time.Now().Add(time.Second))
	made.server, err = listener.Accept()
	if err != nil {
		return nil
	}
	t.Cleanup(func() { _ = made.server.Close() })
	return &made
}

// awaitConnection also waits for the server to see the client at an address.
func awaitConnection(t *testing.T, from nettest.Place, address string, to nettest.Place, seenAs string) (made *connection) {
	t.Helper()
	nettest.Eventually(t, fmt.Sprintf("%s is reached from %s", address, seenAs), func() bool {
		made = tryConnection(t, from, address, to)
		return made != nil && made.server.RemoteAddr().(*net.TCPAddr).IP.String() == seenAs
	})
	return made
}

func (c *connection) alive() bool {
	carries := func(from, to net.Conn) bool {
		_ = to.SetReadDeadline(time.Now().Add(10 * time.Second))
		_, writeErr := from.Write([]byte{1})
		_, readErr := to.Read([]byte{0})
		return writeErr == nil && readErr == nil
	}
	return carries(c.client, c.server) && carries(c.server, c.client)
}

// alsoIPv6 gives a guest an address and a default route.
func alsoIPv6(t *testing.T, place nettest.Place, address string) nettest.Place {
	place.Sh(t, `echo 0 >/proc/sys/net/ipv6/conf/eth0/accept_ra
		ip address add %s dev eth0 nodad; ip -6 route replace default via %s`, address, prefix(address).Masked().Addr().Next())
	return place
}

// withSecondGatewayAddress lists the new address and its subnet first, as the server does with a lower address.
func withSecondGatewayAddress(router neutron.Router) neutron.Router {
	gateway, second := *router.GatewayPort, port(0, outerNetwork+50, "198.51.100.5/24")
	gateway.FixedIPs, gateway.Subnets = slices.Concat(second.FixedIPs, gateway.FixedIPs), slices.Concat(second.Subnets, gateway.Subnets)
	router.GatewayPort = &gateway
	return router
}

func TestTheWayOutStaysWhileTheGatewayPortHasIt(t *testing.T) {
	for name, router := range map[string]neutron.Router{"legacy": plainRouter(1), "distributed": distributedRouter(1)} {
		t.Run(name, func(t *testing.T) {
			server := newCloud(router)
			options := newOptions(t, server)
			agent, stop := start(t, options)
			machine, outside := newGuest(t, innerNetwork, "10.0.0.11/24"), newGuest(t, outerNetwork, "203.0.113.7/24")
			// Only the first subnet's gateway exists, and the server lies behind it.
			outside.Sh(t, "ip address add 203.0.113.1/32 dev eth0; ip address add 192.0.2.9/32 dev lo; ip route add 198.51.100.0/24 dev eth0")
			first := awaitConnection(t, machine, "192.0.2.9", outside, "203.0.113.101")

			both := withSecondGatewayAddress(router)
			server.put(agent, both)
			nettest.Eventually(t, "the second address answers", pings(outside, "198.51.100.5"))
			nettest.Eventually(t, "all is applied", idle(agent))
			if !first.alive() {
				t.Fatal("the second address has cut the connection")
			}

			// With no saved state, a restart is a takeover.
			stop()
			box.Sh(t, "rm -r %s", options.Store.Path("netagent", savedKind))
			agent, _ = start(t, options)
			if !first.alive() {
				t.Fatal("the restart has cut the connection")
			}
			awaitConnection(t, machine, "192.0.2.9", outside, "203.0.113.101")

			second := *both.GatewayPort
			second.FixedIPs, second.Subnets = second.FixedIPs[:1], second.Subnets[:1]
			both.GatewayPort = &second
			outside.Sh(t, "ip address add 198.51.100.1/32 dev eth0")
			server.put(agent, both)
			awaitConnection(t, machine, "192.0.2.9", outside, "198.51.100.5")
		})
	}
}

// scopedRouter has one network in the gateway's address scopes, and one in none. On each, machine 10 has a floating IP
// and machine 11 a port forwarding.
func scopedRouter(distributed, snat bool) *cloud {
	scopes := neutron.AddressScopes{IPv4: id(700), IPv6: id(701)}
	router := neutron.Router{
		ID: id(1), EnableSNAT: snat, Distributed: distributed, GatewayPortHost: thisHost,
		GatewayPort: new(port(101, outerNetwork, "203.0.113.101/24", "2001:db8:ffff::101/64")),
	}
	router.GatewayPort.AddressScopes = scopes
	server := newCloud()
	for n, scopes := range []neutron.AddressScopes{scopes, {}} {
		inner := port(201+n, innerNetwork+n, fmt.Sprintf("10.0.%d.1/24", n), fmt.Sprintf("2001:db8:%d::1/64", n))
		central := port(301+n, innerNetwork+n, fmt.Sprintf("10.0.%d.2/24", n), fmt.Sprintf("2001:db8:%d::2/64", n))
		inner.AddressScopes, central.AddressScopes = scopes, scopes
		router.Interfaces = append(router.Interfaces, inner)
		router.SNATInterfaces = append(router.SNATInterfaces, central)

		own := floating(20+n, fmt.Sprintf("10.0.%d.10", n))
		own.FixedScope = scopes.IPv4
		router.FloatingIPs = append(router.FloatingIPs, own)
		forwarded := neutron.FloatingIP{ID: id(550 + n), Address: ip(fmt.Sprintf("203.0.113.%d", 30+n))}
		router.PortForwardingIPs = append(router.PortForwardingIPs, forwarded)
		ports := neutron.PortRange{First: servedPort, Last: servedPort}
		server.forwardings = append(server.forwardings, neutron.PortForwarding{
			ID: id(603 + n), FloatingIPID: forwarded.ID, Protocol: unix.IPPROTO_TCP,
			InternalAddress: ip(fmt.Sprintf("10.0.%d.11", n)), ExternalPorts: ports, InternalPorts: ports,
		})
	}
	server.routers[router.ID] = router
	return server
}

func TestEveryWayThroughARouterWithAddressScopes(t *testing.T) {
	for _, kind := range []struct{ distributed, snat bool }{{false, true}, {false, false}, {true, true}, {true, false}} {
		t.Run(fmt.Sprintf("%+v", kind), func(t *testing.T) {
			start(t, newOptions(t, scopedRouter(kind.distributed, kind.snat)))
			outside := alsoIPv6(t, newGuest(t, outerNetwork, "203.0.113.7/24"), "2001:db8:ffff::7/64")
			outside.Sh(t, "ip route add 10.0.0.0/16 via 203.0.113.101; ip route add 2001:db8::/40 via 2001:db8:ffff::101")
			scopedFloating, scoped := newGuest(t, innerNetwork, "10.0.0.10/24"), newGuest(t, innerNetwork, "10.0.0.11/24")
			otherFloating, other := newGuest(t, innerNetwork+1, "10.0.1.10/24"), newGuest(t, innerNetwork+1, "10.0.1.11/24")
			alsoIPv6(t, scoped, "2001:db8:0::11/64")
			alsoIPv6(t, other, "2001:db8:1::11/64")

			type way struct {
				from    nettest.Place
				address string
				to      nettest.Place
				seenAs  string
			}
			open := []way{
				{scoped, "203.0.113.7", outside, "10.0.0.11"},
				{outside, "10.0.0.11", scoped, "203.0.113.7"},
				{scoped, "2001:db8:ffff::7", outside, "2001:db8::11"},
				{outside, "2001:db8::11", scoped, "2001:db8:ffff::7"},
				{scopedFloating, "203.0.113.7", outside, "203.0.113.20"},
				{outside, "203.0.113.20", scopedFloating, "203.0.113.7"},
				{otherFloating, "203.0.113.7", outside, "203.0.113.21"},
				{outside, "203.0.113.21", otherFloating, "203.0.113.7"},
				{outside, "203.0.113.30", scoped, "203.0.113.7"},
				{outside, "203.0.113.31", other, "203.0.113.7"},
				{scopedFloating, "203.0.113.21", otherFloating, "203.0.113.20"},
				{otherFloating, "203.0.113.20", scopedFloating, "203.0.113.21"},
				{scopedFloating, "203.0.113.31", other, "203.0.113.20"},
			}
			if kind.snat {
				open = append(open,
					way{other, "203.0.113.7", outside, "203.0.113.101"},
					way{other, "203.0.113.20", scopedFloating, "203.0.113.101"},
					way{other, "203.0.113.30", scoped, "203.0.113.101"},
				)
			}
			for _, way := range open {
				awaitConnection(t, way.from, way.address, way.to, way.seenAs)
			}

			for _, way := range []struct {
				from, to nettest.Place
				address  string
			}{
				{outside, other, "10.0.1.11"}, {outside, other, "2001:db8:1::11"}, {other, outside, "2001:db8:ffff::7"},
				{other, scoped, "10.0.0.11"}, {scoped, other, "10.0.1.11"}, {scoped, other, "2001:db8:1::11"},
			} {
				if tryConnection(t, way.from, way.address, way.to) != nil {
					t.Errorf("%s is reached from another scope", way.address)
				}
			}
		})
	}
}

func TestIPv6PassesAGatewayWithOnlyALinkLocalAddress(t *testing.T) {
	distributed := distributedRouter(1)
	distributed.SNATInterfaces = []neutron.RouterPort{port(301, innerNetwork, "10.0.0.2/24", "2001:db8:1::2/64")}
	// A delegated subnet can have no scope, whichever the external network has.
	delegated := plainRouter(1)
	delegated.GatewayPort.AddressScopes.IPv6 = id(701)
	delegated.Interfaces[0].Subnets[1].SubnetPoolID = "prefix_delegation"
	for name, router := range map[string]neutron.Router{"legacy": plainRouter(1), "distributed": distributed, "delegated": delegated} {
		t.Run(name, func(t *testing.T) {
			options := newOptions(t, newCloud(router))
			options.IPv6Gateway = ip("fe80::7")
			start(t, options)
			machine := alsoIPv6(t, newGuest(t, innerNetwork, "10.0.0.11/24"), "2001:db8:1::11/64")
			outside := newGuest(t, outerNetwork, "203.0.113.7/24")
			outside.Sh(t, `ip address add fe80::7/64 dev eth0 nodad; ip address add 2001:db8:ffff::1/64 dev eth0 nodad
				ip address add 2001:db8:99::1/128 dev lo; ip route add 2001:db8:1::/64 via %s dev eth0`, addr.LinkLocal(router.GatewayPort.MAC))
			awaitConnection(t, machine, "2001:db8:99::1", outside, "2001:db8:1::11")
			awaitConnection(t, outside, "2001:db8:1::11", machine, "2001:db8:ffff::1")
		})
	}
}

// A standby forwards by the rules that it has when keepalived raises its addresses.
func TestAStandbyHasTheActiveHostsFirewall(t *testing.T) {
	for _, distributed := range []bool{false, true} {
		router := scopedRouter(distributed, true).routers[id(1)]
		router.HA, router.VRID, router.HAInterface = true, 7, new(port(50, 950, "169.254.192.5/18"))
		router.GatewayPort.FixedIPs = router.GatewayPort.FixedIPs[:1]
		firewall := func(state plan.State) spec.Firewall {
			resolved := resolveAfresh(&fetched{router: &router})
			resolved.State = state
			return plan.Build(&router, plan.Settings{CentralSNAT: true}, resolved).GatewayNS.Firewall
		}
		active, standby := firewall(plan.Active), firewall(plan.Standby)
		marked := func(rule spec.FirewallRule) bool { return rule.Match.In == id(101).Device("qg-") }
		if !slices.Equal(active.IPv4, standby.IPv4) || !slices.Equal(active.IPv6, standby.IPv6) || !slices.ContainsFunc(standby.IPv6, marked) {
			t.Errorf("the active host has %v, and the standby %v", active, standby)
		}
	}
}
