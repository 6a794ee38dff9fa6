package dhcp

import (
	"context"
	"errors"
	"time"

	"netagent/internal/panics"
	"netagent/internal/queue"
	"netagent/internal/wait"
)

// syncThrottle is the least time between two full syncs.
const syncThrottle = time.Second

// signal wakes the one goroutine that waits on a channel with room for one.
func signal(wake chan<- struct{}) {
	select {
	case wake <- struct{}{}:
	default:
	}
}

func (a *Agent) requestSync() {
	if a.known.Load() {
		signal(a.syncWanted)
	}
}

func (a *Agent) syncOnDemand(ctx context.Context) {
	var retry <-chan time.Time
	for {
		select {
		case <-ctx.Done():
			return
		case <-a.syncWanted:
		case <-retry:
		}
		retry = nil
		if err := panics.Catch(func() error { return a.sync(ctx) }); err != nil {
			a.store.AbandonSync()
			a.ledger.SyncFailed(err)
			retry = time.After(a.options.ResyncInterval)
		}
		wait.For(ctx, min(syncThrottle, a.options.ResyncInterval))
	}
}

// sync asks for all networks in one call. It lists the host first, so that a network that is made meanwhile is never
// taken for an orphan.
func (a *Agent) sync(ctx context.Context) error {
	a.ledger.SyncAsking()
	found, listErr := a.networksOnHost(ctx)
	began := a.store.BeginSync()
	a.started.Store(true)
	answer, err := a.options.Server.ActiveNetworks(ctx)
	if err != nil {
		return err
	}
	a.ledger.Answered()
	ids, unsure := a.store.MergeSync(answer, began, found)
	a.answered.Store(true)
	a.ledger.SyncListed(ids)
	for _, id := range ids {
		n := a.find(id)
		if n != nil {
			n.drifted.Store(true)
		}
		if n != nil && a.needsServer(n, a.store.View(n.id)) {
			a.requestFetch(id, queue.Resync)
		} else {
			a.queue.Add(id, queue.Resync)
		}
	}
	if unsure {
		a.requestSync()
	}
	if listErr != nil && !errors.Is(listErr, context.Canceled) {
		a.options.Logger.Warn("orphaned networks may be left until the next full sync", "error", listErr)
	}
	return nil
}
