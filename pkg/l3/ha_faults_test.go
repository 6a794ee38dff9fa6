package l3

import (
	"errors"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"netagent/internal/nettest"
	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
)

func inState(agent *Agent, state inspect.State) func() bool {
	return func() bool { return agent.Status().Resources[0].State == state }
}

// keepalivedKnows is true once the peer's running keepalived has loaded a configuration with the text.
func keepalivedKnows(n int, text string) func() bool {
	return func() bool {
		return succeeds(box, "cat $(find /proc/%s/fd -lname '*consolidated_configuration*') /dev/null | grep -q '%s'", daemonOf(n, "keepalived"), text)()
	}
}

func TestAPortThatCannotBePluggedLeavesKeepalivedAlone(t *testing.T) {
	router := haPeer(1)
	server := newCloud(router)
	agent, _ := start(t, haOptions(t, server))
	nettest.Eventually(t, "it is active", shownAs(agent, 1, "active"))
	undisturbed := neverResigns(t, 1)

	// No veth takes this MTU.
	broken := port(210, innerNetwork+1, "10.0.1.1/24")
	broken.MTU = 70000
	router.Interfaces = []neutron.RouterPort{router.Interfaces[0], broken}
	router.Routes = []neutron.Route{{Destination: prefix("172.16.0.0/24"), NextHop: ip("10.0.1.7")}}
	router.FloatingIPs = []neutron.FloatingIP{floating(11, "10.0.0.10")}
	server.put(agent, router)
	nettest.Eventually(t, "the router is failing", inState(agent, inspect.Failing))
	nettest.Eventually(t, "keepalived has the rest of the change", keepalivedKnows(1, "203.0.113.11"))
	undisturbed()

	broken.MTU = 1500
	router.Interfaces = []neutron.RouterPort{router.Interfaces[0], broken}
	server.put(agent, router)
	nettest.Eventually(t, "keepalived has the port", keepalivedKnows(1, "172.16.0.0"))
	undisturbed()
}

func TestARouterThatNoPeerTookOutlivesARestartOfTheDrainedHost(t *testing.T) {
	options := haOptions(t, newCloud(haPeer(1)))
	agent, stop := start(t, options)
	nettest.Eventually(t, "it is active", shownAs(agent, 1, "active"))
	if err := agent.Drain(t.Context()); err == nil || !strings.Contains(err.Error(), "no peer") {
		t.Fatalf("a drain with no peer: %v", err)
	}
	stop()
	box.Sh(t, "kill %s; rm -r %s", daemonOf(1, "keepalived"), options.Store.Path("netagent", savedKind))
	nettest.Eventually(t, "keepalived ends", not(runs(1, "keepalived")))

	agent, _ = start(t, options)
	if shownAs(agent, 1, "drained")() {
		t.Fatal("the router is served nowhere")
	}
	nettest.Eventually(t, "keepalived runs again", runs(1, "keepalived"))
}

func TestKeepalivedStaysWhenNobodyCanTellWhetherItRuns(t *testing.T) {
	server := newCloud(haPeer(1))
	agent, _ := start(t, haOptions(t, server))
	nettest.Eventually(t, "it is active", shownAs(agent, 1, "active"))
	undisturbed := neverResigns(t, 1)

	// The owner of state_path cannot hide it.
	box.Sh(t, "rm /run/ha/%s.pid.keepalived", id(1))
	server.put(agent, haPeer(1))
	nettest.Eventually(t, "the pid file returns", succeeds(box, "test -s /run/ha/%s.pid.keepalived", id(1)))

	// Reading a process's memory at address zero fails with EIO.
	pidFile := "/run/netagent/ha/" + id(1) + "/keepalived.pid"
	box.Sh(t, "mount --bind /proc/1/mem %s", pidFile)
	server.put(agent, haPeer(1))
	nettest.Eventually(t, "the router is failing", inState(agent, inspect.Failing))
	box.Sh(t, "umount -l %s", pidFile)
	nettest.Eventually(t, "the router recovers", not(inState(agent, inspect.Failing)))
	undisturbed()
}

// A keepalived that is built with BFD, as Debian's is, takes this lock while it starts.
func TestKeepalivedStartsWhileAnotherHoldsTheDefaultPIDFile(t *testing.T) {
	options := haOptions(t, newCloud(haPeer(1)))
	held, err := os.Create("/run/bfd.pid")
	if err == nil {
		t.Cleanup(func() { _ = errors.Join(held.Close(), os.Remove(held.Name())) })
		err = unix.FcntlFlock(held.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_WRLCK})
	}
	if err != nil {
		t.Fatal(err)
	}
	start(t, options)
	nettest.Eventually(t, "keepalived runs", runs(1, "keepalived"))
}
