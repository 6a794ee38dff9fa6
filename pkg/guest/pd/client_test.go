package pd

import (
	"encoding/binary"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/insomniacslk/dhcp/dhcpv6"

	"netagent/internal/nettest"
	"netagent/pkg/guest"
	"netagent/pkg/guest/monitor"
	"netagent/pkg/neutron"
)

func TestMain(m *testing.M) { nettest.Main(m) }

const (
	subnetA neutron.ID = "aaaaaaaa-0000-4000-8000-000000000001"
	subnetB neutron.ID = "bbbbbbbb-0000-4000-8000-000000000002"
	// duidOfA is DUID-EN with the enterprise number 8888, as Kea writes it.
	duidOfA = "00:02:00:00:22:b8:aa:aa:aa:aa:00:00:40:00:80:00:00:00:00:00:00:01"
)

// uplink is a router's gateway, with Kea at its other end.
type uplink struct {
	router, upstream nettest.Place
	ns               monitor.Namespace
	dir              string

	mu   sync.Mutex
	told map[neutron.ID][]netip.Prefix
}

func newUplink(t *testing.T) *uplink {
	t.Parallel()
	u := &uplink{router: nettest.NewPlace(t), upstream: nettest.NewPlace(t), dir: t.TempDir(), told: map[neutron.ID][]netip.Prefix{}}
	u.ns = monitor.Namespace(u.router)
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

func (u *uplink) client(t *testing.T) *Client {
	client := New(Options{VendorPEN: 8888, Logger: slog.Default(), Changed: func(subnet neutron.ID, prefix netip.Prefix) {
		u.mu.Lock()
		defer u.mu.Unlock()
		u.told[subnet] = slices.Compact(append(u.told[subnet], prefix))
	}})
	t.Cleanup(client.Close)
	return client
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

func (u *uplink) want(t *testing.T, client *Client, requests ...guest.Delegation) {
	t.Helper()
	if err := client.Want(u.ns, requests); err != nil {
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
	client := u.client(t)
	u.want(t, client, request(subnetA, unassigned), request(subnetB, unassigned))
	a, b := u.await(t, subnetA, 1), u.await(t, subnetB, 1)
	if a == b || !inPool(a, 1) || !inPool(b, 1) {
		t.Fatalf("got %s and %s", a, b)
	}
	nettest.Eventually(t, "renewals", func() bool { return u.renewals() >= 3 })
	u.want(t, client, request(subnetB, b))
	nettest.Eventually(t, "the release", func() bool { return strings.Contains(u.read("log"), "DHCP6_RELEASE_PD") })
	for line := range strings.Lines(u.read("log")) {
		if strings.Contains(line, "DHCP6_RELEASE_PD") && !strings.Contains(line, duidOfA) {
			t.Errorf("another prefix was released: %s", line)
		}
	}
	client.Stop(u.ns)
	if sockets := u.router.Sh(t, "ss -Huan"); sockets != "" {
		t.Errorf("left open: %s", sockets)
	}
}

func TestASessionOutlivesAPanic(t *testing.T) {
	u := newUplink(t)
	u.kea(t, 1, 64, 600)
	client := u.client(t)
	record, panicked := client.options.Changed, false
	client.options.Changed = func(subnet neutron.ID, prefix netip.Prefix) {
		if !panicked {
			panicked = true
			panic("a bug")
		}
		record(subnet, prefix)
	}
	u.want(t, client, request(subnetA, unassigned))
	if prefix := u.await(t, subnetA, 1); !inPool(prefix, 1) {
		t.Errorf("got %s", prefix)
	}
}

func TestPrefixSurvivesARestartAndAMove(t *testing.T) {
	for _, length := range []int{64, 56} {
		t.Run(fmt.Sprint(length), func(t *testing.T) {
			u := newUplink(t)
			u.kea(t, 1, length, 600)
			client := u.client(t)
			u.want(t, client, request(subnetA, unassigned))
			prefix := u.await(t, subnetA, 1)
			client.Close()

			client = u.client(t)
			moved := request(subnetA, prefix)
			moved.Source = netip.MustParseAddr("fe80::11")
			for _, next := range []guest.Delegation{request(subnetA, prefix), moved} {
				u.want(t, client, next)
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
	u.want(t, u.client(t), request(subnetA, unassigned))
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
	u.want(t, u.client(t), request(subnetA, unassigned))
	u.await(t, subnetA, 1)
	stop()
	u.kea(t, 2, 64, 600)
	nettest.Eventually(t, "a prefix of the new server", func() bool { history := u.history(subnetA); return inPool(history[len(history)-1], 2) })
}

func TestBadRequestsAreRefused(t *testing.T) {
	client := New(Options{})
	defer client.Close()
	for _, bad := range []guest.Delegation{request("nonsense", unassigned), {Subnet: subnetA, Source: netip.MustParseAddr("2001:db8::1")}} {
		if client.Want(monitor.Namespace("none"), []guest.Delegation{bad}) == nil {
			t.Errorf("accepted %v", bad)
		}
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
