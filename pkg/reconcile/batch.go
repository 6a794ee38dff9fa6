package reconcile

import (
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"netagent/pkg/neutron"
)

// Batches has several resources fetched in one request. A timeout makes the next batches smaller, and any error but
// an outage splits the batch until the resource at fault is alone.
type Batches struct {
	Max int
	// IsOutage reports whether an error says nothing about the resources that were asked for.
	IsOutage func(error) bool
}

// batchSizer learns from timeouts how many resources the server can be asked for at once, and which it is too slow for.
type batchSizer struct {
	Batches

	mu         sync.Mutex
	size       int
	answeredAt time.Time
	// timedOutAt has the first timeout of each resource since its last answer.
	timedOutAt map[neutron.ID]time.Time
}

func newBatchSizer(batches Batches) *batchSizer {
	return &batchSizer{Batches: batches, size: batches.Max, timedOutAt: map[neutron.ID]time.Time{}}
}

func (b *batchSizer) limit() int {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.size
}

// note learns from the result of a fetch, and reports whether it is an outage. A resource that times out again by
// itself, though the server has answered for others in between, is none.
func (b *batchSizer) note(ids []neutron.ID, err error) (outage bool) {
	if err != nil && !errors.Is(err, neutron.ErrTimeout) {
		return b.IsOutage(err)
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if err == nil {
		b.answeredAt = time.Now()
		if len(ids) == b.size {
			b.size = min(b.size+1, b.Max)
		}
		for _, id := range ids {
			delete(b.timedOutAt, id)
		}
		return false
	}
	for _, id := range ids {
		if b.timedOutAt[id].IsZero() {
			b.timedOutAt[id] = time.Now()
		}
	}
	if len(ids) > 1 {
		b.size = len(ids) / 2
		return true
	}
	return !b.answeredAt.After(b.timedOutAt[ids[0]])
}

// keep forgets the timeouts of all other resources.
func (b *batchSizer) keep(ids []neutron.ID) {
	b.mu.Lock()
	defer b.mu.Unlock()
	maps.DeleteFunc(b.timedOutAt, func(id neutron.ID, _ time.Time) bool { return !slices.Contains(ids, id) })
}
