package netutil_test

import (
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"netagent/internal/nettest"
	. "netagent/pkg/netutil"
	"netagent/pkg/netutil/spec"
)

// box is the sealed namespace that stands for the host.
const box = nettest.Place("")

var (
	ip     = netip.MustParseAddr
	cidr   = netip.MustParsePrefix
	serial atomic.Int64
)

func cidrs(texts ...string) (prefixes []netip.Prefix) {
	for _, text := range texts {
		prefixes = append(prefixes, cidr(text))
	}
	return prefixes
}

func via(destination string, gateways ...string) spec.Route {
	route := spec.Route{Destination: cidr(destination)}
	for _, gateway := range gateways {
		route.Via = append(route.Via, ip(gateway))
	}
	return route
}

// rig is a running Host whose namespaces go with the test.
type rig struct {
	*Host
	t testing.TB
}

func startHost(t testing.TB, options Options, prepare ...func(*Host)) rig {
	nettest.NeedRoot(t)
	options.Logger = slog.New(slog.DiscardHandler)
	host := NewHost(options)
	for _, step := range prepare {
		step(host)
	}
	ctx, stop := context.WithCancel(context.Background())
	done := make(chan error)
	go func() { done <- host.Run(ctx) }()
	t.Cleanup(func() {
		stop()
		if err := <-done; err != nil {
			t.Error("Run:", err)
		}
	})
	return rig{host, t}
}

func (r rig) namespace() spec.Namespace {
	ns := spec.Namespace(fmt.Sprint("qrouter-", serial.Add(1)))
	r.t.Cleanup(func() {
		if _, err := r.Remove(context.Background(), ns); err != nil {
			_, _ = box.Try("ip netns delete %s", ns)
		}
	})
	return ns
}

// apply also checks that the plan is then met.
func (r rig) apply(plan spec.Plan) []spec.Change {
	r.t.Helper()
	changes, err := r.Apply(r.t.Context(), plan)
	if err != nil {
		r.t.Fatalf("Apply: %v\nafter %v", err, changes)
	}
	if again, err := r.Apply(r.t.Context(), plan); err != nil || len(again) > 0 {
		r.t.Fatalf("a second Apply made %v, %v\nafter %v", again, err, changes)
	}
	return changes
}

func (r rig) wantState(ns spec.Namespace, device string, want PortState) {
	r.t.Helper()
	nettest.Eventually(r.t, fmt.Sprint(device, " is ", want), func() bool {
		state, err := r.PortState(r.t.Context(), ns, device)
		return err == nil && state == want
	})
}

// watch returns a function that waits for the next call.
func (r rig) watch(ns spec.Namespace) (calls *atomic.Int64, await func(what string)) {
	calls = new(atomic.Int64)
	r.Watch(ns, func() { calls.Add(1) })
	return calls, func(what string) {
		r.t.Helper()
		nettest.Eventually(r.t, "a notice of: "+what, func() bool { return calls.Swap(0) > 0 })
	}
}

// quiet waits until all notices so far have been looked into.
func (r rig) quiet(ns spec.Namespace) {
	nettest.Eventually(r.t, "no notice waits", func() bool { return !r.IsDirty(ns) })
}

func newPort(prefix, network string, addresses ...string) spec.Link {
	n := serial.Add(1)
	id := fmt.Sprintf("%08x-00aa-4000-8000-000000000000", n)
	return spec.Link{
		Name: (prefix + id)[:14], MAC: [6]byte{0xfa, 0x16, 0x3e, 0, byte(n >> 8), byte(n)}, MTU: 1450,
		Port: &spec.Port{ID: id, NetworkID: network}, Addresses: cidrs(addresses...),
	}
}

func outerEnd(link spec.Link) string { return "tap" + link.Name[3:] }

func macText(link spec.Link) string {
	return strings.ReplaceAll(fmt.Sprintf("% x", link.MAC), " ", ":")
}

func in(ns spec.Namespace) nettest.Place { return nettest.Place(ns) }

func mustPing(t testing.TB, from spec.Namespace, to string) {
	t.Helper()
	nettest.Eventually(t, fmt.Sprint(from, " reaches ", to), func() bool {
		_, err := in(from).Try("ping -c1 -W0.3 %s", to)
		return err == nil
	})
}

func wantText(t testing.TB, got string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if absent, negated := strings.CutPrefix(part, "!"); strings.Contains(got, absent) == negated {
			t.Errorf("want %q in:\n%s", part, got)
		}
	}
}

// What depends on the order of events and not on the plan: indexes, which address is primary, and carrier.
var incidental = regexp.MustCompile(`(?m)^\d+: |@if\d+| secondary| linkdown|proto kernel_ll |(proto kernel scope link) src \S+|^\s+`)

// describe is iproute2's account of a namespace.
func describe(t testing.TB, ns spec.Namespace) string {
	text := box.Sh(t, `ip -n %s -o -b - <<END
address
route show table all type unicast
rule
neigh show nud permanent
neigh show proxy
END
ip -n %[1]s -6 rule; ip -n %[1]s -o link | sed -E 's/^[0-9]+: ([^:@]*).*[<,](UP)[,>].*(mtu [0-9]+).*(link\/[a-z]+ \S+).*/\1 \2 \3 \4/; s/ qdisc.*//'`, ns)
	lines := strings.Split(incidental.ReplaceAllString(text, "$1"), "\n")
	slices.Sort(lines)
	return strings.Join(slices.Compact(lines), "\n")
}

// vswitch is a real Open vSwitch on the userspace datapath.
type vswitch struct {
	t                testing.TB
	dir, serverFlags string
	server, daemon   *exec.Cmd
}

func startSwitch(t testing.TB, serverFlags string) *vswitch {
	nettest.NeedRoot(t)
	dir, err := os.MkdirTemp("/run", "ovs") // short enough for a socket's path
	if err != nil {
		t.Fatal(err)
	}
	for _, variable := range []string{"OVS_RUNDIR", "OVS_DBDIR", "OVS_LOGDIR"} {
		t.Setenv(variable, dir)
	}
	// The datapath's devices outlive a killed daemon.
	t.Cleanup(func() { box.Sh(t, "for d in $(ip -o link show type tun | cut -d: -f2); do ip link delete $d; done") })
	s := &vswitch{t: t, dir: dir, serverFlags: serverFlags}
	box.Sh(t, "ovsdb-tool create %s/conf.db /usr/share/openvswitch/vswitch.ovsschema", dir)
	s.startServer()
	s.startDaemon()
	s.ctl("add-br br-int -- set bridge br-int datapath_type=netdev")
	return s
}

func (s *vswitch) options() Options { return switchOptions("unix:" + s.dir + "/db.sock") }

func switchOptions(remote string) Options {
	return Options{Driver: OpenVSwitch, Bridge: "br-int", OVSDB: remote, OVSDBTimeout: 10 * time.Second}
}

func (s *vswitch) startServer() {
	s.server = box.Start(s.t, "exec ovsdb-server %[1]s/conf.db --remote=punix:%[1]s/db.sock %s", s.dir, s.serverFlags)
	nettest.Eventually(s.t, "ovsdb-server answers", func() bool {
		_, err := box.Try("ovs-vsctl --no-wait init")
		return err == nil
	})
}

func (s *vswitch) startDaemon() { s.daemon = box.Start(s.t, "exec ovs-vswitchd --disable-system") }

func (s *vswitch) kill(process *exec.Cmd) {
	_ = process.Process.Signal(syscall.SIGKILL)
	_, _ = process.Process.Wait()
}

func (s *vswitch) ctl(format string, args ...any) string {
	s.t.Helper()
	return box.Sh(s.t, "ovs-vsctl --timeout=60 "+format, args...)
}

// wire does the L2 agent's part.
func (s *vswitch) wire(names ...string) {
	for _, name := range names {
		s.ctl("set port %[1]s tag=7 -- clear port %[1]s vlan_mode trunks", name)
	}
}
