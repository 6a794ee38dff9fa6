package l3

import (
	"errors"
	"fmt"
	"net/netip"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"netagent/internal/nettest"
	"netagent/internal/queue"
	"netagent/pkg/inspect"
	"netagent/pkg/l3/dvr"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/neutron"
)

func idle(agent *Agent) func() bool { return func() bool { return agent.Status().QueueDepth == 0 } }

func TestALateAnswerRevivesNothing(t *testing.T) {
	server := newCloud(plainRouter(1))
	agent, _ := start(t, newOptions(t, server))

	asked, release := make(chan struct{}), make(chan struct{})
	server.change(func() { server.intercept = func([]neutron.ID) error { close(asked); <-release; return nil } })
	agent.Notify(neutron.ResyncNeeded{})
	<-asked
	server.change(func() { server.intercept = nil; delete(server.routers, id(1)) })
	agent.Notify(neutron.RouterRemoved{ID: id(1)})
	nettest.Eventually(t, "the router goes while the sync hangs", not(exists(plan.RouterNamespace(id(1)))))

	close(release)
	nettest.Eventually(t, "the late answer is dealt with", idle(agent))
	if exists(plan.RouterNamespace(id(1)))() || len(agent.routers.all()) != 0 {
		t.Errorf("the router is back: %+v", agent.Status())
	}
}

func TestAStaleRemovalRemovesNothing(t *testing.T) {
	options := newOptions(t, newCloud(plainRouter(1)))
	options.Mode = Legacy
	agent, _ := start(t, options)
	before, _ := namespace.FindDevice(plan.RouterNamespace(id(1)), "lo")
	agent.Notify(neutron.RouterRemoved{ID: id(1)})
	nettest.Eventually(t, "the notice is dealt with", idle(agent))
	if after, err := namespace.FindDevice(plan.RouterNamespace(id(1)), "lo"); err != nil || after != before {
		t.Errorf("the namespace was removed: %v", err)
	}
}

// The server goes on returning a router that has a DHCP port on a host of distributed routers.
func TestAnUnscheduledRouterGoesThoughTheServerStillReturnsIt(t *testing.T) {
	server := newCloud(plainRouter(1))
	agent, _ := start(t, newOptions(t, server))
	agent.Notify(neutron.RouterRemoved{ID: id(1)})
	agent.Notify(neutron.RouterObjectChanged{RouterID: id(1), ID: id(601)})
	nettest.Eventually(t, "the notices are dealt with", idle(agent))
	if exists(plan.RouterNamespace(id(1)))() {
		t.Fatal("the router has stayed")
	}
	agent.Notify(neutron.RoutersChanged{IDs: []neutron.ID{id(1)}})
	nettest.Eventually(t, "the router is scheduled here again", exists(plan.RouterNamespace(id(1))))
}

func TestOnlyACompleteAnswerSweeps(t *testing.T) {
	server := newCloud(plainRouter(1), plainRouter(2), plainRouter(3))
	options := newOptions(t, server)
	options.Mode = Legacy
	_, stop := start(t, options)
	stop()
	foreign := nettest.NewPlace(t)

	var failures atomic.Int32
	delete(server.routers, id(2))
	server.invalid[id(3)] = errors.New("nonsense")
	server.intercept = func([]neutron.ID) error { failures.Add(1); return neutron.ErrTimeout }
	agent, _ := startAlone(t, options)
	agent.Notify(neutron.ResyncNeeded{})
	nettest.Eventually(t, "the fetch is retried", func() bool { return failures.Load() > 2 })
	if !exists(plan.RouterNamespace(id(2)))() || agent.Status().Sync.Error == "" {
		t.Fatalf("silence removed a router, or is not shown: %+v", agent.Status())
	}

	server.change(func() { server.intercept = nil })
	nettest.Eventually(t, "the sync ends", func() bool { return agent.Status().Sync.Ready })
	for n, want := range map[int]bool{1: true, 2: false, 3: true} {
		if got := exists(plan.RouterNamespace(id(n)))(); got != want {
			t.Errorf("router %d exists: %v", n, got)
		}
	}
	foreign.Sh(t, "true")
}

func TestChunksShrinkOnATimeoutAndSplitOnAnError(t *testing.T) {
	server := newCloud()
	for n := 1; n <= 12; n++ {
		server.routers[id(n)] = neutron.Router{ID: id(n)}
	}
	server.intercept = func(ids []neutron.ID) error {
		if len(ids) > 3 {
			return neutron.ErrTimeout
		} else if slices.Contains(ids, id(5)) {
			return fmt.Errorf("KeyError: %w", neutron.ErrRefused)
		}
		return nil
	}
	agent, _ := start(t, newOptions(t, server))
	resources := agent.Status().Resources
	for _, resource := range resources {
		if failing := resource.State == inspect.Failing; failing != (resource.ID == id(5)) {
			t.Errorf("%+v", resource)
		}
	}
	if len(resources) != 12 {
		t.Errorf("%d routers", len(resources))
	}
	server.change(func() { server.intercept = nil })
	nettest.Eventually(t, "the failed router is retried", exists(plan.RouterNamespace(id(5))))
}

func TestARouterThatCannotBeFetchedIsNoOutage(t *testing.T) {
	for name, fault := range map[string]func() error{
		"not found":  func() error { return neutron.ErrNotFound },
		"bad answer": func() error { return errors.New("bad answer to sync_routers") },
		"too slow":   func() error { return neutron.ErrTimeout },
		"panic":      func() error { panic("a bug") },
		"QoS policy": nil,
	} {
		t.Run(name, func(t *testing.T) {
			server := newCloud(neutron.Router{ID: id(1)}, neutron.Router{ID: id(2)}, neutron.Router{ID: id(3)})
			if fault == nil {
				server.unreadable = id(9)
				server.routers[id(2)] = neutron.Router{ID: id(2), GatewayPort: plainRouter(2).GatewayPort, GatewayQoSPolicyID: id(9)}
			} else {
				server.intercept = func(ids []neutron.ID) error {
					if slices.Contains(ids, id(2)) {
						return fault()
					}
					return nil
				}
			}
			agent, _ := start(t, newOptions(t, server))
			status := agent.Status()
			for _, resource := range status.Resources {
				if failing := resource.State == inspect.Failing; failing != (resource.ID == id(2)) {
					t.Errorf("%+v", resource)
				}
			}
			if status.Sync.Error != "" || len(status.Resources) != 3 {
				t.Errorf("%+v", status)
			}
			server.change(func() { server.intercept, server.unreadable = nil, "" })
			nettest.Eventually(t, "the failed router is retried", exists(plan.RouterNamespace(id(2))))
		})
	}
}

func TestABrokenFloatingIPHarmsNoOther(t *testing.T) {
	router := plainRouter(1)
	broken := floating(11, "10.0.0.11")
	broken.FixedAddress = ip("2001:db8:1::11")
	loose := floating(12, "10.0.0.12")
	loose.FixedAddress = netip.Addr{}
	router.FloatingIPs = []neutron.FloatingIP{broken, loose, floating(10, "10.0.0.10")}
	server := newCloud(router)
	start(t, newOptions(t, server))
	newGuest(t, innerNetwork, "10.0.0.10/24")
	nettest.Eventually(t, "the good one answers", pings(newGuest(t, outerNetwork, "203.0.113.7/24"), "203.0.113.10"))
	nettest.Eventually(t, "each is reported", func() bool {
		return locked(server, func() bool {
			return server.statuses[id(510)] == neutron.FloatingIPActive && server.statuses[broken.ID] == neutron.FloatingIPError &&
				server.statuses[loose.ID] == neutron.FloatingIPError
		})
	})
}

func TestDamageIsShownRepairedAndCounted(t *testing.T) {
	router := plainRouter(1)
	router.FloatingIPs = []neutron.FloatingIP{floating(10, "10.0.0.10")}
	server := newCloud(router)
	agent, _ := start(t, newOptions(t, server))
	newGuest(t, innerNetwork, "10.0.0.10/24")
	outside, namespace := newGuest(t, outerNetwork, "203.0.113.7/24"), plan.RouterNamespace(id(1))
	server.change(func() { server.intercept = func([]neutron.ID) error { return neutron.ErrTimeout } })

	for _, damage := range []string{"ip -n %s address flush scope global", "ip -n %s route del default", "ip netns delete %s"} {
		before := agent.Status().Repairs
		release := agent.node.loop.Hold(id(1))
		box.Sh(t, damage, namespace)
		differences := agent.Diff(t.Context())
		release()
		if len(differences) == 0 {
			t.Errorf("diff does not show: %s", damage)
		}
		nettest.Eventually(t, "a repair of: "+damage, func() bool { return agent.Status().Repairs > before && len(agent.Diff(t.Context())) == 0 })
		nettest.Eventually(t, "the floating IP answers", pings(outside, "203.0.113.10"))
	}
}

func TestAddressesAreAnnouncedAgainAndAgain(t *testing.T) {
	options := newOptions(t, newCloud(plainRouter(1)))
	_, stop := start(t, options)
	stop()
	// A host of its own has none of the first announcements left to repeat.
	options.Host, options.AnnounceInterval = newOptions(t, newCloud()).Host, 300*time.Millisecond
	start(t, options)
	for network, address := range map[int]string{innerNetwork: "10.0.0.1", outerNetwork: "203.0.113.101"} {
		// More than a new address's own announcements would give.
		box.Sh(t, "timeout 50 tcpdump -n -c 20 -i %s 'arp src host %[2]s and arp dst host %[2]s'", id(network).Device("brq"), address)
	}
}

func TestARepairDoesNotHideThatARouterCannotBeFetched(t *testing.T) {
	server := newCloud(plainRouter(1))
	agent, _ := start(t, newOptions(t, server))
	shown := func() inspect.Resource { return agent.Status().Resources[0] }

	// The retry hangs, so that only the first failure can show.
	var asked atomic.Int32
	retried := make(chan struct{})
	release := sync.OnceFunc(func() { close(retried) })
	defer release()
	server.change(func() {
		server.intercept = func([]neutron.ID) error {
			if asked.Add(1) == 1 {
				return neutron.ErrNotFound
			}
			<-retried
			return nil
		}
	})
	agent.Notify(neutron.RoutersChanged{IDs: []neutron.ID{id(1)}})
	nettest.Eventually(t, "the router fails", func() bool { return shown().State == inspect.Failing })

	before := agent.Status().Repairs
	box.Sh(t, "ip -n %s route del default", plan.RouterNamespace(id(1)))
	nettest.Eventually(t, "the repair", func() bool { return agent.Status().Repairs > before })
	if after := shown(); after.State != inspect.Failing {
		t.Errorf("after the repair: %+v", after)
	}
	release()
	nettest.Eventually(t, "the router recovers", func() bool { return shown().State == inspect.OK })
}

func TestStatusNamesWhatAWorkerIsStuckOn(t *testing.T) {
	options := stockOptions(t, newCloud(), thisHost)
	synctest.Test(t, func(t *testing.T) {
		agent := New(options)
		release := agent.node.loop.Hold(id(2))
		defer release()
		fips := agent.node.dvr
		fips.Routers = func() []*dvr.Router {
			<-t.Context().Done()
			runtime.Goexit() // there is no Host to go on with
			return nil
		}
		go fips.Run(t.Context())
		fips.Adopt([]neutron.ID{id(1)})
		fips.Sweep()
		time.Sleep(queue.Deadline)
		early := agent.Status().Stuck
		time.Sleep(time.Second)
		if late := agent.Status().Stuck; len(early) > 0 || !slices.Equal(late, []neutron.ID{id(1), id(2)}) {
			t.Errorf("stuck at the deadline: %v; after it: %v", early, late)
		}
	})
}
