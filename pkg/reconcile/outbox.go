package reconcile

import (
	"context"
	"sync"

	"netagent/internal/queue"
	"netagent/internal/retry"
)

// Sender says how an Outbox reaches the server.
type Sender[K comparable, V any] struct {
	// Send makes one call. After an error or a panic, all of its keys are retried.
	Send func(ctx context.Context, batch map[K]V) error
	// Workers is the most calls in flight, and BatchMax the most keys in one.
	Workers, BatchMax int
	// Fault logs the failures. Outboxes may share one.
	Fault *retry.Fault
}

// Outbox holds what the server has yet to hear, and retries until it has. Only each key's latest value is sent, and
// never in two calls at once. It may be used from any goroutine.
type Outbox[K comparable, V any] struct {
	sender Sender[K, V]
	queue  *queue.Queue[K]

	mu     sync.Mutex
	unsent map[K]version[V]
	puts   uint64
}

type version[V any] struct {
	value V
	put   uint64
}

// NewOutbox returns an outbox that sends nothing until Run.
func NewOutbox[K comparable, V any](sender Sender[K, V]) *Outbox[K, V] {
	return &Outbox[K, V]{sender: sender, queue: queue.New[K](), unsent: map[K]version[V]{}}
}

// Put replaces a key's unsent value. The value must not change afterwards.
func (o *Outbox[K, V]) Put(key K, value V, priority queue.Priority) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.puts++
	o.unsent[key] = version[V]{value, o.puts}
	o.queue.Add(key, priority)
}

// Unsent returns the value that the server is not yet known to have.
func (o *Outbox[K, V]) Unsent(key K) (V, bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	unsent, ok := o.unsent[key]
	return unsent.value, ok
}

// Forget drops a key's unsent value.
func (o *Outbox[K, V]) Forget(key K) {
	o.mu.Lock()
	defer o.mu.Unlock()
	delete(o.unsent, key)
}

// Len counts the keys that wait, are being sent, or will be retried.
func (o *Outbox[K, V]) Len() int { return o.queue.Len() }

// Run sends until ctx ends.
func (o *Outbox[K, V]) Run(ctx context.Context) {
	o.queue.Work(ctx, o.sender.Workers, o.sender.BatchMax, o.send)
}

func (o *Outbox[K, V]) send(ctx context.Context, keys []K, _ queue.Priority) map[K]error {
	batch := make(map[K]V, len(keys))
	o.mu.Lock()
	lastPut := o.puts
	for _, key := range keys {
		if unsent, ok := o.unsent[key]; ok {
			batch[key] = unsent.value
		}
	}
	o.mu.Unlock()
	if len(batch) == 0 {
		return nil
	}

	err := o.sender.Send(ctx, batch)
	if ctx.Err() == nil {
		o.sender.Fault.Note(err)
	}

	failed := map[K]error{}
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, key := range keys {
		if err != nil {
			failed[key] = err
		} else if o.unsent[key].put <= lastPut {
			delete(o.unsent, key)
		}
	}
	return failed
}
