package queue

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"

	"netagent/internal/retry"
)

// working runs the queue until the returned function is called.
func working(q *Queue[int], workers, batchMax int, work func([]int) map[int]error) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var group sync.WaitGroup
	group.Go(func() {
		q.Work(ctx, workers, batchMax, func(_ context.Context, keys []int, _ Priority) map[int]error { return work(keys) })
	})
	return func() { cancel(); group.Wait() }
}

func TestLiveChangesGoFirstAndKeysMerge(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := New[int]()
		q.Add(1, Repair)
		q.Add(2, Resync)
		q.Add(3, Resync)
		q.Add(4, Live)
		q.Add(3, Live)
		q.Add(4, Resync)
		var batches [][]int
		defer working(q, 1, 8, func(keys []int) map[int]error { batches = append(batches, keys); return nil })()
		synctest.Wait()
		if want := [][]int{{4, 3}, {2}, {1}}; !slices.EqualFunc(batches, want, slices.Equal) || q.Len() != 0 {
			t.Fatalf("got %v with %d left, want %v", batches, q.Len(), want)
		}
	})
}

func TestALiveChangePassesAStuckResync(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q, release, served := New[int](), make(chan struct{}), make(chan int, 1)
		for key := range 5 {
			q.Add(key, Resync)
		}
		defer working(q, 3, 1, func(keys []int) map[int]error {
			if keys[0] == 99 {
				served <- keys[0]
			} else {
				<-release
			}
			return nil
		})()
		defer close(release)
		synctest.Wait()
		q.Add(99, Live)
		synctest.Wait()
		if len(served) != 1 {
			t.Fatal("the live change waits behind the resync")
		}
	})
}

func TestFailuresAndPanicsAreRetriedWithBackoff(t *testing.T) {
	var logged strings.Builder
	defer slog.SetDefault(slog.Default())
	slog.SetDefault(slog.New(slog.NewTextHandler(&logged, nil)))
	synctest.Test(t, func(t *testing.T) {
		q := New[int]()
		tries := make(chan time.Time, 9)
		defer working(q, 1, 1, func([]int) map[int]error {
			tries <- time.Now()
			switch len(tries) {
			case 1:
				return map[int]error{7: errors.New("refused")}
			case 2:
				panic("broken")
			}
			return nil
		})()
		q.Add(7, Live)
		synctest.Wait()
		q.Add(7, Repair)
		time.Sleep(time.Minute)
		if len(tries) != 3 || q.Len() != 0 {
			t.Fatalf("%d tries with %d left, want 3 and 0", len(tries), q.Len())
		}
		first, second, third := <-tries, <-tries, <-tries
		if second.Sub(first) < retry.Default().First/2 || third.Sub(second) <= second.Sub(first) {
			t.Fatalf("pauses of %v and %v do not grow", second.Sub(first), third.Sub(second))
		}
	})
	if strings.Count(logged.String(), "panic: broken") != 1 {
		t.Errorf("the panic is not logged once: %s", &logged)
	}
}

func TestEveryAddIsFollowedByWorkAndNoKeyIsShared(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		rapid.SyncTest(t, func(t *rapid.T) {
			var mu sync.Mutex
			dirty, busy, shared := map[int]bool{}, map[int]bool{}, false
			mark := func(keys []int, taken bool) {
				mu.Lock()
				defer mu.Unlock()
				for _, key := range keys {
					if taken {
						shared = shared || busy[key]
						delete(dirty, key)
					}
					busy[key] = taken
				}
			}
			q := New[int]()
			stop := working(q, rapid.IntRange(1, 4).Draw(t, "workers"), 2, func(keys []int) map[int]error {
				mark(keys, true)
				time.Sleep(3 * time.Millisecond)
				mark(keys, false)
				return nil
			})
			for range 40 {
				key := rapid.IntRange(0, 4).Draw(t, "key")
				mu.Lock()
				dirty[key] = true
				mu.Unlock()
				q.Add(key, Priority(rapid.IntRange(0, 2).Draw(t, "priority")))
				time.Sleep(time.Duration(rapid.IntRange(0, 3).Draw(t, "pause")) * time.Millisecond)
			}
			time.Sleep(time.Second)
			stop()
			if shared || len(dirty) != 0 {
				t.Fatalf("shared: %v, never worked on: %v", shared, dirty)
			}
		})
	})
}

func TestSeenDriftCutsALongBackoffShort(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q, tried := New[string](), make(chan time.Time, 100)
		go q.Work(t.Context(), 1, 1, func(context.Context, []string, Priority) map[string]error {
			tried <- time.Now()
			return map[string]error{"a": errors.New("a lasting fault")}
		})
		q.Add("a", Live)
		for range 10 {
			<-tried
		}
		synctest.Wait()
		seen := time.Now()
		q.AddDrift("a")
		repaired := <-tried
		if late, next := repaired.Sub(seen), (<-tried).Sub(repaired); late != driftRetry || next < retry.Default().Max/2 {
			t.Errorf("tried after %v, and again after %v", late, next)
		}
	})
}

func TestAWorkerPastItsDeadlineIsStuck(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := New[string]()
		go q.Work(t.Context(), 1, 1, func(ctx context.Context, _ []string, _ Priority) map[string]error {
			<-ctx.Done()
			return nil
		})
		q.AddAll([]string{"taken", "waiting"}, Live)
		time.Sleep(Deadline)
		early := q.Stuck()
		time.Sleep(time.Second)
		if late := q.Stuck(); early != nil || len(late) != 1 || late[0] != "taken" {
			t.Errorf("stuck at the deadline: %v; after it: %v", early, late)
		}
	})
}

func TestAHolderWaitsForTheWorkerAndGoesBeforeTheNext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q, turns := New[int](), make(chan string, 3)
		defer working(q, 2, 1, func([]int) map[int]error {
			time.Sleep(time.Second)
			turns <- "worker"
			return nil
		})()
		q.Add(1, Live)
		synctest.Wait()
		q.Add(1, Live)
		release := q.Hold(1)
		turns <- "holder"
		time.Sleep(time.Minute)
		during := len(turns)
		release()
		if got := <-turns + " " + <-turns + " " + <-turns; got != "worker holder worker" || during != 2 {
			t.Errorf("the turns: %s, of which %d before the release", got, during)
		}
	})
}
