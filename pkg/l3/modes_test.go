package l3

import (
	"cmp"
	"errors"
	"strings"
	"sync"
	"testing"
	"time"

	"netagent/internal/nettest"
	"netagent/pkg/guest"
	"netagent/pkg/l3/ha"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

func TestAnHARouterOnItsOwn(t *testing.T) {
	router := plainRouter(1)
	router.HA, router.VRID, router.HAInterface = true, 7, new(port(50, 950, "169.254.192.5/18"))
	router.HAInterface.Status = "DOWN"
	router.Routes = []neutron.Route{
		{Destination: prefix("172.16.0.0/24"), NextHop: ip("10.0.0.7")}, {Destination: prefix("172.16.0.0/24"), NextHop: ip("10.0.0.8")},
	}
	server := newCloud(router)
	options := haOptions(t, server)
	options.HA.AuthPassword, options.HA.HealthCheckInterval = "secret\n}", time.Second
	newGuest(t, outerNetwork, "203.0.113.7/24").Sh(t, "ip address add 203.0.113.1/24 dev eth0")
	machine, inside := newGuest(t, innerNetwork, "10.0.0.10/24"), nettest.Place(plan.RouterNamespace(id(1)))
	reported := func(state neutron.HAState) func() bool {
		return func() bool { return locked(server, func() bool { return server.haStates[id(1)] == state }) }
	}
	keepalived := func() string {
		pid, _ := box.Try("cat /run/ha/%s.pid.keepalived || true", id(1))
		return pid
	}

	agent, stop := start(t, options)
	nettest.Eventually(t, "standby is reported", reported(neutron.HAStandby))
	if addresses := inside.Sh(t, "ip -o address | grep -e qr- -e qg- || true"); addresses != "" || !strings.Contains(keepalived(), "No such") {
		t.Fatalf("before the HA port is ACTIVE: keepalived %q, addresses %q", keepalived(), addresses)
	}
	router.HAInterface = new(port(50, 950, "169.254.192.5/18"))
	server.put(agent, router)
	nettest.Eventually(t, "active is reported", reported(neutron.HAActive))
	nettest.Eventually(t, "an advert", succeeds(machine, advertised))
	inside.Sh(t, "ip address | grep -q 169.254.0.7/24; ip route show 172.16.0.0/24 | grep -c nexthop | grep -qx 2")
	nettest.Eventually(t, "all is as planned", func() bool { return len(agent.Diff(t.Context())) == 0 })

	first := keepalived()
	stop()
	server.change(func() { clear(server.haStates) })
	agent, stop = start(t, options)
	nettest.Eventually(t, "the server is corrected", reported(neutron.HAActive))
	if err := agent.Drain(t.Context()); err == nil || !strings.Contains(err.Error(), "no peer") {
		t.Errorf("a drain with no peer: %v", err)
	}
	if keepalived() != first || !pings(machine, "10.0.0.1")() {
		t.Fatal("a restart or a refused drain has disturbed the router")
	}
	if err := agent.Undrain(t.Context()); err != nil {
		t.Fatal(err)
	}

	box.Sh(t, "kill -KILL %s $(cat /run/ha/%s/conntrackd.pid)", first, id(1))
	nettest.Eventually(t, "a new keepalived", func() bool { return keepalived() != first && len(agent.Diff(t.Context())) == 0 })
	// With the agent away, keepalived alone must raise the whole router.
	stop()
	nettest.Eventually(t, "the routes return", succeeds(inside, "ip route | grep -q default; ip route show 172.16.0.0/24 | grep -c nexthop | grep -qx 2"))
}

func distributedRouter(n int) neutron.Router {
	router := plainRouter(n)
	router.Distributed, router.GatewayPortHost = true, thisHost
	router.SNATInterfaces = []neutron.RouterPort{port(n+300, innerNetwork+n-1, "10.0.0.2/24")}
	router.FloatingIPs = []neutron.FloatingIP{floating(10+n, "10.0.0.10")}
	return router
}

func TestDistributedRoutersShareTheExternalNamespace(t *testing.T) {
	server := newCloud(distributedRouter(1), distributedRouter(2))
	options := newOptions(t, server)
	_, stop := start(t, options)
	outside, plain := newGuest(t, outerNetwork, "203.0.113.7/24"), newGuest(t, innerNetwork, "10.0.0.11/24")
	newGuest(t, innerNetwork, "10.0.0.10/24")
	newGuest(t, innerNetwork+1, "10.0.0.10/24")
	nettest.Eventually(t, "central SNAT", pings(plain, "203.0.113.7"))
	nettest.Eventually(t, "the first floating IP", pings(outside, "203.0.113.11"))
	nettest.Eventually(t, "the second floating IP", pings(outside, "203.0.113.12"))

	// A restart without the allocation files, and with one router's data unusable, changes nothing.
	stop()
	before := box.Sh(t, "cd %s; cat fip-*; rm fip-*", options.Store.Path())
	server.invalid[id(2)] = errors.New("nonsense")
	agent, _ := start(t, options)
	if detail, _ := agent.Show(t.Context(), id(1)); len(detail.Changes) > 0 || !pings(outside, "203.0.113.12")() {
		t.Fatalf("the restart changed %v, or cut the other router off", detail.Changes)
	}
	server.change(func() { clear(server.invalid) })
	nettest.Eventually(t, "the files are written from the kernel", func() bool {
		after, _ := box.Try("cd %s; cat fip-*", options.Store.Path())
		return after == before
	})

	external := plan.FIPNamespace(id(outerNetwork))
	box.Sh(t, "ip netns delete %s", external)
	nettest.Eventually(t, "the namespace heals", func() bool { return exists(external)() && len(agent.Diff(t.Context())) == 0 })
	nettest.Eventually(t, "the floating IP heals", pings(outside, "203.0.113.11"))

	for _, n := range []int{1, 2} {
		if !pings(outside, "203.0.113.12")() {
			t.Fatal("the last router's floating IP is gone")
		}
		server.change(func() { delete(server.routers, id(n)) })
		agent.Notify(neutron.RouterRemoved{ID: id(n)})
		nettest.Eventually(t, "the router goes", not(exists(plan.RouterNamespace(id(n)))))
	}
	nettest.Eventually(t, "the namespace goes with its last router", not(exists(external)))
}

func TestARestartReplugsNoDistributedRouter(t *testing.T) {
	server := newCloud()
	for n := 1; n <= 10; n++ {
		server.routers[id(n)] = distributedRouter(n)
	}
	options, external := newOptions(t, server), nettest.Place(plan.FIPNamespace(id(outerNetwork)))
	var first string
	for range 4 {
		agent, stop := start(t, options)
		nettest.Eventually(t, "all is applied", idle(agent))
		stop()
		indexes := external.Sh(t, "cat /sys/class/net/fpr-*/ifindex")
		first = cmp.Or(first, indexes)
		if indexes != first || len(strings.Fields(indexes)) != 10 {
			t.Fatalf("the veths were %q, and are %q", first, indexes)
		}
	}
}

func TestNeighboursFollowNoticesAlsoDuringAFetch(t *testing.T) {
	server := newCloud(distributedRouter(1))
	first, second := port(401, innerNetwork, "10.0.0.21/24"), port(402, innerNetwork, "10.0.0.22/24")
	server.ports = []neutron.Port{first.Port}
	agent, _ := start(t, newOptions(t, server))
	inside := nettest.Place(plan.RouterNamespace(id(1)))
	knows := func(port neutron.RouterPort) func() bool {
		return succeeds(inside, "ip neighbour show %s | grep -q '%s PERMANENT'", port.FixedIPs[0].Address, port.MAC)
	}
	notice := func(port neutron.RouterPort, removed bool) {
		agent.Notify(neutron.NeighbourChanged{
			RouterID: id(1), SubnetID: port.Subnets[0].ID, Address: port.FixedIPs[0].Address, MAC: port.MAC, Removed: removed,
		})
	}
	nettest.Eventually(t, "the fetched entry", knows(first))

	// The answer that is held up knows of neither notice.
	asked, release := make(chan struct{}), make(chan struct{})
	server.change(func() { server.holdPorts = sync.OnceFunc(func() { close(asked); <-release }) })
	agent.Notify(neutron.ResyncNeeded{})
	<-asked
	notice(first, true)
	notice(second, false)
	close(release)
	agent.Notify(neutron.RoutersChanged{IDs: []neutron.ID{id(1)}})
	nettest.Eventually(t, "all is applied", idle(agent))
	if knows(first)() || !knows(second)() {
		t.Error(inside.Sh(t, "ip neighbour"))
	}
}

// Otherwise the client would outlive the subnet here, and report the loss of a prefix that another router may hold.
func TestAHostThatStandsDownAsASubnetLeavesForgetsItsPrefix(t *testing.T) {
	agent, _ := newAgent(t, newOptions(t, newCloud()))
	n := agent.node
	router := haPeer(1)
	subnet, held := id(700), prefix("2001:db8:7::/64")
	before := plan.Build(&router, n.settings, plan.Resolved{State: plan.Active})
	before.Delegations = []guest.Delegation{{Subnet: subnet, Device: before.GatewayDevice, Source: ip("fe80::1"), Current: held}}
	r := agent.routers.enter(router.ID)
	place := nettest.NewPlace(t)
	before.GatewayNS.Namespace = spec.Namespace(place)
	listens := succeeds(place, "ss -Hlnu | grep -q :546")
	vip := ha.PrimaryVIP{Namespace: spec.Namespace(place), Device: "ha-0", Address: before.VRRP.PrimaryVIP}
	place.Sh(t, "ip link add ha-0 type veth peer name %s; ip address add %s dev ha-0", before.GatewayDevice, vip.Address)
	r.ha.Observe(vip)
	if err := r.delegate(before); err != nil || !r.ha.Active() || !listens() {
		t.Fatalf("it is not active, has no client, or: %v", err)
	}
	n.reports.prefixDelegated(subnet, held)

	place.Sh(t, "ip address delete %s dev ha-0", vip.Address)
	r.ha.Observe(vip)
	after := plan.Build(&router, n.settings, plan.Resolved{State: plan.Standby})
	if err := errors.Join(r.releasePrefixes(&router, before, after), r.delegate(after)); err != nil {
		t.Fatal(err)
	}
	_, holds := n.reports.delegated[subnet]
	if unsent, ok := n.reports.prefixes.Unsent(subnet); ok || holds {
		t.Errorf("the standby still speaks for the subnet, with %s", unsent)
	}
	if listens() {
		t.Error("the standby still has its client")
	}
}
