package l3

import (
	"fmt"
	"strconv"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"netagent/internal/nettest"
	"netagent/pkg/l3/plan"
	"netagent/pkg/neutron"
)

// advertsSent is the kernel's count, since the peers' adverts look the same on the link.
func advertsSent(t *testing.T, peer int) int {
	t.Helper()
	count, err := strconv.Atoi(peerPlace(peer).Sh(t, "awk '/^Icmp6OutRouterAdvertisements/ {print $2}' /proc/net/snmp6"))
	if err != nil {
		t.Fatal(err)
	}
	return count
}

func TestAdvertsMoveWithAFailoverWhileNoAgentRuns(t *testing.T) {
	server := newCloud(haPeer(1))
	options := haOptions(t, server)
	options.guests.Settings.MinAdvertInterval, options.guests.Settings.MaxAdvertInterval = time.Second, time.Second
	agent, stop := start(t, options)
	nettest.Eventually(t, "the first is active", shownAs(agent, 1, "active"))
	server.put(agent, haPeer(2))
	nettest.Eventually(t, "the second stands by", runs(2, "keepalived"))
	nettest.Eventually(t, "no pass is due", idle(agent))
	machine := newGuest(t, innerNetwork, "10.0.0.10/24")
	machine.Sh(t, "echo 0 >/proc/sys/net/ipv6/conf/eth0/accept_ra") // so that it solicits only when told to
	stop()

	onlyOneAdvertises := func(active, standby int) {
		t.Helper()
		// These take longer than a standby's pause between two looks for its address.
		const unasked = 5
		before, standbyBefore := advertsSent(t, active), advertsSent(t, standby)
		nettest.Eventually(t, "the active host advertises unasked", func() bool { return advertsSent(t, active) >= before+unasked })
		nettest.Eventually(t, "a solicitation is answered", succeeds(machine, advertised))
		if sent := advertsSent(t, standby) - standbyBefore; sent != 0 {
			t.Fatalf("host %d has sent %d adverts as a standby", standby, sent)
		}
	}
	failOver := func(from, to int) {
		t.Helper()
		device := haPeer(from).HAInterface.ID.Device("ha-")
		peerPlace(from).Sh(t, "ip link set %s down", device)
		nettest.Eventually(t, "the standby takes over", func() bool { return isActive(to)() && !isActive(from)() })
		peerPlace(from).Sh(t, "ip link set %s up", device)
	}

	onlyOneAdvertises(1, 2)
	if sent := advertsSent(t, 2); sent != 0 {
		t.Fatalf("a host that was never active has sent %d adverts", sent)
	}
	failOver(1, 2)
	onlyOneAdvertises(2, 1)
	failOver(2, 1)
	onlyOneAdvertises(1, 2)
}

// everyService has adverts, metadata and a shared address in its own namespace, and prefix delegation in its snat- one.
func everyService() *cloud {
	router := distributedRouter(1)
	router.FloatingIPs = nil
	router.Interfaces[0].Subnets[1].SubnetPoolID = "prefix_delegation"
	server := newCloud(router)
	for n := range 2 {
		machine := port(401+n, innerNetwork, fmt.Sprintf("10.0.0.2%d/24", n))
		machine.AllowedAddressPairs = []neutron.AddressPair{{Prefix: prefix("10.0.0.200/32"), MAC: machine.MAC}}
		server.ports = append(server.ports, machine.Port)
	}
	return server
}

func TestARouterThatWentDuringAStopLeavesNothing(t *testing.T) {
	inner, outer := plan.RouterNamespace(id(1)), plan.SNATNamespace(id(1))
	for name, meanwhile := range map[string]func(*testing.T, hostOptions){
		"with saved state":       func(*testing.T, hostOptions) {},
		"without saved state":    func(t *testing.T, o hostOptions) { box.Sh(t, "rm -r %s", o.Store.Path("netagent", savedKind)) },
		"without its namespaces": func(t *testing.T, _ hostOptions) { box.Sh(t, "ip netns delete %s; ip netns delete %s", inner, outer) },
	} {
		t.Run(name, func(t *testing.T) {
			server := everyService()
			staying := plainRouter(2)
			server.routers[staying.ID] = staying
			options := newOptions(t, server)
			options.servesMetadata = true
			agent, stop := start(t, options)
			machine := newGuest(t, innerNetwork+1, "10.0.0.10/24")
			nettest.Eventually(t, "all is applied", idle(agent))
			earlier := agent.node.Guests.Status().PID
			stop()
			nettest.Place(inner).Sh(t, "ss -Hlnw | grep -q .; ss -Hlnt | grep -q :9697; ss -H0 | grep -q .")
			nettest.Place(outer).Sh(t, "ss -Hlnu | grep -q :546")
			innerAlive, outerAlive := nettest.Place(inner).WatchLife(t), nettest.Place(outer).WatchLife(t)
			server.change(func() { delete(server.routers, id(1)) })
			meanwhile(t, options)
			if !innerAlive() || !outerAlive() {
				t.Fatal("a namespace has ended during the stop")
			}

			start(t, options)
			if exists(inner)() || exists(outer)() {
				t.Error("a namespace has stayed")
			}
			nettest.Eventually(t, "no socket keeps a namespace alive", func() bool { return !innerAlive() && !outerAlive() })
			nettest.Eventually(t, "the earlier process ends", func() bool { return unix.Kill(earlier, 0) != nil })
			nettest.Eventually(t, "the other router advertises", succeeds(machine, advertised))
		})
	}
}
