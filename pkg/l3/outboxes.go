package l3

import (
	"context"
	"errors"
	"log/slog"
	"net/netip"
	"sync"

	"netagent/internal/queue"
	"netagent/internal/retry"
	"netagent/pkg/l3/plan"
	"netagent/pkg/neutron"
	"netagent/pkg/reconcile"
)

// reports holds what the server has yet to hear: prefixes by subnet, and the rest by router.
type reports struct {
	floatingIPs *reconcile.Outbox[neutron.ID, floatingIPStatuses]
	haStates    *reconcile.Outbox[neutron.ID, neutron.HAState]
	prefixes    *reconcile.Outbox[neutron.ID, netip.Prefix]

	mu sync.Mutex
	// delegated are the prefixes that this host holds.
	delegated map[neutron.ID]netip.Prefix
}

func newReports(server neutron.L3Server, log *slog.Logger) *reports {
	unsupported := &retry.Fault{Log: log, Begins: "this Neutron release has no process_prefix_update, so subnets cannot take delegated prefixes"}
	return &reports{
		floatingIPs: newOutbox(log, 1, func(ctx context.Context, batch map[neutron.ID]floatingIPStatuses) (err error) {
			for router, statuses := range batch {
				err = errors.Join(err, server.SetFloatingIPStatuses(ctx, router, statuses))
			}
			return err
		}),
		haStates: newOutbox(log, largestBatch, func(ctx context.Context, batch map[neutron.ID]neutron.HAState) error {
			return server.SetHAStates(ctx, batch)
		}),
		prefixes: newOutbox(log, 1, func(ctx context.Context, batch map[neutron.ID]netip.Prefix) error {
			err := server.SetDelegatedPrefixes(ctx, batch)
			if errors.Is(err, neutron.ErrUnsupported) {
				unsupported.Note(err)
				return nil
			}
			return err
		}),
		delegated: map[neutron.ID]netip.Prefix{},
	}
}

// newOutbox does not retry a report about what the server no longer has.
func newOutbox[V any](log *slog.Logger, batchMax int, send func(context.Context, map[neutron.ID]V) error) *reconcile.Outbox[neutron.ID, V] {
	return reconcile.NewOutbox(reconcile.Sender[neutron.ID, V]{
		Workers: 1, BatchMax: batchMax,
		Fault: &retry.Fault{Log: log, Begins: "a report to the server failed, and will be retried"},
		Send: func(ctx context.Context, batch map[neutron.ID]V) error {
			if err := send(ctx, batch); !errors.Is(err, neutron.ErrNotFound) {
				return err
			}
			return nil
		},
	})
}

// putFloatingIPs queues news, and brings what is still unsent up to date with all current statuses.
func (r *reports) putFloatingIPs(router neutron.ID, news, current floatingIPStatuses) {
	unsent, _ := r.floatingIPs.Unsent(router)
	for id, old := range unsent {
		if status, served := current[id]; served {
			news[id] = status
		} else if old == neutron.FloatingIPDown {
			news[id] = old
		}
	}
	r.floatingIPs.Put(router, news, queue.Live)
}

// prefixDelegated takes the zero prefix, or plan.Undelegated, for one that is lost.
func (r *reports) prefixDelegated(subnet neutron.ID, prefix netip.Prefix) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if prefix.IsValid() && prefix != plan.Undelegated {
		r.delegated[subnet] = prefix
	} else {
		delete(r.delegated, subnet)
		prefix = plan.Undelegated
	}
	r.prefixes.Put(subnet, prefix, queue.Live)
}

// prefixSeen corrects a server that has lost a prefix which we still hold.
func (r *reports) prefixSeen(subnet neutron.ID, believed netip.Prefix) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if held, ok := r.delegated[subnet]; ok && held != believed {
		r.prefixes.Put(subnet, held, queue.Live)
	}
}

func (r *reports) forgetPrefix(subnet neutron.ID) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.delegated, subnet)
	r.prefixes.Forget(subnet)
}
