package l3

import (
	"context"
	"slices"

	"golang.org/x/sync/errgroup"

	"netagent/internal/panics"
)

// leavingAtOnce is high, since the time to stop is short, and a hand-over mostly waits.
const leavingAtOnce = 256

// Leave is Drain for an agent whose keepalived processes will be killed when it exits. The next agent is not drained by it.
func (a *Agent) Leave(ctx context.Context) {
	a.lifecycle.Lock()
	defer a.lifecycle.Unlock()
	routers := slices.DeleteFunc(a.routers.sorted(), func(r *router) bool {
		planned := r.planned.Load()
		return r.wanted() == nil || planned == nil || planned.VRRP == nil
	})
	if a.running == nil || len(routers) == 0 {
		return
	}
	a.node.Logger.Info("keepalived ends with this container, so HA routers go to their peers first", "routers", len(routers))
	a.node.ha.Leave(idsOf(routers))
	var group errgroup.Group
	group.SetLimit(leavingAtOnce)
	for _, r := range routers {
		group.Go(func() error {
			if err := panics.Catch(func() error { return a.handOver(ctx, r) }); err != nil {
				a.node.Logger.Warn("an HA router stays here, and forwards without keepalived until the next start", "router", r.id, "error", err)
			}
			return nil
		})
	}
	_ = group.Wait()
}
