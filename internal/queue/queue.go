// Package queue is the work queue of every loop: it merges by key, gives one key to one worker at a time, puts live
// changes before resyncs, and retries failures with backoff.
package queue

import (
	"container/list"
	"context"
	"log/slog"
	"sync"
	"time"

	"netagent/internal/panics"
	"netagent/internal/retry"
)

// Priority orders the keys that wait. Within one priority, the oldest goes first.
type Priority int

// The priorities, most urgent first.
const (
	// Live is a change that a user is waiting for.
	Live Priority = iota
	// Resync is a full sync's work.
	Resync
	// Repair is a look at something that may have drifted. It does not cut a backoff short.
	Repair
	priorities
)

// driftRetry is the longest backoff of a key that has drifted.
const driftRetry = time.Second

type entry struct {
	// wanted is set from Add until a worker takes the key.
	wanted   bool
	priority Priority
	since    time.Time
	// place is set while the key is ready to be taken.
	place   *list.Element
	busy    bool
	takenAt time.Time
	// holders counts those who hold the key or wait to. They go before any worker.
	holders  int
	failures int
	retry    *time.Timer
	retryAt  time.Time
	// drifted is set from AddDrift until a worker takes the key.
	drifted bool
}

// Queue may be used from any goroutine.
type Queue[K comparable] struct {
	mu      sync.Mutex
	wake    *sync.Cond
	entries map[K]*entry
	ready   [priorities]list.List
	// freed tells Hold that a key is no longer busy.
	freed *sync.Cond
	// background counts the workers that are busy with anything but live changes.
	background int
}

// New returns an empty queue.
func New[K comparable]() *Queue[K] {
	q := &Queue[K]{entries: map[K]*entry{}}
	q.wake = sync.NewCond(&q.mu)
	q.freed = sync.NewCond(&q.mu)
	return q
}

// Add marks a key dirty. If a worker has the key, it is handed out again once that worker is done.
func (q *Queue[K]) Add(key K, priority Priority) { q.AddAll([]K{key}, priority) }

// AddAll adds keys at once, so that a worker finds whole batches.
func (q *Queue[K]) AddAll(keys []K, priority Priority) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, key := range keys {
		e := q.enter(key)
		if e.retry != nil && priority != Repair {
			e.retry.Stop()
			e.retry = nil
		}
		q.want(e, priority)
		q.offer(key, e)
	}
}

// AddDrift is Add with Repair, for damage that has been seen. It cuts a backoff to a second, so that a resource's
// lasting fault does not keep its firewall open.
func (q *Queue[K]) AddDrift(key K) {
	q.mu.Lock()
	defer q.mu.Unlock()
	e := q.enter(key)
	e.drifted = true
	if e.retry != nil {
		e.retry.Stop()
		q.retryLater(key, e, time.Until(e.retryAt))
	}
	q.want(e, Repair)
	q.offer(key, e)
}

func (q *Queue[K]) enter(key K) *entry {
	if q.entries[key] == nil {
		q.entries[key] = &entry{}
	}
	return q.entries[key]
}

func (q *Queue[K]) want(e *entry, priority Priority) {
	switch {
	case !e.wanted:
		e.wanted = true
		e.priority = priority
		e.since = time.Now()
	case priority < e.priority:
		q.unready(e)
		e.priority = priority
	}
}

func (q *Queue[K]) offer(key K, e *entry) {
	if e.wanted && e.place == nil && !e.busy && e.holders == 0 && e.retry == nil {
		e.place = q.ready[e.priority].PushBack(key)
		q.wake.Signal()
	}
}

// Hold waits until no worker has a key, and keeps it from them until release.
func (q *Queue[K]) Hold(key K) (release func()) {
	q.mu.Lock()
	defer q.mu.Unlock()
	e := q.enter(key)
	e.holders++
	q.unready(e)
	for e.busy {
		q.freed.Wait()
	}
	e.busy = true
	e.takenAt = time.Now()
	if !e.wanted {
		e.since = e.takenAt
	}
	return func() {
		q.mu.Lock()
		defer q.mu.Unlock()
		e.holders--
		q.free(key, e)
	}
}

func (q *Queue[K]) free(key K, e *entry) {
	e.busy = false
	if !e.wanted && e.holders == 0 {
		delete(q.entries, key)
	}
	q.offer(key, e)
	q.freed.Broadcast()
}

func (q *Queue[K]) unready(e *entry) {
	if e.place != nil {
		q.ready[e.priority].Remove(e.place)
		e.place = nil
	}
}

// Work runs workers until ctx ends. Each call of work gets up to batchMax keys of one priority, and returns the
// errors of those that must be retried; a panic fails them all, and goes to the default logger. Of several workers,
// one is kept for live changes.
func (q *Queue[K]) Work(ctx context.Context, workers, batchMax int, work func(context.Context, []K, Priority) map[K]error) {
	defer context.AfterFunc(ctx, func() {
		q.mu.Lock()
		defer q.mu.Unlock()
		q.wake.Broadcast()
	})()
	var group sync.WaitGroup
	for range workers {
		group.Go(func() {
			for {
				keys, priority := q.take(ctx, batchMax, max(1, workers-1))
				if keys == nil {
					return
				}
				var failed map[K]error
				panicked := panics.Catch(func() error { failed = work(ctx, keys, priority); return nil })
				if panicked != nil {
					slog.Error("a worker panicked; its work will be tried again", "keys", keys, "error", panicked)
				}
				q.finish(keys, priority, func(key K) bool { return panicked != nil || failed[key] != nil })
			}
		})
	}
	group.Wait()
}

func (q *Queue[K]) take(ctx context.Context, batchMax, backgroundMax int) ([]K, Priority) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for ; ctx.Err() == nil; q.wake.Wait() {
		for priority := range priorities {
			ready := &q.ready[priority]
			if ready.Len() == 0 || priority != Live && q.background >= backgroundMax {
				continue
			}
			if priority != Live {
				q.background++
			}
			keys := make([]K, min(batchMax, ready.Len()))
			for i := range keys {
				keys[i] = ready.Remove(ready.Front()).(K)
				e := q.entries[keys[i]]
				e.wanted = false
				e.drifted = false
				e.place = nil
				e.busy = true
				e.takenAt = time.Now()
			}
			return keys, priority
		}
	}
	return nil, 0
}

func (q *Queue[K]) finish(keys []K, priority Priority, failed func(K) bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if priority != Live {
		q.background--
		q.wake.Signal()
	}
	for _, key := range keys {
		e := q.entries[key]
		if !failed(key) {
			e.failures = 0
		} else {
			e.failures++
			newsCame := e.wanted && e.priority != Repair
			q.want(e, priority)
			if !newsCame {
				q.retryLater(key, e, retry.Default().After(e.failures))
			}
		}
		q.free(key, e)
	}
}

func (q *Queue[K]) retryLater(key K, e *entry, backoff time.Duration) {
	if e.drifted {
		backoff = min(backoff, driftRetry)
	}
	e.retryAt = time.Now().Add(backoff)
	var timer *time.Timer
	timer = time.AfterFunc(backoff, func() {
		q.mu.Lock()
		defer q.mu.Unlock()
		if e.retry == timer {
			e.retry = nil
			q.offer(key, e)
		}
	})
	e.retry = timer
}

// Len counts the keys that wait, are being worked on, or will be retried.
func (q *Queue[K]) Len() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	return len(q.entries)
}

// Lag is the age of the oldest key that Len counts.
func (q *Queue[K]) Lag() (lag time.Duration) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, e := range q.entries {
		lag = max(lag, time.Since(e.since))
	}
	return lag
}

// Deadline is how long a worker may hold a key while it changes the host. Every wait in such work is bounded well below it.
const Deadline = 3 * time.Minute

// Stuck lists the keys that workers have held for longer than Deadline. It suits only queues whose work never waits
// for the server.
func (q *Queue[K]) Stuck() (keys []K) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for key, e := range q.entries {
		if e.busy && time.Since(e.takenAt) > Deadline {
			keys = append(keys, key)
		}
	}
	return keys
}
