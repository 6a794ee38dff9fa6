package netutil_test

import (
	"context"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"netagent/internal/nettest"
	. "netagent/pkg/netutil"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

func watchedPlan(ns spec.Namespace) spec.Plan {
	link := newPort("qg-", "watched", "10.0.0.1/24", "10.0.0.9/32", "2001:db8::1/64")
	link.Limits = []spec.RateLimit{{Address: ip("10.0.0.9"), Kbps: 1000}}
	return spec.Plan{
		Namespace: ns, Links: []spec.Link{link}, Sysctls: []spec.Sysctl{{Path: "ipv4/ip_forward", Value: 1}, {Path: "ipv4/conf/all/arp_ignore", Value: 1}},
		Routes:     []spec.Route{via("0.0.0.0/0", "10.0.0.2"), via("::/0", "2001:db8::2")},
		Rules:      []spec.Rule{{Priority: 40000, Source: cidr("10.0.0.9/32"), Table: 16}},
		Neighbours: []spec.Neighbour{{Device: link.Name, Address: ip("10.0.0.7"), MAC: [6]byte{2, 5: 7}}},
	}
}

func checkRepairs(t *testing.T, h rig, amend func(*spec.Plan), damages ...string) {
	type victim struct {
		plan   spec.Plan
		before string
		await  func(string)
	}
	account := func(ns spec.Namespace) string {
		return describe(t, ns) + in(ns).Sh(t, "tc qdisc | cut -d' ' -f2,5; cd /proc/sys/net/ipv4; cat ip_forward conf/all/arp_ignore")
	}
	victims := map[string]*victim{}
	for _, damage := range damages {
		v := &victim{plan: watchedPlan(h.namespace())}
		amend(&v.plan)
		h.apply(v.plan)
		_, v.await = h.watch(v.plan.Namespace)
		v.before, victims[damage] = account(v.plan.Namespace), v
	}
	for _, v := range victims {
		h.quiet(v.plan.Namespace)
	}
	for damage, v := range victims {
		link := v.plan.Links[0]
		box.Sh(t, "%s", strings.NewReplacer("NS", string(v.plan.Namespace), "DEV", link.Name, "OUTER", outerEnd(link)).Replace(damage))
	}
	for damage, v := range victims {
		v.await(damage)
		if changes := h.apply(v.plan); len(changes) == 0 {
			t.Errorf("%s: nothing was repaired", damage)
		}
		if diff := cmp.Diff(v.before, account(v.plan.Namespace)); diff != "" {
			t.Errorf("%s: -before +after:\n%s", damage, diff)
		}
	}
}

func TestDamageSendsANoticeAndHeals(t *testing.T) {
	h := startHost(t, Options{Driver: LinuxBridge}, func(h *Host) { h.SetSweepInterval(time.Hour) })
	checkRepairs(t, h, func(*spec.Plan) {},
		"ip -n NS address del 10.0.0.9/32 dev DEV", "ip -n NS -6 address flush dev DEV", "ip -n NS address add 10.5.0.1 peer 10.5.0.2 dev DEV",
		"ip -n NS route del default", "ip -n NS -6 route del default", "ip -n NS route flush table main", "ip -n NS -6 route flush table main",
		"ip -n NS route append default via 10.0.0.3", "ip -n NS route replace blackhole default", "ip -n NS -6 route add prohibit 2001:db8:5::/48",
		"ip -n NS rule del priority 40000", "ip -n NS rule flush", "ip -n NS rule add fwmark 1 prohibit",
		"ip -n NS neigh del 10.0.0.7 dev DEV", "ip -n NS neigh replace 10.0.0.7 lladdr 2:0:0:0:0:8 dev DEV",
		"ip -n NS link set DEV down", "ip -n NS link set DEV mtu 1300", "ip -n NS link set DEV address 2:0:0:0:0:1",
		"ip -n NS link delete DEV", "ip -n NS link set lo down", "ip link set OUTER down", "tc -n NS qdisc del dev DEV root",
		"ip netns exec NS sh -c 'echo 0 >/proc/sys/net/ipv4/ip_forward'", "ip netns delete NS")
}

func TestTheSweepFindsSilentDamage(t *testing.T) {
	h := startHost(t, Options{Driver: LinuxBridge}, func(h *Host) { h.SetSweepInterval(100 * time.Millisecond) })
	checkRepairs(t, h, func(*spec.Plan) {}, "ip netns exec NS sh -c 'echo 0 >/proc/sys/net/ipv4/conf/all/arp_ignore'")
	// Each sweep marks such a namespace dirty, so leave it time to be quiet in between.
	h = startHost(t, Options{Driver: LinuxBridge}, func(h *Host) { h.SetSweepInterval(2 * time.Second) })
	checkRepairs(t, h, func(plan *spec.Plan) {
		plan.Neighbours = []spec.Neighbour{{Device: plan.Links[0].Name, Address: ip("2001:db8::7"), Proxy: true}}
	}, "ip -n NS neigh del proxy 2001:db8::7 dev DEV")
}

func TestANamespaceThatASocketHoldsIsMissedAndRebuilt(t *testing.T) {
	h := startHost(t, Options{Driver: LinuxBridge}, func(h *Host) { h.SetSweepInterval(time.Hour) })
	plan := watchedPlan(h.namespace())
	h.apply(plan)
	_, await := h.watch(plan.Namespace)
	socket, err := namespace.Dial(t.Context(), plan.Namespace, "udp", netip.MustParseAddrPort("127.0.0.1:9"))
	if err != nil {
		t.Fatal(err)
	}
	defer socket.Close()
	h.quiet(plan.Namespace)
	box.Sh(t, "ip netns delete %s", plan.Namespace)
	await("the deleted namespace")
	h.apply(plan)
	h.quiet(plan.Namespace)
	in(plan.Namespace).Sh(t, "ip route del default")
	await("damage to the new namespace")
}

func TestOwnWritesTrafficAndKnownFailuresAreNoDrift(t *testing.T) {
	h := startHost(t, Options{Driver: OwnBridges}, func(h *Host) { h.SetSweepInterval(time.Hour) })
	plan := watchedPlan(h.namespace())
	guest := spec.Plan{Namespace: h.namespace(), Links: []spec.Link{newPort("ns-", "watched", "10.0.0.2/24", "2001:db8::2/64")}}
	calls, _ := h.watch(plan.Namespace)
	_, awaitGuest := h.watch(guest.Namespace)
	h.apply(plan)
	h.apply(guest)
	failing := plan
	failing.Links = []spec.Link{plan.Links[0]}
	failing.Links[0].Addresses = cidrs("10.0.0.1/24", "2001:db8::1/64", "ff02::5/64")
	if _, err := h.Apply(t.Context(), failing); err == nil {
		t.Fatal("a multicast address was accepted")
	}
	mustPing(t, guest.Namespace, "10.0.0.1")
	mustPing(t, guest.Namespace, "2001:db8::1")
	// Notices are handled in order, so real damage elsewhere marks the end.
	in(guest.Namespace).Sh(t, "ip link set lo down")
	awaitGuest("the last notice")
	h.quiet(plan.Namespace)
	if calls.Load() > 0 {
		t.Errorf("%d calls", calls.Load())
	}
}

func TestWatchAddress(t *testing.T) {
	h := startHost(t, Options{Driver: LinuxBridge})
	link := newPort("ha-", "a", "169.254.192.1/18")
	link.KeptAddresses = cidrs("169.254.0.1/24")
	plan := spec.Plan{Namespace: h.namespace(), Links: []spec.Link{link}}
	ctx, stop := context.WithCancel(t.Context())
	reports, done := make(chan bool, 16), make(chan struct{})
	go func() {
		defer close(done)
		h.WatchAddress(ctx, plan.Namespace, link.Name, ip("169.254.0.1"), func(present bool) { reports <- present })
	}()
	want := func(present bool) {
		t.Helper()
		nettest.Eventually(t, "a report", func() bool { return len(reports) > 0 })
		if <-reports != present {
			t.Fatalf("want %v", present)
		}
	}
	want(false)
	for _, loss := range []string{"ip -n NS address del 169.254.0.1/24 dev DEV", "ip -n NS link delete DEV", "ip netns delete NS", ""} {
		h.apply(plan)
		in(plan.Namespace).Sh(t, "ip address add 169.254.0.1/24 dev %s", link.Name)
		want(true)
		if loss != "" {
			box.Sh(t, "%s", strings.NewReplacer("NS", string(plan.Namespace), "DEV", link.Name).Replace(loss))
			want(false)
		}
	}
	stop()
	<-done
	if len(reports) > 0 {
		t.Error("a report too many")
	}
}
