package l3

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"netagent/internal/queue"
	"netagent/pkg/l3/dvr"
	"netagent/pkg/l3/ha"
	"netagent/pkg/l3/plan"
	"netagent/pkg/neutron"
	"netagent/pkg/reconcile"
)

// router is all that the agent knows of one. Anyone may read the atomic fields, whose values never change.
type router struct {
	node *node
	id   neutron.ID
	ha   *ha.Router
	dvr  *dvr.Router

	fetched  atomic.Pointer[fetched]
	planned  atomic.Pointer[plan.Router]
	statuses atomic.Pointer[floatingIPStatuses]
	// saved is what the router's file should hold.
	saved atomic.Pointer[savedRouter]
	// syncDue is set from a full sync's listing until the next apply, which may be that of a live change.
	syncDue atomic.Bool
	// announceAt belongs to the periodic announcer.
	announceAt time.Time
	applied
}

// applied is what applies remember, and belongs to whoever has the router's key. It is empty before the first apply
// and after a removal.
type applied struct {
	// adopted is set once whatever another agent left has been dealt with.
	adopted bool
	// succeeded is set if the last apply did. mayPatch spares the one under way its comparison with the kernel.
	succeeded, mayPatch bool

	scopeMarks map[neutron.ID]uint32
	serving    savedRouter
	// writeRetry is set while an apply is due because the disk took no write.
	writeRetry *time.Timer
	// reported is the answer against which the server was last corrected, and reportedHA the HA state then.
	reported   *fetched
	reportedHA neutron.HAState
}

// wanted is nil for a router that is not fetched yet, or does not belong here.
func (r *router) wanted() *neutron.Router {
	if last := r.fetched.Load(); last != nil {
		return last.router
	}
	return nil
}

// routerTable holds each router from before its first fetch until it is removed.
type routerTable struct {
	node *node

	mu   sync.Mutex
	byID map[neutron.ID]*router
}

func (t *routerTable) find(id neutron.ID) *router {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.byID[id]
}

// enter returns a router, and adds it if it is new.
func (t *routerTable) enter(id neutron.ID) *router {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.byID[id] == nil {
		t.byID[id] = &router{node: t.node, id: id, ha: t.node.ha.NewRouter(id), dvr: t.node.dvr.NewRouter(id)}
	}
	return t.byID[id]
}

// forget drops a router that was removed, unless a newer answer has come or may come. An apply follows that.
func (t *routerTable) forget(r *router, removal *fetched) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.node.loop.FetchPending(r.id) && r.fetched.Load() == removal {
		delete(t.byID, r.id)
	}
}

func (t *routerTable) all() []*router {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Collect(maps.Values(t.byID))
}

func (t *routerTable) sorted() []*router {
	all := t.all()
	slices.SortFunc(all, func(a, b *router) int { return cmp.Compare(a.id, b.id) })
	return all
}

func idsOf(routers []*router) (ids []neutron.ID) {
	for _, r := range routers {
		ids = append(ids, r.id)
	}
	return ids
}

func (t *routerTable) dvrRouters() []*dvr.Router {
	t.mu.Lock()
	defer t.mu.Unlock()
	parts := make([]*dvr.Router, 0, len(t.byID))
	for _, r := range t.byID {
		parts = append(parts, r.dvr)
	}
	return parts
}

// saved is for the saver.
func (t *routerTable) saved(id neutron.ID) (*savedRouter, bool) {
	if r := t.find(id); r != nil {
		return r.saved.Load(), true
	}
	return nil, true
}

// apply makes one router what the server last said.
func (t *routerTable) apply(ctx context.Context, id neutron.ID, priority queue.Priority) reconcile.Pass {
	r := t.find(id)
	if r == nil {
		return reconcile.Pass{Removed: true}
	}
	last := r.fetched.Load()
	var done result
	switch {
	case last == nil:
		r.serveSaved(ctx)
		return reconcile.Pass{Skipped: true}
	case last.router != nil:
		t.node.Names.NoteRouter(last.router)
		syncDue := r.syncDue.Swap(false)
		r.mayPatch = r.succeeded && priority == queue.Live && !syncDue
		r.succeeded = false
		done = r.apply(ctx, last)
		r.succeeded = done.err == nil
	default:
		done = r.remove(ctx)
		if done.err == nil {
			t.forget(r, last)
			t.node.Names.NoteRemoval()
		}
	}
	return reconcile.Pass{Changes: done.changes, Err: done.err, Repair: priority == queue.Repair, Removed: last.router == nil}
}
