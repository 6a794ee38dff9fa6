// Package announce tells neighbours where an address is, by gratuitous ARP and unsolicited neighbour advertisements.
package announce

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

	"netagent/internal/panics"
	"netagent/internal/retry"
	"netagent/internal/wait"
	"netagent/pkg/netutil/spec"
)

const (
	// maxWorkers overlap the 15 ms that closing a packet socket takes.
	maxWorkers = 8
	// usualRounds is how often an address is announced, unless its device was silent at first.
	usualRounds = 3
)

// roundIntervals lie between the rounds. The later ones are for a port that has received nothing yet: it may still
// sit on the dead VLAN, where the first rounds are lost.
var roundIntervals = []time.Duration{2 * time.Second, 2 * time.Second, 4 * time.Second, 8 * time.Second, 16 * time.Second}

// Announcer sends announcements in rounds while Run runs. Its other methods return at once.
type Announcer struct {
	log       *slog.Logger
	cutOff    func(device string) bool
	intervals []time.Duration
	wake      chan struct{}

	mu     sync.Mutex
	queues map[spec.Namespace]*queue
}

// queue is one namespace's announcements.
type queue struct {
	announcements map[announcedAddress]*announcement
	fault         retry.Fault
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

// New takes a function that reports whether all that a device sends is known to be dropped.
func New(log *slog.Logger, cutOff func(device string) bool) *Announcer {
	return &Announcer{
		log: log, cutOff: cutOff, intervals: roundIntervals, wake: make(chan struct{}, 1), queues: map[spec.Namespace]*queue{},
	}
}

// Announce sends the usual rounds. An address that is being announced starts over.
func (a *Announcer) Announce(ns spec.Namespace, device string, addresses []netip.Addr) {
	a.add(ns, device, addresses, announcement{due: time.Now(), rounds: usualRounds})
}

// Reannounce sends one round, unless an address is being announced already.
func (a *Announcer) Reannounce(ns spec.Namespace, device string, addresses []netip.Addr) {
	a.add(ns, device, addresses, announcement{due: time.Now(), rounds: 1, wired: true})
}

// PortWired sends the usual repeats anew, once the switch has had a moment to act on the wiring.
func (a *Announcer) PortWired(ns spec.Namespace, device string, addresses []netip.Addr) {
	due := time.Now().Add(a.intervals[0] / 8)
	a.add(ns, device, addresses, announcement{due: due, sent: 1, rounds: usualRounds, wired: true})
}

// add replaces what is queued for an address, unless it would put a single round in the place of several.
func (a *Announcer) add(ns spec.Namespace, device string, addresses []netip.Addr, wanted announcement) {
	a.mu.Lock()
	defer a.mu.Unlock()
	q := a.queues[ns]
	if q == nil {
		q = &queue{
			announcements: map[announcedAddress]*announcement{},
			fault:         retry.Fault{Log: a.log, Begins: "cannot announce addresses; retrying"},
		}
		a.queues[ns] = q
	}
	for _, address := range addresses {
		key := announcedAddress{device, address.WithZone("")}
		if wanted.rounds > 1 || q.announcements[key] == nil {
			q.announcements[key] = new(wanted)
		}
	}
	wait.Signal(a.wake)
}

// Forget drops a namespace's announcements.
func (a *Announcer) Forget(ns spec.Namespace) {
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.queues, ns)
}

// Run works until the context ends. It sleeps while nothing is due.
func (a *Announcer) Run(ctx context.Context) {
	for ctx.Err() == nil {
		due, next := a.schedule(time.Now())
		var workers sync.WaitGroup
		for ns, q := range due {
			workers.Go(func() {
				if panics.Log("announcing in "+string(ns), func() { a.sendRound(ns, q) }) {
					a.Forget(ns) // or it would be due again at once
				}
			})
		}
		workers.Wait()
		if len(due) > 0 {
			continue
		}
		var timer <-chan time.Time
		if !next.IsZero() {
			timer = time.After(time.Until(next))
		}
		select {
		case <-ctx.Done():
		case <-a.wake:
		case <-timer:
		}
	}
}

// schedule returns one namespace for each worker, those that wait for a first announcement before all others, and
// the time at which the next one falls due.
func (a *Announcer) schedule(now time.Time) (due map[spec.Namespace]*queue, next time.Time) {
	a.mu.Lock()
	defer a.mu.Unlock()
	var first, repeats []spec.Namespace
	for ns, q := range a.queues {
		earliest, fresh := q.earliest()
		switch {
		case earliest.IsZero():
			delete(a.queues, ns)
		case fresh:
			first = append(first, ns)
		case !earliest.After(now):
			repeats = append(repeats, ns)
		case next.IsZero() || earliest.Before(next):
			next = earliest
		}
	}
	due = map[spec.Namespace]*queue{}
	for _, ns := range slices.Concat(first, repeats)[:min(len(first)+len(repeats), maxWorkers)] {
		due[ns] = a.queues[ns]
	}
	return due, next
}

func (q *queue) earliest() (due time.Time, fresh bool) {
	for _, item := range q.announcements {
		if due.IsZero() || item.due.Before(due) {
			due = item.due
		}
		fresh = fresh || item.sent == 0
	}
	return due, fresh
}

func (a *Announcer) dueAt(q *queue, now time.Time) map[announcedAddress]*announcement {
	a.mu.Lock()
	defer a.mu.Unlock()
	round := maps.Clone(q.announcements)
	maps.DeleteFunc(round, func(_ announcedAddress, item *announcement) bool { return item.due.After(now) })
	return round
}

func (a *Announcer) sendRound(ns spec.Namespace, q *queue) {
	now := time.Now()
	round := a.dueAt(q, now)
	byDevice := map[string][]netip.Addr{}
	for key := range round {
		byDevice[key.device] = append(byDevice[key.device], key.address)
	}
	maps.DeleteFunc(byDevice, func(device string, _ []netip.Addr) bool { return a.cutOff(device) })
	outcome, err := sendAnnouncements(ns, byDevice)
	nsGone := errors.Is(err, fs.ErrNotExist)
	if !nsGone {
		q.fault.Note(err, "namespace", ns)
	}

	a.mu.Lock()
	defer a.mu.Unlock()
	for key, item := range round {
		maybeLost := byDevice[key.device] == nil || outcome.silent[key.device] || err != nil
		if maybeLost && !item.wired {
			item.rounds = len(a.intervals) + 1
		}
		item.sent++
		if item.sent < item.rounds && !nsGone && !outcome.gone[key] {
			item.due = now.Add(a.intervals[item.sent-1])
		} else if q.announcements[key] == item {
			delete(q.announcements, key)
		}
	}
}
