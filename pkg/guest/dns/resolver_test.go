package dns

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	mdns "github.com/miekg/dns"

	"netagent/internal/nettest"
	"netagent/pkg/guest/monitor/hostdns"
)

func TestNamesOfPorts(t *testing.T) {
	n := newTenant(t, run(t, New(upstreams())), "web 10.0.0.10 fd00::10", "db 10.0.0.20", "- 10.0.0.50 fd00::50")
	for question, want := range map[string]string{
		"web.cloud.test A":              "NOERROR 10.0.0.10",
		"WeB.Cloud.TEST AAAA":           "NOERROR fd00::10",
		"web. ANY":                      "NOERROR 10.0.0.10 fd00::10",
		"-x 10.0.0.10":                  "NOERROR web.cloud.test.",
		"-x fd00::50":                   "NOERROR host-fd00--50.cloud.test.",
		"host-10-0-0-50.cloud.test":     "NOERROR 10.0.0.50",
		"db.cloud.test AAAA":            "NOERROR",
		"db.cloud.test MX":              "NOERROR",
		"nobody.cloud.test":             "NXDOMAIN",
		"-x 10.0.0.99":                  "NXDOMAIN",
		`'web\.cloud.test'`:             "REFUSED",
		"example.org":                   "REFUSED",
		"version.bind CH TXT":           "REFUSED",
		"+edns=1 +noednsneg web.":       "BADVERS",
		"+opcode=update web.cloud.test": "NOTIMP",
		// dig takes an answer only from the address that it asked.
		"db. @10.0.0.3":     "NOERROR 10.0.0.20",
		"db. @fd00::2":      "NOERROR 10.0.0.20",
		"db. @fd00::3":      "NOERROR 10.0.0.20",
		"db. @fe80::2%eth0": "NOERROR 10.0.0.20",
	} {
		n.expect(t, "+notcp "+question, want)
		n.expect(t, "+tcp "+question, want)
	}
}

func TestOnlyTheNetworksGuestsAreAnswered(t *testing.T) {
	r := run(t, New(upstreams()))
	n := newTenant(t, r, "web 10.0.0.10")
	n.guest.Sh(t, "ip address add 192.0.2.1/32 dev eth0")
	n.port.Sh(t, "ip route add default via 10.0.0.10")
	n.expect(t, "-b 192.0.2.1 +time=1 web.", "silence")
	n.expect(t, "-b 192.0.2.1 +tcp web.", "silence")
	if count(r, foreignSource) < 2 || count(r, local) != 0 {
		t.Errorf("outcomes: %v", r.Outcomes())
	}
}

func TestNetworksShareNoNameAndNoCache(t *testing.T) {
	r := run(t, New(upstreams("10.0.0.53")))
	red, blue := newTenant(t, r, "db 10.0.0.50"), newTenant(t, r, "db 10.0.0.60")
	newUpstream(t, red.guest, "10.0.0.53:53", always("60 A 192.0.2.1"))
	newUpstream(t, blue.guest, "10.0.0.53:53", always("60 A 192.0.2.2"))
	red.expect(t, "db.", "NOERROR 10.0.0.50")
	blue.expect(t, "db.", "NOERROR 10.0.0.60")
	red.expect(t, "example.org", "NOERROR 192.0.2.1")
	blue.expect(t, "example.org", "NOERROR 192.0.2.2")
}

func TestUpdateSwapsTheNames(t *testing.T) {
	n := newTenant(t, run(t, New(upstreams())), "before 10.0.0.20")
	n.endpoint.Names = names("after 10.0.0.20")
	n.server.Update(n.endpoint)
	n.expect(t, "before.", "NXDOMAIN")
	n.expect(t, "after.", "NOERROR 10.0.0.20")
}

func TestForwardingAndCaching(t *testing.T) {
	r := run(t, New(upstreams("10.0.0.53#5353")))
	n := newTenant(t, r, "web 10.0.0.10")
	text := strings.Repeat(` "`+strings.Repeat("x", 250)+`"`, 6)
	u := newUpstream(t, n.guest, "10.0.0.53:5353", func(w mdns.ResponseWriter, query *mdns.Msg) {
		answer := reply(query)
		switch name := strings.ToLower(query.Question[0].Name); name {
		case "www.example.org.", "public.cloud.test.":
			answer = reply(query, "60 A 192.0.2.80")
		case "fleeting.example.org.":
			answer = reply(query, "0 A 192.0.2.81")
		case "long.example.org.":
			answer = reply(query, "60 TXT"+text)
			if w.RemoteAddr().Network() == "udp" {
				answer.Truncate(maxDatagram)
			}
		case "gone.example.org.":
			answer.Ns = []mdns.RR{must(mdns.NewRR("example.org. 60 SOA ns. admin. 1 1 1 1 30"))}
			fallthrough
		default:
			answer.Rcode = mdns.RcodeNameError
		}
		_ = w.WriteMsg(answer)
	})
	for _, c := range []struct {
		question, want string
		upstreamHears  int
	}{
		{"+subnet=192.0.2.0/24 www.example.org", "NOERROR 192.0.2.80", 1},
		{"+tcp WWW.example.ORG", "NOERROR 192.0.2.80", 0},
		{"+noedns www.example.org", "NOERROR 192.0.2.80", 0},
		{"+dnssec www.example.org", "NOERROR 192.0.2.80", 1},
		{"+tcp public.cloud.test", "NOERROR 192.0.2.80", 1},
		{"fleeting.example.org", "NOERROR 192.0.2.81", 1},
		{"fleeting.example.org", "NOERROR 192.0.2.81", 1},
		{"gone.example.org", "NXDOMAIN", 1},
		{"gone.example.org", "NXDOMAIN", 0},
		{"without-soa.example.org", "NXDOMAIN", 1},
		{"without-soa.example.org", "NXDOMAIN", 1},
		{"+ignore long.example.org TXT", "NOERROR", 2},
		{"long.example.org TXT", "NOERROR" + text, 0},
		{"web.cloud.test AAAA", "NOERROR", 0},
		{"host-10-0-0-99.cloud.test", "NXDOMAIN", 1},
	} {
		before := len(u.hearings())
		n.expect(t, c.question, c.want)
		// A slow machine may have a query sent again.
		if heard := len(u.hearings()) - before; heard < c.upstreamHears || heard > 4*c.upstreamHears {
			t.Errorf("%s: the upstream heard %d queries, want %d", c.question, heard, c.upstreamHears)
		}
	}
	ids, ports := map[uint16]bool{}, map[string]bool{}
	for _, h := range u.hearings() {
		ids[h.query.Id], ports[h.from.String()] = true, true
		if options := h.query.IsEdns0().Option; len(options) > 0 {
			t.Errorf("a guest's options went out: %v", options)
		}
	}
	if len(ids) < 8 || len(ports) < 8 {
		t.Errorf("only %d ids and %d ports", len(ids), len(ports))
	}
}

func TestFailover(t *testing.T) {
	refusing := func(w mdns.ResponseWriter, query *mdns.Msg) {
		_ = w.WriteMsg(new(mdns.Msg).SetRcode(query, mdns.RcodeRefused))
	}
	for name, first := range map[string]mdns.HandlerFunc{"silent": silent, "refusing": refusing, "closed": nil} {
		t.Run(name, func(t *testing.T) {
			n := newTenant(t, run(t, New(upstreams("10.0.0.2", "10.0.0.53", "fd00::10"))))
			bad := new(upstream)
			if first != nil {
				bad = newUpstream(t, n.guest, "10.0.0.53:53", first)
			}
			newUpstream(t, n.guest, "[fd00::10]:53", always("60 A 192.0.2.1"))
			for i := range 4 {
				n.expect(t, fmt.Sprintf("name%d.example.org", i), "NOERROR 192.0.2.1")
			}
			if heard := len(bad.hearings()); first != nil && (heard == 0 || heard == 4) {
				t.Errorf("the bad upstream was asked %d times of 4", heard)
			}
		})
	}
}

func TestForgedAnswersArePassedOver(t *testing.T) {
	n := newTenant(t, run(t, New(upstreams("10.0.0.53"))))
	newUpstream(t, n.guest, "10.0.0.53:53", func(w mdns.ResponseWriter, query *mdns.Msg) {
		for _, forge := range []func(*mdns.Msg){
			func(m *mdns.Msg) { m.Id++ },
			func(m *mdns.Msg) { m.Response = false },
			func(m *mdns.Msg) { m.Question = nil },
			func(m *mdns.Msg) { m.Question[0].Name = "exampel.org." },
			func(m *mdns.Msg) { m.Question[0].Qtype = mdns.TypeMX },
		} {
			forged := reply(query, "60 A 192.0.2.66")
			forge(forged)
			_ = w.WriteMsg(forged)
		}
		_ = w.WriteMsg(reply(query, "60 A 192.0.2.1"))
	})
	n.expect(t, "example.org", "NOERROR 192.0.2.1")
}

func TestUpstreamWithoutEDNS(t *testing.T) {
	n := newTenant(t, run(t, New(upstreams("10.0.0.53"))))
	newUpstream(t, n.guest, "10.0.0.53:53", func(w mdns.ResponseWriter, query *mdns.Msg) {
		answer := reply(query, "60 A 192.0.2.1")
		if query.IsEdns0() != nil {
			answer = new(mdns.Msg).SetRcodeFormatError(query)
		}
		_ = w.WriteMsg(answer)
	})
	n.expect(t, "example.org", "NOERROR 192.0.2.1")
}

func TestHostResolver(t *testing.T) {
	path, options := filepath.Join(t.TempDir(), "resolv.conf"), upstreams()
	options.Host = hostdns.New(path)
	n := newTenant(t, run(t, New(options)))
	text := strings.Repeat(` "`+strings.Repeat("x", 250)+`"`, 5)
	newUpstream(t, "", "127.0.0.53:53", zone("example.org. A 192.0.2.1", "example.org. TXT"+text))
	n.expect(t, "www.cloud.test", "SERVFAIL")
	if err := os.WriteFile(path, []byte("nameserver 127.0.0.53\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	nettest.Eventually(t, "the file is read", func() bool { return len(options.Host.Servers()) > 0 })
	n.expect(t, "example.org", "NOERROR 192.0.2.1")
	n.expect(t, "example.org TXT", "NOERROR"+text)

	options.Upstreams = upstreams("10.0.0.53").Upstreams
	n = newTenant(t, run(t, New(options)))
	newUpstream(t, n.guest, "10.0.0.53:53", always("60 A 192.0.2.2"))
	n.expect(t, "example.org", "NOERROR 192.0.2.2")
}

func TestAFloodHarmsNoOtherNetwork(t *testing.T) {
	r := run(t, New(upstreams("10.0.0.53")))
	loud, quiet := newTenant(t, r), newTenant(t, r, "web 10.0.0.10")
	newUpstream(t, loud.guest, "10.0.0.53:53", silent)
	newUpstream(t, quiet.guest, "10.0.0.53:53", always("60 A 192.0.2.1"))
	for range 2 * connectionSizes.Each {
		loud.dial(t, "tcp")
	}
	flood, done := loud.dial(t, "udp"), make(chan struct{})
	var flooding sync.WaitGroup
	defer flooding.Wait()
	defer close(done)
	flooding.Go(func() {
		for i := range 1_000_000 {
			_ = flood.WriteMsg(question(fmt.Sprintf("name%d.example.org.", i), mdns.TypeA))
			if i%50 == 0 {
				select {
				case <-done:
					return
				case <-time.After(time.Millisecond):
				}
			}
		}
	})
	nettest.Eventually(t, "the flood meets its limits", func() bool { return count(r, overloaded) > 1000 })
	if forwards, connections := r.forwards.Held(), r.connections.Held(); forwards > forwardSizes.Each || connections > connectionSizes.Each {
		t.Errorf("the flood holds %d forwards and %d connections", forwards, connections)
	}
	quiet.expect(t, "web.", "NOERROR 10.0.0.10")
	quiet.expect(t, "example.org", "NOERROR 192.0.2.1")
	quiet.expect(t, "+tcp example.com", "NOERROR 192.0.2.1")
}

func TestIdleNetworksRunNoGoroutine(t *testing.T) {
	r := run(t, New(upstreams("10.0.0.53")))
	place := nettest.NewPlace(t)
	const devices = 40
	place.Sh(t, "for i in $(seq %d); do echo link add tap$i type veth; done | ip -batch -", devices)
	before := runtime.NumGoroutine()
	for i := range devices {
		n := tenant{port: place, endpoint: Endpoint{Names: names()}}
		n.start(t, r, n.listen(t, fmt.Sprint("tap", i+1)))
	}
	nettest.Eventually(t, "the goroutines end", func() bool { return runtime.NumGoroutine()-before <= devices/4 })
}

// BenchmarkUDP includes the client's work and both directions of the kernel's.
func BenchmarkUDP(b *testing.B) {
	n := newTenant(b, run(b, New(upstreams())), "web 10.0.0.10")
	conn := n.dial(b, "udp").Conn
	request, buffer := must(question("web.cloud.test.", mdns.TypeA).Pack()), make([]byte, maxDatagram)
	for b.Loop() {
		must(conn.Write(request))
		must(conn.Read(buffer))
	}
}
