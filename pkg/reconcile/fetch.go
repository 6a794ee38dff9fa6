package reconcile

import (
	"context"
	"sync"

	"netagent/internal/panics"
	"netagent/internal/queue"
	"netagent/pkg/neutron"
)

// fetchState is kept while a resource has a fetch pending or in flight, which is as long as an answer can be late.
type fetchState struct {
	// keeping is held while an answer is compared with the last one, and kept.
	keeping sync.Mutex

	// Loop.mu guards the rest. wanted and answered are places in the loop's sequence: when a fetch was last asked
	// for, and when the latest answer was.
	wanted, answered uint64
	inFlight         int
	// err is why the last fetch gave no answer.
	err error
}

func (f *fetchState) pending() bool { return f.wanted > f.answered || f.err != nil }

// Fetch queues a fetch and then an apply. It is for news: unless the priority is Repair, it cuts a backoff short.
func (l *Loop) Fetch(id neutron.ID, priority queue.Priority) { l.FetchAll([]neutron.ID{id}, priority) }

// FetchAll is Fetch for resources that should share a batch.
func (l *Loop) FetchAll(ids []neutron.ID, priority queue.Priority) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.queueFetches(l.fetches, ids, priority)
}

// EnsureFetch is Fetch, unless one is pending.
func (l *Loop) EnsureFetch(id neutron.ID, priority queue.Priority) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if f := l.fetching[id]; f == nil || !f.pending() {
		l.queueFetches(l.fetches, []neutron.ID{id}, priority)
	}
}

// FetchPending reports whether a fetch has been asked for, and has not succeeded yet. An apply will follow it.
func (l *Loop) FetchPending(id neutron.ID) bool {
	pending, _ := l.fetchStatus(id)
	return pending
}

// InFlight lists the resources that Role.Fetch has now. Their answers may be older than a notice that has just come.
func (l *Loop) InFlight() (ids []neutron.ID) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for id, f := range l.fetching {
		if f.inFlight > 0 {
			ids = append(ids, id)
		}
	}
	return ids
}

func (l *Loop) fetchStatus(id neutron.ID) (pending bool, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if f := l.fetching[id]; f != nil {
		return f.pending(), f.err
	}
	return false, nil
}

// queueFetches needs l.mu.
func (l *Loop) queueFetches(fetches *queue.Queue[neutron.ID], ids []neutron.ID, priority queue.Priority) {
	l.want(ids)
	fetches.AddAll(ids, priority)
}

// want needs l.mu.
func (l *Loop) want(ids []neutron.ID) {
	l.sequence++
	for _, id := range ids {
		if l.fetching[id] == nil {
			l.fetching[id] = &fetchState{}
		}
		l.fetching[id].wanted = l.sequence
	}
}

func (l *Loop) runFetches(ctx context.Context) {
	if l.role.FetchAfterList {
		select {
		case <-l.listed:
		case <-ctx.Done():
		}
	}
	if l.sizer == nil {
		l.fetches.Work(ctx, l.role.FetchWorkers, 1, l.fetch)
		return
	}
	var syncFetcher sync.WaitGroup
	syncFetcher.Go(func() { l.syncFetches.Work(ctx, 1, l.sizer.Max, l.fetch) })
	l.fetches.Work(ctx, l.role.FetchWorkers, l.sizer.Max, l.fetch)
	syncFetcher.Wait()
}

// fetch returns the errors of those that the queue must retry.
func (l *Loop) fetch(ctx context.Context, ids []neutron.ID, priority queue.Priority) map[neutron.ID]error {
	retries := map[neutron.ID]error{}
	for len(ids) > 0 {
		size := 1
		if l.sizer != nil {
			size = min(len(ids), l.sizer.limit())
		}
		// A fetch is queued as a Repair only so as not to cut a backoff short. From here on it counts as a Resync.
		l.fetchBatch(ctx, ids[:size], min(priority, queue.Resync), retries)
		ids = ids[size:]
	}
	return retries
}

func (l *Loop) fetchBatch(ctx context.Context, ids []neutron.ID, priority queue.Priority, retries map[neutron.ID]error) {
	request := l.newRequest(ids, priority, retries)
	defer request.close()
	err := panics.Catch(func() error { return l.role.Fetch(ctx, request) })
	open := request.unsettled()
	if l.sizer != nil && len(request.asked) > 0 {
		if outage := l.sizer.note(request.asked, err); outage {
			l.serverFailed(err)
			for _, id := range open {
				retries[id] = err
			}
			return
		}
		l.serverAnswered()
	}
	switch {
	case err == nil:
		for _, id := range open {
			request.Answer(id, func() {})
		}
	case len(open) == 1:
		request.Fail(open[0], err)
	case len(open) > 1:
		// One resource may be all that the server trips over.
		l.fetchBatch(ctx, open[:len(open)/2], priority, retries)
		l.fetchBatch(ctx, open[len(open)/2:], priority, retries)
	}
}
