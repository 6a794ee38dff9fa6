package dns

import (
	"fmt"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	mdns "github.com/miekg/dns"

	"netagent/internal/nettest"
	"netagent/pkg/guest/socket"
)

func send(t *testing.T, conn *mdns.Conn, names ...string) {
	for _, name := range names {
		if err := conn.WriteMsg(question(name, mdns.TypeA)); err != nil {
			t.Fatal(err)
		}
	}
}

func receive(conn *mdns.Conn) *mdns.Msg {
	_ = conn.SetReadDeadline(time.Now().Add(time.Minute))
	return must(conn.ReadMsg())
}

// unless is silent while deaf is set.
func unless(deaf *atomic.Bool, handle mdns.HandlerFunc) mdns.HandlerFunc {
	return func(w mdns.ResponseWriter, query *mdns.Msg) {
		if !deaf.Load() {
			handle(w, query)
		}
	}
}

func TestSilenceIsNoDenial(t *testing.T) {
	t.Parallel()
	n := newTenant(t, run(t, New(upstreams("10.0.0.53"))), "web 10.0.0.10")
	var deaf atomic.Bool
	newUpstream(t, n.guest, "10.0.0.53:53", unless(&deaf, always("0 A 192.0.2.1")))
	questions := []*mdns.Msg{
		question("ldap.cloud.test.", mdns.TypeA), question("printer.", mdns.TypeA),
		question("99.0.0.10.in-addr.arpa.", mdns.TypePTR), question("web.cloud.test.", mdns.TypeMX),
	}
	for _, when := range []string{"from the start", "after an answer"} {
		deaf.Store(true)
		conn := n.dial(t, "udp")
		for _, q := range questions {
			_ = conn.WriteMsg(q)
		}
		for range questions {
			if answer := receive(conn); answer.Rcode != mdns.RcodeServerFailure {
				t.Errorf("%s: got %v", when, answer)
			}
		}
		deaf.Store(false)
		n.expect(t, "example.org", "NOERROR 192.0.2.1")
		n.expect(t, "ldap.cloud.test", "NOERROR 192.0.2.1")
	}
}

func TestWithNoWayOutOwnNamesDoNotWait(t *testing.T) {
	t.Parallel()
	r := run(t, New(upstreams("10.0.0.53")))
	n := newTenant(t, r, "web 10.0.0.10")
	newUpstream(t, n.guest, "10.0.0.53:53", silent)
	conn := n.dial(t, "udp")
	want := map[string]int{"nobody.cloud.test.": mdns.RcodeServerFailure, "host-10-0-0-99.cloud.test.": mdns.RcodeNameError}
	for range 2 {
		send(t, conn, "example.org.", "nobody.cloud.test.", "host-10-0-0-99.cloud.test.")
		for range want {
			answer := receive(conn)
			if rcode, own := want[answer.Question[0].Name]; !own || answer.Rcode != rcode {
				t.Errorf("got %v", answer)
			}
		}
		receive(conn)
	}
	n.expect(t, "web.cloud.test AAAA", "NOERROR")

	n.endpoint.Names = names("- 10.0.0.10")
	n.endpoint.Names.Settings.Domain = placeholderDomain
	n.server.Update(n.endpoint)
	n.expect(t, "nobody.openstacklocal", "NXDOMAIN")
	n.expect(t, "host-10-0-0-10.openstacklocal MX", "NOERROR")
}

func TestADeadFirstUpstreamFailsNoRealName(t *testing.T) {
	t.Parallel()
	r := run(t, New(upstreams("10.0.0.53", "10.0.0.54")))
	n := newTenant(t, r)
	newUpstream(t, n.guest, "10.0.0.53:53", silent)
	newUpstream(t, n.guest, "10.0.0.54:53", always("60 A 192.0.2.1"))
	// A stalled machine may miss the time, and then starts afresh.
	nettest.Eventually(t, "the first query after a start is answered", func() bool {
		n.server.Close()
		n.start(t, r, n.listen(t, "tap0"))
		return n.dig("www.cloud.test") == "NOERROR 192.0.2.1"
	})
}

func TestLostQueriesAreSentAgain(t *testing.T) {
	t.Parallel()
	n := newTenant(t, run(t, New(upstreams("10.0.0.53"))))
	var heard atomic.Int32
	newUpstream(t, n.guest, "10.0.0.53:53", func(w mdns.ResponseWriter, query *mdns.Msg) {
		if heard.Add(1) > 3 {
			always("60 A 192.0.2.1")(w, query)
		}
	})
	n.expect(t, "example.org", "NOERROR 192.0.2.1")
}

func TestAGuestsRetryOutlivesTheQueryThatItJoins(t *testing.T) {
	t.Parallel()
	n := newTenant(t, run(t, New(upstreams("10.0.0.53"))))
	var deaf atomic.Bool
	deaf.Store(true)
	newUpstream(t, n.guest, "10.0.0.53:53", unless(&deaf, always("60 A 192.0.2.1")))
	first, retry := n.dial(t, "udp"), n.dial(t, "udp")
	send(t, first, "example.org.")
	time.Sleep(forwardTimeout - time.Second)
	send(t, retry, "Example.ORG.")
	receive(first)
	deaf.Store(false)
	if answer := receive(retry); len(answer.Answer) != 1 || answer.Question[0].Name != "Example.ORG." {
		t.Errorf("got %v", answer)
	}
}

func TestMergedQueriesKeepTheirSpelling(t *testing.T) {
	t.Parallel()
	r := run(t, New(upstreams("10.0.0.53")))
	n := newTenant(t, r)
	var deaf atomic.Bool
	deaf.Store(true)
	u := newUpstream(t, n.guest, "10.0.0.53:53", unless(&deaf, always("60 A 192.0.2.1")))
	conns := map[string]*mdns.Conn{"example.org.": n.dial(t, "udp"), "EXAMPLE.org.": n.dial(t, "udp")}
	for name, conn := range conns {
		send(t, conn, name)
	}
	nettest.Eventually(t, "both wait", func() bool { return r.forwards.Held() == len(conns) })
	deaf.Store(false)
	for name, conn := range conns {
		if answer := receive(conn); len(answer.Answer) != 1 || answer.Question[0].Name != name {
			t.Errorf("%s got %v", name, answer)
		}
	}
	for _, h := range u.hearings() {
		if h.query.Question[0] != u.hearings()[0].query.Question[0] {
			t.Error("the queries were not merged")
		}
	}
}

func TestOneDomainsDeadServerSparesOtherNames(t *testing.T) {
	t.Parallel()
	for name, entries := range map[string][]string{
		"its own upstream":    {"10.0.0.53", "/corp.example/10.0.0.54"},
		"behind the upstream": {"10.0.0.53"},
	} {
		t.Run(name, func(t *testing.T) {
			r := run(t, New(upstreams(entries...)))
			n := newTenant(t, r)
			newUpstream(t, n.guest, "10.0.0.54:53", silent)
			newUpstream(t, n.guest, "10.0.0.53:53", func(w mdns.ResponseWriter, query *mdns.Msg) {
				if !strings.HasSuffix(query.Question[0].Name, ".corp.example.") {
					always("60 A 192.0.2.1")(w, query)
				}
			})
			busy := n.dial(t, "tcp")
			for i := range 200 {
				send(t, busy, fmt.Sprintf("n%d.corp.example.", i))
			}
			if answer := receive(busy); answer.Rcode != mdns.RcodeServerFailure {
				t.Errorf("past the limit: %v", answer)
			}
			n.expect(t, "other.example.org", "NOERROR 192.0.2.1")
		})
	}
}

func TestWhoMakesRoom(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ask := func(s *Server, name string) *pendingQuery {
			_, pending := s.answer(must(question(name, mdns.TypeA).Pack()), netip.Addr{}, socket.UDP, nil)
			return pending
		}
		for _, c := range []struct {
			dead, newcomer string
			after          time.Duration
			admitted       bool
		}{
			{"n%d.corp.example.", "www.example.org.", 0, true},
			{"www.example%d.org.", "www.corp.example.", 0, true},
			{"n%d.example.com.", "www.example.org.", 0, true},
			{"n%d.example.com.", "www.example.com.", 0, false},
			{"n%d.dead.example.com.", "www.example.com.", attemptInterval, true},
		} {
			s := New(upstreams("192.0.2.53", "/corp.example/192.0.2.54")).newServer(Endpoint{Names: names()})
			bystander := ask(s, "slow.example.net.")
			time.Sleep(time.Millisecond)
			for i := range 1000 {
				ask(s, fmt.Sprintf(c.dead, i))
			}
			time.Sleep(c.after)
			if admitted := ask(s, c.newcomer) != nil; admitted != c.admitted || s.resolver.forwards.Held() != forwardSizes.Each {
				t.Errorf("%+v: admitted is %t, with %d in flight", c, admitted, s.resolver.forwards.Held())
			}
			if oneDomain := strings.HasPrefix(c.dead, "n%d"); oneDomain && bystander.ctx.Err() != nil {
				t.Errorf("%+v: another domain's query was displaced", c)
			}
			s.Close()
		}
	})
}

func TestEachDomainRemembersItsOwnUpstream(t *testing.T) {
	t.Parallel()
	n := newTenant(t, run(t, New(upstreams("10.0.0.53", "10.0.0.54", "/corp.example/fd00::10"))))
	dead := newUpstream(t, n.guest, "10.0.0.53:53", silent)
	newUpstream(t, n.guest, "10.0.0.54:53", always("0 A 192.0.2.1"))
	newUpstream(t, n.guest, "[fd00::10]:53", always("0 A 192.0.2.2"))
	const rounds = 4
	for range rounds {
		n.expect(t, "example.org", "NOERROR 192.0.2.1")
		n.expect(t, "corp.example", "NOERROR 192.0.2.2")
	}
	if heard := len(dead.hearings()); heard >= rounds {
		t.Errorf("the dead upstream was asked %d times", heard)
	}
}

func TestAnUpstreamsFaultIsNeitherFinalNorKept(t *testing.T) {
	t.Parallel()
	for name, faulty := range map[string]mdns.HandlerFunc{
		"failure": func(w mdns.ResponseWriter, query *mdns.Msg) {
			_ = w.WriteMsg(new(mdns.Msg).SetRcode(query, mdns.RcodeServerFailure))
		},
		"referral": func(w mdns.ResponseWriter, query *mdns.Msg) {
			answer := reply(query)
			answer.Ns = []mdns.RR{must(mdns.NewRR(". 60 NS ns.test."))}
			_ = w.WriteMsg(answer)
		},
		"malformed": func(w mdns.ResponseWriter, query *mdns.Msg) {
			wire := must(reply(query, "60 A 192.0.2.66").Pack())
			_, _ = w.Write(wire[:len(wire)-optLength-1])
		},
		"truncated to nothing": func(w mdns.ResponseWriter, query *mdns.Msg) {
			answer := reply(query)
			answer.Truncated = true
			_ = w.WriteMsg(answer)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := newTenant(t, run(t, New(upstreams("10.0.0.53"))))
			var mended atomic.Bool
			newUpstream(t, n.guest, "10.0.0.53:53", func(w mdns.ResponseWriter, query *mdns.Msg) {
				if mended.Load() {
					always("60 A 192.0.2.1")(w, query)
				} else {
					faulty(w, query)
				}
			})
			n.expect(t, "+ignore example.org", "SERVFAIL")
			mended.Store(true)
			n.expect(t, "example.org", "NOERROR 192.0.2.1")
		})
	}
}

func TestEveryUpstreamOfALongListIsReached(t *testing.T) {
	t.Parallel()
	n := newTenant(t, run(t, New(upstreams("10.0.0.53#1", "10.0.0.53#2", "10.0.0.53#3", "10.0.0.53#4", "10.0.0.53"))))
	newUpstream(t, n.guest, "10.0.0.53:53", always("60 A 192.0.2.1"))
	n.expect(t, "example.org", "NOERROR 192.0.2.1")
}

func TestAnUpstreamWhoseTCPIsSilent(t *testing.T) {
	t.Parallel()
	n := newTenant(t, run(t, New(upstreams("10.0.0.53", "/two.example/10.0.0.53", "/two.example/10.0.0.54"))))
	newUpstream(t, n.guest, "10.0.0.54:53", always("60 A 192.0.2.2"))
	newUpstream(t, n.guest, "10.0.0.53:53", func(w mdns.ResponseWriter, query *mdns.Msg) {
		if w.RemoteAddr().Network() == "udp" {
			answer := reply(query, "60 A 192.0.2.1")
			answer.Truncated = true
			_ = w.WriteMsg(answer)
		}
	})
	n.expect(t, "two.example", "NOERROR 192.0.2.2")
	udp, tcp := n.dial(t, "udp"), n.dial(t, "tcp")
	send(t, udp, "example.org.")
	send(t, tcp, "example.org.")
	if answer := receive(udp); !answer.Truncated || len(answer.Answer) != 1 {
		t.Errorf("over UDP: %v", answer)
	}
	if answer := receive(tcp); answer.Rcode != mdns.RcodeServerFailure {
		t.Errorf("over TCP: %v", answer)
	}
}

func TestUpstreamsAreOfferedOnlyWhatNeedsNoFragments(t *testing.T) {
	t.Parallel()
	n := newTenant(t, run(t, New(upstreams("10.0.0.53"))))
	text := strings.Repeat(` "`+strings.Repeat("x", 250)+`"`, 5)
	// This one ignores the offer.
	u := newUpstream(t, n.guest, "10.0.0.53:53", always("60 TXT"+text))
	n.expect(t, "+bufsize=4096 example.org TXT", "NOERROR"+text)
	for _, h := range u.hearings() {
		if size := h.query.IsEdns0().UDPSize(); size != 1232 {
			t.Errorf("it was offered %d bytes", size)
		}
	}
}
