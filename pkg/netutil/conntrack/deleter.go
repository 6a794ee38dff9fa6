package conntrack

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"netagent/internal/panics"
	"netagent/internal/retry"
	"netagent/internal/wait"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

const retryInterval = 2 * time.Second

// Deleter ends flows. It keeps the filters of a failed delete and retries them: the rule or address has gone by then,
// so a second apply would find nothing to do.
type Deleter struct {
	fault retry.Fault
	wake  chan struct{}

	mu     sync.Mutex
	failed map[spec.Namespace][]Filter
}

// NewDeleter returns a deleter that retries while it runs.
func NewDeleter(log *slog.Logger) *Deleter {
	return &Deleter{
		fault:  retry.Fault{Log: log, Begins: "cannot end flows; retrying"},
		wake:   make(chan struct{}, 1),
		failed: map[spec.Namespace][]Filter{},
	}
}

// Delete ends the flows now. If it returns an error, Run keeps trying.
func (d *Deleter) Delete(ns spec.Namespace, filters []Filter) error {
	if len(filters) == 0 {
		return nil
	}
	err := namespace.IgnoreMissing(deleteFlows(ns, filters))
	if err == nil {
		return nil
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.failed[ns] = append(d.failed[ns], filters...)
	wait.Signal(d.wake)
	return err
}

// Forget gives up a namespace's failed deletes.
func (d *Deleter) Forget(ns spec.Namespace) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.failed, ns)
}

// Run retries until the context ends. It sleeps while nothing has failed.
func (d *Deleter) Run(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-d.wake:
		}
		wait.For(ctx, retryInterval)
		var errs []error
		for ns, filters := range d.takeFailed() {
			if ctx.Err() != nil {
				return
			}
			panics.Log("ending flows in "+string(ns), func() {
				if err := d.Delete(ns, filters); err != nil {
					errs = append(errs, fmt.Errorf("%s: %w", ns, err))
				}
			})
		}
		d.fault.Note(errors.Join(errs...))
	}
}

func (d *Deleter) takeFailed() map[spec.Namespace][]Filter {
	d.mu.Lock()
	defer d.mu.Unlock()
	failed := d.failed
	d.failed = map[spec.Namespace][]Filter{}
	return failed
}
