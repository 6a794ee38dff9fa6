//go:build e2e

package onehost

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/insomniacslk/dhcp/dhcpv4"
	"github.com/miekg/dns"

	"netagent/test/internal/kit"
)

const (
	floodTime = 10 * time.Second
	// Past a network's limit on forwarded queries, and within what the lab's userspace switch carries beside the other tenant's packets.
	floodRate    = 4000
	floodClients = 32
	// Of one address's connections, 256 are served or wait. The rest are turned away, and counted.
	floodIdleConns = 600
	growthLimitMiB = 32
)

// floodUDP sends floodRate packets a second to the guest's own DHCP port.
func floodUDP(ctx context.Context, conn net.Conn, sent *atomic.Int64, packet func(n int64) []byte) {
	defer conn.Close()
	const bursts = 200
	ticker := time.NewTicker(time.Second / bursts)
	defer ticker.Stop()
	for ; ctx.Err() == nil; <-ticker.C {
		for range floodRate / bursts {
			_, _ = conn.Write(packet(sent.Add(1)))
		}
	}
}

func floodMetadata(ctx context.Context, guest *kit.Guest, sent *atomic.Int64) {
	ticker := time.NewTicker(50 * time.Millisecond)
	defer ticker.Stop()
	for ; ctx.Err() == nil; <-ticker.C {
		_ = guest.Identified(http.Header{})
		sent.Add(1)
	}
}

// hoard opens metadata connections that never finish their request.
func hoard(ctx context.Context, guest *kit.Guest) {
	for n := 0; n < floodIdleConns && ctx.Err() == nil; n++ {
		if conn, err := guest.Dial("tcp", kit.MetadataAddress); err == nil {
			_, _ = io.WriteString(conn, "GET / HTTP/1.1\r\n")
			context.AfterFunc(ctx, func() { conn.Close() })
		}
	}
}

func TestOneTenantsFloodSparesAnother(t *testing.T) {
	kit.BeyondStock(t)
	host := kit.Begin(t, kit.Netagent, kit.Native)
	kit.Nova(t)
	noisy, quiet := kit.NewGuest(t, kit.NewNetwork(t, "10.30.0.0/24"), host), kit.NewGuest(t, kit.NewNetwork(t, "10.31.0.0/24"), host)
	noisy.Boot(t).AwaitIdentified(t)
	quiet.Boot(t).AwaitIdentified(t)

	mac, err := net.ParseMAC(noisy.Port.MACAddress)
	kit.Check(t, err)
	discover, err := dhcpv4.NewDiscovery(mac)
	kit.Check(t, err)
	toDHCP, err := noisy.Dial("udp", netip.AddrPortFrom(noisy.Resolver().Addr(), dhcpv4.ServerPort))
	kit.Check(t, err)
	toDNS, err := noisy.Dial("udp", noisy.Resolver())
	kit.Check(t, err)

	// Writing 5 starts the peak anew.
	for _, folder := range host.Processes(t) {
		kit.Check(t, os.WriteFile(folder+"/clear_refs", []byte("5"), 0))
	}
	before := host.Memory(t, "VmRSS")
	ctx, stop := context.WithTimeout(t.Context(), floodTime)
	defer stop()
	var flood sync.WaitGroup
	var discovers, queries, requests atomic.Int64
	flood.Go(func() { floodUDP(ctx, toDHCP, &discovers, func(int64) []byte { return discover.ToBytes() }) })
	flood.Go(func() {
		floodUDP(ctx, toDNS, &queries, func(n int64) []byte {
			// Names that no cache has, for an upstream that never answers.
			packet, _ := new(dns.Msg).SetQuestion(fmt.Sprintf("n%d.example.", n), dns.TypeA).Pack()
			return packet
		})
	})
	flood.Go(func() { hoard(ctx, noisy) })
	for range floodClients {
		flood.Go(func() { floodMetadata(ctx, noisy, &requests) })
	}

	probes := map[string]func() error{
		"lease":    func() error { _, err := quiet.AskLease(); return err },
		"DNS":      quiet.ResolvesItself,
		"metadata": func() error { return quiet.Identified(http.Header{}) },
	}
	slowest, rounds := map[string]time.Duration{}, 0
	for ; ctx.Err() == nil; time.Sleep(250 * time.Millisecond) {
		rounds++
		for name, probe := range probes {
			start := time.Now()
			if err := probe(); err != nil {
				t.Errorf("the quiet tenant got no %s: %v", name, err)
			}
			slowest[name] = max(slowest[name], time.Since(start).Round(time.Millisecond))
		}
	}
	flood.Wait()

	peak := host.Memory(t, "VmHWM")
	t.Logf("%d DHCP, %d DNS and %d metadata requests in %s", discovers.Load(), queries.Load(), requests.Load(), floodTime)
	t.Logf("the other tenant's slowest of %d: %v; memory: %.1f MiB before, %.1f MiB at the peak", rounds, slowest, before, peak)
	for name, took := range slowest {
		if took >= time.Second {
			t.Errorf("the quiet tenant waited %s for %s", took, name)
		}
	}
	if peak > before+growthLimitMiB {
		t.Errorf("memory grew by more than %d MiB", growthLimitMiB)
	}
	status, err := host.Control().Status(t.Context())
	kit.Check(t, err)
	outcomes, heard := status.Metadata, map[string]uint64{}
	for _, role := range status.Roles {
		outcomes = append(outcomes, role.Outcomes...)
	}
	for _, outcome := range outcomes {
		heard[outcome.Service] += outcome.Count
		if outcome.Count > 0 {
			t.Logf("%s %s: %d", outcome.Service, outcome.Result, outcome.Count)
		}
	}
	if min(heard["dhcp4"], heard["dns"]) < floodRate || heard["metadata"] < floodIdleConns/2 {
		t.Errorf("the flood did not reach netagent: %v", heard)
	}

	noisy.AwaitLease(t)
	kit.Await(t, "the noisy tenant is served again", noisy.ResolvesItself)
	noisy.AwaitIdentified(t)
}
