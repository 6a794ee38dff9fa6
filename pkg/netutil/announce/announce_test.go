package announce

import (
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"netagent/internal/nettest"
	"netagent/pkg/netutil/internal/udptest"
	"netagent/pkg/netutil/spec"
)

func TestMain(m *testing.M) { nettest.Main(m) }

func runAnnouncer(t *testing.T, interval time.Duration) *Announcer {
	a := New(slog.Default(), func(string) bool { return false })
	a.intervals = slices.Repeat([]time.Duration{interval}, len(roundIntervals))
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { a.Run(ctx) })
	t.Cleanup(func() { cancel(); running.Wait() })
	return a
}

func (a *Announcer) idle() bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return len(a.queues) == 0
}

func TestNeighboursLearnAnnouncedAddresses(t *testing.T) {
	router, neighbour := nettest.NewPlace(t), nettest.NewPlace(t)
	nettest.Join(t, router, "qg-1", neighbour, "eth0")
	router.Sh(t, `ip link set qg-1 address 02:00:00:00:00:01
		ip address add 203.0.113.2/24 dev qg-1; ip address add 2001:db8::2/64 dev qg-1 nodad
		ip route add 203.0.113.3 dev lo; ip neighbour add proxy 2001:db8::3 dev qg-1`)
	neighbour.Sh(t, "ip address add 203.0.113.1/24 dev eth0; ip address add 2001:db8::1/64 dev eth0 nodad")
	const old, learned = "lladdr 02:00:00:00:00:99", "lladdr 02:00:00:00:00:01"
	want := map[string]string{
		"203.0.113.2": learned, "203.0.113.3": learned, "203.0.113.4": old,
		"2001:db8::2": learned + " router", "2001:db8::3": learned + " router", "2001:db8::4": old,
	}
	var addresses []netip.Addr
	for address := range want {
		neighbour.Sh(t, "ip neighbour add %s dev eth0 %s nud stale", address, old)
		addresses = append(addresses, netip.MustParseAddr(address))
	}
	a := runAnnouncer(t, 10*time.Millisecond)
	a.Announce(spec.Namespace(router), "qg-1", addresses)
	a.Announce(spec.Namespace(router), "missing", addresses)
	a.Announce("missing", "qg-1", addresses)
	nettest.Eventually(t, "the announcements end", a.idle)
	for address, entry := range want {
		if got := neighbour.Sh(t, "ip neighbour show %s", address); !strings.Contains(got, entry) {
			t.Errorf("got %q, want %q", got, entry)
		}
	}
	if sockets := router.Sh(t, "wc -l </proc/net/packet"); sockets != "1" {
		t.Errorf("/proc/net/packet has %s lines", sockets)
	}
}

func TestAnnouncementsAreRepeatedLongerOnASilentPort(t *testing.T) {
	const count = 1000
	router, neighbour := nettest.NewPlace(t), nettest.NewPlace(t)
	for _, place := range []nettest.Place{router, neighbour} {
		place.Sh(t, "echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6")
	}
	nettest.Join(t, router, "qg-1", neighbour, "eth0")
	var addresses []netip.Addr
	var script strings.Builder
	for address := netip.MustParseAddr("198.18.0.1"); len(addresses) < count; address = address.Next() {
		addresses = append(addresses, address)
		fmt.Fprintf(&script, "address add %s/32 dev qg-1\n", address)
	}
	router.Sh(t, "ip -batch - <<END\n%sEND", &script)
	a := runAnnouncer(t, 10*time.Millisecond)
	expect := func(send func(spec.Namespace, string, []netip.Addr), rounds int) {
		t.Helper()
		send(spec.Namespace(router), "qg-1", addresses)
		nettest.Eventually(t, "the announcements end", a.idle)
		if got := neighbour.Sh(t, "cat /sys/class/net/eth0/statistics/rx_packets"); got != fmt.Sprint(2*count*rounds) {
			t.Fatalf("%s packets so far, want %d rounds", got, rounds)
		}
	}
	expect(a.Announce, 6)
	expect(a.Reannounce, 6+1)
	neighbour.Sh(t, "ip address add 192.0.2.1/24 dev eth0; ip neighbour add 192.0.2.2 dev eth0 lladdr 02:00:00:00:00:02")
	if _, err := udptest.Listen(t, neighbour, "192.0.2.1:1").WriteToUDPAddrPort(nil, netip.MustParseAddrPort("192.0.2.2:1")); err != nil {
		t.Fatal(err)
	}
	expect(a.Announce, 6+1+3)
}

func TestNothingIsAnnouncedWhileAPortIsCutOff(t *testing.T) {
	router, neighbour := nettest.NewPlace(t), nettest.NewPlace(t)
	for _, place := range []nettest.Place{router, neighbour} {
		place.Sh(t, "echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6")
	}
	nettest.Join(t, router, "qg-1", neighbour, "eth0")
	router.Sh(t, "ip address add 203.0.113.2/24 dev qg-1")
	a := runAnnouncer(t, 10*time.Millisecond)
	rounds := 0
	a.cutOff = func(string) bool { rounds++; return rounds <= 4 }
	a.Announce(spec.Namespace(router), "qg-1", []netip.Addr{netip.MustParseAddr("203.0.113.2")})
	nettest.Eventually(t, "the announcements end", a.idle)
	if got := neighbour.Sh(t, "cat /sys/class/net/eth0/statistics/rx_packets"); got != "4" {
		t.Errorf("%s packets, want the two each of the fifth and the sixth round", got)
	}
}
