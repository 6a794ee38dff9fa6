package l3

import (
	"fmt"
	"net/netip"
	"testing"

	"netagent/internal/addr"
	"netagent/internal/nettest"
	"netagent/pkg/l3/plan"
	"netagent/pkg/neutron"
)

// pairSetup is a distributed router with two machines on another host, and a client on another subnet.
type pairSetup struct {
	t       *testing.T
	server  *cloud
	options hostOptions
	agent   *Agent
	stop    func()

	client   nettest.Place
	machines [2]nettest.Place
	ports    [2]neutron.RouterPort
}

func newPairSetup(t *testing.T) *pairSetup {
	router := plainRouter(1)
	router.Distributed, router.GatewayPort = true, nil
	router.Interfaces = append(router.Interfaces, port(202, innerNetwork+1, "10.0.1.1/24", "2001:db8:2::1/64"))
	s := &pairSetup{t: t, server: newCloud(router)}
	s.options = newOptions(t, s.server)
	s.client = alsoIPv6(t, newGuest(t, innerNetwork+1, "10.0.1.10/24"), "2001:db8:2::10/64")
	own := router.Interfaces[0].MAC
	for n := range s.machines {
		ipv4, ipv6 := fmt.Sprintf("10.0.0.2%d/24", n), fmt.Sprintf("2001:db8:1::2%d/64", n)
		s.ports[n] = port(401+n, innerNetwork, ipv4, ipv6)
		s.machines[n] = newGuest(t, innerNetwork, ipv4)
		s.machines[n].Sh(t, "ip link set eth0 address %s", s.ports[n].MAC)
		alsoIPv6(t, s.machines[n], ipv6)
		// As from another host, what the machine tells the router's MAC of its addresses never arrives here.
		s.machines[n].Sh(t, `ip neighbour replace 10.0.0.1 lladdr %[1]s dev eth0; ip neighbour replace 2001:db8:1::1 lladdr %[1]s dev eth0
			ip link add void up type veth peer name void2; tc qdisc add dev eth0 clsact
			drop="match ether dst %[1]s action mirred egress redirect dev void"
			tc filter add dev eth0 egress protocol arp u32 $drop
			tc filter add dev eth0 egress protocol ipv6 u32 match ip6 protocol 58 0xff match u8 136 0xff at 40 $drop`, own)
		s.server.ports = append(s.server.ports, s.ports[n].Port)
	}
	s.agent, s.stop = start(t, s.options)
	return s
}

// setPairs tells of the pairs that a port has, and like the server not of those that it has lost.
func (s *pairSetup) setPairs(n int, addresses ...string) {
	s.ports[n].AllowedAddressPairs = nil
	for _, address := range addresses {
		s.ports[n].AllowedAddressPairs = append(s.ports[n].AllowedAddressPairs, neutron.AddressPair{Prefix: addr.Single(ip(address)), MAC: s.ports[n].MAC})
	}
	s.server.change(func() { s.server.ports = []neutron.Port{s.ports[0].Port, s.ports[1].Port} })
	for _, address := range addresses {
		s.tell(n, ip(address), false)
	}
	nettest.Eventually(s.t, "the pairs are applied", idle(s.agent))
}

func (s *pairSetup) tell(n int, address netip.Addr, removed bool) {
	for _, subnet := range s.ports[n].Subnets {
		if subnet.CIDR.Contains(address) {
			s.agent.Notify(neutron.NeighbourChanged{RouterID: id(1), SubnetID: subnet.ID, Address: address, MAC: s.ports[n].MAC, Removed: removed})
		}
	}
}

func (s *pairSetup) leadsTo(n int, address string) func() bool {
	return succeeds(nettest.Place(plan.RouterNamespace(id(1))), "ip neighbour show %s | grep -q '%s PERMANENT'", address, s.ports[n].MAC)
}

func (s *pairSetup) awaitOn(n int, address string) {
	s.t.Helper()
	awaitConnection(s.t, s.client, address, s.machines[n], map[bool]string{true: "10.0.1.10", false: "2001:db8:2::10"}[ip(address).Is4()])
}

func TestAPairThatNamesANeighboursAddressDoesNotTakeIt(t *testing.T) {
	s := newPairSetup(t)
	for _, pairs := range [][]string{{"10.0.0.20", "2001:db8:1::20"}, nil} {
		s.setPairs(1, pairs...)
		if !s.leadsTo(0, "10.0.0.20")() || !s.leadsTo(0, "2001:db8:1::20")() {
			t.Fatalf("with the pairs %v, the owner has lost its entry", pairs)
		}
	}

	s.setPairs(1, "10.0.0.20")
	s.stop()
	nettest.Place(plan.RouterNamespace(id(1))).Sh(t, "ip neighbour replace 10.0.0.20 lladdr %s dev %s", s.ports[1].MAC, id(201).Device("qr-"))
	s.agent, s.stop = start(t, s.options)
	s.awaitOn(0, "10.0.0.20")

	s.server.change(func() { s.server.ports = s.server.ports[:1] })
	s.tell(1, ip("10.0.0.20"), true)
	nettest.Eventually(t, "the deletion of the pair's port is applied", idle(s.agent))
	if !s.leadsTo(0, "10.0.0.20")() {
		t.Error("the owner's entry has gone with the pair's port")
	}
}

func TestASharedAddressFollowsItsMachine(t *testing.T) {
	for address, announce := range map[string]string{
		"10.0.0.200":      "arping -U -c1 -I eth0 10.0.0.200 || true",
		"2001:db8:1::200": "echo 1 >/proc/sys/net/ipv6/conf/eth0/ndisc_notify; ip address delete 2001:db8:1::200 dev eth0; ip address add 2001:db8:1::200 dev eth0",
	} {
		t.Run(address, func(t *testing.T) {
			s := newPairSetup(t)
			// The holder is found by asking.
			s.machines[1].Sh(t, "ip address add %s dev eth0", addr.Single(ip(address)))
			s.setPairs(0, address)
			s.setPairs(1, address)
			s.awaitOn(1, address)

			// While both hold it, only an announcement can move it.
			s.machines[0].Sh(t, "ip address add %s dev eth0", addr.Single(ip(address)))
			if !s.leadsTo(1, address)() {
				t.Fatal("the address has moved unannounced")
			}
			for _, n := range []int{0, 1} {
				s.machines[n].Sh(t, "%s", announce)
				s.awaitOn(n, address)
			}

			s.stop()
			s.agent, s.stop = start(t, s.options)
			if detail, _ := s.agent.Show(t.Context(), id(1)); len(detail.Changes) > 0 {
				t.Errorf("the restart changed %v", detail.Changes)
			}
			s.machines[1].Sh(t, "ip address delete %s dev eth0", addr.Single(ip(address)))
			s.awaitOn(0, address)
		})
	}
}
