package pd

import (
	"context"
	"encoding/binary"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/insomniacslk/dhcp/dhcpv6"

	"netagent/internal/nettest"
	"netagent/pkg/guest"
	"netagent/pkg/guest/monitor/listen/listentest"
	"netagent/pkg/neutron"
)

func TestMain(m *testing.M) { nettest.Main(m) }

const (
	subnetA neutron.ID = "aaaaaaaa-0000-4000-8000-000000000001"
	subnetB neutron.ID = "bbbbbbbb-0000-4000-8000-000000000002"
	// duidOfA is DUID-EN with the enterprise number 8888, as Kea writes it.
	duidOfA = "00:02:00:00:22:b8:aa:aa:aa:aa:00:00:40:00:80:00:00:00:00:00:00:01"
	duidOfB = "00:02:00:00:22:b8:bb:bb:bb:bb:00:00:40:00:80:00:00:00:00:00:00:02"
)

// uplink is a router's gateway, with Kea at its other end.
type uplink struct {
	router, upstream nettest.Place
	dir              string

	mu   sync.Mutex
	told map[neutron.ID][]netip.Prefix
}

func newUplink(t *testing.T) *uplink {
	t.Parallel()
	u := &uplink{router: nettest.NewPlace(t), upstream: nettest.NewPlace(t), dir: t.TempDir(), told: map[neutron.ID][]netip.Prefix{}}
	nettest.Join(t, u.router, "qg-1", u.upstream, "eth0")
	u.router.Sh(t, "ip address add fe80::10/64 dev qg-1")
	nettest.Eventually(t, "Kea has an address to bind", func() bool { return u.upstream.Sh(t, "ip -6 address show dev eth0 -tentative") != "" })
	return u
}

// kea delegates prefixes of a length from 2001:db8:POOL::/48, renewed every second. It returns what ends it.
func (u *uplink) kea(t *testing.T, pool, length, lifetime int) (stop func()) {
	config := fmt.Sprintf(`{"Dhcp6": {
		"interfaces-config": {"interfaces": ["eth0"]},
		"server-id": {"type": "EN", "enterprise-id": 32473, "identifier": "%02[1]d", "persist": false},
		"lease-database": {"type": "memfile", "name": "%[4]s/leases%[1]d", "lfc-interval": 0},
		"renew-timer": 1, "rebind-timer": 2, "preferred-lifetime": %[3]d, "valid-lifetime": %[3]d,
		"subnet6": [{"id": 1, "subnet": "2001:db8::/64", "interface": "eth0",
			"pd-pools": [{"prefix": "2001:db8:%[1]d::", "prefix-len": 48, "delegated-len": %[2]d}]}],
		"loggers": [{"name": "kea-dhcp6", "severity": "INFO", "output_options": [{"output": "stdout"}]}]}}`, pool, length, lifetime, u.dir)
	if err := os.WriteFile(filepath.Join(u.dir, "kea.conf"), []byte(config), 0o600); err != nil {
		t.Fatal(err)
	}
	server := u.upstream.Start(t, `cd %s; export KEA_PIDFILE_DIR=$PWD KEA_LOCKFILE_DIR=$PWD KEA_DHCP_DATA_DIR=$PWD
		rm -f *.pid; exec kea-dhcp6 -c kea.conf >>log 2>&1`, u.dir)
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(u.read("log"))
		}
	})
	return func() { _ = server.Process.Kill() }
}

func (u *uplink) read(name string) string {
	text, _ := os.ReadFile(filepath.Join(u.dir, name))
	return string(text)
}

// renewals counts the entries for subnet A in Kea's lease journal.
func (u *uplink) renewals() int { return strings.Count(u.read("leases1"), duidOfA) }

func (u *uplink) record(_ context.Context, subnet neutron.ID, prefix netip.Prefix) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.told[subnet] = slices.Compact(append(u.told[subnet], prefix))
}

func (u *uplink) start(t *testing.T, changed func(context.Context, neutron.ID, netip.Prefix), requests ...guest.Delegation) *Gateway {
	t.Helper()
	client := New(Options{VendorPEN: 8888, Logger: slog.Default()})
	t.Cleanup(client.Close)
	gateway, err := client.Start(requests, listentest.Open(t, guest.Delegating, u.router, "qg-1"), changed)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(gateway.Close)
	return gateway
}

func (u *uplink) history(subnet neutron.ID) []netip.Prefix {
	u.mu.Lock()
	defer u.mu.Unlock()
	return slices.Clone(u.told[subnet])
}

// await returns the subnet's nth prefix.
func (u *uplink) await(t *testing.T, subnet neutron.ID, nth int) netip.Prefix {
	t.Helper()
	nettest.Eventually(t, "the prefix changes", func() bool { return len(u.history(subnet)) >= nth })
	return u.history(subnet)[nth-1]
}

func request(subnet neutron.ID, current netip.Prefix) guest.Delegation {
	return guest.Delegation{Subnet: subnet, Device: "qg-1", Source: netip.MustParseAddr("fe80::10"), Current: current}
}

func update(t *testing.T, gateway *Gateway, requests ...guest.Delegation) {
	t.Helper()
	if err := gateway.Update(requests); err != nil {
		t.Fatal(err)
	}
}

var unassigned = netip.MustParsePrefix("::/64")

func inPool(prefix netip.Prefix, pool int) bool {
	return prefix.Bits() == 64 && netip.MustParsePrefix(fmt.Sprintf("2001:db8:%d::/48", pool)).Overlaps(prefix)
}

func TestPrefixesAreObtainedRenewedAndReleased(t *testing.T) {
	u := newUplink(t)
	u.kea(t, 1, 64, 600)
	gateway := u.start(t, u.record, request(subnetA, unassigned), request(subnetB, unassigned))
	a, b := u.await(t, subnetA, 1), u.await(t, subnetB, 1)
	if a == b || !inPool(a, 1) || !inPool(b, 1) {
		t.Fatalf("got %s and %s", a, b)
	}
	nettest.Eventually(t, "renewals", func() bool { return u.renewals() >= 3 })
	update(t, gateway, request(subnetB, b))
	nettest.Eventually(t, "the release", func() bool { return strings.Contains(u.read("log"), "DHCP6_RELEASE_PD") })
	for line := range strings.Lines(u.read("log")) {
		if strings.Contains(line, "DHCP6_RELEASE_PD") && !strings.Contains(line, duidOfA) {
			t.Errorf("another prefix was released: %s", line)
		}
	}
	gateway.Withdraw()
	nettest.Eventually(t, "the last release", func() bool { return regexp.MustCompile("DHCP6_RELEASE_PD.*" + duidOfB).MatchString(u.read("log")) })
	if sockets := u.router.Sh(t, "ss -Huan"); sockets != "" {
		t.Errorf("left open: %s", sockets)
	}
}

func TestASessionOutlivesAPanic(t *testing.T) {
	u := newUplink(t)
	u.kea(t, 1, 64, 600)
	panicked := false
	u.start(t, func(ctx context.Context, subnet neutron.ID, prefix netip.Prefix) {
		if !panicked {
			panicked = true
			panic("a bug")
		}
		u.record(ctx, subnet, prefix)
	}, request(subnetA, unassigned))
	if prefix := u.await(t, subnetA, 1); !inPool(prefix, 1) {
		t.Errorf("got %s", prefix)
	}
}

func TestPrefixSurvivesARestartAndAMove(t *testing.T) {
	for _, length := range []int{64, 56} {
		t.Run(fmt.Sprint(length), func(t *testing.T) {
			u := newUplink(t)
			u.kea(t, 1, length, 600)
			gateway := u.start(t, u.record, request(subnetA, unassigned))
			prefix := u.await(t, subnetA, 1)
			gateway.Close()

			gateway = u.start(t, u.record)
			moved := request(subnetA, prefix)
			moved.Source = netip.MustParseAddr("fe80::11")
			for _, next := range []guest.Delegation{request(subnetA, prefix), moved} {
				update(t, gateway, next)
				u.router.Sh(t, "ip -6 address flush dev qg-1; ip address add %s/64 dev qg-1", next.Source)
				before := u.renewals()
				nettest.Eventually(t, "renewals", func() bool { return u.renewals() >= before+2 })
			}
			if history := u.history(subnetA); len(history) != 1 || !inPool(prefix, 1) || strings.Contains(u.read("log"), "RELEASE") {
				t.Errorf("the subnet had %v", history)
			}
		})
	}
}

func TestPrefixExpiresWithoutAServer(t *testing.T) {
	u := newUplink(t)
	stop := u.kea(t, 1, 64, 4)
	u.start(t, u.record, request(subnetA, unassigned))
	u.await(t, subnetA, 1)
	stop()
	if prefix := u.await(t, subnetA, 2); prefix.IsValid() {
		t.Fatalf("got %s", prefix)
	}
	u.kea(t, 2, 64, 600)
	if prefix := u.await(t, subnetA, 3); !inPool(prefix, 2) {
		t.Errorf("got %s", prefix)
	}
}

func TestAnotherServerIsFoundByRebinding(t *testing.T) {
	u := newUplink(t)
	stop := u.kea(t, 1, 64, 600)
	u.start(t, u.record, request(subnetA, unassigned))
	u.await(t, subnetA, 1)
	stop()
	u.kea(t, 2, 64, 600)
	nettest.Eventually(t, "a prefix of the new server", func() bool { history := u.history(subnetA); return inPool(history[len(history)-1], 2) })
}

func TestALeaseIsRenewedWhileItsReportWaits(t *testing.T) {
	u := newUplink(t)
	u.kea(t, 1, 64, 600)
	gateway := u.start(t, func(ctx context.Context, subnet neutron.ID, prefix netip.Prefix) {
		<-ctx.Done()
		u.record(ctx, subnet, prefix)
	}, request(subnetA, unassigned))
	nettest.Eventually(t, "renewals", func() bool { return u.renewals() >= 3 })
	gateway.Close()
	if history := u.history(subnetA); len(history) != 1 {
		t.Errorf("Close left the reports at %v", history)
	}
}

func TestOnlyTheNewestOfWaitingReportsIsTold(t *testing.T) {
	told, proceed := make(chan netip.Prefix, 3), make(chan struct{})
	r := &reporter{ended: t.Context(), tell: func(prefix netip.Prefix) {
		told <- prefix
		<-proceed
	}}
	r.report(netip.MustParsePrefix("2001:db8:1::/64"))
	<-told
	r.report(netip.Prefix{})
	r.report(netip.MustParsePrefix("2001:db8:2::/64"))
	close(proceed)
	r.calls.Wait()
	if next := <-told; !inPool(next, 2) || len(told) > 0 {
		t.Errorf("told %s, and %d more", next, len(told))
	}
}

func TestEachSubnetAsksFromItsOwnSourceOnceThatIsThere(t *testing.T) {
	u := newUplink(t)
	u.kea(t, 1, 64, 600)
	late := request(subnetA, unassigned)
	late.Source = netip.MustParseAddr("fe80::11")
	u.start(t, u.record, late, request(subnetB, unassigned))
	u.await(t, subnetB, 1)
	if strings.Contains(u.read("log"), duidOfA) {
		t.Error("asked without the source address")
	}
	u.router.Sh(t, "ip address add %s/64 dev qg-1", late.Source)
	u.await(t, subnetA, 1)
	if neighbours := u.upstream.Sh(t, "ip -6 neighbour"); !strings.Contains(neighbours, "fe80::11 ") {
		t.Errorf("the server has answered only %s", neighbours)
	}
}

func TestBadRequestsAreRefused(t *testing.T) {
	u := newUplink(t)
	good := request(subnetB, unassigned)
	for _, bad := range []guest.Delegation{request("nonsense", unassigned), {Subnet: subnetA, Source: netip.MustParseAddr("2001:db8::1")}} {
		gateway := u.start(t, u.record, bad, good)
		if gateway.Update([]guest.Delegation{bad, good}) == nil || len(gateway.sessions) != 1 || gateway.sessions[subnetB] == nil {
			t.Errorf("with %v there are the sessions %v", bad, gateway.sessions)
		}
		gateway.Close()
	}
	if _, err := New(Options{}).Start(nil, nil, u.record); err == nil {
		t.Error("started without a socket")
	}
}

func FuzzAnswer(f *testing.F) {
	granted := question{dhcpv6.MessageTypeReply, []byte{1}, netip.MustParsePrefix("2001:db8::/56")}.encode(dhcpv6.TransactionID{}, clientID(1, subnetA), 0)
	binary.BigEndian.PutUint64(granted[len(granted)-prefixHeaderLength:], 300<<32|600)
	f.Add(granted)
	// A domain search list that is all compression pointers.
	f.Add(slices.Concat(granted, []byte{0, 24, 5, 0}, slices.Repeat([]byte{0xc0, 0}, 640)))
	// An option that is longer than its packet.
	f.Add(slices.Concat(granted, []byte{0, 24, 9, 0}, slices.Repeat([]byte{0xc0, 0}, 640)))
	f.Fuzz(func(t *testing.T, packet []byte) {
		if allocations := testing.AllocsPerRun(1, func() { _, _ = parseAnswer(packet) }); allocations > float64(50+len(packet)/4) {
			t.Errorf("%v allocations", allocations)
		}
		parsed, _ := parseAnswer(packet)
		now := time.Now()
		if l, usable := parsed.lease(netip.Prefix{}, now); usable &&
			(!l.subnet().Addr().IsGlobalUnicast() || l.renew.Before(now.Add(time.Second)) || l.rebind.Before(l.renew) || l.expiry.Before(l.rebind)) {
			t.Errorf("got %+v", l)
		}
	})
}
