package dns

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"

	mdns "github.com/miekg/dns"
	"golang.org/x/sys/unix"

	"netagent/internal/nettest"
	"netagent/pkg/guest/dns/dnsconn"
	"netagent/pkg/guest/socket"
)

func TestOnlyTheUpstreamsFamiliesAreStocked(t *testing.T) {
	for entries, want := range map[string]string{
		"/secret.test/":                "[]",
		"10.0.0.53 ::ffff:10.0.0.54":   "[{UDP false} {TCP false}]",
		"fd00::10 /corp.test/10.0.0.1": "[{UDP true} {TCP true} {UDP false} {TCP false}]",
	} {
		if got := fmt.Sprint(sparesFor(upstreams(strings.Fields(entries)...).Upstreams)); got != want {
			t.Errorf("%s: got %s", entries, got)
		}
	}
}

func TestEachUseOfASpareHasAFreshPort(t *testing.T) {
	for entry, address := range map[string]string{"10.0.0.53": "10.0.0.53:53", "fd00::10": "[fd00::10]:53", "fe80::10": "[::]:53"} {
		t.Run(entry, func(t *testing.T) {
			n := newTenant(t, run(t, New(upstreams(entry))))
			n.guest.Sh(t, "ip -6 address flush dev eth0 scope link; ip address add fe80::10/64 dev eth0")
			u := newUpstream(t, n.guest, address, func(w mdns.ResponseWriter, query *mdns.Msg) {
				answer := reply(query, "0 A 192.0.2.1")
				answer.Truncated = w.RemoteAddr().Network() == "udp"
				_ = w.WriteMsg(answer)
			})
			n.stopAgent(t)
			const rounds = 40
			conn := n.dial(t, "tcp")
			for i := range rounds {
				if !answered(t, conn, "example.org.") {
					t.Fatalf("no answer in round %d", i)
				}
			}
			ports := map[string][]uint16{}
			for _, h := range u.hearings() {
				ports[h.from.Network()] = append(ports[h.from.Network()], netip.MustParseAddrPort(h.from.String()).Port())
			}
			if slices.IsSorted(ports["udp"]) {
				t.Errorf("the UDP ports can be foreseen: %v", ports["udp"])
			}
			for _, network := range []string{"udp", "tcp"} {
				if distinct := slices.Compact(slices.Sorted(slices.Values(ports[network]))); len(distinct) < rounds-5 {
					t.Errorf("%s ports: %v", network, ports[network])
				}
			}
			n.awaitStandingStock(t)
			if bound := n.port.Sh(t, "ss -Huan 'sport != 53'; ss -Htn 'dport = 53'"); bound != "" {
				t.Errorf("idle spares have ports: %s", bound)
			}
		})
	}
}

func TestASpareForgetsItsLastUse(t *testing.T) {
	n := newTenant(t, run(t, New(upstreams())))
	chatty := newUpstream(t, n.guest, "10.0.0.53:53", func(w mdns.ResponseWriter, query *mdns.Msg) {
		always("60 A 192.0.2.66")(w, query)
		always("60 A 192.0.2.66")(w, query)
	})
	newUpstream(t, n.guest, "10.0.0.54:53", always("60 A 192.0.2.1"))
	request := must(question("example.org.", mdns.TypeA).Pack())
	for _, transport := range []socket.Kind{socket.UDP, socket.TCP} {
		fd := must(n.spares(t.Context(), socket.Spare{Kind: transport}, 1))[0]
		defer unix.Close(fd)
		ask := func(address string) *socket.Conn {
			conn := must(connect(fd, netip.MustParseAddrPort(address), 0))
			if transport == socket.TCP {
				_ = dnsconn.WriteFrame(conn, request)
			} else {
				_, _ = conn.Write(request)
			}
			return conn
		}
		awaitEvent := func() {
			nettest.Eventually(t, "something arrives", func() bool {
				ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
				return ready > 0
			})
		}
		for name, use := range map[string]func(){
			"unread answers": func() { _ = ask("10.0.0.53:53").Close(); awaitEvent() },
			"a closed port":  func() { _ = ask("10.0.0.53:54").Close(); awaitEvent() },
			"no such host":   func() { _ = must(connect(fd, netip.MustParseAddrPort("10.0.0.99:53"), 0)).Close() },
			"no route": func() {
				if _, err := connect(fd, netip.MustParseAddrPort("192.0.2.53:53"), 0); !errors.Is(err, unix.ENETUNREACH) {
					t.Errorf("%s with no route: %v", transport, err)
				}
			},
		} {
			use()
			disconnect(fd, transport)
			conn := ask("10.0.0.54:53")
			message := make([]byte, maxDatagram)
			if transport == socket.TCP {
				message = must(dnsconn.ReadFrame(conn, maxMessage))
			} else {
				message = message[:must(conn.Read(message))]
			}
			var answer mdns.Msg
			if answer.Unpack(message) != nil || !answer.Answer[0].(*mdns.A).A.Equal(net.IPv4(192, 0, 2, 1)) {
				t.Errorf("%s after %s: got %v", transport, name, &answer)
			}
			_ = conn.Close()
			disconnect(fd, transport)
		}
	}
	if len(chatty.hearings()) != 2 {
		t.Errorf("the first upstream heard %v", chatty.hearings())
	}
}

func TestWithoutTheAgentABurstIsAnswered(t *testing.T) {
	n := newTenant(t, run(t, New(upstreams("10.0.0.53"))))
	newUpstream(t, n.guest, "10.0.0.53:53", always("60 A 192.0.2.1"))
	n.stopAgent(t)
	conn := n.dial(t, "tcp")
	for i := range forwardSizes.Each {
		send(t, conn, fmt.Sprintf("n%d.example.org.", i))
	}
	for range forwardSizes.Each {
		if answer := receive(conn); len(answer.Answer) != 1 {
			t.Fatalf("got %v", answer)
		}
	}
	n.awaitStandingStock(t)
}

func TestWithoutTheAgentADeadUpstreamIsGotPast(t *testing.T) {
	t.Parallel()
	n := newTenant(t, run(t, New(upstreams("10.0.0.53", "10.0.0.54"))))
	newUpstream(t, n.guest, "10.0.0.53:53", silent)
	newUpstream(t, n.guest, "10.0.0.54:53", always("60 A 192.0.2.1"))
	n.stopAgent(t)
	conn := n.dial(t, "tcp")
	const asked = 4 * standingUDP
	for i := range asked {
		send(t, conn, fmt.Sprintf("www.example%d.org.", i))
	}
	for range asked {
		if answer := receive(conn); len(answer.Answer) != 1 {
			t.Fatalf("got %v", answer)
		}
	}
	n.awaitStandingStock(t)
}
