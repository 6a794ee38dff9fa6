package dns

import (
	"net/netip"
	"sync"
	"time"

	"netagent/internal/panics"
	"netagent/pkg/guest/budget"
)

const (
	maxCachedAnswer = 4 << 10
	// entryOverhead is about what an entry's structures take beside its key and message.
	entryOverhead = 160
	sweepInterval = time.Minute
)

// wholeNetwork stands for the guest, as an entry serves them all.
var wholeNetwork netip.Addr

// cache holds one network's forwarded answers. A tenant can forge what its own namespace receives, so a cache is
// never shared. An empty one holds no memory and runs no timer.
type cache struct {
	room *budget.Slots

	mu      sync.Mutex
	entries map[string]entry
	sweeper *time.Timer
	closed  bool
}

type entry struct {
	*response
	storedAt time.Time
}

func (e entry) size(key string) int {
	return len(key) + cap(e.message) + 2*cap(e.ttlsAt) + entryOverhead
}

func (e entry) expired(now time.Time) bool { return now.Sub(e.storedAt) >= e.lifetime }

func (c *cache) get(key []byte, now time.Time) (_ *response, age time.Duration) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if e, found := c.entries[string(key)]; found && !e.expired(now) {
		return e.response, max(0, now.Sub(e.storedAt))
	}
	return nil, 0
}

// put makes room by dropping the network's own entries, at random.
func (c *cache) put(key string, answer *response, now time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed || answer.lifetime == 0 || len(answer.message) > maxCachedAnswer {
		return
	}
	c.drop(key)
	added := entry{answer, now}
	for !c.room.Take(wholeNetwork, added.size(key)) {
		if len(c.entries) == 0 {
			return
		}
		for victim := range c.entries {
			c.drop(victim)
			break
		}
	}
	if c.entries == nil {
		c.entries = map[string]entry{}
		c.sweeper = panics.AfterFunc(sweepInterval, "a DNS cache's sweep", c.sweep)
	}
	c.entries[key] = added
}

func (c *cache) drop(key string) {
	if e, found := c.entries[key]; found {
		c.room.Release(wholeNetwork, e.size(key))
		delete(c.entries, key)
	}
}

func (c *cache) sweep() {
	c.mu.Lock()
	defer c.mu.Unlock()
	now := time.Now()
	for key, e := range c.entries {
		if c.closed || e.expired(now) {
			c.drop(key)
		}
	}
	if len(c.entries) > 0 {
		c.sweeper.Reset(sweepInterval)
	} else if c.sweeper != nil {
		c.sweeper.Stop()
		c.entries = nil
		c.sweeper = nil
	}
}

func (c *cache) close() {
	c.mu.Lock()
	c.closed = true
	c.mu.Unlock()
	c.sweep()
}
