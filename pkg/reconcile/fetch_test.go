package reconcile

import (
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"netagent/internal/queue"
	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
)

func many(count int) revisions {
	all := revisions{}
	for i := range count {
		all[neutron.ID(fmt.Sprint(i))] = 1
	}
	return all
}

func TestALateAnswerRevivesNothing(t *testing.T) {
	scenario(t, revisions{"a": 1}, inBatches, func(t *testing.T, w *world) {
		release := make(chan struct{})
		set(w, &w.inFetch, func(request *Request) error {
			if request.Priority == queue.Resync {
				<-release
			}
			return nil
		})
		w.host["a"] = 1
		w.Sync()
		synctest.Wait()
		w.change("a", 0)
		w.wantHost(t, revisions{})
		equal(t, "in flight", fmt.Sprint(w.InFlight()), "[a]")
		close(release)
		w.wantHost(t, revisions{})
		equal(t, "what is remembered", len(w.fetching)+len(w.Status().Resources), 0)
	})
}

func TestOneResourcesFaultIsNoOutage(t *testing.T) {
	for name, fault := range map[string]func(*Request) error{
		"an error":  func(*Request) error { return errBroken },
		"a panic":   func(*Request) error { panic("a bug") },
		"too slow":  func(*Request) error { return neutron.ErrTimeout },
		"bad data":  func(request *Request) error { request.Fail("5", errBroken); return nil },
		"not found": func(*Request) error { return neutron.ErrNotFound },
	} {
		t.Run(name, func(t *testing.T) {
			scenario(t, many(12), inBatches, func(t *testing.T, w *world) {
				set(w, &w.inFetch, func(request *Request) error {
					time.Sleep(time.Millisecond)
					if slices.Contains(request.IDs, "5") {
						return fault(request)
					}
					return nil
				})
				w.Sync()
				after(time.Minute)
				// A slow resource shows as such once the server has answered for another.
				w.change("0", 1)
				after(time.Minute)
				status := w.Status()
				for _, resource := range status.Resources {
					equal(t, string(resource.ID)+" fails", resource.State == inspect.Failing, resource.ID == "5")
				}
				if !status.Sync.Ready || status.Sync.Error != "" || len(w.host) != 11 {
					t.Errorf("%+v, with %v on the host", status.Sync, w.host)
				}
				set(w, &w.inFetch, func(*Request) error { return nil })
				after(time.Minute)
				w.wantHost(t, many(12))
			})
		})
	}
}

func TestBatchesShrinkOnATimeoutAndGrowAgain(t *testing.T) {
	scenario(t, many(60), inBatches, func(t *testing.T, w *world) {
		set(w, &w.inFetch, func(request *Request) error {
			if len(request.IDs) > 3 {
				return neutron.ErrTimeout
			}
			return nil
		})
		w.Sync()
		after(10 * time.Minute)
		w.wantHost(t, many(60))
		set(w, &w.inFetch, func(*Request) error { return nil })
		w.Sync()
		synctest.Wait()
		equal(t, "the size", w.sizer.limit(), batches.Max)
	})
}

func TestAnOutageSplitsNoBatch(t *testing.T) {
	scenario(t, many(8), inBatches, func(t *testing.T, w *world) {
		set(w, &w.inFetch, func(*Request) error { return errDown })
		w.Sync()
		synctest.Wait()
		equal(t, "the requests", len(w.requests), 1)
	})
}

func TestALocalAnswerIsNoSignOfLife(t *testing.T) {
	scenario(t, revisions{}, inBatches, func(t *testing.T, w *world) {
		set(w, &w.inFetch, func(request *Request) error {
			if slices.Contains(request.IDs, "local") {
				request.AnswerLocally("local", func() { w.locked(func() { w.known["local"] = 1 }) })
			}
			if slices.Contains(request.IDs, "remote") {
				return neutron.ErrTimeout
			}
			return nil
		})
		w.FetchAll([]neutron.ID{"local", "remote"}, queue.Live)
		w.wantHost(t, revisions{"local": 1})
		after(time.Second)
		w.Fetch("local", queue.Live)
		after(time.Minute)
		if status := w.Status(); status.Sync.Error == "" || w.state("remote") == inspect.Failing {
			t.Errorf("the outage is not shown as one: %+v", status)
		}
	})
}

func TestAPartialAnswerIsAppliedAndFetchedAgain(t *testing.T) {
	scenario(t, revisions{}, inBatches, func(t *testing.T, w *world) {
		set(w, &w.inFetch, func(request *Request) error {
			if len(w.requests) == 1 {
				request.Retry("a", errBroken)
			}
			return nil
		})
		w.change("a", 1)
		w.wantHost(t, revisions{"a": 1})
		after(time.Minute)
		equal(t, "the requests", len(w.requests), 2)
	})
}

func TestARepairDoesNotHideAFailedFetch(t *testing.T) {
	scenario(t, revisions{}, alone, func(t *testing.T, w *world) {
		w.change("a", 1)
		synctest.Wait()
		set(w, &w.inFetch, func(*Request) error { return neutron.ErrTimeout })
		w.change("a", 2)
		synctest.Wait()
		delete(w.host, "a")
		w.Drift("a")
		w.wantHost(t, revisions{"a": 1})
		equal(t, "the state", w.state("a"), inspect.Failing)
		equal(t, "the sync's error", w.Status().Sync.Error, "")
		set(w, &w.inFetch, func(*Request) error { return nil })
		after(time.Second)
		equal(t, "the state afterwards", w.state("a"), inspect.OK)
	})
}

func TestResourcesThatTimeOutLeaveAWorkerForLiveChanges(t *testing.T) {
	scenario(t, revisions{}, alone, func(t *testing.T, w *world) {
		set(w, &w.inFetch, func(request *Request) error {
			if request.IDs[0] == "new" {
				return nil
			}
			time.Sleep(time.Minute)
			return neutron.ErrTimeout
		})
		for id := range many(6) {
			w.change(id, 1)
		}
		after(10*time.Minute + time.Second)
		w.change("new", 1)
		w.wantHost(t, revisions{"new": 1})
	})
}

func TestOnlyNewsCutsAFetchsBackoffShort(t *testing.T) {
	scenario(t, revisions{}, alone, func(t *testing.T, w *world) {
		set(w, &w.inFetch, func(*Request) error { return errBroken })
		w.EnsureFetch("a", queue.Resync)
		w.EnsureFetch("a", queue.Live)
		synctest.Wait()
		w.EnsureFetch("a", queue.Live)
		w.Fetch("a", queue.Repair)
		synctest.Wait()
		equal(t, "the requests", len(w.requests), 1)
		equal(t, "pending", w.FetchPending("a"), true)
		set(w, &w.inFetch, func(*Request) error { return nil })
		w.Fetch("a", queue.Live)
		synctest.Wait()
		equal(t, "pending after news", w.FetchPending("a"), false)
	})
}
