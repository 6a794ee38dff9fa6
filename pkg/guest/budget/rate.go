// Package budget bounds the work that tenants and their guests can cause, and shares it fairly.
//
// A tenant is a network or a router, and a guest is known by an address. Rates and slots follow the same rules:
//
//   - A tenant always gets its assured share, however many tenants there are. What it asks beyond that comes from
//     a part that all share, so tenants that flood compete with each other, and not with a quiet one.
//   - While a tenant has room, any of its guests may use all of it.
//   - A tenant at its limit still has a reserve, as large as its assured share. A guest may draw on it only while
//     more of it is left than that guest uses. So a busy guest gets none, and the quietest gets the last of it.
//
// Rates, slots and counters are safe for concurrent use.
package budget

import (
	"context"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"netagent/internal/wait"
)

// Rates are in events a second, and must be positive. Each allows a burst of one second's worth.
type Rates struct {
	// Assured is what a tenant gets whatever the others do, and also the size of its reserve.
	Assured int
	// Each is the most that one tenant gets, apart from its reserve.
	Each int
	// Shared is what all tenants together get beyond their assured shares.
	Shared int
}

// RatePool is a rate that tenants share.
type RatePool struct {
	epoch                             time.Time
	assuredCost, eachCost, sharedCost time.Duration
	shared                            bucket
}

// NewRatePool returns a pool with its whole burst unspent.
func NewRatePool(rates Rates) *RatePool {
	return &RatePool{
		epoch:       time.Now(),
		assuredCost: time.Second / time.Duration(rates.Assured),
		eachCost:    time.Second / time.Duration(rates.Each),
		sharedCost:  time.Second / time.Duration(rates.Shared),
	}
}

const (
	// maxGuests bounds a Rate's memory. Further guests count as one.
	maxGuests = 256
	// halfLife makes a guest's count about what it asks in a second.
	halfLife = 500 * time.Millisecond
)

// Rate is one tenant's part of a RatePool. It needs no release.
type Rate struct {
	pool                   *RatePool
	blame                  Blame
	assured, each, reserve bucket

	mu sync.Mutex
	// asked counts what each guest has lately asked of the reserve, granted or not.
	asked    map[netip.Addr]int
	halvedAt time.Duration
}

// Tenant adds a tenant to the pool.
func (p *RatePool) Tenant(blame Blame) *Rate { return &Rate{pool: p, blame: blame} }

// Allow reports whether one more event may happen now, and counts it if so. It is for where the guest is not known,
// and leaves the reserve alone.
func (r *Rate) Allow() bool {
	pool := r.pool
	now := time.Since(pool.epoch)
	return r.each.take(now, pool.eachCost, time.Second) &&
		(r.assured.take(now, pool.assuredCost, time.Second) || pool.shared.take(now, pool.sharedCost, time.Second))
}

// AllowGuest is Allow for an event of one guest.
func (r *Rate) AllowGuest(guest netip.Addr) bool {
	if r.Allow() {
		return true
	}
	now, cost := time.Since(r.pool.epoch), r.pool.assuredCost
	own := time.Duration(r.ask(guest, now)) * cost
	if r.reserve.take(now, cost, time.Second-own) {
		return true
	}
	r.blame.note(guest)
	return false
}

// ask counts a guest's request, and returns its count before that.
func (r *Rate) ask(guest netip.Addr, now time.Duration) int {
	r.mu.Lock()
	defer r.mu.Unlock()
	if halvings := int((now - r.halvedAt) / halfLife); halvings > 0 {
		r.halvedAt += time.Duration(halvings) * halfLife
		for other, count := range r.asked {
			r.asked[other] = count >> halvings
			if r.asked[other] == 0 {
				delete(r.asked, other)
			}
		}
	}
	if r.asked == nil {
		r.asked = map[netip.Addr]int{}
	}
	if r.asked[guest] == 0 && len(r.asked) >= maxGuests {
		guest = netip.Addr{}
	}
	r.asked[guest]++
	return r.asked[guest] - 1
}

// Wait blocks until a guest's event may happen, and reports false if ctx ends first.
func (r *Rate) Wait(ctx context.Context, guest netip.Addr) bool {
	const interval = 5 * time.Millisecond
	for allowed := r.AllowGuest(guest); !allowed; allowed = r.Allow() {
		wait.For(ctx, interval)
		if ctx.Err() != nil {
			return false
		}
	}
	return true
}

// bucket is a token bucket in one word: the time at which all that was taken is paid off.
type bucket struct{ paidAt atomic.Int64 }

func (b *bucket) take(now, cost, maxDebt time.Duration) bool {
	for {
		paidAt := b.paidAt.Load()
		next := max(time.Duration(paidAt), now) + cost
		if next-now > maxDebt {
			return false
		}
		if b.paidAt.CompareAndSwap(paidAt, int64(next)) {
			return true
		}
	}
}
