package dns

import (
	"bytes"
	"fmt"
	"net/netip"
	"runtime"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	mdns "github.com/miekg/dns"
	"pgregory.net/rapid"

	"netagent/pkg/guest/socket"
)

// offline is a server without sockets.
func offline(entries ...string) *Server {
	return New(upstreams("192.0.2.53")).newServer(Endpoint{Names: names(entries...)})
}

// learn caches an answer as if an upstream had given it.
func learn(s *Server, request, answer *mdns.Msg) {
	q, _ := parseQuery(must(request.Pack()))
	s.cache.put(string(q.appendKey(nil)), parseResponse(must(answer.Pack()), request.Id, q.question), time.Now())
}

// askOffline returns nil for a query that would be forwarded.
func askOffline(s *Server, request *mdns.Msg, transport socket.Kind) *mdns.Msg {
	wire, pending := s.answer(must(request.Pack()), netip.Addr{}, transport, nil)
	if pending != nil {
		s.inFlight.leave(pending)
		return nil
	}
	answer := new(mdns.Msg)
	return must(answer, answer.Unpack(wire))
}

func TestAnswersFitOrAreTruncated(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		records, entry := make([]string, rapid.IntRange(1, 100).Draw(t, "records")), "many"
		for i := range records {
			records[i], entry = fmt.Sprint("60 A 10.0.1.", i), fmt.Sprint(entry, " 10.0.1.", i)
		}
		s := offline(entry)
		defer s.Close()
		request := question(rapid.SampledFrom([]string{"Many.cloud.test.", "Example.org."}).Draw(t, "name"), mdns.TypeA)
		whole, limit := reply(request, records...), 512
		whole.Compress = true
		learn(s, request, whole)
		if size := rapid.Uint16Range(0, 2000).Draw(t, "EDNS size"); size > 0 {
			request.SetEdns0(size, false)
			whole.SetEdns0(size, false)
			limit = min(max(int(size), 512), 1232)
		}
		answer := askOffline(s, request, socket.UDP)
		if fits := whole.Len() <= limit; answer.Truncated == fits || fits && len(answer.Answer) != len(records) {
			t.Fatalf("%d bytes for a limit of %d: %v", whole.Len(), limit, answer)
		}
		const recordLength = 16
		answer.Compress = true
		if answer.Truncated && (answer.Len() > limit || answer.Len()+recordLength <= limit) {
			t.Fatalf("a truncated answer has %d bytes for a limit of %d", answer.Len(), limit)
		}
		if answer.Id != request.Id || answer.Question[0] != request.Question[0] || len(answer.Extra) != len(request.Extra) {
			t.Fatalf("%v does not answer %v", answer, request)
		}
		answer = askOffline(s, request, socket.TCP)
		if fmt.Sprint(answer.Answer[len(records)-1].(*mdns.A).A) != fmt.Sprint("10.0.1.", len(records)-1) {
			t.Fatalf("over TCP: %v", answer)
		}
	})
}

func TestCachedAnswersAge(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := offline()
		positive, negative := question("www.example.org.", mdns.TypeA), question("www.example.org.", mdns.TypeAAAA)
		denial := reply(negative)
		denial.Ns = []mdns.RR{must(mdns.NewRR("example.org. 3600 SOA ns. admin. 1 1 1 1 30"))}
		learn(s, positive, reply(positive, "100 A 192.0.2.1", "60 A 192.0.2.2"))
		learn(s, negative, denial)

		time.Sleep(25 * time.Second)
		a, b := askOffline(s, positive, socket.UDP).Answer, askOffline(s, negative, socket.UDP).Ns
		if got := []uint32{a[0].Header().Ttl, a[1].Header().Ttl, b[0].Header().Ttl}; !slices.Equal(got, []uint32{75, 35, 5}) {
			t.Errorf("TTLs after 25 s: %v", got)
		}
		time.Sleep(5 * time.Second)
		if askOffline(s, negative, socket.UDP) != nil || askOffline(s, positive, socket.UDP) == nil {
			t.Error("after 30 s only the denial should be gone")
		}
		time.Sleep(2 * sweepInterval)
		if held := s.resolver.cache.Held(); held != 0 || askOffline(s, positive, socket.UDP) != nil {
			t.Errorf("%d bytes outlived their TTL", held)
		}
	})
}

func TestCacheIsBounded(t *testing.T) {
	r := New(upstreams("192.0.2.53"))
	for range 20 {
		s, before := r.newServer(Endpoint{Names: names()}), r.cache.Held()
		defer s.Close()
		var request *mdns.Msg
		for i := range 300 {
			request = question(fmt.Sprintf("name%d.example.org.", i), mdns.TypeTXT)
			learn(s, request, reply(request, "60 TXT "+strings.Repeat("x", 1000)))
		}
		if held := r.cache.Held(); held-before > cacheSizes.Each || held > cacheSizes.Shared+20*cacheSizes.Assured || askOffline(s, request, socket.TCP) == nil {
			t.Fatalf("one network holds %d bytes and all %d, or the newest answer is missing", held-before, held)
		}
	}
}

func TestChoiceOfUpstreams(t *testing.T) {
	r := New(upstreams("192.0.2.1", " 2001:db8::1#5353 ", "/Corp.Example./in.test/192.0.2.2", "/open.corp.example/#", "/secret.test/", "//192.0.2.3"))
	const general = "{ [192.0.2.1:53 [2001:db8::1]:5353] false}"
	for name, want := range map[string]string{
		"example.org": general, "": general, "notcorp.example": general, "www.open.corp.example": general,
		"corp.example": "{.corp.example [192.0.2.2:53] false}", "a.b.in.test": "{.in.test [192.0.2.2:53] false}",
		"a.secret.test": "{.secret.test [] true}", "printer": "{. [192.0.2.3:53] false}",
	} {
		route := r.upstreamsFor(name, nil)
		if got := fmt.Sprintf("{%s %v %t}", route.domain, route.servers, route.localOnly); got != want {
			t.Errorf("%q: got %s, want %s", name, got, want)
		}
	}
	for _, bad := range []string{"", "dns.example", "192.0.2.1:53", "192.0.2.1#0", "192.0.2.1#x", "192.0.2.1@eth0", "/corp", "/*.corp/192.0.2.1", "0.0.0.0"} {
		if _, err := ParseUpstream(bad); err == nil {
			t.Errorf("%q was accepted", bad)
		}
	}
}

func TestReverseNames(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		size := rapid.SampledFrom([]int{4, 16}).Draw(t, "size")
		address, _ := netip.AddrFromSlice(rapid.SliceOfN(rapid.Byte(), size, size).Draw(t, "address"))
		name := strings.TrimSuffix(must(mdns.ReverseAddr(address.String())), ".")
		if got, _ := addressOfReverse(name); got != address.Unmap() {
			t.Fatalf("%s gave %s", name, got)
		}
	})
}

func allocatedBy(work func()) uint64 {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	work()
	runtime.ReadMemStats(&after)
	return after.TotalAlloc - before.TotalAlloc
}

func FuzzQuery(f *testing.F) {
	for _, name := range []string{"web.cloud.test.", "10.0.0.10.in-addr.arpa.", "host-10-0-0-9.", "example.org.", must(mdns.ReverseAddr("fd00::10"))} {
		f.Add(must(question(name, mdns.TypeANY).Pack()))
		f.Add(must(question(name, mdns.TypeA).SetEdns0(1232, true).Pack()))
	}
	f.Add([]byte{0, 1, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0xc0, 12, 0, 1, 0, 1})
	s := offline("web 10.0.0.10 fd00::10")
	f.Fuzz(func(t *testing.T, request []byte) {
		var wire []byte
		var pending *pendingQuery
		if used := allocatedBy(func() { wire, pending = s.answer(request, netip.Addr{}, socket.UDP, nil) }); used > 64<<10 {
			t.Fatalf("allocated %d bytes", used)
		}
		if pending != nil {
			s.inFlight.leave(pending)
		}
		var answer mdns.Msg
		if err := answer.Unpack(wire); wire != nil && (err != nil || !answer.Response || len(wire) > maxDatagram || !bytes.Equal(wire[:2], request[:2])) {
			t.Fatalf("bad reply %x: %v", wire, err)
		}
	})
}

func FuzzResponse(f *testing.F) {
	request := question("example.org.", mdns.TypeA).SetEdns0(1232, true)
	request.Id = 1
	seed := reply(request, "60 CNAME www.example.org.", "60 A 192.0.2.1")
	seed.Compress, seed.Ns = true, []mdns.RR{must(mdns.NewRR("example.org. 60 SOA ns. admin. 1 1 1 1 30"))}
	f.Add(must(seed.Pack()))
	q, _ := parseQuery(must(request.Pack()))
	f.Fuzz(func(t *testing.T, message []byte) {
		var wire []byte
		used := allocatedBy(func() {
			if r := parseResponse(message, request.Id, q.question); r != nil {
				wire = r.replyTo(&q, max(0, r.lifetime-1), nil)
			}
		})
		if used > uint64(64<<10+4*len(message)) || len(wire) > maxDatagram {
			t.Fatalf("allocated %d bytes for a reply of %d", used, len(wire))
		}
		if wire != nil && parseResponse(wire, request.Id, q.question) == nil {
			t.Fatalf("bad reply %x", wire)
		}
	})
}

func BenchmarkAnswer(b *testing.B) {
	entries := make([]string, 10_000)
	for i := range entries {
		entries[i] = fmt.Sprintf("vm%d 10.0.%d.%d", i, i>>8, i&0xff)
	}
	s, outside := offline(entries...), question("www.example.org.", mdns.TypeA)
	defer s.Close()
	learn(s, outside, reply(outside, "3600 A 192.0.2.1"))
	for name, request := range map[string]*mdns.Msg{
		"A": question("vm77.cloud.test.", mdns.TypeA), "PTR": question("77.0.0.10.in-addr.arpa.", mdns.TypePTR), "cached": outside,
	} {
		b.Run(name, func(b *testing.B) {
			wire, buffer := must(request.Pack()), make([]byte, 0, maxDatagram)
			b.ReportAllocs()
			for b.Loop() {
				s.answer(wire, netip.Addr{}, socket.UDP, buffer)
			}
		})
	}
}
