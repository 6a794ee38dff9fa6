// Package reconcile holds what every role does the same way: the loop that keeps the host as the server wants it,
// reports to the server, saved state, and each resource's status.
package reconcile

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"netagent/internal/panics"
	"netagent/internal/queue"
	"netagent/internal/retry"
	"netagent/internal/wait"
	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
)

// Role is what a Loop runs. The role keeps its resources' data; the loop decides when each step runs. A panic in a
// step is that step's error.
type Role struct {
	// Name is such as "l3", and Kind such as "router".
	Name, Kind string
	Logger     *slog.Logger

	// OnHost, if set, lists the resources that have left a trace on the host. It runs before List, so that what is
	// made while the server answers is never taken for an orphan.
	OnHost func(ctx context.Context) ([]neutron.ID, error)
	// List asks the server which resources belong here, and names the work of a full sync, orphans included.
	List func(ctx context.Context, onHost []neutron.ID) (Listing, error)
	// Fetch asks the server about resources. Its result is that of each one that it has not settled in the request.
	// Each is then applied, unless the error is an outage.
	Fetch func(ctx context.Context, request *Request) error
	// Apply makes one resource what the server last said. It must not call the server, so that repairs go on in an
	// outage. No two run for one resource. An exit ends its context only after wait.ExitGrace.
	Apply func(ctx context.Context, id neutron.ID, priority queue.Priority) Pass
	// Synced, if set, is called when a full sync has tried every resource.
	Synced func()

	// Of several workers, one is kept for live changes.
	FetchWorkers, ApplyWorkers int
	// Batches is nil to fetch each resource alone, and never twice at once. Every error is then that resource's.
	Batches *Batches
	// FetchAfterList holds back all fetches until List has succeeded once.
	FetchAfterList bool
	// SyncBackoff is the pause after a full sync that failed, and MinSyncInterval the least between any two.
	SyncBackoff     retry.Backoff
	MinSyncInterval time.Duration
}

// Listing is the work of a full sync.
type Listing struct {
	// Fetch are fetched and then applied. Apply need nothing more from the server, and so wait for no fetch.
	Fetch, Apply []neutron.ID
}

// Loop syncs, fetches and applies a role's resources, and retries what fails. Its methods may be called from any
// goroutine, the role's steps included. All but Run, Hold and ApplyHeld return at once and call no step.
type Loop struct {
	*Tracker
	role Role

	syncWanted chan struct{}
	listing    atomic.Bool
	listed     chan struct{}
	// With batches, a full sync has a queue of its own, so that a resource in a slow batch can still be fetched live.
	fetches, syncFetches, applies *queue.Queue[neutron.ID]
	sizer                         *batchSizer

	// mu is also held to add to a queue, so that Status misses no work that is on its way from one to the next.
	mu       sync.Mutex
	fetching map[neutron.ID]*fetchState
	sequence uint64
}

// NewLoop returns a loop that queues work, and does none until Run.
func NewLoop(role Role) *Loop {
	l := &Loop{
		Tracker:     newTracker(role.Name, role.Kind, role.Logger, role.Synced),
		role:        role,
		syncWanted:  make(chan struct{}, 1),
		listed:      make(chan struct{}),
		fetches:     queue.New[neutron.ID](),
		syncFetches: queue.New[neutron.ID](),
		applies:     queue.New[neutron.ID](),
		fetching:    map[neutron.ID]*fetchState{},
	}
	if role.Batches != nil {
		l.sizer = newBatchSizer(*role.Batches)
	}
	return l
}

// Run returns when ctx has ended and the applies that had begun are done. A Loop runs once.
func (l *Loop) Run(ctx context.Context) {
	graced, cancel := wait.WithGrace(ctx)
	defer cancel()
	apply := func(_ context.Context, ids []neutron.ID, priority queue.Priority) map[neutron.ID]error {
		return map[neutron.ID]error{ids[0]: l.apply(graced, ids[0], priority)}
	}
	Tasks{
		l.role.Name + " syncs":   l.runSyncs,
		l.role.Name + " fetches": l.runFetches,
		l.role.Name + " applies": func(ctx context.Context) { l.applies.Work(ctx, l.role.ApplyWorkers, 1, apply) },
	}.Run(ctx)
}

// Apply queues an apply, with no fetch.
func (l *Loop) Apply(id neutron.ID, priority queue.Priority) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.applies.Add(id, priority)
}

// Drift queues a repair of damage that has been seen.
func (l *Loop) Drift(id neutron.ID) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.applies.AddDrift(id)
}

// Hold waits until no apply has a resource, and lets none begin until release. It takes no worker, and works before
// and after Run too.
func (l *Loop) Hold(id neutron.ID) (release func()) { return l.applies.Hold(id) }

// ApplyHeld applies at once a resource that the caller holds, also during an exit. The queue retries a failure.
func (l *Loop) ApplyHeld(ctx context.Context, id neutron.ID) {
	if err := l.apply(ctx, id, queue.Live); err != nil {
		l.Apply(id, queue.Live)
	}
}

// apply returns only the host's error, since the fetch queue retries its own.
func (l *Loop) apply(ctx context.Context, id neutron.ID, priority queue.Priority) error {
	began := time.Now()
	var pass Pass
	err := panics.Catch(func() error {
		pass = l.role.Apply(ctx, id, priority)
		return pass.Err
	})
	pending, fetchErr := l.fetchStatus(id)
	pass.Began = began
	// No pass over an older answer mends a fetch that failed.
	pass.Err = errors.Join(fetchErr, err)
	// A pass that did nothing while the server is being asked does not show that the resource is as it should be. It
	// is recorded only to end a failure.
	idle := len(pass.Changes) == 0 && pending && !l.isFailing(id)
	if pass.Err != nil || !pass.Skipped && !idle {
		l.Record(id, pass)
	}
	return err
}

// Status is all of a role's status but its outcomes. Only an apply can be stuck: no restart helps a fetch.
func (l *Loop) Status() inspect.RoleStatus {
	var depth int
	var lag time.Duration
	l.mu.Lock()
	for _, q := range []*queue.Queue[neutron.ID]{l.syncFetches, l.fetches, l.applies} {
		depth += q.Len()
		lag = max(lag, q.Lag())
	}
	l.mu.Unlock()

	status := l.status()
	status.QueueDepth = depth
	status.LagSeconds = lag.Seconds()
	status.Stuck = l.applies.Stuck()
	slices.Sort(status.Stuck)
	return status
}
