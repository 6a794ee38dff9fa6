package l3

import (
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"netagent/pkg/neutron"
	"netagent/pkg/neutron/rpc"
)

// largestChunk is small enough that the first routers are built while the server gathers the next.
const largestChunk = 32

// chunks learns from timeouts how many routers the server can be asked for at once, and which it is too slow for.
type chunks struct {
	mu         sync.Mutex
	size       int
	answeredAt time.Time
	// timedOutAt has the first timeout of each router since its last answer.
	timedOutAt map[neutron.ID]time.Time
}

func newChunks() *chunks { return &chunks{size: largestChunk, timedOutAt: map[neutron.ID]time.Time{}} }

func (c *chunks) limit() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.size
}

func (c *chunks) answered(ids []neutron.ID) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.answeredAt = time.Now()
	if len(ids) == c.size {
		c.size = min(c.size+1, largestChunk)
	}
	for _, id := range ids {
		delete(c.timedOutAt, id)
	}
}

// isOutage takes the outcome of a fetch. A router that times out again by itself, though the server has answered for
// others in between, is no outage.
func (c *chunks) isOutage(ids []neutron.ID, err error) bool {
	if !errors.Is(err, neutron.ErrTimeout) {
		return rpc.IsOutage(err)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, id := range ids {
		if c.timedOutAt[id].IsZero() {
			c.timedOutAt[id] = time.Now()
		}
	}
	if len(ids) > 1 {
		c.size = len(ids) / 2
		return true
	}
	return !c.answeredAt.After(c.timedOutAt[ids[0]])
}

// keep forgets the timeouts of all other routers.
func (c *chunks) keep(ids []neutron.ID) {
	c.mu.Lock()
	defer c.mu.Unlock()
	maps.DeleteFunc(c.timedOutAt, func(id neutron.ID, _ time.Time) bool { return !slices.Contains(ids, id) })
}
