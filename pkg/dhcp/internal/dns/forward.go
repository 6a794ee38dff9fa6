package dns

import (
	"context"
	"crypto/rand"
	"net/netip"
	"slices"
	"sync"
	"time"

	mdns "github.com/miekg/dns"

	"netagent/internal/sockets"
)

const (
	// forwardTimeout is below the 5 s after which a guest's C library gives up.
	forwardTimeout = 4 * time.Second
	// attemptInterval is how long an upstream has before the next one is asked as well.
	attemptInterval = 500 * time.Millisecond
	maxAttempts     = 3
)

// What a network last saw of its upstreams.
const (
	reachUnknown int32 = iota
	reachGood
	reachLost
)

// patience is how long a name in the network's own zone waits for upstreams before it is denied. On a network with
// no way out, looking up a neighbour must not take a timeout for each search domain. The first wait outlasts the start
// of every attempt, or one dead upstream would have real names denied after each restart.
var patience = [...]time.Duration{
	reachUnknown: (maxAttempts-1)*attemptInterval + attemptInterval/2,
	reachGood:    2 * forwardTimeout,
	reachLost:    50 * time.Millisecond,
}

// pendingQuery holds one of its server's forward slots.
type pendingQuery struct {
	query
	key       string
	upstreams []netip.AddrPort
	inOwnZone bool
	// deniable names get NXDOMAIN if no upstream answers.
	deniable bool
}

// forward calls send once. It returns when the upstreams have answered or timed out, which may be later.
func (s *server) forward(q *pendingQuery, send func(reply []byte)) {
	outcomes := s.resolver.outcomes
	defer s.forwards.Release(1)
	defer outcomes.Recover(s.resolver.log)

	var once sync.Once
	reply := func(answer *response) {
		defer outcomes.Recover(s.resolver.log)
		once.Do(func() {
			switch {
			case answer != nil && answer.usable():
				outcomes.Count(forwarded)
				send(answer.replyTo(&q.query, 0, nil))
			case answer != nil:
				outcomes.Count(failed)
				send(answer.replyTo(&q.query, 0, nil))
			case q.deniable:
				// Without an SOA record, this denial is not to be cached (RFC 2308, section 5).
				outcomes.Count(failed)
				send(q.emptyReply(nil, 0, mdns.RcodeNameError))
			default:
				outcomes.Count(failed)
				send(q.emptyReply(nil, 0, mdns.RcodeServerFailure))
			}
		})
	}
	if q.deniable {
		defer time.AfterFunc(patience[s.reach.Load()], func() { reply(nil) }).Stop()
	}
	// One exchange serves all who ask the same, which also denies a forger many ids to hit (RFC 5452, section 5).
	answer, _, _ := s.flights.Do(q.key, func() (any, error) {
		answer := s.askUpstreams(q)
		if answer != nil {
			s.cache.put(q.key, answer, time.Now())
		}
		return answer, nil
	})
	reply(answer.(*response))
}

// askUpstreams returns the first usable answer, else the last refusal, else nil.
func (s *server) askUpstreams(q *pendingQuery) (last *response) {
	var attempts sync.WaitGroup
	defer attempts.Wait()
	ctx, cancel := context.WithTimeout(s.life, forwardTimeout)
	defer cancel()

	type attempt struct {
		upstream netip.AddrPort
		answer   *response
	}
	ended := make(chan attempt, maxAttempts)
	next := time.NewTimer(attemptInterval)
	defer next.Stop()
	waiting, running := s.order(q.upstreams), 0
	for len(waiting) > 0 || running > 0 {
		if len(waiting) > 0 {
			this := attempt{upstream: waiting[0]}
			waiting, running = waiting[1:], running+1
			attempts.Go(func() {
				defer func() { ended <- this }()
				defer s.resolver.outcomes.Recover(s.resolver.log)
				this.answer = s.ask(ctx, this.upstream, &q.query)
			})
			next.Reset(attemptInterval)
		}
		select {
		case <-next.C:
		case this := <-ended:
			running--
			waiting = slices.DeleteFunc(waiting, func(again netip.AddrPort) bool { return again == this.upstream })
			if this.answer == nil {
				continue
			}
			s.reach.Store(reachGood)
			if last = this.answer; last.usable() {
				s.preferred.Store(&this.upstream)
				if q.inOwnZone && last.hasRecords() && inDomain(s.endpoint.Load().Names, q.name()) {
					s.publicDomain.Store(true)
				}
				return last
			}
		}
	}
	s.rotation.Add(maxAttempts - 1)
	// One name whose servers are slow says nothing about the way to the upstreams.
	if last == nil && (q.deniable || s.reach.Load() != reachGood) {
		s.reach.Store(reachLost)
	}
	return last
}

// order lists the attempts to make: first the upstream that answered last. A lone upstream is asked twice, in case
// a datagram is lost. Of a long list, each failure brings others to the front.
func (s *server) order(upstreams []netip.AddrPort) []netip.AddrPort {
	if len(upstreams) == 1 {
		return []netip.AddrPort{upstreams[0], upstreams[0]}
	}
	start := int(s.rotation.Load() % uint32(len(upstreams)))
	ordered := slices.Concat(upstreams[start:], upstreams[:start])
	if preferred := s.preferred.Load(); preferred != nil {
		if at := slices.Index(ordered, *preferred); at > 0 {
			ordered = slices.Insert(slices.Delete(ordered, at, at+1), 0, *preferred)
		}
	}
	return ordered[:min(len(ordered), maxAttempts)]
}

// ask gets one upstream's whole answer, or nil.
func (s *server) ask(ctx context.Context, upstream netip.AddrPort, q *query) *response {
	edns := true
	answer := s.exchange(ctx, sockets.UDP, upstream, q, edns)
	if answer != nil && answer.rcode() == mdns.RcodeFormatError { // RFC 6891, section 7
		edns = false
		answer = s.exchange(ctx, sockets.UDP, upstream, q, edns)
	}
	if answer == nil || answer.flags()&flagTruncated == 0 {
		return answer
	}
	if !s.longAnswers.Wait(ctx) {
		return nil
	}
	defer s.longAnswers.Release(1)
	return s.exchange(ctx, sockets.TCP, upstream, q, edns)
}

// exchange uses a socket of its own, and so a random port, and a random id. Of the guest's query only the question
// and its flags go out.
func (s *server) exchange(ctx context.Context, transport sockets.Transport, upstream netip.AddrPort, q *query, edns bool) *response {
	namespace := s.endpoint.Load().Namespace
	if s.resolver.host != nil {
		namespace = ""
	}
	conn, err := sockets.Dial(namespace, transport, upstream, s.device.Index)
	if err != nil {
		return nil
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Now()) })()

	var random [2]byte
	_, _ = rand.Read(random[:])
	id := be.Uint16(random[:])
	request := appendHeader(nil, id, q.flags&(flagRecursionDesired|flagCheckingDisabled)|flagAuthenticData, q.question)
	if edns {
		request = appendOPT(request, mdns.RcodeSuccess, q.dnssec)
	}

	if transport == sockets.TCP {
		if writeFrame(conn, request) != nil {
			return nil
		}
		message, err := readFrame(conn, maxMessage)
		if err != nil {
			return nil
		}
		return parseResponse(message, id, q.question)
	}

	if _, err := conn.Write(request); err != nil {
		return nil
	}
	// A few stray datagrams are passed over. More are an attempt to guess the id.
	const maxStrays = 8
	buffer := make([]byte, maxDatagram+1)
	for range maxStrays {
		n, err := conn.Read(buffer)
		if err != nil {
			return nil
		}
		if n > maxDatagram {
			be.PutUint16(buffer[flagsAt:], be.Uint16(buffer[flagsAt:])|flagTruncated)
		}
		if answer := parseResponse(buffer[:n], id, q.question); answer != nil {
			return answer
		}
	}
	return nil
}
