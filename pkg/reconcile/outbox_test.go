package reconcile

import (
	"context"
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"netagent/internal/logtest"
	"netagent/internal/queue"
	"netagent/internal/retry"
)

func TestAnOutboxSendsEachKeysLatestValueUntilItIsHeard(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log logtest.Log
		calls, results := make(chan string), make(chan error)
		o := NewOutbox(Sender[string, int]{
			Send: func(_ context.Context, batch map[string]int) error {
				calls <- fmt.Sprint(batch)
				return <-results
			},
			Workers: 1, BatchMax: 2,
			Fault: &retry.Fault{Log: slog.New(slog.NewTextHandler(&log, nil)), Begins: "unheard"},
		})
		o.Put("later", 0, queue.Resync)
		o.Put("a", 1, queue.Live)
		o.Put("a", 2, queue.Live)
		o.Put("b", 1, queue.Live)
		defer background(o.Run)()

		equal(t, "the first call", <-calls, "map[a:2 b:1]")
		o.Put("a", 3, queue.Live)
		results <- nil
		equal(t, "what came during a call", <-calls, "map[a:3]")
		results <- errDown
		equal(t, "what waited", <-calls, "map[later:0]")
		results <- errDown
		synctest.Wait()
		o.Forget("later")
		unsent, _ := o.Unsent("a")
		equal(t, "the unsent value", unsent, 3)
		equal(t, "the retry", <-calls, "map[a:3]")
		results <- nil

		after(time.Minute)
		equal(t, "what is left", o.Len()+len(o.unsent), 0)
		equal(t, "the log lines", strings.Count(log.String(), "unheard"), 1)
	})
}
