package l3

import (
	"os"
	"strings"
	"testing"

	"netagent/internal/nettest"
	"netagent/pkg/inspect"
	"netagent/pkg/l3/plan"
	"netagent/pkg/neutron"
)

const advertised = "rdisc6 -1 -r1 -w300 eth0 | grep -q 2001:db8:1::/64"

func placeSample(t *testing.T, options hostOptions, name string, routers ...neutron.ID) {
	t.Helper()
	sample, err := os.ReadFile("testdata/" + name)
	if err != nil {
		t.Fatal(err)
	}
	text := strings.ReplaceAll(string(sample), "THIS-BOOT", box.Sh(t, "cat /proc/sys/kernel/random/boot_id"))
	for _, router := range routers {
		if err := os.WriteFile(options.Store.Path("netagent", savedKind, string(router)+".json"), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
}

// The sample is what format 1 wrote, and must open in every release.
func TestTheSampleOfSavedStateServesAndNeverBuilds(t *testing.T) {
	options := newOptions(t, newCloud(plainRouter(1)))
	_, stop := start(t, options)
	machine := newGuest(t, innerNetwork, "10.0.0.10/24")
	nettest.Eventually(t, "an advert", succeeds(machine, advertised))
	stop()
	options.release(t)
	machine.Sh(t, "ip -6 route show default | grep -q 'proto ra'")

	placeSample(t, options, "saved-router-v1.json", id(1), id(2))
	agent, _ := startAlone(t, options)
	nettest.Eventually(t, "an advert, with no word from the server", succeeds(machine, advertised))
	if state := agent.Status().Resources[0].State; state != inspect.Saved || exists(plan.RouterNamespace(id(2)))() {
		t.Errorf("the router is %s, or saved state has built another", state)
	}
}

func TestTheSampleOfAnHARouterIsServedAndNotHandedOver(t *testing.T) {
	options := haOptions(t, newCloud(haPeer(1)))
	agent, stop := start(t, options)
	machine := newGuest(t, innerNetwork, "10.0.0.10/24")
	nettest.Eventually(t, "it is active", shownAs(agent, 1, "active"))
	stop()
	options.release(t)

	placeSample(t, options, "saved-ha-router-v1.json", id(1))
	agent, _ = startAlone(t, options)
	nettest.Eventually(t, "an advert, with no word from the server", succeeds(machine, advertised))
	if err := agent.Drain(t.Context()); err == nil || !strings.Contains(err.Error(), "not confirmed") {
		t.Errorf("the drain: %v", err)
	}
}

func TestSavedStateGoesWithItsRouter(t *testing.T) {
	server := newCloud(plainRouter(1))
	options := newOptions(t, server)
	agent, _ := start(t, options)
	saved := succeeds(box, "test -e %s.json", options.Store.Path("netagent", savedKind, string(id(1))))
	nettest.Eventually(t, "the file is written", saved)
	server.change(func() { clear(server.routers) })
	agent.Notify(neutron.RouterRemoved{ID: id(1)})
	nettest.Eventually(t, "the file is deleted", not(saved))
}

func TestAnInterfaceThatGoesWithdrawsItsRoute(t *testing.T) {
	router := plainRouter(1)
	server := newCloud(router)
	agent, _ := start(t, newOptions(t, server))
	machine := newGuest(t, innerNetwork, "10.0.0.10/24")
	routed := succeeds(machine, "ip -6 route show default | grep -q 'proto ra'")
	nettest.Eventually(t, "an advert", succeeds(machine, advertised))
	nettest.Eventually(t, "a default route", routed)
	router.Interfaces = nil
	server.put(agent, router)
	nettest.Eventually(t, "the default route is withdrawn", not(routed))
}
