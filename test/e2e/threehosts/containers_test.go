//go:build e2e

package threehosts

import (
	"os"
	"strings"
	"testing"
	"time"

	"netagent/internal/containertest"
	"netagent/test/internal/kit"
)

// keepalivedsOf lists the main processes that the wrapper has started.
func keepalivedsOf(t *testing.T, host kit.Host) string {
	return host.Sh(t, "pgrep -P 1 -f '^/usr/sbin/keepalived -n' || [ $? = 1 ]")
}

// The first host's keepalived ends with its container. The second has Kolla's wrappers, whose keepalived goes on.
func TestAContainersStopHandsHARoutersOver(t *testing.T) {
	kit.BeyondStock(t)
	kit.Begin(t, kit.Netagent, kit.Native)
	plain, wrapped := networkHosts()[0], networkHosts()[1]
	wrappers := kit.Path(wrapped.Name, "wrappers")
	kit.Check(t, os.MkdirAll(wrappers, 0o755))
	kit.Check(t, os.WriteFile(wrappers+"/keepalived", []byte(containertest.Wrapper("/usr/sbin/keepalived -n -l -D")), 0o755))
	plainL3, _, _ := plain.Containers(t, containertest.Container{})
	wrappedL3, _, _ := wrapped.Containers(t, containertest.Container{HostPIDs: true, Environment: []string{
		"KOLLA_NEUTRON_WRAPPERS=true", "PATH=" + wrappers + ":" + containertest.Image + ":/usr/sbin:/usr/bin",
	}})
	t.Cleanup(func() {
		kit.Await(t, "the router is removed, with the keepalived of a container that has gone", func() error {
			return kit.Expect(len(plain.Namespaces(t))+len(wrapped.Namespaces(t))+len(keepalivedsOf(t, wrapped)), 0)
		})
	})

	router := kit.NewRouter(t, kit.RouterKind{HA: true})
	if active, _ := awaitPair(t, router); active.Name != plain.Name {
		wrappedL3.Await(t, "drain")
		wrappedL3.Await(t, "undrain")
		router.AwaitActive(t, plain)
		awaitPair(t, router)
	}
	before := keepalivedsOf(t, wrapped)

	kit.Check(t, kit.Expect(len(strings.Fields(before)), 1))

	resume := pauseL2WhenWired(t)
	pings := kit.Outside.Watch(t, router.Address)
	plainL3.Stop(t)
	kit.Check(t, kit.Expect(holders(t, router, router.Address), wrapped.Name))
	kit.Check(t, kit.Expect(len(plain.Programs(t, "qrouter-")), 0))
	wrappedL3.Stop(t)
	wrappedL3.Start(t)
	wrappedL3.Await(t, "status")
	kit.Check(t, kit.Expect(keepalivedsOf(t, wrapped), before))
	loss := pings.Loss(t)
	t.Logf("over the stop of both containers, traffic stopped for %s", loss.Outage)
	if loss.Outage >= time.Second {
		t.Errorf("a second or more was lost: %+v", loss)
	}
	resume()

	// The hand-over has left no drain behind.
	plainL3.Start(t)
	active, _ := awaitPair(t, router)
	kit.Check(t, kit.Expect(active.Name, wrapped.Name))
}
