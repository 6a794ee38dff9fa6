package reconcile

import (
	"slices"

	"netagent/internal/queue"
	"netagent/pkg/neutron"
)

// Request is one call of Role.Fetch. Its methods settle a resource early or apart from the rest, and are for the
// goroutine of that call.
type Request struct {
	IDs []neutron.ID
	// Priority is Live or Resync.
	Priority queue.Priority

	loop     *Loop
	sequence uint64
	states   map[neutron.ID]*fetchState
	// asked are the IDs that the server was needed for.
	asked   []neutron.ID
	settled map[neutron.ID]bool
	retries map[neutron.ID]error
}

func (l *Loop) newRequest(ids []neutron.ID, priority queue.Priority, retries map[neutron.ID]error) *Request {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.want(ids)
	r := &Request{
		IDs: ids, Priority: priority, loop: l, sequence: l.sequence, states: map[neutron.ID]*fetchState{},
		asked: slices.Clone(ids), settled: map[neutron.ID]bool{}, retries: retries,
	}
	for _, id := range ids {
		r.states[id] = l.fetching[id]
		r.states[id].inFlight++
	}
	return r
}

func (r *Request) close() {
	r.loop.mu.Lock()
	defer r.loop.mu.Unlock()
	for id, f := range r.states {
		f.inFlight--
		if f.inFlight == 0 && !f.pending() {
			delete(r.loop.fetching, id)
		}
	}
}

func (r *Request) unsettled() []neutron.ID {
	return slices.DeleteFunc(slices.Clone(r.IDs), func(id neutron.ID) bool { return r.settled[id] })
}

// Answer calls keep, in which the role stores its answer, unless a later request has been answered first. The
// resource is applied either way, for a full sync to count it.
func (r *Request) Answer(id neutron.ID, keep func()) {
	l, f := r.loop, r.states[id]
	f.keeping.Lock()
	defer f.keeping.Unlock()
	l.mu.Lock()
	late := f.answered > r.sequence
	l.mu.Unlock()
	if !late {
		keep()
	}
	r.settled[id] = true

	l.mu.Lock()
	defer l.mu.Unlock()
	f.answered = max(f.answered, r.sequence)
	f.err = nil
	l.applies.Add(id, r.Priority)
}

// AnswerLocally is Answer for a resource that the server is not asked about, and so is no sign of the server's life.
func (r *Request) AnswerLocally(id neutron.ID, keep func()) {
	r.Answer(id, keep)
	r.asked = slices.DeleteFunc(r.asked, func(asked neutron.ID) bool { return asked == id })
}

// Retry has a resource whose answer lacks a part fetched again, after a backoff. A nil reason does nothing.
func (r *Request) Retry(id neutron.ID, reason error) { r.retries[id] = reason }

// Fail leaves a resource with its last answer, and shows it as failing until a retry succeeds.
func (r *Request) Fail(id neutron.ID, err error) {
	r.settled[id] = true
	l := r.loop
	l.mu.Lock()
	defer l.mu.Unlock()
	r.states[id].err = err
	l.applies.Add(id, r.Priority)
	if r.Priority == queue.Live {
		// Resources that time out again and again must not take the worker that is kept for live changes.
		l.fetches.Add(id, queue.Resync)
	} else {
		r.retries[id] = err
	}
}
