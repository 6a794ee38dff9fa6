package dhcp

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"netagent/internal/nettest"
	"netagent/pkg/dhcp/dnsmasq"
	"netagent/pkg/dhcp/store"
	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
)

// served starts an agent on one network with one guest.
func (r *rig) served() (neutron.Network, neutron.Port, vm) {
	network := newNetwork("10.0.0.0/24")
	p := newPort(network, "10.0.0.50")
	r.server.put(network, p)
	r.start()
	r.settle()
	return network, p, newGuest(r.t, p)
}

func TestDeviceIDIsTheServers(t *testing.T) {
	equal(t, "the device id", deviceID("net1.example.org", "n"), "dhcp04771cbe-437e-5f2c-860d-465c2ee070fb-n")
}

func TestNetworkFromBirthToDeath(t *testing.T) {
	bothBackends(t, func(t *testing.T, r *rig) {
		r.start()
		network := newNetwork("10.0.0.0/24")
		p := newPort(network, "10.0.0.50")
		r.server.put(network, p)
		r.Notify(neutron.NetworkScheduled{ID: network.ID})
		r.settle()
		equal(t, "the reports", r.server.timesReported(p.ID), 1)
		equal(t, "the load", r.Load(), store.Load{Networks: 1, Subnets: 1, Ports: 2})

		g := newGuest(t, p)
		lease := g.boot("10.0.0.50")
		for field, want := range map[string]string{
			"router": "10.0.0.1", "dns": "10.0.0.2", "mtu": "1450", "domain": "example.test", "hostname": "host-10-0-0-50",
			"staticroutes": "169.254.169.254/32 10.0.0.2 0.0.0.0/0 10.0.0.1",
		} {
			equal(t, field, lease[field], want)
		}
		equal(t, "the guest's name", g.lookUp("10.0.0.2", "host-10-0-0-50.example.test"), "10.0.0.50")
		if r.settings.Driver == Native {
			g.Sh(t, "dig +time=2 +tries=5 @10.0.0.2 host-10-0-0-50.example.test AAAA | grep 'status: NOERROR'")
		}
		equal(t, "the instance id", g.instanceID(), p.DeviceID)
		inside := nettest.Place(namespaceOf(network.ID))
		inside.Sh(t, "ip route | grep 'default via 10.0.0.1'; iptables-save -t mangle | grep 'neutron-dhcp-age-POSTROUTING.*68.*checksum-fill'")
		equal(t, "the differences", fmt.Sprint(r.Diff(t.Context())), "[]")

		router := newPort(network, "10.0.0.1")
		router.DeviceOwner = neutron.OwnerRouterInterface
		r.putPort(router)
		r.settle()
		equal(t, "the routes with a router", g.ask(30)["staticroutes"], "169.254.169.254/32 10.0.0.1 0.0.0.0/0 10.0.0.1")
		equal(t, "the instance id with a router", g.instanceID(), "")
		r.removePort(router)
		r.settle()
		equal(t, "the instance id without", g.instanceID(), p.DeviceID)
		equal(t, "the fetches", r.server.count("fetch"), 1)

		network.Subnets = append(network.Subnets, newSubnet("10.0.1.0/24"))
		network.MTU = 1400
		r.change(network)
		p.FixedIPs = newPort(network, "10.0.1.60").FixedIPs
		r.putPort(p)
		lease = g.boot("10.0.1.60")
		equal(t, "the new subnet's lease", lease["serverid"]+" "+lease["mtu"], "10.0.1.2 1400")

		r.server.edit(func() { r.server.elsewhere[network.ID] = true })
		r.Notify(neutron.NetworkRemoved{ID: network.ID})
		r.Notify(neutron.SubnetsChanged{NetworkID: network.ID})
		r.Notify(neutron.PortChanged{Port: p})
		r.settle()
		r.stop()
		equal(t, "the namespace's presence", exists(network.ID), false)
		equal(t, "the DHCP ports", len(r.server.dhcpPorts(network.ID)), 0)
		equal(t, "the networks in the status", len(r.Status().Resources), 0)
		equal(t, "the networks in memory", len(r.networks)+len(r.store.IDs()), 0)
		equal(t, "what is left", box.Sh(t, "find %s -name '*%s*'; grep -ls %s /proc/*/cmdline || true",
			r.statePath, network.ID, "pid-file=.*"+network.ID[:35]+"[0]/"), "")
	})
}

func TestAddressIsReusedAtOnce(t *testing.T) {
	bothBackends(t, func(t *testing.T, r *rig) {
		network, first, g := r.served()
		g.boot("10.0.0.50")
		g.Sh(t, "ip address flush dev eth0")
		r.removePort(first)
		second := newPort(network, "10.0.0.50")
		r.putPort(second)
		newGuest(t, second).boot("10.0.0.50")
		equal(t, "the lease of the deleted port", g.ask(1)["ip"], "")
	})
}

func TestLostRemovalIsNoticed(t *testing.T) {
	r := newRig(t, Dnsmasq)
	network, first, _ := r.served()
	r.server.edit(func() { delete(r.server.ports, first.ID) })
	second := newPort(network, "10.0.0.50")
	r.putPort(second)
	equal(t, "the ports", r.Load().Ports, 2)
	newGuest(t, second).boot("10.0.0.50")
}

func TestPortIsAnsweredWhenNotifyReturns(t *testing.T) {
	r := newRig(t, Native)
	network, _, _ := r.served()
	// Every call now hangs.
	r.server.edit(func() {
		r.server.before = func(ctx context.Context, _ string, _ []neutron.ID) error { <-ctx.Done(); return ctx.Err() }
	})
	r.Notify(neutron.SubnetsChanged{NetworkID: network.ID})
	p := newPort(network, "10.0.0.51")
	r.Notify(neutron.PortChanged{Port: p})
	newGuest(t, p).boot("10.0.0.51")
}

func TestPortIsReportedOnlyAfterDnsmasqHasReadIt(t *testing.T) {
	r := newRig(t, Dnsmasq)
	network, _, _ := r.served()
	pid := r.dnsmasqPID(network.ID)
	check(t, syscall.Kill(pid, syscall.SIGSTOP))
	nettest.Eventually(t, "dnsmasq stops", func() bool { return strings.Contains(box.Sh(t, "cat /proc/%d/status", pid), "(stopped)") })
	p := newPort(network, "10.0.0.51")
	r.Notify(neutron.PortChanged{Port: p})
	nettest.Eventually(t, "the signal waits", func() bool {
		_, err := box.Try("grep -E '^ShdPnd:.*1$' /proc/%d/status", pid)
		return err == nil
	})
	g := newGuest(t, p)
	equal(t, "the reports while dnsmasq is stopped", r.server.timesReported(p.ID), 0)
	check(t, syscall.Kill(pid, syscall.SIGCONT))
	nettest.Eventually(t, "the port is reported", func() bool { return r.server.timesReported(p.ID) == 1 })
	g.boot("10.0.0.51")
}

func TestActivePortsWaitForTheRoutersSync(t *testing.T) {
	r := newRig(t, Native)
	r.routersSynced = make(chan struct{})
	network := newNetwork("10.0.0.0/24")
	active, down := newPort(network, "10.0.0.50"), newPort(network, "10.0.0.51")
	active.Status, active.BindingHost, down.Status, down.BindingHost = neutron.PortActive, testHost, "DOWN", testHost
	r.server.put(network, active, down)
	r.start()
	nettest.Eventually(t, "the waiting port is reported", func() bool { return r.server.timesReported(down.ID) == 1 })
	r.putPort(newPort(network, "10.0.0.52"))
	equal(t, "the active port's reports", r.server.timesReported(active.ID), 0)
	close(r.routersSynced)
	nettest.Eventually(t, "the active port is reported", func() bool { return r.server.timesReported(active.ID) == 1 })
}

func TestNewPortsPassSleepingCalls(t *testing.T) {
	for name, scheduledLater := range map[string]bool{"found by a sync": false, "scheduled later": true} {
		t.Run(name, func(t *testing.T) {
			bothBackends(t, func(_ *testing.T, r *rig) { r.passSleepingCalls(scheduledLater) })
		})
	}
}

func (r *rig) passSleepingCalls(scheduledLater bool) {
	if scheduledLater {
		r.start()
	}
	network := newNetwork("10.0.0.0/23")
	slow := map[neutron.ID]bool{}
	var late []neutron.Port
	for i := range 240 {
		p := newPort(network, fmt.Sprintf("10.0.1.%d", i))
		slow[p.ID] = true
		if i%2 == 0 {
			p.BindingHost = ""
		}
		if i < 230 {
			r.server.put(network, p)
		} else if p.BindingHost == "" {
			late = append(late, p)
		}
	}
	r.server.edit(func() {
		r.server.before = func(ctx context.Context, call string, ids []neutron.ID) error {
			if call == "report" && slices.ContainsFunc(ids, func(id neutron.ID) bool { return slow[id] }) {
				<-ctx.Done()
			}
			return ctx.Err()
		}
	})
	if scheduledLater {
		r.Notify(neutron.NetworkScheduled{ID: network.ID})
		nettest.Eventually(r.t, "the network is served", func() bool { return r.state(network.ID) == inspect.OK })
		// These calls never end, and would take the one worker that the old ports leave.
		late = nil
	} else {
		r.start()
	}
	for _, p := range late {
		r.Notify(neutron.PortChanged{Port: p})
	}
	unbound := newPort(network, "10.0.0.61")
	unbound.BindingHost = ""
	r.putPort(newPort(network, "10.0.0.60"))
	r.putPort(unbound)
}

func TestDHCPPortIsFoundClaimedOrCreated(t *testing.T) {
	dhcpPort := func(network neutron.Network, address, deviceID string) neutron.Port {
		p := newPort(network, address)
		p.DeviceOwner, p.DeviceID, p.BindingHost = neutron.OwnerDHCP, deviceID, testHost
		return p
	}
	r := newRig(t, Native)
	found, claimed, timedOut, doubled := newNetwork("10.0.0.0/24"), newNetwork("10.0.0.0/24"), newNetwork("10.0.0.0/24"), newNetwork("10.0.0.0/24")
	r.server.put(found, dhcpPort(found, "10.0.0.7", deviceID(testHost, found.ID)))
	r.server.put(claimed, dhcpPort(claimed, "10.0.0.8", neutron.ReservedDHCPPort))
	r.server.put(timedOut)
	r.server.put(doubled,
		dhcpPort(doubled, "10.0.0.9", deviceID(testHost, doubled.ID)), dhcpPort(doubled, "10.0.0.10", deviceID(testHost, doubled.ID)))
	r.server.after = func(_ context.Context, call string, _ []neutron.ID) error {
		if call == "create" {
			return neutron.ErrTimeout
		}
		return nil
	}
	r.start()
	r.settle()
	for id, want := range map[neutron.ID]string{found.ID: "10.0.0.7", claimed.ID: "10.0.0.8", timedOut.ID: "10.0.0.2", doubled.ID: "10.0.0.9"} {
		ports := r.server.dhcpPorts(id)
		equal(t, "the DHCP ports", len(ports), 1)
		equal(t, "the device id", ports[0].DeviceID, deviceID(testHost, id))
		nettest.Place(namespaceOf(id)).Sh(t, "ip address show dev %s | grep ' %s/24 '", ports[0].ID.Device("ns-"), want)
	}
	equal(t, "the creates", r.server.count("create"), 1)

	r.server.edit(func() { r.server.after = nil })
	r.removePort(r.server.dhcpPorts(found.ID)[0])
	nettest.Eventually(t, "a deleted DHCP port is replaced", func() bool { return len(r.server.dhcpPorts(found.ID)) == 1 })
}

func TestRoutedSegments(t *testing.T) {
	bothBackends(t, func(t *testing.T, r *rig) {
		network := newNetwork("10.0.0.0/24")
		network.NonLocalSubnets = []neutron.Subnet{newSubnet("10.0.9.0/24")}
		network.Segments = []neutron.Segment{{ID: newID(), SegmentationID: 100}, {ID: newID(), SegmentationID: 200}, {ID: newID()}}
		network.Subnets[0].SegmentID, network.NonLocalSubnets[0].SegmentID = network.Segments[0].ID, network.Segments[2].ID
		p, far := newPort(network, "10.0.0.50"), newPort(network, "10.0.9.50")
		r.server.put(network, p, far)
		r.start()
		r.settle()
		equal(t, "the far port's reports", r.server.timesReported(far.ID), 1)
		first := r.server.dhcpPorts(network.ID)[0]
		equal(t, "the addresses of the DHCP port", len(first.FixedIPs), 1)
		equal(t, "the routes", newGuest(t, p).boot("10.0.0.50")["staticroutes"], "169.254.169.254/32 10.0.0.2 0.0.0.0/0 10.0.0.1")

		network.Subnets = append(network.Subnets, newSubnet("10.0.1.0/24"))
		network.Subnets[1].SegmentID = network.Segments[1].ID
		r.change(network)
		var deviceIDs []string
		for _, own := range r.server.dhcpPorts(network.ID) {
			deviceIDs = append(deviceIDs, strings.TrimPrefix(own.DeviceID, first.DeviceID)+" "+own.FixedIPs[0].Address.String())
		}
		slices.Sort(deviceIDs)
		equal(t, "the DHCP ports", strings.Join(deviceIDs, ","), " 10.0.0.2,-200 10.0.1.2")
		second := newPort(network, "10.0.1.50")
		r.putPort(second)
		g := newGuest(t, second)
		equal(t, "the routes", g.boot("10.0.1.50")["staticroutes"], "169.254.169.254/32 10.0.1.2 0.0.0.0/0 10.0.1.1")
		equal(t, "the instance id", g.instanceID(), second.DeviceID)
		box.Sh(t, "test -s %s/dhcp/200/%s/interface", r.statePath, network.ID)

		r.Notify(neutron.NetworkRemoved{ID: network.ID})
		r.settle()
		equal(t, "the DHCP ports after a move", len(r.server.dhcpPorts(network.ID)), 0)
	})
}

func TestPortOfATimedOutCreateIsReleasedAfterAMove(t *testing.T) {
	r := newRig(t, Native)
	network := newNetwork("10.0.0.0/24")
	r.server.after = func(_ context.Context, call string, _ []neutron.ID) error {
		if call != "create" {
			return nil
		}
		r.Notify(neutron.NetworkRemoved{ID: network.ID})
		return neutron.ErrTimeout
	}
	r.start()
	r.server.put(network)
	r.Notify(neutron.NetworkScheduled{ID: network.ID})
	r.settle()
	equal(t, "the creates", r.server.count("create"), 1)
	equal(t, "the DHCP ports", len(r.server.dhcpPorts(network.ID)), 0)
}

func TestDHCPOffAndNetworkDown(t *testing.T) {
	r := newRig(t, Native)
	network, p, g := r.served()
	network.Subnets[0].EnableDHCP = false
	r.change(network)
	equal(t, "the namespace's presence", exists(network.ID), false)
	equal(t, "the DHCP ports", len(r.server.dhcpPorts(network.ID)), 0)
	wantFinding(t, r.Explain(t.Context(), inspect.Subject{MAC: p.MAC}), false, "DHCP off")

	// A new agent knows the network from its sync, so one fetch is all that turning DHCP on takes.
	r.start()
	syncs := r.server.count("sync")
	network.Subnets[0].EnableDHCP = true
	r.change(network)
	equal(t, "the DHCP ports with DHCP on again", len(r.server.dhcpPorts(network.ID)), 1)
	equal(t, "the syncs", r.server.count("sync"), syncs)

	// A network that is down is in no sync's answer, so the agent forgets that it is scheduled here.
	network.AdminStateUp = false
	r.change(network)
	r.resync()
	network.AdminStateUp = true
	r.server.put(network)
	r.Notify(neutron.NetworkChanged{ID: network.ID, AdminStateUp: true})
	g.boot("10.0.0.50")
}

func TestOnlyACompleteAnswerSweeps(t *testing.T) {
	r := newRig(t, Native)
	invalid, _, g := r.served()
	orphan, newcomer := newID(), newID()
	box.Sh(t, "ip netns add %s; ip netns add qdhcp-other", namespaceOf(orphan))
	defer box.Sh(t, "ip netns delete qdhcp-other")

	var down atomic.Bool
	down.Store(true)
	r.server.edit(func() {
		r.server.invalid[invalid.ID] = errors.New("nonsense in it")
		r.server.before = func(_ context.Context, call string, _ []neutron.ID) error {
			if call == "sync" && down.Load() {
				return neutron.ErrTimeout
			} else if call == "sync" {
				_, _ = box.Try("ip netns add %s", namespaceOf(newcomer))
			}
			return nil
		}
	})
	r.startAlone()
	syncs := r.server.count("sync")
	r.Notify(neutron.ResyncNeeded{})
	nettest.Eventually(t, "the sync is retried", func() bool { return r.server.count("sync") > syncs+2 })
	equal(t, "the orphan's presence during the outage", exists(orphan), true)
	equal(t, "the log's lines on the outage", strings.Count(r.log.String(), "nothing is removed"), 1)

	down.Store(false)
	nettest.Eventually(t, "the sync ends", func() bool { return r.Status().Sync.Ready })
	equal(t, "the orphan's presence", exists(orphan), false)
	equal(t, "the presence of what came during the fetch", exists(newcomer), true)
	equal(t, "the invalid network's state", r.state(invalid.ID), inspect.Failing)
	g.boot("10.0.0.50")

	r.server.edit(func() { clear(r.server.invalid) })
	nettest.Eventually(t, "the network recovers", func() bool { return r.state(invalid.ID) == inspect.OK })
}

func TestPanicStaysWithItsNetwork(t *testing.T) {
	r := newRig(t, Native)
	bad, good := newNetwork("10.0.0.0/24"), newNetwork("10.0.0.0/24")
	r.server.put(bad)
	r.server.put(good)
	r.server.before = func(_ context.Context, call string, ids []neutron.ID) error {
		if call == "create" && ids[0] == bad.ID {
			panic("planted")
		}
		return nil
	}
	r.start()
	equal(t, "the states", [2]inspect.State{r.state(bad.ID), r.state(good.ID)}, [2]inspect.State{inspect.Failing, inspect.OK})
	r.server.edit(func() { r.server.before = nil })
	nettest.Eventually(t, "the network recovers", func() bool { return r.state(bad.ID) == inspect.OK })
}

func TestDamageHealsUnasked(t *testing.T) {
	bothBackends(t, func(t *testing.T, r *rig) {
		network, p, g := r.served()
		device, namespace := r.server.dhcpPorts(network.ID)[0].ID.Device("ns-"), namespaceOf(network.ID)
		damage := []func(){
			func() { box.Sh(t, "ip -n %s address flush dev %s scope global", namespace, device) },
			func() { box.Sh(t, "ip -n %s link delete %s", namespace, device) },
			func() { box.Sh(t, "ip netns delete %s", namespace) },
		}
		if r.settings.Driver == Dnsmasq {
			damage = append(damage, func() { check(t, syscall.Kill(r.dnsmasqPID(network.ID), syscall.SIGKILL)) })
		}
		for _, harm := range damage {
			repairs := r.Status().Repairs
			harm()
			nettest.Eventually(t, "a repair is counted", func() bool { return r.Status().Repairs > repairs })
			r.settle()
			g.boot("10.0.0.50")
			equal(t, "the guest's name", g.lookUp("10.0.0.2", "host-10-0-0-50.example.test"), "10.0.0.50")
			equal(t, "the instance id", g.instanceID(), p.DeviceID)
		}
	})
}

func TestExplainAndDiffNameTheCause(t *testing.T) {
	bothBackends(t, func(t *testing.T, r *rig) {
		network, p, g := r.served()
		g.boot("10.0.0.50")
		for _, subject := range []inspect.Subject{{MAC: p.MAC}, {Address: p.FixedIPs[0].Address}, {Port: string(p.ID[:8])}} {
			findings := r.Explain(t.Context(), subject)
			wantFinding(t, findings, true, "is wired")
			wantFinding(t, findings, true, "would")
			if slices.ContainsFunc(findings, func(f inspect.Finding) bool { return !f.OK }) {
				t.Fatalf("a served guest has a fault: %+v", findings)
			}
		}
		wantFinding(t, r.Explain(t.Context(), inspect.Subject{Address: netip.MustParseAddr("10.0.0.99")}), false, "no port has it")
		equal(t, "the findings on a DHCP port", len(r.Explain(t.Context(), inspect.Subject{Address: netip.MustParseAddr("10.0.0.2")})), 0)
		stranger := newPort(network)
		equal(t, "the findings on a MAC never heard of", len(r.Explain(t.Context(), inspect.Subject{MAC: stranger.MAC})), 0)
		if r.settings.Driver == Native {
			newGuest(t, stranger).ask(1)
			wantFinding(t, r.Explain(t.Context(), inspect.Subject{MAC: stranger.MAC}), false, "unknown MAC")
		}
		own := r.server.dhcpPorts(network.ID)[0]
		detail, _ := r.Show(t.Context(), network.ID)
		equal(t, "the addresses shown", fmt.Sprint(detail.Interfaces[0].Addresses), "[10.0.0.2/24 169.254.169.254/32]")

		// An agent that the server has not answered repairs nothing, so the faults stay.
		r.startAlone()
		nettest.Eventually(t, "saved state is read", func() bool { return r.state(network.ID) == inspect.Saved })
		box.Sh(t, "ip link set %s nomaster; ip netns exec %s iptables -t mangle -F", own.ID.Device("tap"), namespaceOf(network.ID))
		wantFinding(t, r.Explain(t.Context(), inspect.Subject{MAC: p.MAC}), false, "has not wired")
		if differences := fmt.Sprint(r.Diff(t.Context())); !strings.Contains(differences, "firewall") {
			t.Fatalf("the differences lack the rule: %s", differences)
		}
		box.Sh(t, "ip link delete %s", own.ID.Device("tap"))
		findings := r.Explain(t.Context(), inspect.Subject{MAC: p.MAC})
		wantFinding(t, findings, false, "missing")
		equal(t, "the cause is port-missing", slices.ContainsFunc(findings, func(f inspect.Finding) bool { return f.Cause == "port-missing" }), true)
	})
}

func TestCleanup(t *testing.T) {
	r := newRig(t, Dnsmasq)
	network, _, _ := r.served()
	r.stop()
	pid := r.dnsmasqPID(network.ID)
	foreign := filepath.Join(r.statePath, "dhcp", "notes")
	check(t, os.Mkdir(foreign, 0o755))
	for _, dryRun := range []bool{true, false} {
		lines, err := Cleanup(t.Context(), r.options(), dryRun)
		check(t, err)
		equal(t, "the lines", len(lines), 2)
		equal(t, "the namespace's presence", exists(network.ID), dryRun)
		commandLine, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
		equal(t, "dnsmasq's presence", len(commandLine) > 0, dryRun)
	}
	equal(t, "what is left", box.Sh(t, "find %s/dhcp %[1]s/netagent -mindepth 1", r.statePath), foreign)
}

func TestCheck(t *testing.T) {
	file := filepath.Join(t.TempDir(), "dnsmasq.conf")
	settings := Settings{Driver: Native, Dnsmasq: dnsmasq.Settings{ConfigFile: file}}
	for text, want := range map[string]string{
		"\ufeff# nothing\r\n\r\n  \n":             "[]",
		"log-dhcp\r\n dhcp-option = 26,1400 \r\n": "[dnsmasq_config_file has no effect with dhcp_driver = native: " + file + " sets log-dhcp, dhcp-option]",
	} {
		check(t, os.WriteFile(file, []byte(text), 0o644))
		warnings, err := settings.Check()
		check(t, err)
		equal(t, "the warnings", fmt.Sprint(warnings), want)
	}
	for key, bad := range map[string]Settings{
		"dnsmasq_dns_servers": {Driver: Native, Dnsmasq: dnsmasq.Settings{DNSServers: []string{"resolver"}}},
		"dnsmasq_config_file": {Dnsmasq: dnsmasq.Settings{ConfigFile: file + ".missing"}},
	} {
		if _, err := bad.Check(); err == nil || !strings.Contains(err.Error(), key) {
			t.Errorf("a bad %s gives %v", key, err)
		}
	}
}
