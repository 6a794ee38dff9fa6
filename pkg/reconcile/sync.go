package reconcile

import (
	"context"
	"slices"
	"time"

	"netagent/internal/panics"
	"netagent/internal/queue"
	"netagent/internal/wait"
	"netagent/pkg/neutron"
)

// Sync asks for a full sync. One that is under way does not count, since its answer may be older than the reason.
func (l *Loop) Sync() { wait.Signal(l.syncWanted) }

// Listing reports whether a full sync is waiting for its listing.
func (l *Loop) Listing() bool { return l.listing.Load() }

// Listed reports whether List has ever succeeded.
func (l *Loop) Listed() bool {
	select {
	case <-l.listed:
		return true
	default:
		return false
	}
}

func (l *Loop) runSyncs(ctx context.Context) {
	backoff := l.role.SyncBackoff
	var again <-chan time.Time
	for ctx.Err() == nil {
		select {
		case <-ctx.Done():
			return
		case <-l.syncWanted:
		case <-again:
		}
		if err := panics.Catch(func() error { return l.sync(ctx) }); err != nil {
			l.serverFailed(err)
			again = time.After(backoff.Next())
		} else {
			backoff.Reset()
			again = nil
		}
		wait.For(ctx, l.role.MinSyncInterval)
	}
}

func (l *Loop) sync(ctx context.Context) error {
	l.syncAsking()
	listing, err := l.list(ctx)
	if err != nil {
		return err
	}
	l.serverAnswered()
	ids := slices.Concat(listing.Fetch, listing.Apply)
	fetches := l.fetches
	if l.sizer != nil {
		l.sizer.keep(ids)
		fetches = l.syncFetches
	}
	if l.syncListed(ids) {
		l.synced()
	}

	l.mu.Lock()
	defer l.mu.Unlock()
	l.queueFetches(fetches, listing.Fetch, queue.Resync)
	l.applies.AddAll(listing.Apply, queue.Resync)
	if !l.Listed() {
		close(l.listed)
	}
	return nil
}

func (l *Loop) list(ctx context.Context) (Listing, error) {
	l.listing.Store(true)
	defer l.listing.Store(false)
	var onHost []neutron.ID
	if l.role.OnHost != nil {
		var err error
		onHost, err = l.role.OnHost(ctx)
		if err != nil {
			return Listing{}, err
		}
	}
	return l.role.List(ctx, onHost)
}
