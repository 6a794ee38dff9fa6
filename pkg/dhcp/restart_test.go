package dhcp

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/insomniacslk/dhcp/dhcpv4"

	"netagent/internal/nettest"
	"netagent/pkg/dhcp/store"
	"netagent/pkg/inspect"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
	"netagent/pkg/state"
)

func TestSavedStateServesAndNeverBuilds(t *testing.T) {
	bothBackends(t, func(t *testing.T, r *rig) {
		lost := newNetwork("10.0.0.0/24")
		r.server.put(lost)
		network, p, g := r.served()
		moved := newPort(network, "10.0.0.51")
		r.putPort(moved)
		r.settle()
		r.release()
		box.Sh(t, "ip netns delete %s", namespaceOf(lost.ID))
		pid := r.dnsmasqPID(network.ID)
		r.server.edit(func() {
			clear(r.server.calls)
			moved = r.server.ports[moved.ID]
			moved.FixedIPs = newPort(network, "10.0.0.52").FixedIPs
			r.server.ports[moved.ID] = moved
		})

		r.startAlone()
		r.Notify(neutron.NetworkRemoved{ID: network.ID})
		r.Notify(neutron.NetworkScheduled{ID: lost.ID})
		g.boot("10.0.0.50")
		equal(t, "the guest's name", g.lookUp("10.0.0.2", "host-10-0-0-50.example.test"), "10.0.0.50")
		nettest.Eventually(t, "metadata answers", func() bool { return g.instanceID() == p.DeviceID })
		equal(t, "the state", r.state(network.ID), inspect.Saved)
		equal(t, "the lost namespace's presence", exists(lost.ID), false)
		equal(t, "dnsmasq's pid", r.dnsmasqPID(network.ID), pid)
		if pid != 0 {
			check(t, syscall.Kill(pid, syscall.SIGKILL))
			g.boot("10.0.0.50")
		}

		r.resync()
		r.settle()
		equal(t, "the lost namespace's presence", exists(lost.ID), true)
		equal(t, "the reports of the unchanged port", r.server.timesReported(p.ID), 1)
		equal(t, "the reports of the ACTIVE port that moved", r.server.timesReported(moved.ID), 2)
		r.stop()
		equal(t, "the calls", fmt.Sprint(r.server.calls), "map[report:1 sync:1]")
	})
}

func TestNoNAKUntilConfirmed(t *testing.T) {
	t.Run("from the earlier process", func(t *testing.T) { noNAKUntilConfirmed(t, func(r *rig) { r.stop() }) })
	t.Run("from saved state", func(t *testing.T) { noNAKUntilConfirmed(t, (*rig).release) })
}

func noNAKUntilConfirmed(t *testing.T, end func(*rig)) {
	r := newRig(t, Native)
	_, p, g := r.served()
	end(r)
	r.startAlone()
	g.boot("10.0.0.50")
	request, err := dhcpv4.New(dhcpv4.WithHwAddr(p.MAC.HardwareAddr()), dhcpv4.WithMessageType(dhcpv4.MessageTypeRequest),
		dhcpv4.WithOption(dhcpv4.OptRequestedIPAddress(net.IPv4(10, 0, 0, 99))))
	check(t, err)
	conn, err := namespace.Dial(t.Context(), spec.Namespace(g.Place), "udp", netip.MustParseAddrPort("10.0.0.2:67"))
	check(t, err)
	defer conn.Close()
	naksAfterRequest := func() (naks uint64) {
		_, err := conn.Write(request.ToBytes())
		check(t, err)
		g.boot("10.0.0.50") // requests are answered in order
		r.guests.Refresh()
		for _, outcome := range r.Status().Outcomes {
			if outcome.Result == "nak" {
				naks += outcome.Count
			}
		}
		return naks
	}
	equal(t, "the NAKs before the server answers", naksAfterRequest(), 0)
	r.resync()
	equal(t, "the NAKs once confirmed", naksAfterRequest(), 1)
}

func TestNoticeDoesNotConfirmSavedState(t *testing.T) {
	r := newRig(t, Native)
	network, _, _ := r.served()
	r.stop()
	box.Sh(t, "ip netns delete %s", namespaceOf(network.ID))
	r.server.before = func(ctx context.Context, call string, _ []neutron.ID) error {
		if call == "sync" {
			<-ctx.Done()
		}
		return ctx.Err()
	}
	r.startAlone()
	r.Notify(neutron.ResyncNeeded{})
	nettest.Eventually(t, "the sync is asked for", func() bool { return r.server.count("sync") == 2 })
	r.change(network)
	equal(t, "the namespace's presence", exists(network.ID), false)
	equal(t, "the state", r.state(network.ID), inspect.Saved)
}

// BenchmarkRestore runs from a new agent until DHCP and DNS answer on 50 networks.
func BenchmarkRestore(b *testing.B) {
	r := newRig(b, Native)
	for range 50 {
		network := newNetwork("10.0.0.0/24")
		r.server.put(network, newPort(network, "10.0.0.50"))
	}
	r.start()
	r.settle()
	r.release()
	for b.Loop() {
		r.restartMonitor()
		New(r.options()).restore(b.Context())
		b.StopTimer()
		r.release()
		b.StartTimer()
	}
}

func TestSwitchingBackendsIsARestart(t *testing.T) {
	r := newRig(t, Dnsmasq)
	network, _, g := r.served()
	pid := r.dnsmasqPID(network.ID)
	r.settings.Driver = Native
	r.startAlone()
	g.boot("10.0.0.50")
	equal(t, "dnsmasq's pid before the server answers", r.dnsmasqPID(network.ID), pid)
	r.resync()
	equal(t, "dnsmasq's pid", r.dnsmasqPID(network.ID), 0)
	g.boot("10.0.0.50")

	r.settings.Driver = Dnsmasq
	r.start()
	equal(t, "the state", r.state(network.ID), inspect.OK)
	g.boot("10.0.0.50")
}

// portHolders names the programs that hold a network's DHCP and DNS ports, apart from the agent.
func (r *rig) portHolders(id neutron.ID) string {
	return nettest.Place(namespaceOf(id)).Sh(r.t, "ss -Hlntup 'sport = 53 or sport = 67' | grep -o -e dnsmasq -e netagent-guests | sort -u")
}

func TestTheNativePortsGoToDnsmasqAndComeBack(t *testing.T) {
	r := newRig(t, Native)
	network, p, g := r.served()
	servedBy := func(program string) {
		t.Helper()
		equal(t, "the ports' holder", r.portHolders(network.ID), program)
		g.boot("10.0.0.50")
		equal(t, "the guest's name", g.lookUp("10.0.0.2", "host-10-0-0-50.example.test"), "10.0.0.50")
		nettest.Eventually(t, "metadata answers", func() bool { return g.instanceID() == p.DeviceID })
	}
	for _, step := range []struct {
		driver   Driver
		from, to string
	}{{Dnsmasq, "netagent-guests", "dnsmasq"}, {Native, "dnsmasq", "netagent-guests"}} {
		earlier := r.guests.Status().PID
		r.settings.Driver = step.driver
		r.startAlone()
		servedBy(step.from)
		r.sync()
		equal(t, "the state", r.state(network.ID), inspect.OK)
		servedBy(step.to)
		awaitEnd(t, earlier)
	}
}

func awaitEnd(t *testing.T, pid int) {
	t.Helper()
	nettest.Eventually(t, "the earlier process ends", func() bool { return syscall.Kill(pid, 0) != nil })
}

func TestANetworkThatWentDuringAStopLeavesNothing(t *testing.T) {
	for name, meanwhile := range map[string]func(*rig, neutron.ID){
		"with saved state":      func(*rig, neutron.ID) {},
		"without saved state":   func(r *rig, _ neutron.ID) { box.Sh(r.t, "rm -r %s/netagent", r.statePath) },
		"without its namespace": func(r *rig, id neutron.ID) { box.Sh(r.t, "ip netns delete %s", namespaceOf(id)) },
	} {
		t.Run(name, func(t *testing.T) {
			bothBackends(t, func(t *testing.T, r *rig) {
				gone := newNetwork("10.0.0.0/24")
				r.server.put(gone)
				_, _, g := r.served()
				earlier, alive := r.guests.Status().PID, nettest.Place(namespaceOf(gone.ID)).WatchLife(t)
				r.stop()
				r.server.edit(func() { delete(r.server.networks, gone.ID) })
				meanwhile(r, gone.ID)
				equal(t, "the namespace's life during the stop", alive(), true)

				r.start()
				equal(t, "the namespace's presence", exists(gone.ID), false)
				nettest.Eventually(t, "no socket keeps the namespace alive", func() bool { return !alive() })
				awaitEnd(t, earlier)
				g.boot("10.0.0.50")
			})
		})
	}
}

// stockFlags is a stock agent's command line for a network of one subnet, with its empty argument.
const stockFlags = `--no-hosts '' --pid-file=%[1]s/pid --dhcp-hostsfile=%[1]s/host --addn-hosts=%[1]s/addn_hosts ` +
	`--dhcp-optsfile=%[1]s/opts --dhcp-leasefile=%[1]s/leases --dhcp-match=set:ipxe,175 --dhcp-userclass=set:ipxe6,iPXE ` +
	`--local-service --bind-dynamic --dhcp-range=set:subnet-%[2]s,10.0.0.0,static,255.255.255.0,86400s ` +
	`--dhcp-option-force=option:mtu,1450 --dhcp-lease-max=256 --conf-file=/dev/null --domain=example.test`

func TestTakeoverAndHandBack(t *testing.T) {
	const neutronUser = 4321
	r := newRig(t, Dnsmasq)
	check(t, os.Chown(r.statePath, neutronUser, neutronUser))
	r.settings.Dnsmasq.LocalResolver = true
	r.settings.Dnsmasq.ConfigFile = os.DevNull
	network, p, g := r.served()
	r.stop()
	folder := r.folder(network.ID)
	inside := nettest.Place(namespaceOf(network.ID))
	equal(t, "what the stock agent could not replace", box.Sh(t, "find %s ! -uid %d ! -name pid ! -name leases", filepath.Dir(folder), neutronUser), "")
	equal(t, "the interface file", box.Sh(t, "cat %s/interface", folder), r.server.dhcpPorts(network.ID)[0].ID.Device("ns-"))

	check(t, syscall.Kill(r.dnsmasqPID(network.ID), syscall.SIGKILL))
	nettest.Eventually(t, "dnsmasq ends", func() bool { return r.dnsmasqPID(network.ID) == 0 })
	box.Sh(t, "rm -r %s/netagent; : >%s/host; mkdir -p %[1]s/external/pids %[1]s/ns-metadata-proxy", r.statePath, folder)
	inside.Sh(t, "dnsmasq "+stockFlags, folder, network.Subnets[0].ID)
	stock := r.dnsmasqPID(network.ID)
	proxyPIDFile := filepath.Join(r.settings.PIDDir, string(network.ID)+".pid.haproxy")
	proxyConfig := filepath.Join(r.statePath, "ns-metadata-proxy", string(network.ID)+".conf")
	box.Sh(t, `printf 'defaults\n mode http\n timeout client 1s\nfrontend f\n bind 169.254.169.254:80\n' >%s`, proxyConfig)
	nettest.Eventually(t, "the metadata port is left to haproxy", func() bool { return inside.Sh(t, "ss -Hlnt sport = 80") == "" })
	inside.Sh(t, "haproxy -q -D -f %s -p %s", proxyConfig, proxyPIDFile)

	r.start()
	if !strings.Contains(r.log.String(), "dnsmasq died") { // 2.90 can crash on a reload
		equal(t, "dnsmasq's pid", r.dnsmasqPID(network.ID), stock)
	}
	g.boot("10.0.0.50")
	equal(t, "the instance id", g.instanceID(), p.DeviceID)
	equal(t, "what is left of haproxy", box.Sh(t, "find %s/external %[1]s/ns-metadata-proxy -type f", r.statePath), "")

	r.settings.Domain = "other.test"
	r.start()
	equal(t, "the domain after a change of the command line", g.boot("10.0.0.50")["domain"], "other.test")
}

const sampleID = neutron.ID("5e1f0c52-7b0a-4c5e-9d53-0a1b2c3d4e5f")

// writeSample saves a network as the first release did.
func writeSample(t *testing.T, files *state.Store) (path string, text []byte) {
	text, err := os.ReadFile("testdata/saved-network.json")
	check(t, err)
	bootID, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	check(t, err)
	text = []byte(strings.Replace(string(text), "00000000-0000-0000-0000-000000000000", strings.TrimSpace(string(bootID)), 1))
	path = files.Path("netagent", savedNetworks, string(sampleID)+".json")
	check(t, files.WriteFile(path, text, 0o600))
	return path, text
}

func TestSampleOfSavedStateIsServed(t *testing.T) {
	bothBackends(t, func(t *testing.T, r *rig) {
		files := r.options().Store
		writeSample(t, files)
		network := state.Load[store.SavedNetwork](files, savedNetworks)[sampleID].Network
		own, machine := network.Ports[0], network.Ports[1]
		// An agent that knows no guest makes the namespace, so that only the sample can tell of one.
		network.Ports = nil
		r.server.put(network, own)
		r.start()
		r.release()
		_, err := r.dnsmasq.Stop(t.Context(), r.folder(sampleID), sampleID)
		check(t, err)
		writeSample(t, files)

		r.startAlone()
		g := newGuest(t, machine)
		equal(t, "the resolver", g.boot("10.0.0.10")["dns"], "192.0.2.53")
		equal(t, "the guest's name", g.lookUp("10.0.0.2", "web.example.test"), "10.0.0.10")
		equal(t, "the state", r.state(sampleID), inspect.Saved)
	})
}

func TestSampleOfSavedStateKeepsItsFormat(t *testing.T) {
	const id = sampleID
	files, err := state.Open(t.TempDir(), testHost, slog.Default())
	check(t, err)
	path, text := writeSample(t, files)
	r := store.New()
	r.Restore(state.Load[store.SavedNetwork](files, savedNetworks)[id])
	guest := r.Port(id, "a3c2d8f4-1111-4a6b-8c7d-9e0f1a2b3c4d")
	equal(t, "the guest", fmt.Sprint(guest.MAC, guest.FixedIPs[0].Address, guest.Reported), "fa:16:3e:00:00:10 10.0.0.10 true")

	record, _ := r.Saved(id)
	check(t, state.Save(files, savedNetworks, id, record))
	written, err := os.ReadFile(path)
	check(t, err)
	var want, got any
	check(t, json.Unmarshal(text, &want))
	check(t, json.Unmarshal(written, &got))
	if diff := cmp.Diff(want, got); diff != "" {
		t.Fatalf("the format has changed:\n%s", diff)
	}
}
