package ha

import (
	"context"
	"log/slog"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"netagent/internal/queue"
	"netagent/pkg/neutron"
	"netagent/pkg/reconcile"
)

func TestOtherAppliesDoNotMultiplyTheLooksAtAnUnwiredPort(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		node := &Node{}
		r := node.NewRouter("router")
		var applies atomic.Int32
		node.Loop = reconcile.NewLoop(reconcile.Role{
			Logger: slog.New(slog.DiscardHandler), ApplyWorkers: 1,
			Apply: func(context.Context, neutron.ID, queue.Priority) reconcile.Pass {
				applies.Add(1)
				r.applyLater(wiringInterval, queue.Resync)
				return reconcile.Pass{}
			},
		})
		go node.Loop.Run(t.Context())
		for range 10 {
			r.applyAgain(queue.Live)
			time.Sleep(wiringInterval / 20)
		}
		applies.Store(0)
		time.Sleep(5 * wiringInterval)
		if looks := applies.Load(); looks != 5 {
			t.Errorf("there were %d looks in 5 intervals", looks)
		}
	})
}
