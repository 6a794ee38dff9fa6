package rpcclient

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync"
)

var errNotSetUp = errors.New("the broker is slow to set it up")

// listenerFaults knows which listeners of a session are missing, and tells the client's users when to catch up.
type listenerFaults struct {
	session context.Context
	log     *slog.Logger

	mu     sync.Mutex
	faults map[string]error
	// unbroken ends with the session, or when messages flow again after a gap.
	unbroken lifetime
}

func newListenerFaults(session context.Context, listeners []listener, log *slog.Logger) *listenerFaults {
	r := &listenerFaults{session: session, log: log, faults: make(map[string]error), unbroken: newLifetime(session)}
	for _, l := range listeners {
		r.faults[l.name()] = errNotSetUp
	}
	return r
}

// note takes listeners' faults by name, with nil for one that hears. It logs when a fault begins and when it ends.
func (r *listenerFaults) note(faults map[string]error) {
	if r.session.Err() != nil {
		return
	}
	var lost, back []string
	var hearsMore bool
	for _, name := range slices.Sorted(maps.Keys(faults)) {
		before := r.swap(name, faults[name])
		logged := before != nil && !errors.Is(before, errNotSetUp)
		hearsMore = hearsMore || before != nil && faults[name] == nil
		switch {
		case faults[name] != nil && !logged:
			lost = append(lost, name)
		case faults[name] == nil && logged:
			back = append(back, name)
		}
	}
	if len(lost) > 0 {
		r.log.Warn("cannot listen on the broker; retrying", "listeners", lost, "error", faults[lost[0]])
	}
	if len(back) > 0 {
		r.log.Info("listening on the broker again", "listeners", back)
	}
	if hearsMore {
		r.announceGap()
	}
}

func (r *listenerFaults) swap(name string, fault error) (before error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	before, r.faults[name] = r.faults[name], fault
	return before
}

func (r *listenerFaults) missing() (listeners []MissingListener) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, name := range slices.Sorted(maps.Keys(r.faults)) {
		if err := r.faults[name]; err != nil {
			listeners = append(listeners, MissingListener{Name: name, Err: err})
		}
	}
	return listeners
}

// gap returns a channel that is closed at the next announceGap, or with the session.
func (r *listenerFaults) gap() <-chan struct{} {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.unbroken.ctx.Done()
}

func (r *listenerFaults) announceGap() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.unbroken.fail(nil)
	r.unbroken = newLifetime(r.session)
}
