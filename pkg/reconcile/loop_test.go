package reconcile

import (
	"context"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"netagent/internal/queue"
	"netagent/internal/retry"
	"netagent/internal/wait"
	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
)

func TestASyncBuildsAndSweeps(t *testing.T) {
	synced := 0
	scenario(t, revisions{"a": 1, "b": 1}, func(role *Role) { role.Synced = func() { synced++ } }, func(t *testing.T, w *world) {
		w.host["orphan"] = 1
		w.Sync()
		w.wantHost(t, revisions{"a": 1, "b": 1})
		status := w.Status()
		if !status.Sync.Ready || status.Sync.Total != 3 || len(status.Resources) != 2 || status.QueueDepth != 0 || synced != 1 {
			t.Errorf("%+v, synced %d times", status, synced)
		}
	})
}

func TestASweepTakesOnlyWhatWasThereBeforeTheQuestion(t *testing.T) {
	scenario(t, revisions{}, alone, func(t *testing.T, w *world) {
		w.host["old"] = 1
		set(w, &w.inList, func() error {
			equal(t, "listing", w.Listing(), true)
			w.locked(func() { w.host["new"] = 1 })
			return nil
		})
		w.Sync()
		w.wantHost(t, revisions{"new": 1})
		equal(t, "listing afterwards", w.Listing(), false)
	})
}

func TestSilenceDeletesNothing(t *testing.T) {
	scenario(t, revisions{}, inBatches, func(t *testing.T, w *world) {
		w.host["orphan"] = 1
		for name, fault := range map[string]func() error{"an error": func() error { return errDown }, "a panic": func() error { panic("a bug") }} {
			set(w, &w.inList, fault)
			w.Sync()
			after(time.Minute)
			w.wantHost(t, revisions{"orphan": 1})
			if w.Status().Sync.Error == "" || w.Listed() {
				t.Errorf("%s is not shown: %+v", name, w.Status())
			}
		}
		set(w, &w.inList, func() error { return nil })
		set(w, &w.inFetch, func(*Request) error { return errDown })
		after(time.Minute)
		w.wantHost(t, revisions{"orphan": 1})
		equal(t, "the error", w.Status().Sync.Error, errDown.Error())
		equal(t, "the state in an outage", w.state("orphan"), inspect.Pending)

		set(w, &w.inFetch, func(*Request) error { return nil })
		after(time.Minute)
		w.wantHost(t, revisions{})
		equal(t, "the error afterwards", w.Status().Sync.Error, "")
	})
}

func TestAHostThatCannotBeReadFailsTheSync(t *testing.T) {
	unreadable := func(role *Role) {
		role.OnHost = func(context.Context) ([]neutron.ID, error) { return nil, errBroken }
	}
	scenario(t, revisions{"a": 1}, unreadable, func(t *testing.T, w *world) {
		w.Sync()
		w.wantHost(t, revisions{})
		equal(t, "the error", w.Status().Sync.Error, errBroken.Error())
	})
}

func TestSyncsKeepTheirDistance(t *testing.T) {
	paced := func(role *Role) {
		role.MinSyncInterval = time.Second
		role.SyncBackoff = retry.Backoff{First: 8 * time.Second, Max: 8 * time.Second}
	}
	scenario(t, revisions{}, paced, func(t *testing.T, w *world) {
		var lists atomic.Int32
		set(w, &w.inList, func() error {
			switch lists.Add(1) {
			case 1:
				w.Sync()
				w.Sync()
			case 2:
				return errDown
			}
			return nil
		})
		w.Sync()
		after(time.Second - 1)
		equal(t, "lists within the interval", lists.Load(), 1)
		after(5 * time.Second)
		equal(t, "lists within the backoff", lists.Load(), 2)
		after(time.Hour)
		equal(t, "lists in all", lists.Load(), 3)
	})
}

func TestFetchesCanWaitForTheFirstListing(t *testing.T) {
	scenario(t, revisions{}, func(role *Role) { role.FetchAfterList = true }, func(t *testing.T, w *world) {
		w.change("a", 1)
		after(time.Minute)
		w.wantHost(t, revisions{})
		w.Sync()
		w.wantHost(t, revisions{"a": 1})
	})
}

func TestWhatAListingHoldsWaitsForNoFetch(t *testing.T) {
	listed := func(role *Role) {
		role.List = func(context.Context, []neutron.ID) (Listing, error) {
			return Listing{Fetch: []neutron.ID{"x", "y", "z"}, Apply: []neutron.ID{"a"}}, nil
		}
	}
	scenario(t, revisions{}, listed, func(t *testing.T, w *world) {
		release := make(chan struct{})
		defer close(release)
		set(w, &w.inFetch, func(*Request) error { <-release; return nil })
		w.known["a"] = 1
		w.Sync()
		w.wantHost(t, revisions{"a": 1})
		equal(t, "the progress", w.Status().Sync, inspect.Sync{Running: true, Done: 1, Total: 4})
	})
}

func TestRepairsGoOnInAnOutage(t *testing.T) {
	scenario(t, revisions{"a": 1}, inBatches, func(t *testing.T, w *world) {
		w.Sync()
		synctest.Wait()
		set(w, &w.inFetch, func(*Request) error { return errDown })
		w.change("a", 2)
		after(time.Minute)
		delete(w.host, "a")
		set(w, &w.inApply, func(context.Context, neutron.ID) error { return errBroken })
		w.Drift("a")
		synctest.Wait()
		equal(t, "the state while the host refuses", w.state("a"), inspect.Failing)

		// The retry finds nothing to do, and that is still a recovery.
		w.host["a"] = 1
		set(w, &w.inApply, func(context.Context, neutron.ID) error { return nil })
		after(time.Second)
		equal(t, "the state afterwards", w.state("a"), inspect.OK)

		delete(w.host, "a")
		w.Drift("a")
		w.wantHost(t, revisions{"a": 1})
		equal(t, "the repairs", w.Status().Repairs, 1)
	})
}

func TestAPassDuringAFetchDoesNotCountAsSynced(t *testing.T) {
	scenario(t, revisions{"a": 1}, alone, func(t *testing.T, w *world) {
		release := make(chan struct{})
		set(w, &w.inFetch, func(*Request) error { <-release; return nil })
		w.known["a"] = 1
		w.host["a"] = 1
		w.Sync()
		synctest.Wait()
		w.Apply("a", queue.Live)
		synctest.Wait()
		equal(t, "ready during the fetch", w.Status().Sync.Ready, false)
		close(release)
		synctest.Wait()
		equal(t, "ready after it", w.Status().Sync.Ready, true)
	})
}

func TestASkippedPassLeavesSavedStateUnconfirmed(t *testing.T) {
	scenario(t, revisions{}, alone, func(t *testing.T, w *world) {
		w.Restored("a")
		w.Apply("a", queue.Live)
		synctest.Wait()
		equal(t, "the state", w.state("a"), inspect.Saved)
	})
}

func TestAPanicFailsOneApply(t *testing.T) {
	scenario(t, revisions{"a": 1, "b": 1}, alone, func(t *testing.T, w *world) {
		set(w, &w.inApply, func(_ context.Context, id neutron.ID) error {
			if id == "a" {
				panic("a bug")
			}
			return nil
		})
		w.Sync()
		w.wantHost(t, revisions{"b": 1})
		equal(t, "the state", w.state("a"), inspect.Failing)
		set(w, &w.inApply, func(context.Context, neutron.ID) error { return nil })
		after(time.Second)
		w.wantHost(t, revisions{"a": 1, "b": 1})
		equal(t, "the fetches", len(w.requests), 2)
	})
}

func TestOnlyAnApplyIsStuck(t *testing.T) {
	scenario(t, revisions{"in a sync": 1}, inBatches, func(t *testing.T, w *world) {
		release := make(chan struct{})
		defer close(release)
		set(w, &w.inFetch, func(*Request) error { <-release; return nil })
		set(w, &w.inApply, func(context.Context, neutron.ID) error { <-release; return nil })
		w.Sync()
		w.Fetch("fetched", queue.Live)
		w.Apply("applied", queue.Live)
		defer w.Hold("held")()
		after(queue.Deadline)
		equal(t, "stuck at the deadline", len(w.Status().Stuck), 0)
		after(time.Second)
		status := w.Status()
		if !slices.Equal(status.Stuck, []neutron.ID{"applied", "held"}) || status.QueueDepth != 4 || status.LagSeconds != queue.Deadline.Seconds()+1 {
			t.Errorf("after the deadline: %+v", status)
		}
	})
}

func TestAnExitWaitsForABegunApplyUntilItsGraceEnds(t *testing.T) {
	for _, takes := range []time.Duration{time.Second, time.Hour} {
		synctest.Test(t, func(t *testing.T) {
			w := newWorld(revisions{}, alone)
			set(w, &w.inApply, func(ctx context.Context, _ neutron.ID) error {
				wait.For(ctx, takes)
				return ctx.Err()
			})
			stop := background(w.Run)
			w.change("a", 1)
			synctest.Wait()
			began := time.Now()
			stop()
			equal(t, "the exit's time", time.Since(began), min(takes, wait.ExitGrace))
			equal(t, "applied", w.host["a"] == 1, takes < wait.ExitGrace)
		})
	}
}

func TestAHeldResourceIsAppliedOnlyByItsHolder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(revisions{}, func(role *Role) { role.ApplyWorkers = 1 })
		stop := background(w.Run)
		release := w.Hold("a")
		w.change("a", 1)
		w.change("b", 1)
		w.wantHost(t, revisions{"b": 1})
		release()
		w.wantHost(t, revisions{"a": 1, "b": 1})

		release = w.Hold("a")
		w.known["a"] = 2
		set(w, &w.inApply, func(context.Context, neutron.ID) error { return errBroken })
		w.ApplyHeld(t.Context(), "a")
		set(w, &w.inApply, func(context.Context, neutron.ID) error { return nil })
		release()
		w.wantHost(t, revisions{"a": 2, "b": 1})

		defer w.Hold("a")()
		stop()
		w.known["a"] = 3
		w.ApplyHeld(t.Context(), "a")
		w.wantHost(t, revisions{"a": 3, "b": 1})
	})
}
