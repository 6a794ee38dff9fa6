package conntrack

import (
	"errors"
	"log/slog"
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

	"netagent/internal/nettest"
	"netagent/pkg/netutil/spec"
)

func TestMain(m *testing.M) { nettest.Main(m) }

func TestEndingFlowsIsRetried(t *testing.T) {
	place := nettest.NewPlace(t)
	place.Sh(t, `conntrack -I -p udp -s 2001:db8::1 -d 2001:db8::2 --sport 1 --dport 2 -t 600
		for i in $(seq 100); do conntrack -I -p udp -s 10.0.0.1 -d 10.0.0.2 --sport $i --dport 2 -t 600; done
		conntrack -I -p udp -s 10.0.0.1 -d 10.0.0.3 --sport 1 --dport 2 -t 600`)
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &limit); err != nil {
		t.Fatal(err)
	}
	deleter := NewDeleter(slog.Default())
	filters := []Filter{OfAddress(netip.MustParseAddr("10.0.0.2")), OfAddress(netip.MustParseAddr("2001:db8::2"))}
	_ = unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Max: limit.Max})
	err := deleter.Delete(spec.Namespace(place), filters)
	_ = unix.Setrlimit(unix.RLIMIT_NOFILE, &limit)
	if !errors.Is(err, unix.EMFILE) {
		t.Fatalf("without descriptors: %v", err)
	}
	go deleter.Run(t.Context())
	nettest.Eventually(t, "only the bystander is left", func() bool { return place.Sh(t, "conntrack -C") == "1" })
}
