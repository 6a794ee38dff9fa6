package reconcile

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"netagent/internal/queue"
	"netagent/internal/retry"
	"netagent/pkg/inspect"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

var (
	errDown   = errors.New("the broker is down")
	errBroken = errors.New("broken")
	discard   = slog.New(slog.DiscardHandler)
	batches   = &Batches{Max: 8, IsOutage: func(err error) bool { return errors.Is(err, errDown) }}
)

// revisions has each resource's revision. Zero is a resource that does not exist.
type revisions map[neutron.ID]int

// world is a server, a host, and the smallest role that makes the host like the server.
type world struct {
	*Loop
	// The hooks run unlocked: inList and inFetch after the server has made its answer, and inApply before the change.
	inList  func() error
	inFetch func(*Request) error
	inApply func(context.Context, neutron.ID) error

	mu                  sync.Mutex
	server, known, host revisions
	requests            [][]neutron.ID
	applying            map[neutron.ID]bool
	// overlapped and overtaken are set if a resource had two applies at once, or went back to an older answer.
	overlapped, overtaken bool
	// clock counts the server's answers, and knownAt has the one that each resource is known by.
	clock   int
	knownAt map[neutron.ID]int
}

func newWorld(server revisions, adjust func(*Role)) *world {
	w := &world{
		server: server, known: revisions{}, host: revisions{}, applying: map[neutron.ID]bool{}, knownAt: map[neutron.ID]int{},
		inList:  func() error { return nil },
		inFetch: func(*Request) error { return nil },
		inApply: func(context.Context, neutron.ID) error { return nil },
	}
	role := Role{
		Name: "test", Kind: "thing", Logger: discard,
		OnHost: w.onHost, List: w.list, Fetch: w.fetch, Apply: w.apply,
		FetchWorkers: 3, ApplyWorkers: 3, SyncBackoff: retry.Default(),
	}
	adjust(&role)
	w.Loop = NewLoop(role)
	return w
}

func alone(*Role)          {}
func inBatches(role *Role) { role.Batches = batches }

func (w *world) locked(work func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	work()
}

func set[Hook any](w *world, hook *Hook, to Hook) { w.locked(func() { *hook = to }) }

func get[Hook any](w *world, hook *Hook) (now Hook) {
	w.locked(func() { now = *hook })
	return now
}

// revision is the one on the host.
func (w *world) revision(id neutron.ID) (revision int) {
	w.locked(func() { revision = w.host[id] })
	return revision
}

func (w *world) onHost(context.Context) (ids []neutron.ID, err error) {
	w.locked(func() { ids = slices.Sorted(maps.Keys(w.host)) })
	return ids, nil
}

func (w *world) list(_ context.Context, onHost []neutron.ID) (Listing, error) {
	var ids []neutron.ID
	w.locked(func() { ids = slices.AppendSeq(onHost, maps.Keys(w.server)) })
	slices.Sort(ids)
	return Listing{Fetch: slices.Compact(ids)}, get(w, &w.inList)()
}

func (w *world) fetch(_ context.Context, request *Request) error {
	w.mu.Lock()
	w.requests = append(w.requests, slices.Clone(request.IDs))
	w.clock++
	answer, at := maps.Clone(w.server), w.clock
	w.mu.Unlock()
	if err := get(w, &w.inFetch)(request); err != nil {
		return err
	}
	for _, id := range request.unsettled() {
		request.Answer(id, func() {
			w.mu.Lock()
			defer w.mu.Unlock()
			w.overtaken = w.overtaken || at < w.knownAt[id]
			w.known[id] = answer[id]
			w.knownAt[id] = at
		})
	}
	return nil
}

func (w *world) apply(ctx context.Context, id neutron.ID, priority queue.Priority) Pass {
	defer w.enter(id)()
	if err := get(w, &w.inApply)(ctx, id); err != nil {
		return Pass{Err: err}
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	wanted, answered := w.known[id]
	if !answered {
		return Pass{Skipped: true}
	}
	pass := Pass{Removed: wanted == 0, Repair: priority == queue.Repair}
	if w.host[id] != wanted {
		pass.Changes = make([]spec.Change, 1)
	}
	w.host[id] = wanted
	if wanted == 0 {
		delete(w.host, id)
	}
	return pass
}

// enter notes that a resource is being changed.
func (w *world) enter(id neutron.ID) (leave func()) {
	w.locked(func() {
		w.overlapped = w.overlapped || w.applying[id]
		w.applying[id] = true
	})
	return func() { w.locked(func() { delete(w.applying, id) }) }
}

// change is a change on the server, with its notice.
func (w *world) change(id neutron.ID, revision int) {
	w.locked(func() {
		w.server[id] = revision
		if revision == 0 {
			delete(w.server, id)
		}
	})
	w.Fetch(id, queue.Live)
}

func (w *world) state(id neutron.ID) inspect.State {
	detail, _ := w.Detail(id)
	return detail.State
}

type failer interface {
	Helper()
	Fatalf(string, ...any)
}

func (w *world) wantHost(t failer, want revisions) {
	t.Helper()
	synctest.Wait()
	w.mu.Lock()
	defer w.mu.Unlock()
	if !maps.Equal(w.host, want) {
		t.Fatalf("the host has %v, want %v", w.host, want)
	}
}

// background runs work until stop, which waits for it.
func background(work func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { work(ctx) })
	return func() {
		cancel()
		running.Wait()
	}
}

// after lets time pass, and everything come to rest.
func after(duration time.Duration) {
	time.Sleep(duration)
	synctest.Wait()
}

// scenario runs a test in a bubble, against a loop that runs.
func scenario(t *testing.T, server revisions, adjust func(*Role), test func(*testing.T, *world)) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(server, adjust)
		defer background(w.Run)()
		synctest.Wait()
		test(t, w)
	})
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}
