package wait

import (
	"context"
	"time"
)

// ExitGrace is how long an exit waits for work that has begun and must not be cut short.
const ExitGrace = 10 * time.Second

// WithGrace returns a context that ends ExitGrace after ctx, for a change to the host that is harmful when half done.
func WithGrace(ctx context.Context) (context.Context, context.CancelFunc) {
	graced, cancel := context.WithCancel(context.WithoutCancel(ctx))
	stop := context.AfterFunc(ctx, func() {
		For(graced, ExitGrace)
		cancel()
	})
	return graced, func() {
		stop()
		cancel()
	}
}
