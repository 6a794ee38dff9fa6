package budget

import (
	"cmp"
	"context"
	"net/netip"
	"slices"
	"sync"
)

// Sizes bound what tenants hold at once: connections, look-ups or bytes.
type Sizes struct {
	// Assured is what a tenant gets whatever the others do, and also the size of its reserve.
	Assured int
	// Each is the most that one tenant holds, apart from its reserve.
	Each int
	// Shared is what all tenants together hold beyond their assured shares.
	Shared int
	// Guest, unless zero, is the most that one guest holds.
	Guest int
}

// SlotPool is a stock that tenants share.
type SlotPool struct {
	sizes Sizes

	mu sync.Mutex
	// shared is the part of held that is neither assured nor from a reserve.
	held, shared int
	waiters      []*waiter
}

type waiter struct {
	slots   *Slots
	guest   netip.Addr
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
	pool  *SlotPool
	blame Blame

	// These are guarded by pool.mu. The tenant holds regular and reserved together.
	regular, reserved int
	byGuest           Tally[netip.Addr]
}

// Tenant adds a tenant to the pool.
func (p *SlotPool) Tenant(blame Blame) *Slots { return &Slots{pool: p, blame: blame} }

// Take takes n slots if the guest may have them now. It never waits.
func (s *Slots) Take(guest netip.Addr, n int) bool {
	s.pool.mu.Lock()
	taken := s.take(guest, n)
	s.pool.mu.Unlock()
	if !taken {
		s.blame.note(guest)
	}
	return taken
}

// Wait takes one slot, and reports false if ctx ends first. Those who hold least are served first, and equals in order
// of arrival. The caller bounds how many wait.
func (s *Slots) Wait(ctx context.Context, guest netip.Addr) bool {
	pool := s.pool
	pool.mu.Lock()
	if s.take(guest, 1) {
		pool.mu.Unlock()
		return true
	}
	self := &waiter{slots: s, guest: guest, granted: make(chan struct{})}
	pool.waiters = append(pool.waiters, self)
	pool.mu.Unlock()
	s.blame.note(guest)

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

func (s *Slots) take(guest netip.Addr, n int) bool {
	if !s.mayTake(guest, n) {
		return false
	}
	if s.hasRoom(n) {
		s.addRegular(n)
	} else {
		s.reserved += n
	}
	s.count(guest, n)
	return true
}

func (s *Slots) mayTake(guest netip.Addr, n int) bool {
	sizes, own := s.pool.sizes, s.byGuest[guest]+n
	return (sizes.Guest == 0 || own <= sizes.Guest) && (s.hasRoom(n) || own <= sizes.Assured-s.reserved)
}

func (s *Slots) hasRoom(n int) bool {
	pool := s.pool
	return s.regular+n <= pool.sizes.Each && pool.shared+s.sharedPart(n) <= pool.sizes.Shared
}

// sharedPart is how much of a change by n regular slots lies beyond the assured share.
func (s *Slots) sharedPart(n int) int {
	assured := s.pool.sizes.Assured
	return max(s.regular+n, assured) - max(s.regular, assured)
}

func (s *Slots) addRegular(n int) {
	s.pool.shared += s.sharedPart(n)
	s.regular += n
}

func (s *Slots) count(guest netip.Addr, n int) {
	s.pool.held += n
	s.byGuest.Add(guest, n)
}

// Release gives back n of a guest's slots. They refill the reserve first, whoever drew on it.
func (s *Slots) Release(guest netip.Addr, n int) {
	s.pool.mu.Lock()
	defer s.pool.mu.Unlock()
	refill := min(n, s.reserved)
	s.reserved -= refill
	s.addRegular(refill - n)
	s.count(guest, -n)
	s.pool.grant()
}

// grant serves the waiters that have room. It needs p.mu held.
func (p *SlotPool) grant() {
	for {
		next := -1
		for i, w := range p.waiters {
			if w.slots.mayTake(w.guest, 1) && (next < 0 || w.holdsLess(p.waiters[next])) {
				next = i
			}
		}
		if next < 0 {
			return
		}
		w := p.waiters[next]
		p.waiters = slices.Delete(p.waiters, next, next+1)
		w.slots.take(w.guest, 1)
		close(w.granted)
	}
}

func (w *waiter) holdsLess(other *waiter) bool {
	return cmp.Or(w.slots.regular-other.slots.regular, w.slots.byGuest[w.guest]-other.slots.byGuest[other.guest]) < 0
}

// Yielder names who should give up a slot for a guest that finds no room: the guest that holds most, unless that is
// hardly more than the newcomer holds itself. Its lead over the newcomer is returned too.
func (s *Slots) Yielder(newcomer netip.Addr) (yielder netip.Addr, lead int) {
	s.pool.mu.Lock()
	defer s.pool.mu.Unlock()
	own := s.byGuest[newcomer]
	for guest, held := range s.byGuest {
		if held-own > lead {
			yielder, lead = guest, held-own
		}
	}
	if own > 0 && lead <= 1 {
		return newcomer, 0
	}
	return yielder, lead
}

// Pass moves one slot from a guest to another. It is for slots that nobody waits for.
func (s *Slots) Pass(from, to netip.Addr) {
	s.pool.mu.Lock()
	defer s.pool.mu.Unlock()
	s.count(to, 1)
	s.count(from, -1)
}

// Queue is slots, and bounded room to wait for them.
type Queue struct{ Served, Waiting *Slots }

// Join never blocks, and returns nil if the guest can neither be served nor wait. Otherwise the caller must call await,
// and release the slot of Served if that reports true.
func (q Queue) Join(guest netip.Addr) (await func(context.Context) bool) {
	if q.Served.Take(guest, 1) {
		return func(context.Context) bool { return true }
	}
	if !q.Waiting.Take(guest, 1) {
		return nil
	}
	return func(ctx context.Context) bool {
		defer q.Waiting.Release(guest, 1)
		return q.Served.Wait(ctx, guest)
	}
}
