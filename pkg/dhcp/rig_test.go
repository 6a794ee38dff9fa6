package dhcp

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"netagent/internal/logtest"
	"netagent/internal/nettest"
	"netagent/pkg/dhcp/store"
	"netagent/pkg/guest"
	"netagent/pkg/guest/guesttest"
	"netagent/pkg/guest/monitor"
	"netagent/pkg/inspect"
	"netagent/pkg/metadata"
	"netagent/pkg/netutil"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
	"netagent/pkg/state"
)

func TestMain(m *testing.M) { guesttest.Main(m) }

const box = nettest.Place("")

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s is %v, want %v", what, got, want)
	}
}

// withDefaults fills in what the configuration would.
func withDefaults(s Settings, statePath string) Settings {
	s.Driver = cmp.Or(s.Driver, Dnsmasq)
	s.ConfDir = filepath.Join(statePath, "dhcp")
	s.PIDDir = filepath.Join(statePath, "external", "pids")
	s.LeaseDuration = cmp.Or(s.LeaseDuration, 24*time.Hour)
	s.Dnsmasq.LeaseMax = 1 << 24
	s.Workers = 4
	s.ResyncInterval = 50 * time.Millisecond
	return s
}

// idleAgent has no host, and is not run.
func idleAgent(server *fakeServer) *Agent {
	return New(Options{Server: server, Ports: server, HostName: testHost, Logger: slog.Default(), Settings: withDefaults(Settings{}, "")})
}

// rig is a host with a fake server, on which one agent after another may run.
type rig struct {
	*Agent
	t             testing.TB
	server        *fakeServer
	settings      Settings
	statePath     string
	log           logtest.Log
	nova          netip.AddrPort
	routersSynced chan struct{}
	stop          func()
	hostName      string
	home          monitor.Home
	// guests is the latest agent's.
	guests *monitor.Monitor
	// intervals, if set, has the agent look for moves.
	intervals *pollIntervals
}

func newRig(t testing.TB, backend Driver) *rig {
	t.Helper()
	nettest.NeedRoot(t)
	// Not t.TempDir, into which dnsmasq's own user cannot look.
	path, err := os.MkdirTemp("/run", "state")
	check(t, err)
	check(t, os.Chmod(path, 0o755))
	nova := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.WriteString(w, r.Header.Get("X-Instance-ID"))
	}))
	r := &rig{
		t: t, server: newFakeServer(), stop: func() {}, hostName: testHost, nova: netip.MustParseAddrPort(nova.Listener.Addr().String()),
		statePath: path, routersSynced: make(chan struct{}), home: guesttest.Home(t),
		settings: withDefaults(Settings{Driver: backend, GuestSettings: GuestSettings{Domain: "example.test", IsolatedMetadata: true}}, path),
	}
	r.settings.MetadataTimeouts = guest.MetadataTimeouts{Connect: time.Minute, Client: time.Minute, Server: time.Minute, HTTPRequest: time.Minute}
	close(r.routersSynced)
	t.Cleanup(func() {
		r.release()
		nova.Close()
		_, err := Cleanup(context.Background(), r.options(), false)
		check(t, err)
		if t.Failed() {
			t.Log(r.log.String())
		}
	})
	return r
}

func bothBackends(t *testing.T, test func(*testing.T, *rig)) {
	for _, backend := range []Driver{Native, Dnsmasq} {
		t.Run(string(backend), func(t *testing.T) { test(t, newRig(t, backend)) })
	}
}

func (r *rig) logger() *slog.Logger { return slog.New(slog.NewTextHandler(&r.log, nil)) }

func (r *rig) options() Options {
	log := r.logger()
	store, err := state.Open(r.statePath, testHost, log)
	check(r.t, err)
	return Options{
		Server: r.server, HostName: r.hostName, Store: store, Logger: log, Settings: r.settings, RoutersSynced: r.routersSynced,
		Host: netutil.NewHost(netutil.Options{Driver: netutil.OwnBridges, Logger: log}), Guests: r.guests,
		Metadata: metadata.New(metadata.Options{
			Server: r.server, Guests: r.guests, Logger: log, Nova: metadata.Nova{Host: r.nova.Addr().String(), Port: r.nova.Port()},
			Socket: metadata.Socket{Path: filepath.Join(r.statePath, "metadata_proxy")},
		}),
	}
}

// restartMonitor stops the agent, and runs the monitor of the next.
func (r *rig) restartMonitor() {
	r.stop()
	r.guests, r.stop = guesttest.Run(r.t, monitor.Options{
		Home: r.home, Signs: []string{filepath.Join(r.home.Directory, "sign")}, Logger: r.logger(),
		Settings: guest.Settings{HostName: r.hostName, AsksNova: true},
	})
}

// release stops the agent and ends the process that it leaves, so that the next has only saved state to go by.
func (r *rig) release() {
	r.t.Helper()
	r.stop()
	_, err := r.home.Release()
	check(r.t, err)
}

// run follows restartMonitor. As in the daemon, the monitor stops last.
func (r *rig) run(parts ...func(context.Context) error) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	for _, part := range parts {
		running.Go(func() {
			if err := part(ctx); err != nil && ctx.Err() == nil {
				r.t.Error(err)
			}
		})
	}
	stopMonitor := r.stop
	r.stop = func() {
		cancel()
		running.Wait()
		stopMonitor()
	}
	r.t.Cleanup(r.stop)
}

// startAlone starts an agent that the server does not know yet.
func (r *rig) startAlone() {
	r.restartMonitor()
	options := r.options()
	if r.intervals != nil {
		options.Ports = r.server
	}
	r.Agent = New(options)
	r.moves.intervals = *cmp.Or(r.intervals, &defaultPollIntervals)
	r.run(r.Run, options.Host.Run, options.Metadata.Run)
}

func (r *rig) start() {
	r.t.Helper()
	r.startAlone()
	r.resync()
}

func (r *rig) resync() {
	r.t.Helper()
	r.sync()
	r.guests.StopUnclaimed()
}

// sync leaves what no role has claimed with the earlier process.
func (r *rig) sync() {
	r.t.Helper()
	last := r.Status().Sync.Finished
	r.Notify(neutron.ResyncNeeded{})
	nettest.Eventually(r.t, "the sync ends", func() bool { return r.Status().Sync.Finished.After(last) })
}

// settle waits until the agent has nothing left to do.
func (r *rig) settle() {
	r.t.Helper()
	nettest.Eventually(r.t, "the agent rests", func() bool {
		outboxes := []*portOutbox{r.ready.newBound, r.ready.newUnbound, r.ready.oldBound, r.ready.oldUnbound, r.ready.active}
		return r.loop.Status().QueueDepth == 0 && !slices.ContainsFunc(outboxes, func(o *portOutbox) bool { return o.Len() > 0 })
	})
}

func (r *rig) state(id neutron.ID) inspect.State {
	detail, _ := r.loop.Detail(id)
	return detail.State
}

// putPort returns once the port has been reported ready.
func (r *rig) putPort(p neutron.Port) {
	r.t.Helper()
	reported := r.server.timesReported(p.ID)
	r.server.edit(func() {
		p.RevisionNumber = r.server.ports[p.ID].RevisionNumber + 1
		r.server.ports[p.ID] = p
	})
	r.Notify(neutron.PortChanged{Port: p})
	if !store.IsServicePort(&p) {
		nettest.Eventually(r.t, "the port is reported", func() bool { return r.server.timesReported(p.ID) > reported })
	}
}

func (r *rig) removePort(p neutron.Port) {
	r.server.edit(func() { delete(r.server.ports, p.ID) })
	r.Notify(neutron.PortRemoved{ID: p.ID, NetworkID: p.NetworkID})
}

func (r *rig) change(network neutron.Network) {
	r.t.Helper()
	r.server.put(network)
	r.Notify(neutron.SubnetsChanged{NetworkID: network.ID})
	r.settle()
}

func (r *rig) folder(id neutron.ID) string {
	return filepath.Join(r.statePath, "dhcp", string(id))
}

func (r *rig) dnsmasqPID(id neutron.ID) int {
	pid, _ := r.dnsmasq.Process(r.folder(id), id).Find()
	return pid
}

func exists(id neutron.ID) bool {
	_, err := namespace.FindDevice(namespaceOf(id), "lo")
	return err == nil
}

// vm is a machine with busybox's DHCP client.
type vm struct {
	nettest.Place
	t      testing.TB
	script string
}

func newGuest(t testing.TB, p neutron.Port) vm {
	t.Helper()
	g := vm{nettest.NewPlace(t), t, filepath.Join(t.TempDir(), "script")}
	check(t, os.WriteFile(g.script, []byte("#!/bin/sh\n[ $1 != bound ] || env\n"), 0o755))
	// The agent may be making the bridge at this moment.
	box.Sh(t, "ip link add brq%.11[1]s up type bridge 2>/dev/null || ip link set brq%.11[1]s up; "+
		"ip link add %[2]s up master brq%.11[1]s type veth peer name eth0 address %[3]s netns %[2]s", p.NetworkID, g.Place, p.MAC)
	g.Sh(t, "echo 0 >/proc/sys/net/ipv6/conf/eth0/accept_dad; ethtool -K eth0 tx off; ip link set eth0 up")
	nettest.Eventually(t, "the bridge forwards", func() bool {
		return strings.Contains(box.Sh(t, "bridge link show dev %s", g.Place), "forwarding")
	})
	return g
}

// ask makes a number of attempts, of a second each, and returns the lease's fields.
func (g vm) ask(tries int, flags ...string) map[string]string {
	output, _ := g.Try("busybox udhcpc -i eth0 -f -q -n -t %d -T 1 -O mtu -O staticroutes -O tftp -s %s %s", tries, g.script, strings.Join(flags, " "))
	lease := map[string]string{}
	for line := range strings.Lines(output) {
		if name, value, ok := strings.Cut(strings.TrimSpace(line), "="); ok {
			lease[name] = value
		}
	}
	return lease
}

// boot takes a lease, which must be of this address, and sets it.
func (g vm) boot(address string) map[string]string {
	g.t.Helper()
	lease := g.ask(30)
	equal(g.t, "the leased address", lease["ip"], address)
	g.Sh(g.t, "ip -4 address flush dev eth0; ip address add %s/%s dev eth0; ip route replace %s via %s",
		address, lease["mask"], guest.MetadataIPv4, lease["serverid"])
	return lease
}

func (g vm) lookUp(server, name string) string {
	output, _ := g.Try("dig +short +time=2 +tries=5 @%s %s", server, name)
	return output
}

// instanceID asks the agent's own listener, which is all that the guest's namespace can reach.
func (g vm) instanceID() string {
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	conn, err := namespace.Dial(ctx, spec.Namespace(g.Place), "tcp", netip.AddrPortFrom(guest.MetadataIPv4, 80))
	if err != nil {
		return ""
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(10 * time.Second))
	_, _ = fmt.Fprint(conn, "GET /latest/meta-data/instance-id HTTP/1.0\r\n\r\n")
	answer, _ := io.ReadAll(conn)
	_, body, _ := strings.Cut(string(answer), "\r\n\r\n")
	return body
}

func wantFinding(t *testing.T, findings []inspect.Finding, ok bool, words string) {
	t.Helper()
	if !slices.ContainsFunc(findings, func(f inspect.Finding) bool { return f.OK == ok && strings.Contains(f.Text, words) }) {
		t.Fatalf("no finding with ok=%v says %q: %+v", ok, words, findings)
	}
}
