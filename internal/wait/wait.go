// Package wait sleeps in a way that a context can end, and wakes those who wait.
package wait

import (
	"context"
	"time"
)

// For returns when the duration has passed or the context has ended.
func For(ctx context.Context, duration time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(duration):
	}
}

// Signal wakes the one goroutine that waits on a channel with room for one. It never blocks, so signals merge.
func Signal(wake chan<- struct{}) {
	select {
	case wake <- struct{}{}:
	default:
	}
}
