package dns

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync"
	"time"

	mdns "github.com/miekg/dns"

	"netagent/internal/panics"
)

const (
	// forwardTimeout is below the 5 s after which a guest's C library gives up.
	forwardTimeout = 4 * time.Second
	// attemptInterval is how long an upstream has before the next one is asked as well.
	attemptInterval = 500 * time.Millisecond
	// maxAttempts is how many upstreams are asked at once.
	maxAttempts = 3

	// firstWait outlasts the start of every attempt, or one dead upstream would fail real names after each restart.
	firstWait = (maxAttempts-1)*attemptInterval + attemptInterval/2
	// neverWait is for upstreams that have never answered.
	neverWait = 100 * time.Millisecond
)

// pendingQuery is a query that is in flight.
type pendingQuery struct {
	query
	pile
	key       string
	upstreams []netip.AddrPort
	arrived   time.Time
	// ctx is cancelled when another query takes this one's place.
	ctx    context.Context
	cancel context.CancelFunc
}

// forward calls send once. It returns when the upstreams have answered or timed out, which may be later.
func (s *Server) forward(q *pendingQuery, send func(reply []byte)) {
	outcomes := s.resolver.outcomes
	defer outcomes.Recover(s.resolver.log)
	defer s.inFlight.leave(q)

	var once sync.Once
	reply := func(answer *response) {
		once.Do(func() {
			message, outcome := s.conclude(q, answer)
			outcomes.Count(outcome)
			send(message)
		})
	}
	if wait, early := s.earlyReply(q); early {
		defer panics.AfterFunc(wait, "a DNS reply", func() {
			if q.group.reach.Load() != reachGood {
				reply(nil)
			}
		}).Stop()
	}
	reply(s.askOnce(q))
}

// earlyReply says when to stop waiting for a name in the network's own zone. On a network with no way out, looking
// up a neighbour must not take a timeout for each search domain.
func (s *Server) earlyReply(q *pendingQuery) (wait time.Duration, early bool) {
	names, name, reach := s.endpoint.Load().Names, q.name(), q.group.reach.Load()
	switch {
	case reach == reachGood || !ownZone(names, name):
		return 0, false
	case reach == reachNever:
		return neverWait, true
	}
	return firstWait, !hasRouter(names) || neverPublic(names, name)
}

// conclude makes the guest's reply from the upstreams' answer, which is nil if there was none.
func (s *Server) conclude(q *pendingQuery, answer *response) ([]byte, result) {
	names, name := s.endpoint.Load().Names, q.name()
	switch {
	case answer != nil && answer.usable():
		return relay(names, &q.query, name, answer, 0, nil), forwarded
	case answer != nil && answer.passable(&q.query):
		return answer.replyTo(&q.query, 0, nil), failed
	case errors.Is(q.ctx.Err(), context.Canceled):
		return q.emptyReply(nil, mdns.RcodeServerFailure), overloaded
	case q.group.reach.Load() != reachGood && neverPublic(names, name):
		return deny(names, &q.query, name, nil), failed
	}
	return q.emptyReply(nil, mdns.RcodeServerFailure), failed
}

// flight is one asking of the upstreams. Its results may be read once done is closed.
type flight struct {
	done   chan struct{}
	answer *response
	// cut is set if the query that began it ran out of time, or was displaced.
	cut bool
}

// askOnce has one flight serve all who ask the same, which also denies a forger many ids to hit (RFC 5452, section 5).
// A query that joins late still gets its whole time.
func (s *Server) askOnce(q *pendingQuery) *response {
	for q.ctx.Err() == nil {
		f, first := s.joinFlight(q.key)
		if first {
			defer s.endFlight(q.key, f)
			f.answer = s.askUpstreams(q)
			f.cut = q.ctx.Err() != nil
			if f.answer != nil {
				s.cache.put(q.key, f.answer, time.Now())
			}
			return f.answer
		}
		select {
		case <-q.ctx.Done():
		case <-f.done:
			if f.answer != nil || !f.cut {
				return f.answer
			}
		}
	}
	return nil
}

func (s *Server) joinFlight(key string) (_ *flight, first bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if f := s.flights[key]; f != nil {
		return f, false
	}
	s.flights[key] = &flight{done: make(chan struct{})}
	return s.flights[key], true
}

func (s *Server) endFlight(key string, f *flight) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.flights, key)
	close(f.done)
}

// askUpstreams returns the first usable answer, else a truncated one, else the last refusal, else nil.
func (s *Server) askUpstreams(q *pendingQuery) (best *response) {
	var attempts sync.WaitGroup
	defer attempts.Wait()
	ctx, cancel := context.WithCancel(q.ctx)
	defer cancel()

	type attempt struct {
		upstream netip.AddrPort
		answer   *response
	}
	ended := make(chan attempt, maxAttempts)
	next := time.NewTimer(attemptInterval)
	defer next.Stop()
	waiting, running := q.group.order(q.upstreams), 0
	for {
		if len(waiting) > 0 && running < maxAttempts && ctx.Err() == nil {
			this := attempt{upstream: waiting[0]}
			waiting = waiting[1:]
			by := claim{pile: q.pile, upstream: this.upstream, additional: running > 0}
			running++
			attempts.Go(func() {
				defer func() { ended <- this }()
				defer s.resolver.outcomes.Recover(s.resolver.log)
				this.answer = s.ask(ctx, by, q)
			})
			next.Reset(attemptInterval)
		}
		if running == 0 {
			break
		}
		select {
		case <-next.C:
		case this := <-ended:
			running--
			waiting = slices.DeleteFunc(waiting, func(again netip.AddrPort) bool { return again == this.upstream })
			if this.answer == nil {
				continue
			}
			q.group.reach.Store(reachGood)
			if this.answer.usable() {
				q.group.preferred.Store(&this.upstream)
				return this.answer
			}
			if best == nil || !best.truncated() {
				best = this.answer
			}
		}
	}
	if !errors.Is(q.ctx.Err(), context.Canceled) {
		q.group.rotation.Add(maxAttempts - 1)
		q.group.reach.CompareAndSwap(reachUnknown, reachNever)
	}
	return best
}
