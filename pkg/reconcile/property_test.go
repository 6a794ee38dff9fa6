package reconcile

import (
	"context"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"pgregory.net/rapid"

	"netagent/internal/queue"
	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
)

// chaos delays and fails steps, from a seed.
type chaos struct {
	mu     sync.Mutex
	random *rand.Rand
	calm   bool
}

func (c *chaos) step(faults ...error) error {
	c.mu.Lock()
	delay := time.Duration(c.random.IntN(300)) * time.Millisecond
	roll := c.random.IntN(4 * len(faults))
	calm := c.calm
	c.mu.Unlock()
	time.Sleep(delay)
	if calm || roll >= len(faults) {
		return nil
	}
	if faults[roll] == nil {
		panic("a bug")
	}
	return faults[roll]
}

func TestTheHostEndsAsTheServerWhateverFails(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		rapid.SyncTest(t, func(t *rapid.T) {
			w := newWorld(revisions{}, func(role *Role) {
				role.FetchWorkers = rapid.IntRange(1, 3).Draw(t, "fetch workers")
				role.ApplyWorkers = rapid.IntRange(1, 3).Draw(t, "apply workers")
				role.FetchAfterList = rapid.Bool().Draw(t, "fetch after list")
				if rapid.Bool().Draw(t, "batches") {
					role.Batches = batches
				}
			})
			c := &chaos{random: rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0))}
			var silent atomic.Bool
			serverStep := func() error {
				if err := c.step(errDown, errBroken, neutron.ErrTimeout, nil); err != nil || !silent.Load() {
					return err
				}
				return errDown
			}
			set(w, &w.inList, serverStep)
			set(w, &w.inFetch, func(*Request) error { return serverStep() })
			set(w, &w.inApply, func(context.Context, neutron.ID) error { return c.step(errBroken, nil) })
			w.host["orphan"] = 1
			w.host["kept"] = 1
			w.server["kept"] = 1
			defer background(w.Run)()

			var holders sync.WaitGroup
			defer holders.Wait()
			play := func(check func()) {
				for range rapid.IntRange(0, 30).Draw(t, "steps") {
					act(t, w, &holders)
					after(time.Duration(rapid.IntRange(0, 400).Draw(t, "pause")) * time.Millisecond)
					check()
				}
			}
			silent.Store(true)
			w.Sync()
			play(func() { w.wantHost(t, revisions{"orphan": 1, "kept": 1}) })
			silent.Store(false)
			play(func() {
				if w.revision("kept") == 0 {
					t.Fatal("a resource that the server has was removed")
				}
			})

			c.mu.Lock()
			c.calm = true
			c.mu.Unlock()
			after(2 * time.Minute)
			w.wantHost(t, maps.Clone(w.server))
			if w.overlapped || w.overtaken {
				t.Fatalf("two workers had one resource: %v; a late answer won: %v", w.overlapped, w.overtaken)
			}
			status := w.Status()
			unwell := slices.ContainsFunc(status.Resources, func(r inspect.Resource) bool { return r.State != inspect.OK })
			if !status.Sync.Ready || status.Sync.Running || status.Sync.Error != "" || status.QueueDepth != 0 || unwell {
				t.Fatalf("at the end: %+v", status)
			}
			if len(status.Resources) != len(w.server) || len(w.fetching) != 0 {
				t.Fatalf("of %v there is left: %+v, and %v", w.server, status.Resources, w.fetching)
			}
		})
	})
}

// act does one thing that a role or its server may do at any time.
func act(t *rapid.T, w *world, holders *sync.WaitGroup) {
	id := rapid.SampledFrom([]neutron.ID{"a", "b", "c", "d"}).Draw(t, "id")
	switch rapid.SampledFrom([]string{"change", "change", "sync", "drift", "ensure", "hold"}).Draw(t, "action") {
	case "change":
		w.change(id, rapid.IntRange(0, 3).Draw(t, "revision"))
	case "sync":
		w.Sync()
	case "ensure":
		w.EnsureFetch(id, queue.Resync)
	case "drift":
		if w.revision(id) != 0 {
			w.locked(func() { w.host[id] = -1 })
			w.Drift(id)
		}
	case "hold":
		if w.revision(id) != 0 {
			holders.Go(func() {
				defer w.Hold(id)()
				w.ApplyHeld(context.Background(), id)
			})
		}
	}
}
