package holder

import (
	"context"
	"errors"
	"io"
	"net/netip"
	"os"
	"slices"
	"testing"
	"time"

	"netagent/internal/nettest"
	"netagent/pkg/guest"
	"netagent/pkg/guest/monitor/listen/listentest"
	"netagent/pkg/neutron"
)

func TestMain(m *testing.M) { nettest.Main(m) }

func TestAHolderIsFoundAndCloseEndsItsReport(t *testing.T) {
	for _, text := range []string{"10.0.0.200", "2001:db8::200"} {
		router, machine := nettest.NewPlace(t), nettest.NewPlace(t)
		address, holder := netip.MustParseAddr(text), neutron.MAC{2, 5: 2}
		nettest.Join(t, router, "qr-1", machine, "eth0")
		machine.Sh(t, "ip link set eth0 address %s; ip address add %s/24 dev eth0", holder, address)
		wanted := guest.SharedAddresses{Device: "qr-1", MAC: neutron.MAC{2, 5: 1}, Claims: map[netip.Addr][]neutron.MAC{address: {holder, {2, 5: 3}}}}
		told := make(chan []neutron.MAC, 1)
		watcher, err := New("host").Start(wanted, listentest.Open(t, guest.Holders, router, "qr-1"), func(ctx context.Context, _ netip.Addr, holders []neutron.MAC) bool {
			told <- holders
			<-ctx.Done()
			return true
		})
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(watcher.Close)
		nettest.Eventually(t, "a report", func() bool { return len(told) > 0 })
		watcher.Close()
		if holders := <-told; !slices.Equal(holders, []neutron.MAC{holder}) {
			t.Errorf("%s is held by %v", address, holders)
		}
		if sockets := router.Sh(t, "ss -H0a"); sockets != "" {
			t.Errorf("left open: %s", sockets)
		}
	}
}

func TestAClosedWatcherReadsNoMore(t *testing.T) {
	file, sender, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	if _, err := sender.WriteString("a frame"); errors.Join(err, sender.Close()) != nil {
		t.Fatal(err)
	}
	closed, cancel := context.WithCancel(t.Context())
	cancel()
	(&Watcher{file: file, reads: New("host").reads.Tenant(nil)}).listen(closed, time.Hour)
	if left, err := io.ReadAll(file); string(left) != "a frame" {
		t.Errorf("left %q, %v", left, err)
	}
}

func TestStartNeedsASocket(t *testing.T) {
	if _, err := New("host").Start(guest.SharedAddresses{}, nil, nil); err == nil {
		t.Error("started without one")
	}
}
