package fwaaslog

import (
	"cmp"
	"context"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"netagent/internal/retry"
	"netagent/internal/wait"
	"netagent/pkg/neutron"
)

const (
	// firstAnswerWait is the longest that routers ever wait for their logs, once after the start. Without the wait, a
	// restart would take the logs' rules off for a moment.
	firstAnswerWait = 3 * time.Second
	// loadInterval merges pushes, of which the server sends one for each change of a logged port's status.
	loadInterval = 250 * time.Millisecond
)

// catalog has all of the cloud's firewall logs, which only administrators make. It is loaded apart from the routers, so
// that a failed or slow call holds up no firewall.
type catalog struct {
	server Server
	// logs are sorted by ID. They are replaced only by others, so the pointer names a version.
	logs  atomic.Pointer[[]neutron.FirewallLog]
	stale chan struct{}
	// firstAsked is nil until a load is first asked for, and tried is closed when that one is over.
	firstAsked atomic.Pointer[time.Time]
	tried      context.Context
	markTried  context.CancelFunc
}

func newCatalog(server Server) *catalog {
	c := &catalog{server: server, stale: make(chan struct{}, 1)}
	c.logs.Store(new([]neutron.FirewallLog))
	c.tried, c.markTried = context.WithCancel(context.Background())
	return c
}

func (c *catalog) reload() {
	c.firstAsked.CompareAndSwap(nil, new(time.Now()))
	wait.Signal(c.stale)
}

// awaitFirstAnswer asks by itself where no agent runs, as for a preview of the plans.
func (c *catalog) awaitFirstAnswer(ctx context.Context) {
	if c.firstAsked.CompareAndSwap(nil, new(time.Now())) {
		ctx, cancel := context.WithTimeout(ctx, firstAnswerWait)
		defer cancel()
		_, _ = c.load(ctx)
		c.markTried()
	}
	if c.tried.Err() == nil {
		wait.For(c.tried, firstAnswerWait-time.Since(*c.firstAsked.Load()))
	}
}

// run tells changed of the logs that have come, gone or changed.
func (c *catalog) run(ctx context.Context, log *slog.Logger, changed func([]neutron.FirewallLog)) {
	backoff := retry.Default()
	fault := retry.Fault{Log: log, Begins: "the firewall logs stay as they are, as the server does not list them", Ends: "the server lists the firewall logs again"}
	for {
		select {
		case <-ctx.Done():
			return
		case <-c.stale:
		}
		differing, err := c.load(ctx)
		c.markTried()
		if len(differing) > 0 {
			changed(differing)
		}
		fault.Note(err)
		if err != nil {
			wait.Signal(c.stale)
			wait.For(ctx, backoff.Next())
		} else {
			backoff.Reset()
			wait.For(ctx, loadInterval)
		}
	}
}

func (c *catalog) load(ctx context.Context) (differing []neutron.FirewallLog, _ error) {
	now, err := c.server.FirewallLogs(ctx)
	if err != nil {
		return nil, err
	}
	now = slices.SortedFunc(slices.Values(now), byID)
	before := *c.logs.Load()
	differing = slices.Concat(without(now, before), without(before, now))
	if len(differing) > 0 {
		c.logs.Store(&now)
	}
	return differing, nil
}

func byID(a, b neutron.FirewallLog) int { return cmp.Compare(a.ID, b.ID) }

func without(logs, sorted []neutron.FirewallLog) []neutron.FirewallLog {
	return slices.DeleteFunc(slices.Clone(logs), func(log neutron.FirewallLog) bool {
		at, found := slices.BinarySearchFunc(sorted, log, byID)
		return found && sorted[at] == log
	})
}
