package netutil

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"netagent/internal/panics"
	"netagent/pkg/netutil/spec"
)

const (
	flowRetryInterval = 2 * time.Second
	// pendingWorkers overlap the 15 ms that closing a packet socket takes.
	pendingWorkers = 8
	// usualRounds is how often an address is announced, unless its device was silent at first.
	usualRounds = 3
)

// announcePauses lie between the rounds. The later ones are for a port that has received nothing yet: it may still
// sit on the dead VLAN, where the first rounds are lost.
var announcePauses = []time.Duration{2 * time.Second, 2 * time.Second, 4 * time.Second, 8 * time.Second, 16 * time.Second}

// pending is what is left to do after an apply, and that a second apply would see no reason for: flows to end and
// addresses to announce.
type pending struct {
	log    *slog.Logger
	pauses []time.Duration
	wake   chan struct{}
	// cutOff reports whether all that a device sends is known to be dropped.
	cutOff func(device string) bool

	mu   sync.Mutex
	work map[spec.Namespace]*pendingWork
}

type pendingWork struct {
	flows         []flowFilter
	flowsDue      time.Time
	announcements map[announcedAddress]*announcement
	failing       bool
}

type announcedAddress struct {
	device  string
	address netip.Addr
}

type announcement struct {
	due          time.Time
	sent, rounds int
	// wired is set if the port is known to be on its network, so that its silence calls for no more rounds.
	wired bool
}

func newPending(log *slog.Logger) *pending {
	if log == nil {
		log = slog.New(slog.DiscardHandler)
	}
	return &pending{
		log: log, pauses: announcePauses, wake: make(chan struct{}, 1), work: map[spec.Namespace]*pendingWork{},
		cutOff: func(string) bool { return false },
	}
}

func (p *pending) add(ns spec.Namespace, change func(*pendingWork)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.work[ns] == nil {
		p.work[ns] = &pendingWork{announcements: map[announcedAddress]*announcement{}}
	}
	change(p.work[ns])
	nudge(p.wake)
}

// endFlows deletes the flows now. If it returns an error, run keeps trying.
func (p *pending) endFlows(ns spec.Namespace, filters []flowFilter) error {
	if len(filters) == 0 {
		return nil
	}
	err := deleteFlows(ns, filters)
	if err == nil || errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	p.add(ns, func(work *pendingWork) {
		work.flows, work.flowsDue = append(work.flows, filters...), time.Now().Add(flowRetryInterval)
	})
	return err
}

// announce returns at once. An address that is being announced starts over.
func (p *pending) announce(ns spec.Namespace, device string, addresses []netip.Addr) {
	if len(addresses) == 0 {
		return
	}
	now := time.Now()
	p.add(ns, func(work *pendingWork) {
		for _, address := range addresses {
			work.announcements[announcedAddress{device, address.WithZone("")}] = &announcement{due: now, rounds: usualRounds}
		}
	})
}

// remind has each address announced once, unless it is being announced already.
func (p *pending) remind(ns spec.Namespace, device string, addresses []netip.Addr) {
	now := time.Now()
	p.add(ns, func(work *pendingWork) {
		for _, address := range addresses {
			if key := (announcedAddress{device, address.WithZone("")}); work.announcements[key] == nil {
				work.announcements[key] = &announcement{due: now, rounds: 1, wired: true}
			}
		}
	})
}

// repeat sends the usual repeats anew, for a port that has just been wired. The switch needs a moment to act on that.
func (p *pending) repeat(ns spec.Namespace, device string, addresses []netip.Addr) {
	due := time.Now().Add(p.pauses[0] / 8)
	p.add(ns, func(work *pendingWork) {
		for _, address := range addresses {
			work.announcements[announcedAddress{device, address.WithZone("")}] = &announcement{due: due, sent: 1, rounds: usualRounds, wired: true}
		}
	})
}

func (p *pending) forget(ns spec.Namespace) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.work, ns)
}

// run works until the context ends. It sleeps while nothing is pending.
func (p *pending) run(ctx context.Context) {
	for ctx.Err() == nil {
		due, next := p.schedule(time.Now())
		var workers errgroup.Group
		workers.SetLimit(pendingWorkers)
		for ns, work := range due {
			if ctx.Err() == nil {
				workers.Go(func() error {
					if panics.Log("announcing in "+string(ns), func() { p.advance(ns, work) }) {
						p.forget(ns) // or it would be due again at once
					}
					return nil
				})
			}
		}
		_ = workers.Wait()
		if len(due) > 0 {
			continue
		}
		var timer <-chan time.Time
		if !next.IsZero() {
			timer = time.After(time.Until(next))
		}
		select {
		case <-ctx.Done():
		case <-p.wake:
		case <-timer:
		}
	}
}

// schedule returns one namespace for each worker, those that wait for a first announcement before
// all others, and the time at which the next work falls due.
func (p *pending) schedule(now time.Time) (due map[spec.Namespace]*pendingWork, next time.Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	var first, repeats []spec.Namespace
	for ns, work := range p.work {
		earliest, fresh := work.earliest()
		switch {
		case earliest.IsZero():
			delete(p.work, ns)
		case fresh:
			first = append(first, ns)
		case !earliest.After(now):
			repeats = append(repeats, ns)
		case next.IsZero() || earliest.Before(next):
			next = earliest
		}
	}
	due = map[spec.Namespace]*pendingWork{}
	for _, ns := range slices.Concat(first, repeats)[:min(len(first)+len(repeats), pendingWorkers)] {
		due[ns] = p.work[ns]
	}
	return due, next
}

func (w *pendingWork) earliest() (due time.Time, fresh bool) {
	if len(w.flows) > 0 {
		due = w.flowsDue
	}
	for _, a := range w.announcements {
		if due.IsZero() || a.due.Before(due) {
			due = a.due
		}
		fresh = fresh || a.sent == 0
	}
	return due, fresh
}

// takeDue returns the flows to end now, and the announcements of this round.
func (p *pending) takeDue(work *pendingWork, now time.Time) (flows []flowFilter, round map[announcedAddress]*announcement) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !work.flowsDue.After(now) {
		flows, work.flows = work.flows, nil
	}
	round = maps.Clone(work.announcements)
	maps.DeleteFunc(round, func(_ announcedAddress, a *announcement) bool { return a.due.After(now) })
	return flows, round
}

func (p *pending) advance(ns spec.Namespace, work *pendingWork) {
	now := time.Now()
	flows, round := p.takeDue(work, now)
	byDevice := map[string][]netip.Addr{}
	for key := range round {
		byDevice[key.device] = append(byDevice[key.device], key.address)
	}

	flowErr := p.endFlows(ns, flows)
	maps.DeleteFunc(byDevice, func(device string, _ []netip.Addr) bool { return p.cutOff(device) })
	outcome, err := sendAnnouncements(ns, byDevice)
	nsGone := errors.Is(err, fs.ErrNotExist)

	p.mu.Lock()
	defer p.mu.Unlock()
	for key, a := range round {
		if skipped := byDevice[key.device] == nil; !a.wired && (skipped || outcome.silent[key.device] || err != nil) {
			a.rounds = len(p.pauses) + 1
		}
		if a.sent++; a.sent < a.rounds && !nsGone && !outcome.gone[key] {
			a.due = now.Add(p.pauses[a.sent-1])
		} else if work.announcements[key] == a {
			delete(work.announcements, key)
		}
	}
	err = errors.Join(flowErr, err)
	if err != nil && !nsGone && !work.failing {
		p.log.Warn("cannot end flows or announce addresses; retrying", "namespace", ns, "error", err)
	}
	work.failing = err != nil
}
