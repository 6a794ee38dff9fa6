package dnsmasq

import (
	"bytes"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"netagent/internal/nettest"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
	"netagent/pkg/state"
)

func TestMain(m *testing.M) { nettest.Main(m) }

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// newDaemons returns an instance with one guest, which has not been served yet.
func newDaemons(t *testing.T, settings Settings) (*Daemons, Instance, nettest.Place) {
	server, guest := nettest.NewPlace(t), nettest.NewPlace(t)
	nettest.Join(t, server, "tap0", guest, "eth0")
	server.Sh(t, "ip address add 10.0.0.2/24 dev tap0; ip address add 2001:db8::2/64 dev tap0 nodad")
	guest.Sh(t, "ip link set eth0 down; ip link set eth0 address %s up", guestPort().MAC)
	// Not t.TempDir, into which dnsmasq's own user cannot look.
	path, err := os.MkdirTemp("/run", "state")
	check(t, err)
	check(t, os.Chmod(path, 0o755))
	log := slog.New(slog.DiscardHandler)
	store, err := state.Open(path, "host", log)
	check(t, err)
	settings.Domain, settings.LeaseMax = "example.test", 1000
	s := New(Options{Settings: settings, Store: store, Logger: log, Revived: func(neutron.ID, []spec.Change, error) {}})
	instance := Instance{
		Namespace: spec.Namespace(server), Folder: filepath.Join(path, networkID), Network: sampleNetwork(guestPort()),
		Devices: map[netip.Prefix]string{netip.MustParsePrefix("10.0.0.0/24"): "tap0", netip.MustParsePrefix("2001:db8::/64"): "tap0"},
	}
	t.Cleanup(func() {
		s.Close()
		_ = s.Process(instance.Folder, networkID).Signal(9)
	})
	return s, instance, guest
}

func serve(t *testing.T, s *Daemons, instance Instance) string {
	t.Helper()
	changes, err := s.Serve(t.Context(), instance)
	check(t, err)
	return fmt.Sprint(changes)
}

func TestLeasesOfBothFamiliesAreReleased(t *testing.T) {
	s, instance, guest := newDaemons(t, Settings{})
	serve(t, s, instance)
	guest.Start(t, "until ip -6 address show dev eth0 scope link -tentative | grep -q fe80; do sleep 0.1; done; "+
		"exec dhclient -6 -d -sf /bin/true -lf %[1]s/leases -pf %[1]s/pid eth0", t.TempDir())
	nettest.Eventually(t, "the guest has both leases", func() bool { return len(s.readLeases(instance.Folder).leases) == 2 })

	// Serve would hide a release that does not work behind a restart.
	nettest.Eventually(t, "both leases are released", func() bool { return s.releaseStale(t.Context(), instance, leaseTable{}, nil, nil) })
	same(t, "the leases left", len(s.readLeases(instance.Folder).leases), 0)
}

func TestRestartStandsInForAMissingReleaseProgram(t *testing.T) {
	s, instance, _ := newDaemons(t, Settings{})
	serve(t, s, instance)
	programs := t.TempDir()
	nettest.Place("").Sh(t, "ln -s $(command -v dnsmasq) %s", programs)
	path := os.Getenv("PATH")
	t.Setenv("PATH", programs)
	instance.Network = instance.Network.WithoutPort(guestID)
	changes := serve(t, s, instance)
	t.Setenv("PATH", path)
	same(t, "a restart", strings.Contains(changes, "add process dnsmasq"), true)
	text, err := os.ReadFile(instance.path(leasesFile))
	check(t, err)
	same(t, "the lease's presence", bytes.Contains(text, []byte("10.0.0.10")), false)
}

func TestChangedConfigFileRestarts(t *testing.T) {
	config := filepath.Join(t.TempDir(), "dnsmasq.conf")
	check(t, os.WriteFile(config, nil, 0o644))
	s, instance, _ := newDaemons(t, Settings{ConfigFile: config})
	serve(t, s, instance)
	same(t, "a second pass", serve(t, s, instance), "[]")
	differences, err := s.Diff(t.Context(), instance)
	check(t, err)
	same(t, "the differences", len(differences), 0)
	check(t, os.Chtimes(instance.path(pidFile), time.Time{}, time.Now().Add(-time.Hour)))
	same(t, "the next pass", serve(t, s, instance), "[add process dnsmasq: dnsmasq_config_file changed]")
}
