package dns

import (
	"fmt"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	mdns "github.com/miekg/dns"

	"netagent/internal/nettest"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

const busyGuest, quietGuest = "10.0.0.10", "10.0.0.54"

func (n *tenant) dialFrom(t *testing.T, source, network string) *mdns.Conn {
	dialer := net.Dialer{LocalAddr: &net.UDPAddr{IP: net.ParseIP(source)}}
	if network == "tcp" {
		dialer.LocalAddr = &net.TCPAddr{IP: net.ParseIP(source)}
	}
	var conn net.Conn
	if err := namespace.Do(spec.Namespace(n.guest), func() (err error) {
		conn, err = dialer.Dial(network, "10.0.0.2:53")
		return err
	}); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = conn.Close() })
	return &mdns.Conn{Conn: conn}
}

func answered(t *testing.T, conn *mdns.Conn, name string) bool {
	send(t, conn, name)
	return len(receive(conn).Answer) == 1
}

func expectBlamed(t *testing.T, r *Resolver, guest string) {
	t.Helper()
	if got := r.Overloads(); len(got) != 1 || got[0].ID != names().ID || got[0].Guest != netip.MustParseAddr(guest) {
		t.Errorf("overloads: %v", got)
	}
}

func TestABusyGuestLeavesItsNeighbourForwarding(t *testing.T) {
	for _, kind := range []string{"fast", "dead"} {
		t.Run(kind, func(t *testing.T) {
			r := run(t, New(upstreams("10.0.0.53")))
			n := newTenant(t, r, "busy "+busyGuest, "quiet "+quietGuest)
			newUpstream(t, n.guest, "10.0.0.53:53", func(w mdns.ResponseWriter, query *mdns.Msg) {
				if !strings.HasPrefix(query.Question[0].Name, "dead") {
					always("60 A 192.0.2.1")(w, query)
				}
			})
			busy, quiet := n.dialFrom(t, busyGuest, "udp"), n.dialFrom(t, quietGuest, "udp")
			asked, answers := 0, 0
			for ; asked < 40 || asked < 400 && count(r, overloaded) == 0; asked++ {
				for i := range 100 {
					send(t, busy, fmt.Sprintf("%s%d-%d.example.org.", kind, asked, i))
				}
				if answered(t, quiet, fmt.Sprintf("quiet%d.example.org.", asked)) {
					answers++
				}
				time.Sleep(50 * time.Millisecond)
			}
			if answers != asked {
				t.Errorf("the neighbour got %d answers of %d", answers, asked)
			}
			expectBlamed(t, r, busyGuest)
		})
	}
}

func TestIdleConnectionsLeaveTheNeighbourTCP(t *testing.T) {
	r := run(t, New(upstreams()))
	n := newTenant(t, r, "busy "+busyGuest, "quiet "+quietGuest)
	// So many that their idle time would outlast the neighbour's patience.
	for range 500 {
		n.dialFrom(t, busyGuest, "tcp")
	}
	for i := range 20 {
		conn := n.dialFrom(t, quietGuest, "tcp")
		if !answered(t, conn, "quiet.") {
			t.Fatalf("the neighbour got %d answers", i)
		}
		_ = conn.Close()
	}
	expectBlamed(t, r, busyGuest)
}

func TestOneGuestsBurstOfConnectionsIsServed(t *testing.T) {
	n := newTenant(t, run(t, New(upstreams())), "web "+busyGuest)
	var conns []*mdns.Conn
	for range 4 * connectionSizes.Each {
		conn := n.dial(t, "tcp")
		send(t, conn, "web.")
		conns = append(conns, conn)
	}
	for i, conn := range conns {
		if len(receive(conn).Answer) != 1 {
			t.Fatalf("connection %d got no answer", i+1)
		}
		_ = conn.Close()
	}
}

func TestManyDeadUpstreamsLeaveAHealthyNetworkForwarding(t *testing.T) {
	const networks = 40
	r := run(t, New(upstreams("10.0.0.53")))
	healthy := newTenant(t, r)
	newUpstream(t, healthy.guest, "10.0.0.53:53", always("60 A 192.0.2.1"))
	var stuck []*mdns.Conn
	for range networks {
		n := newTenant(t, r)
		newUpstream(t, n.guest, "10.0.0.53:53", silent)
		stuck = append(stuck, n.dial(t, "udp"))
	}
	flood := func() {
		for _, conn := range stuck {
			for i := range 16 {
				send(t, conn, fmt.Sprintf("n%d.example.org.", i))
			}
		}
	}
	nettest.Eventually(t, "the shared part is used up", func() bool {
		flood()
		return r.forwards.Held() >= 2*forwardSizes.Shared
	})
	quiet, answers := healthy.dial(t, "udp"), 0
	const asked = 20
	for i := range asked {
		if answered(t, quiet, fmt.Sprintf("quiet%d.example.org.", i)) {
			answers++
		}
	}
	if answers != asked {
		t.Errorf("the healthy network got %d answers of %d", answers, asked)
	}
}

func TestMadeUpSourcesCountAsOneGuest(t *testing.T) {
	network := names("web 10.0.0.10 fd00::10")
	for source, want := range map[string]string{
		"10.0.0.10": "10.0.0.10", "fd00::10": "10.0.0.10", "fe80::f800:ff:fe00:0": "10.0.0.10",
		"10.0.0.99": "invalid IP", "fe80::1234": "invalid IP", "fe80::f800:ff:fe00:99": "invalid IP",
	} {
		if got := network.GuestAt(netip.MustParseAddr(source)); got.String() != want {
			t.Errorf("%s counts as %s", source, got)
		}
	}
}
