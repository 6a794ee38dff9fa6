package shaping

import (
	"errors"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"netagent/internal/nettest"
	"netagent/pkg/netutil/internal/udptest"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

func TestMain(m *testing.M) { nettest.Main(m) }

var gateway = netip.MustParseAddr("203.0.113.2")

type limitLab struct {
	router, outside nettest.Place
	handle          *netlink.Handle
}

func newLimitLab(t *testing.T) limitLab {
	lab := limitLab{router: nettest.NewPlace(t), outside: nettest.NewPlace(t)}
	nettest.Join(t, lab.router, "qg-1", lab.outside, "eth0")
	lab.router.Sh(t, "ip address add 203.0.113.2/24 dev qg-1; ip address add 203.0.113.3/24 dev qg-1")
	lab.outside.Sh(t, "ip address add 203.0.113.1/24 dev eth0")
	if err := namespace.Do(spec.Namespace(lab.router), func() (err error) { lab.handle, err = netlink.NewHandle(unix.NETLINK_ROUTE); return err }); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(lab.handle.Close)
	return lab
}

// apply also checks that Diff foresees what changes, and that nothing differs afterwards.
func (l limitLab) apply(t *testing.T, limits ...spec.RateLimit) {
	t.Helper()
	var changes [3][]spec.Change
	for i, write := range []bool{false, true, false} {
		var err error
		changes[i], err = Reconcile(spec.Namespace(l.router), l.handle, []spec.Link{{Name: "qg-1", Limits: limits}}, write)
		if err != nil {
			t.Fatal(err)
		}
	}
	if !slices.Equal(changes[0], changes[1]) || len(changes[2]) > 0 {
		t.Fatalf("for %v, diff, apply and diff gave %v", limits, changes)
	}
}

func (l limitLab) state(t *testing.T) string {
	return l.router.Sh(t, "tc qdisc | sed 's/refcnt [0-9]*//'; tc filter show dev qg-1 ingress; ip -br link show type ifb")
}

// limitPasses offers a burst of 400 kB, and reports whether all of it arrived, and whether any.
func limitPasses(t *testing.T, from nettest.Place, source string, to nettest.Place, destination string) (all, some bool) {
	const packets = 400
	sender, receiver := udptest.Listen(t, from, source+":0"), udptest.Listen(t, to, destination+":0")
	raw, _ := sender.SyscallConn()
	_ = raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, 8<<20) })
	raw, _ = receiver.SyscallConn()
	_ = raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 8<<20) })
	buffer, received := make([]byte, 1000), 0
	for i := range packets {
		if _, err := sender.WriteTo(buffer, receiver.LocalAddr()); err != nil {
			t.Fatal(err)
		}
		if i == 0 { // The neighbour's queue would drop a burst.
			_ = receiver.SetReadDeadline(time.Now().Add(time.Minute))
			if _, err := receiver.Read(buffer); err != nil {
				return false, false
			}
		}
	}
	for _ = receiver.SetReadDeadline(time.Now().Add(time.Second)); received < packets-1; received++ {
		if _, err := receiver.Read(buffer); err != nil {
			break
		}
	}
	return received == packets-1, true
}

func TestLimitsHoldOneAddressInOneDirection(t *testing.T) {
	lab := newLimitLab(t)
	for _, inbound := range []bool{true, false} {
		lab.apply(t, spec.RateLimit{Address: gateway, Inbound: inbound, Kbps: 80})
		for _, address := range []string{"203.0.113.2", "203.0.113.3"} {
			limited := address == gateway.String()
			if all, some := limitPasses(t, lab.outside, "203.0.113.1", lab.router, address); !some || all == (limited && inbound) {
				t.Errorf("inbound limit %t: to %s passed all %t, some %t", inbound, address, all, some)
			}
			if all, some := limitPasses(t, lab.router, address, lab.outside, "203.0.113.1"); !some || all == (limited && !inbound) {
				t.Errorf("inbound limit %t: from %s passed all %t, some %t", inbound, address, all, some)
			}
		}
	}
	lab.apply(t, spec.RateLimit{Address: gateway, Kbps: 2000, BurstKbit: 400})
	if got := lab.router.Sh(t, "tc class show dev qg-1"); !strings.Contains(got, "rate 2Mbit ceil 2Mbit burst 50000b") {
		t.Errorf("tc reads the class as %s", got)
	}
}

func TestLimitsFollowAnyPlanAndLeaveNothing(t *testing.T) {
	lab := newLimitLab(t)
	clean := lab.state(t)
	limit := rapid.Custom(func(t *rapid.T) spec.RateLimit {
		// Addresses share their last bytes, and so compete for a class.
		address := [4]byte{10, rapid.ByteRange(0, 2).Draw(t, "network"), 0, rapid.ByteRange(0, 2).Draw(t, "host")}
		return spec.RateLimit{Address: netip.AddrFrom4(address), Inbound: rapid.Bool().Draw(t, "inbound"), Kbps: rapid.Uint64().Draw(t, "rate"), BurstKbit: rapid.Uint64().Draw(t, "burst")}
	})
	for seed := range 40 {
		lab.apply(t, rapid.SliceOfN(limit, 0, 12).Example(seed)...)
	}
	lab.apply(t)
	if lab.state(t) != clean {
		t.Errorf("left:\n%s", lab.state(t))
	}
}

var limitsBothWays = []spec.RateLimit{{Address: gateway, Kbps: 80}, {Address: gateway, Kbps: 80, Inbound: true}}

func TestLimitsClearTheStockAgents(t *testing.T) {
	lab := newLimitLab(t)
	clean := lab.state(t)
	for _, limits := range [][]spec.RateLimit{nil, limitsBothWays} {
		// The police action is left out, as not every kernel has it.
		lab.router.Sh(t, `tc qdisc add dev qg-1 root handle 1: htb; tc qdisc add dev qg-1 ingress
			tc filter add dev qg-1 parent 1: protocol ip prio 1 u32 match ip src 203.0.113.2 flowid :1
			tc filter add dev qg-1 parent ffff: protocol ip prio 1 u32 match ip dst 203.0.113.2 flowid :1`)
		lab.apply(t, limits...)
		filters := lab.router.Sh(t, "tc filter show dev qg-1; tc filter show dev qg-1 ingress")
		if strings.Count(filters, "match") != len(limits) || strings.Count(filters, "flowid :1") != strings.Count(filters, "mirred") {
			t.Errorf("a stock filter is left:\n%s", filters)
		}
		lab.apply(t)
		if lab.state(t) != clean {
			t.Fatalf("left:\n%s", lab.state(t))
		}
	}
}

func TestLimitsLeaveForeignQdiscs(t *testing.T) {
	lab := newLimitLab(t)
	lab.router.Sh(t, `tc qdisc add dev qg-1 root tbf rate 1gbit burst 9m limit 9m; tc qdisc add dev qg-1 clsact
		tc filter add dev qg-1 ingress protocol ip prio 7 u32 match ip dst 192.0.2.1 flowid :7`)
	before := lab.state(t)
	_, err := Reconcile(spec.Namespace(lab.router), lab.handle, []spec.Link{{Name: "qg-1", Limits: limitsBothWays}}, true)
	if item := (*spec.ItemError)(nil); !errors.As(err, &item) || item.Address != gateway || !strings.Contains(err.Error(), "foreign tbf") {
		t.Errorf("got %v", err)
	}
	if all, some := limitPasses(t, lab.outside, "203.0.113.1", lab.router, "203.0.113.2"); all || !some {
		t.Error("the inbound limit does not hold beside clsact")
	}
	lab.apply(t)
	if lab.state(t) != before {
		t.Errorf("before:\n%s\nafter:\n%s", before, lab.state(t))
	}
}

func TestLimitsHeal(t *testing.T) {
	lab := newLimitLab(t)
	lab.apply(t, limitsBothWays...)
	ifb := ifbName("qg-1")
	for _, damage := range []string{
		"ip link delete " + ifb, "ip link set " + ifb + " down", "tc qdisc delete dev qg-1 ingress",
		"tc qdisc delete dev qg-1 root", "tc filter delete dev qg-1 parent 4e41:", "tc class change dev qg-1 classid 4e41:7102 htb rate 1gbit",
	} {
		lab.router.Sh(t, "%s", damage)
		if changes, err := Reconcile(spec.Namespace(lab.router), lab.handle, []spec.Link{{Name: "qg-1", Limits: limitsBothWays}}, false); err != nil || len(changes) == 0 {
			t.Errorf("%s went unnoticed (%v)", damage, err)
		}
		lab.apply(t, limitsBothWays...)
	}
	if all, some := limitPasses(t, lab.outside, "203.0.113.1", lab.router, "203.0.113.2"); all || !some {
		t.Error("the inbound limit does not hold")
	}
	lab.router.Sh(t, "ip link delete qg-1")
	changes, err := Reconcile(spec.Namespace(lab.router), lab.handle, nil, true)
	if err != nil || !slices.Equal(changes, []spec.Change{spec.Removed(spec.KindLimit, "device "+ifb)}) {
		t.Errorf("after its device went: %v, %v", changes, err)
	}
}
