// Package wait sleeps in a way that a context can end.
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
