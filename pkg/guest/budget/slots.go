package budget

import (
	"context"
	"slices"
	"sync"
)

// Sizes bound what tenants hold at once: connections, look-ups or bytes.
type Sizes struct {
	// Assured is what a tenant gets whatever a few others do.
	Assured int
	// Each is the most that one tenant holds.
	Each int
	// Total is the most that all tenants hold together.
	Total int
}

// SlotPool is a stock that tenants share.
type SlotPool struct {
	sizes Sizes

	mu sync.Mutex
	// surplus is the part of held that lies beyond its holders' assured shares.
	held, surplus int
	waiters       []*waiter
}

type waiter struct {
	slots   *Slots
	granted chan struct{}
}

// NewSlotPool returns a pool with every slot free.
func NewSlotPool(sizes Sizes) *SlotPool { return &SlotPool{sizes: sizes} }

// Held is the number of slots that are taken.
func (p *SlotPool) Held() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.held
}

// Slots is one tenant's part of a SlotPool.
type Slots struct {
	pool *SlotPool
	held int // guarded by pool.mu
}

// Tenant adds a tenant to the pool.
func (p *SlotPool) Tenant() *Slots { return &Slots{pool: p} }

// Take takes n slots if the tenant may have them now. It never waits.
func (s *Slots) Take(n int) bool {
	s.pool.mu.Lock()
	defer s.pool.mu.Unlock()
	return s.take(n)
}

// Wait takes one slot, in order of arrival, and reports false if ctx ends first. The caller bounds how many wait.
func (s *Slots) Wait(ctx context.Context) bool {
	pool := s.pool
	pool.mu.Lock()
	if s.take(1) {
		pool.mu.Unlock()
		return true
	}
	self := &waiter{slots: s, granted: make(chan struct{})}
	pool.waiters = append(pool.waiters, self)
	pool.mu.Unlock()

	select {
	case <-self.granted:
		return true
	case <-ctx.Done():
	}
	pool.mu.Lock()
	defer pool.mu.Unlock()
	place := slices.Index(pool.waiters, self)
	if place < 0 {
		return true // granted just as ctx ended
	}
	pool.waiters = slices.Delete(pool.waiters, place, place+1)
	return false
}

func (s *Slots) take(n int) bool {
	pool := s.pool
	surplus := s.surplus(s.held+n) - s.surplus(s.held)
	if s.held+n > pool.sizes.Each || pool.held+n > pool.sizes.Total || pool.surplus+surplus > pool.sizes.Total/2 {
		return false
	}
	s.held += n
	pool.held += n
	pool.surplus += surplus
	return true
}

// Release gives back n slots that Take or Wait took.
func (s *Slots) Release(n int) {
	pool := s.pool
	pool.mu.Lock()
	defer pool.mu.Unlock()
	pool.surplus -= s.surplus(s.held) - s.surplus(s.held-n)
	pool.held -= n
	s.held -= n
	pool.waiters = slices.DeleteFunc(pool.waiters, func(w *waiter) bool {
		granted := w.slots.take(1)
		if granted {
			close(w.granted)
		}
		return granted
	})
}

func (s *Slots) surplus(held int) int { return max(0, held-s.pool.sizes.Assured) }
