package dhcp

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"netagent/internal/nettest"
	"netagent/internal/retry"
	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
)

func TestRepairsGoOnWhileFetchesHang(t *testing.T) {
	r := newRig(t, Native)
	r.settings.Workers = 1
	other := newNetwork("10.0.0.0/24")
	r.server.put(other)
	network, _, g := r.served()
	r.server.hang("fetch")
	r.Notify(neutron.SubnetsChanged{NetworkID: network.ID})
	r.Notify(neutron.SubnetsChanged{NetworkID: other.ID})
	nettest.Eventually(t, "every fetch worker hangs", func() bool { return r.server.count("fetch") == 2 })

	box.Sh(t, "ip netns delete %s", namespaceOf(network.ID))
	nettest.Eventually(t, "the namespace is repaired", func() bool { return r.Status().Repairs > 0 })
	g.boot("10.0.0.50")
	r.Notify(neutron.NetworkRemoved{ID: other.ID})
	nettest.Eventually(t, "a removed network goes", func() bool { return !exists(other.ID) })
}

func TestNetworksThatKeepTimingOutLeaveAWorker(t *testing.T) {
	r := newRig(t, Native)
	r.settings.Workers = 1
	r.start()
	bad := []neutron.Network{newNetwork("10.0.0.0/24"), newNetwork("10.0.0.0/24")}
	tried := map[neutron.ID]int{}
	r.server.edit(func() {
		r.server.before = func(ctx context.Context, _ string, ids []neutron.ID) (err error) {
			if len(ids) == 0 || ids[0] != bad[0].ID && ids[0] != bad[1].ID {
				return nil
			}
			var again bool
			r.server.edit(func() { again = tried[ids[0]] > 0; tried[ids[0]]++ })
			if again {
				<-ctx.Done()
			}
			return neutron.ErrTimeout
		}
	})
	for _, network := range bad {
		r.server.put(network)
		r.Notify(neutron.NetworkScheduled{ID: network.ID})
		nettest.Eventually(t, "the fault shows", func() bool { return r.state(network.ID) == inspect.Failing })
	}
	time.Sleep(2 * retry.Default().First) // Both are due for their retry.
	good := newNetwork("10.0.0.0/24")
	r.server.put(good)
	r.Notify(neutron.NetworkScheduled{ID: good.ID})
	nettest.Eventually(t, "a new network is served", func() bool { return r.state(good.ID) == inspect.OK })
	equal(t, "the sync's error", r.Status().Sync.Error, "")
}

func TestGuestsAreServedFromADiskThatTakesNoWrites(t *testing.T) {
	for fault, script := range map[string]string{"read-only": "mount -o remount,bind,ro %s", "full": "cat /dev/zero >%s/filler || true"} {
		t.Run(fault, func(t *testing.T) {
			bothBackends(t, func(t *testing.T, r *rig) {
				path := r.statePath
				box.Sh(t, "mount -t tmpfs -o size=1m,mode=755 tmpfs %s", path)
				network, _, g := r.served()
				r.stop()
				pid := r.dnsmasqPID(network.ID)
				if fault == "read-only" {
					// Only this mount, since dnsmasq holds a file open for writing.
					box.Sh(t, "mount --bind %[1]s %[1]s", path)
					t.Cleanup(func() { box.Sh(t, "mount -o remount,bind,rw %s", path) })
				}
				box.Sh(t, script, path)

				added := newPort(network, "10.0.0.51")
				r.server.put(network, added)
				r.start()
				equal(t, "dnsmasq's pid", r.dnsmasqPID(network.ID), pid)
				g.boot("10.0.0.50")
				if r.settings.Driver == Native {
					newGuest(t, added).boot("10.0.0.51")
					fresh := newNetwork("10.0.0.0/24")
					p := newPort(fresh, "10.0.0.52")
					r.server.put(fresh, p)
					r.Notify(neutron.NetworkScheduled{ID: fresh.ID})
					newGuest(t, p).boot("10.0.0.52")
					return
				}
				equal(t, "the state", r.state(network.ID), inspect.Failing)
				equal(t, "the reports of a port that dnsmasq lacks", r.server.timesReported(added.ID), 0)
				if fault == "full" {
					check(t, syscall.Kill(pid, syscall.SIGKILL))
					g.boot("10.0.0.50")
				}
			})
		})
	}
}

func TestExplainAndDiffShowAHungDnsmasq(t *testing.T) {
	r := newRig(t, Dnsmasq)
	network, p, _ := r.served()
	pid := r.dnsmasqPID(network.ID)
	check(t, syscall.Kill(pid, syscall.SIGSTOP))
	defer func() { _ = syscall.Kill(pid, syscall.SIGCONT) }()
	wantFinding(t, r.Explain(t.Context(), inspect.Subject{MAC: p.MAC}), false, "does not answer")
	equal(t, "the differences tell", strings.Contains(fmt.Sprint(r.Diff(t.Context())), "does not answer"), true)
}

func TestExitSavesFirstAndFinishesARestart(t *testing.T) {
	r := newRig(t, Dnsmasq)
	network, _, g := r.served()
	pid := r.dnsmasqPID(network.ID)
	check(t, syscall.Kill(pid, syscall.SIGSTOP))
	network.MTU = 1400
	r.server.put(network)
	r.Notify(neutron.SubnetsChanged{NetworkID: network.ID})
	nettest.Eventually(t, "the restart has begun", func() bool {
		_, err := box.Try("grep -E '^ShdPnd:.*4...$' /proc/%d/status", pid)
		return err == nil
	})
	last := newPort(network, "10.0.0.51")
	r.Notify(neutron.PortChanged{Port: last})
	stopped := make(chan struct{})
	go func() { r.stop(); close(stopped) }()
	nettest.Eventually(t, "the last port is saved", func() bool {
		text, _ := os.ReadFile(filepath.Join(r.statePath, "netagent", savedNetworks, string(network.ID)+".json"))
		return strings.Contains(string(text), string(last.ID))
	})
	_ = syscall.Kill(pid, syscall.SIGCONT)
	<-stopped
	equal(t, "the MTU from the new dnsmasq", g.boot("10.0.0.50")["mtu"], "1400")
}

func TestStateSavedUnderAnotherHostNameIsServedAndLeftAlone(t *testing.T) {
	bothBackends(t, func(t *testing.T, r *rig) {
		network, p, g := r.served()
		r.release()
		const snapshot = "ip -n %s -o address; ls -i %s; true"
		pid := r.dnsmasqPID(network.ID)
		before := box.Sh(t, snapshot, namespaceOf(network.ID), r.folder(network.ID))
		r.server.edit(func() { clear(r.server.calls) })
		r.hostName = "node7"
		r.startAlone()
		g.boot("10.0.0.50")
		equal(t, "the guest's name", g.lookUp("10.0.0.2", "host-10-0-0-50.example.test"), "10.0.0.50")
		nettest.Eventually(t, "metadata answers", func() bool { return g.instanceID() == p.DeviceID })
		r.stop()
		equal(t, "dnsmasq's pid", r.dnsmasqPID(network.ID), pid)
		equal(t, "the host", strings.ReplaceAll(box.Sh(t, snapshot, namespaceOf(network.ID), r.folder(network.ID)), " tentative", ""),
			strings.ReplaceAll(before, " tentative", ""))
		equal(t, "the calls", len(r.server.calls), 0)
	})
}
