package l3

import (
	"runtime/pprof"
	"strings"
	"testing"

	"netagent/internal/nettest"
	"netagent/pkg/neutron"
)

func anApplyHasBegun() bool {
	var stacks strings.Builder
	_ = pprof.Lookup("goroutine").WriteTo(&stacks, 1)
	return strings.Contains(stacks.String(), "(*routerTable).apply+")
}

func TestAnExitSeesABegunApplyThrough(t *testing.T) {
	router := plainRouter(1)
	server := newCloud(router)
	options := newOptions(t, server)
	agent, stop := start(t, options)
	machine := newGuest(t, innerNetwork, "10.0.0.10/24")
	r := agent.routers.find(id(1))

	release := agent.node.loop.Hold(id(1))
	router.Interfaces = []neutron.RouterPort{router.Interfaces[0], port(210, innerNetwork+1, "2001:db8:2::1/64")}
	router.FloatingIPs = []neutron.FloatingIP{floating(11, "10.0.0.10")}
	server.put(agent, router)
	nettest.Eventually(t, "the change is fetched", func() bool { return len(r.wanted().FloatingIPs) == 1 })
	// An apply begins with a look at this table.
	agent.routers.mu.Lock()
	release()
	nettest.Eventually(t, "an apply begins", anApplyHasBegun)
	go stop()
	<-agent.running.Done()
	nettest.Eventually(t, "an advert during the exit", succeeds(machine, advertised))
	agent.routers.mu.Unlock()
	stop()

	peerPlace(1).Sh(t, "ip address | grep -q 203.0.113.11")
	box.Sh(t, "grep -q 2001:db8:2:: %s.json", options.Store.Path("netagent", savedKind, string(id(1))))
}

func TestAnExitDuringAHandOverThatFailsLeavesKeepalivedRunning(t *testing.T) {
	server := newCloud(haPeer(1))
	// The peer answers, and runs no keepalived.
	peer := haPeer(2).HAInterface.Port
	peer.DeviceID = string(id(1))
	server.ports = []neutron.Port{peer}
	agent, stop := start(t, haOptions(t, server))
	newGuest(t, haNetwork, "169.254.192.6/18")
	nettest.Eventually(t, "it is active", shownAs(agent, 1, "active"))

	drained := make(chan error, 1)
	go func() { drained <- agent.Drain(t.Context()) }()
	nettest.Eventually(t, "it resigns", not(isActive(1)))
	stop()
	if err := <-drained; err == nil || !strings.Contains(err.Error(), "no peer took over") {
		t.Errorf("the drain: %v", err)
	}
	if !runs(1, "keepalived")() {
		t.Error("the router is served nowhere")
	}
}
