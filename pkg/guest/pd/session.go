package pd

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"math"
	mathrand "math/rand/v2"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/insomniacslk/dhcp/dhcpv6"
	"github.com/insomniacslk/dhcp/iana"

	"netagent/internal/panics"
	"netagent/internal/retry"
	"netagent/internal/wait"
	"netagent/pkg/guest"
)

const (
	// A message is repeated after firstTimeout, then ever more slowly. RFC 8415 allows pauses of up to an hour, for
	// which a tenant should not have to wait once the server is back.
	firstTimeout, lastTimeout = time.Second, 2 * time.Minute
	// confirmTime is for the Rebind that checks a prefix after a restart (section 18.2.12).
	confirmTime = 10 * time.Second
	requestTime = 30 * time.Second
	releaseTime = 2 * time.Second
	// refusalInterval follows a Request that brought no prefix.
	refusalInterval = 5 * time.Second
	// stallTimeout is how long a fault may last before it is logged. Duplicate address detection alone takes two seconds.
	stallTimeout = 5 * time.Second
)

// session obtains and keeps one subnet's prefix.
type session struct {
	port     *port
	log      *slog.Logger
	reporter *reporter
	source   netip.Addr
	duid     dhcpv6.DUID
	// current is the prefix that Neutron had at the last Update.
	current atomic.Pointer[netip.Prefix]
	cancel  context.CancelFunc
	done    chan struct{}

	// These belong to run until Close returns.
	held  lease
	stall retry.Fault
}

func (g *Gateway) startSession(request guest.Delegation, held lease) *session {
	ctx, cancel := context.WithCancel(context.Background())
	options := g.client.options
	s := &session{
		port: g.port, log: options.Logger.With("device", request.Device, "subnet", request.Subnet),
		reporter: &reporter{ended: ctx, tell: func(prefix netip.Prefix) { g.changed(ctx, request.Subnet, prefix) }},
		source:   request.Source, duid: clientID(options.VendorPEN, request.Subnet), cancel: cancel, done: make(chan struct{}), held: held,
	}
	s.stall = retry.Fault{Log: s.log, Begins: "prefix delegation is stalled; retrying"}
	s.current.Store(&request.Current)
	// The end of the session before may have cut short the report of a loss, which no renewal would repeat.
	if request.Current.IsValid() && !held.prefix.IsValid() {
		s.reporter.report(netip.Prefix{})
	}
	go func() {
		defer close(s.done)
		panics.Restart(ctx, "the prefix delegation client", func() { s.run(ctx) })
	}()
	return s
}

// Close falls silent, and releases nothing.
func (s *session) Close() {
	s.cancel()
	<-s.done
	s.reporter.calls.Wait()
}

func (s *session) run(ctx context.Context) {
	bound := s.held.prefix.IsValid() && s.ask(ctx, time.Now().Add(confirmTime), question{kind: dhcpv6.MessageTypeRebind, prefix: s.held.prefix})
	for ctx.Err() == nil {
		if bound {
			bound = s.extend(ctx)
		} else {
			bound = s.acquire(ctx)
		}
		// A prefix from before a restart has no known expiry. It stays until a server says otherwise.
		if !s.held.expiry.IsZero() && !time.Now().Before(s.held.expiry) && ctx.Err() == nil {
			s.hold(lease{})
			bound = false
		}
	}
}

// hold records a lease, or with the zero lease its loss, and tells the owner what is new to it or to Neutron.
func (s *session) hold(granted lease) {
	before, prefix := s.held.subnet(), granted.subnet()
	s.held = granted
	s.stall.Note(nil)
	if prefix != before && prefix.IsValid() {
		s.log.Info("prefix delegated", "prefix", granted.prefix)
	} else if prefix != before {
		s.log.Warn("delegated prefix lost", "prefix", before)
	}
	if prefix != before || prefix != *s.current.Load() {
		s.reporter.report(prefix)
	}
}

// extend renews the lease when that is due: with its server, and then with any.
func (s *session) extend(ctx context.Context) bool {
	held := s.held
	wait.For(ctx, time.Until(held.renew))
	if s.ask(ctx, held.rebind, question{dhcpv6.MessageTypeRenew, held.server, held.prefix}) {
		return true
	}
	// An early end is a refusal, after which the client starts over.
	return !time.Now().Before(held.rebind) && s.ask(ctx, held.expiry, question{kind: dhcpv6.MessageTypeRebind, prefix: held.prefix})
}

// acquire looks for a server and asks it for a prefix, for as long as the held one lasts.
func (s *session) acquire(ctx context.Context) bool {
	if !s.held.expiry.IsZero() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, s.held.expiry)
		defer cancel()
	}
	var offer lease
	preference := -1
	// Servers have until the end of a round to make their offers (section 18.2.1).
	s.exchange(ctx, question{kind: dhcpv6.MessageTypeSolicit, prefix: s.held.prefix}, func(a answer) verdict {
		offered, usable := a.lease(s.held.prefix, time.Now())
		if !usable || int(a.preference) <= preference {
			return ignore
		}
		offer, preference = offered, int(a.preference)
		if preference == math.MaxUint8 {
			return finish
		}
		return finishRound
	})
	if s.ask(ctx, time.Now().Add(requestTime), question{dhcpv6.MessageTypeRequest, offer.server, offer.prefix}) {
		return true
	}
	wait.For(ctx, refusalInterval)
	return false
}

// ask sends a Request, Renew or Rebind, and reports whether a lease came of it.
func (s *session) ask(ctx context.Context, deadline time.Time, q question) (granted bool) {
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	s.exchange(ctx, q, func(a answer) verdict {
		var offered lease
		offered, granted = a.lease(s.held.prefix, time.Now())
		switch {
		case granted:
			s.hold(offered)
		case a.status == iana.StatusUnspecFail:
			return ignore
		case a.revokes(s.held.prefix) && s.held.server != nil:
			// After a restart this may only mean that the delegation is wider than the subnet: a Solicit will tell.
			s.hold(lease{})
		}
		return finish
	})
	return granted
}

func (s *session) release() {
	if s.held.server == nil {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), releaseTime)
	defer cancel()
	s.exchange(ctx, question{dhcpv6.MessageTypeRelease, s.held.server, s.held.prefix}, func(answer) verdict { return finish })
	if ctx.Err() != nil {
		s.log.Warn("no server confirmed the release of a delegated prefix; it will expire", "prefix", s.held.prefix)
	} else {
		s.log.Info("delegated prefix released", "prefix", s.held.prefix)
	}
}

// verdict is what an answer means for its exchange.
type verdict int

const (
	ignore verdict = iota
	finishRound
	finish
)

// exchange repeats a question until judge is satisfied or the context ends (section 15).
func (s *session) exchange(ctx context.Context, q question, judge func(answer) verdict) {
	var id dhcpv6.TransactionID
	_, _ = rand.Read(id[:])
	start, timeout := time.Now(), firstTimeout
	sendBackoff := retry.Backoff{First: 100 * time.Millisecond, Max: 10 * time.Second}
	for ctx.Err() == nil {
		jittered := timeout + mathrand.N(timeout/10)
		finished, err := s.round(ctx, id, q, time.Since(start), jittered, judge)
		if finished {
			return
		}
		if err == nil {
			timeout = min(2*timeout, lastTimeout)
			err = errors.New("no server offers a prefix")
		} else {
			sendBackoff.Wait(ctx)
		}
		if time.Since(start) > stallTimeout && ctx.Err() == nil {
			s.stall.Note(err, "message", q.kind.String())
		}
	}
}

func (s *session) round(ctx context.Context, id dhcpv6.TransactionID, q question, elapsed, timeout time.Duration, judge func(answer) verdict) (finished bool, err error) {
	answers := s.port.join(id)
	defer s.port.leave(id)
	if err := s.port.send(q.encode(id, s.duid, elapsed), s.source); err != nil {
		return false, err
	}
	expected := dhcpv6.MessageTypeReply
	if q.kind == dhcpv6.MessageTypeSolicit {
		expected = dhcpv6.MessageTypeAdvertise
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	for {
		select {
		case <-ctx.Done():
			return finished, nil
		case a := <-answers:
			if a.kind != expected || !bytes.Equal(a.client, s.duid.ToBytes()) {
				continue
			}
			// Only the first round waits for better offers.
			verdict := judge(a)
			if verdict == finish || verdict == finishRound && timeout >= 2*firstTimeout {
				return true, nil
			}
			finished = finished || verdict == finishRound
		}
	}
}
