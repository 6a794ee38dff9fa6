package l3

import (
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"netagent/internal/nettest"
	"netagent/pkg/l3/plan"
	"netagent/pkg/neutron"
)

var (
	pushedForwarding = neutron.PortForwarding{
		ID: id(603), FloatingIPID: id(550), Protocol: unix.IPPROTO_TCP, InternalAddress: ip("10.0.0.9"),
		ExternalPorts: neutron.PortRange{First: 80, Last: 80}, InternalPorts: neutron.PortRange{First: 90, Last: 90},
	}
	pushedHelper = neutron.ConntrackHelper{ID: id(601), RouterID: id(1), Protocol: unix.IPPROTO_UDP, Port: 69, Helper: "tftp"}
	pushedProxy  = neutron.NDPProxy{ID: id(602), RouterID: id(1), Address: ip("2001:db8:1::9")}
)

const hasForwarding = "iptables-save | grep -q 10.0.0.9:90"

// cloudWithObjects never commits what the tests push.
func cloudWithObjects() *cloud {
	router := plainRouter(1)
	router.EnableNDPProxy, router.GatewayQoSPolicyID = true, id(9)
	router.PortForwardingIPs = []neutron.FloatingIP{{ID: id(550), Address: ip("203.0.113.50")}}
	server := newCloud(router)
	server.forwardings = []neutron.PortForwarding{pushedForwarding}
	server.helpers = []neutron.ConntrackHelper{pushedHelper}
	server.proxies = []neutron.NDPProxy{pushedProxy}
	return server
}

func TestAPushOutranksAnswersFromBeforeItsCommit(t *testing.T) {
	server := cloudWithObjects()
	agent, _ := start(t, newOptions(t, server))
	agent.fetcher.pushes.trust, agent.fetcher.pushes.lastCheck = time.Hour, time.Hour
	inside := nettest.Place(plan.RouterNamespace(id(1)))
	deleted := func(id neutron.ID) neutron.Notice {
		return neutron.RouterObjectChanged{RouterID: pushedHelper.RouterID, ID: id}
	}
	changed := func(object neutron.RouterObject) neutron.Notice {
		return neutron.RouterObjectChanged{RouterID: id(1), ID: object.ObjectID(), Object: object}
	}
	moved, created := pushedForwarding, pushedHelper
	moved.InternalAddress = ip("10.0.0.8")
	created.ID, created.Port = id(611), 6969

	for _, step := range []struct {
		notice neutron.Notice
		check  string
		want   bool
	}{
		{changed(moved), "iptables-save | grep -q 10.0.0.8:90", true},
		{deleted(moved.ID), "iptables-save | grep -q :90$", false},
		{changed(created), "iptables-save | grep -q 'dport 6969 '", true},
		{deleted(pushedHelper.ID), "iptables-save | grep -q 'dport 69 '", false},
		{deleted(pushedProxy.ID), "ip -6 neighbour show proxy | grep -q 2001:db8:1::9", false},
		{neutron.RouterObjectChanged{ID: id(9), Object: neutron.QoSPolicy{ID: id(9)}}, "tc filter show dev " + id(101).Device("qg-") + " | grep -q .", false},
	} {
		holds := succeeds(inside, "%s", step.check)
		if holds() == step.want {
			t.Fatalf("before the push: %s", step.check)
		}
		agent.Notify(step.notice)
		agent.Notify(neutron.RoutersChanged{IDs: []neutron.ID{id(1)}})
		nettest.Eventually(t, "the push and the fetch are applied", idle(agent))
		if holds() != step.want {
			t.Errorf("after %+v: %s", step.notice, step.check)
		}
	}

	agent.Notify(changed(pushedForwarding))
	nettest.Eventually(t, "the push is dealt with", idle(agent))
	if succeeds(inside, hasForwarding)() {
		t.Error("an update that came after the deletion has revived the port forwarding")
	}
}

func TestAPushNeedsNoAnswerAndOneThatWasRolledBackEnds(t *testing.T) {
	server := cloudWithObjects()
	agent, _ := start(t, newOptions(t, server))
	inside := nettest.Place(plan.RouterNamespace(id(1)))
	deletion := neutron.RouterObjectChanged{RouterID: id(1), ID: pushedForwarding.ID}
	agent.fetcher.pushes.trust, agent.fetcher.pushes.lastCheck = time.Second, 2*time.Second

	server.change(func() { server.intercept = func([]neutron.ID) error { return neutron.ErrTimeout } })
	agent.Notify(deletion)
	nettest.Eventually(t, "the port forwarding goes during an outage", not(succeeds(inside, hasForwarding)))
	server.change(func() { server.intercept = nil })
	nettest.Eventually(t, "it returns after the outage", succeeds(inside, hasForwarding))

	agent.Notify(deletion)
	nettest.Eventually(t, "the push is forgotten", func() bool {
		agent.fetcher.pushes.mu.Lock()
		defer agent.fetcher.pushes.mu.Unlock()
		return len(agent.fetcher.pushes.byRouter) == 0
	})
	nettest.Eventually(t, "the last fetch is applied", idle(agent))
	inside.Sh(t, hasForwarding)
}
