// Package retry holds what every loop that tries again needs: how long to pause, and how to log a fault that lasts.
package retry

import (
	"context"
	"math/rand/v2"
	"time"

	"netagent/internal/wait"
)

// Backoff is a pause that doubles from First to Max with each failure in a row. Up to a quarter is taken off at
// random, so that those who failed together do not try again together. It is for one goroutine.
type Backoff struct {
	First, Max time.Duration

	failures int
}

// Default is the backoff of a resource that fails.
func Default() Backoff { return Backoff{First: 250 * time.Millisecond, Max: 15 * time.Second} }

// After returns the pause after a number of failures in a row, for callers that count them.
func (b Backoff) After(failures int) time.Duration {
	pause := b.First
	for ; failures > 1 && pause < b.Max; failures-- {
		pause *= 2
	}
	pause = min(pause, b.Max)
	return pause - rand.N(pause/4+1)
}

// Next counts a failure, and returns the pause that follows it.
func (b *Backoff) Next() time.Duration {
	b.failures++
	return b.After(b.failures)
}

// Wait counts a failure, and pauses unless ctx ends.
func (b *Backoff) Wait(ctx context.Context) { wait.For(ctx, b.Next()) }

// Reset counts a success.
func (b *Backoff) Reset() { b.failures = 0 }
