// Package budget bounds the work that tenants can cause, for each of them and in total.
//
// Every pool is split in two. One half serves only each tenant's small assured share; what a tenant asks beyond
// that comes from the other half. Tenants that flood therefore compete with each other, and not with a quiet one.
// All types are safe for concurrent use.
package budget

import (
	"context"
	"sync/atomic"
	"time"

	"netagent/internal/wait"
)

// Rates are in events a second, and must be positive. Each allows a burst of one second's worth.
type Rates struct {
	// Assured is what a tenant gets whatever a few others do.
	Assured int
	// Each is the most that one tenant gets.
	Each int
	// Total is the most that all tenants get together.
	Total int
}

// RatePool is a rate that tenants share.
type RatePool struct {
	epoch                           time.Time
	assuredCost, eachCost, halfCost time.Duration
	assured, surplus                bucket
}

// NewRatePool returns a pool with its whole burst unspent.
func NewRatePool(rates Rates) *RatePool {
	return &RatePool{
		epoch:       time.Now(),
		assuredCost: time.Second / time.Duration(rates.Assured),
		eachCost:    time.Second / time.Duration(rates.Each),
		halfCost:    2 * time.Second / time.Duration(rates.Total),
	}
}

// Rate is one tenant's part of a RatePool. It needs no release.
type Rate struct {
	pool          *RatePool
	assured, each bucket
}

// Tenant adds a tenant to the pool.
func (p *RatePool) Tenant() *Rate { return &Rate{pool: p} }

// Allow reports whether one more event may happen now, and counts it if so.
func (r *Rate) Allow() bool { return r.allowAt(time.Since(r.pool.epoch)) }

func (r *Rate) allowAt(now time.Duration) bool {
	pool := r.pool
	if !r.each.take(now, pool.eachCost) {
		return false
	}
	return r.assured.take(now, pool.assuredCost) && pool.assured.take(now, pool.halfCost) ||
		pool.surplus.take(now, pool.halfCost)
}

// Wait blocks until Allow is true, and reports false if ctx ends first. A read loop that waits leaves the dropping
// of a flood to the kernel, where it costs nothing; one that drops by Allow still pays for every packet.
func (r *Rate) Wait(ctx context.Context) bool {
	const interval = 5 * time.Millisecond
	for !r.Allow() {
		wait.For(ctx, interval)
		if ctx.Err() != nil {
			return false
		}
	}
	return true
}

// bucket is a token bucket in one word: the time at which all that was taken is paid off.
type bucket struct{ paidAt atomic.Int64 }

func (b *bucket) take(now, cost time.Duration) bool {
	for {
		paidAt := b.paidAt.Load()
		next := max(time.Duration(paidAt), now) + cost
		if next-now > time.Second {
			return false
		}
		if b.paidAt.CompareAndSwap(paidAt, int64(next)) {
			return true
		}
	}
}
