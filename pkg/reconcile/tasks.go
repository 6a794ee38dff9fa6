package reconcile

import (
	"context"
	"sync"

	"netagent/internal/panics"
)

// Tasks maps a name, for the log, to work that lasts until its context ends.
type Tasks map[string]func(context.Context)

// Run runs them side by side, each anew after a panic, and returns when all have.
func (t Tasks) Run(ctx context.Context) {
	var running sync.WaitGroup
	for name, task := range t {
		running.Go(func() { panics.Restart(ctx, name, func() { task(ctx) }) })
	}
	running.Wait()
}
