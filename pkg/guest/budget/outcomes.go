package budget

import (
	"fmt"
	"log/slog"
	"runtime/debug"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
)

// Counters count how a service's requests end. R is the service's own list of results.
type Counters[R ~string] struct {
	service   string
	results   []R
	counts    map[R]*atomic.Uint64
	panics    atomic.Uint64
	panicLog  rate.Sometimes
	overloads overloads
}

// NewCounters takes every result that Count will be given. The result "panic" is added for Recover.
func NewCounters[R ~string](service string, results ...R) *Counters[R] {
	counts := make(map[R]*atomic.Uint64, len(results))
	for _, result := range results {
		counts[result] = new(atomic.Uint64)
	}
	return &Counters[R]{
		service: service, results: results, counts: counts, panicLog: rate.Sometimes{Interval: time.Second},
		overloads: overloads{byTenant: map[neutron.ID]*overload{}},
	}
}

// Count records one request.
func (c *Counters[R]) Count(result R) { c.counts[result].Add(1) }

// Outcomes lists every result, those that never happened too.
func (c *Counters[R]) Outcomes() []inspect.Outcome {
	outcomes := make([]inspect.Outcome, 0, len(c.results)+1)
	for _, result := range c.results {
		outcomes = append(outcomes, inspect.Outcome{Service: c.service, Result: string(result), Count: c.counts[result].Load()})
	}
	return append(outcomes, inspect.Outcome{Service: c.service, Result: "panic", Count: c.panics.Load()})
}

// Recover, when deferred, confines a panic to the request that caused it. It counts every panic and logs one a
// second at most, since a tenant can repeat it at will.
func (c *Counters[R]) Recover(log *slog.Logger) {
	cause := recover()
	if cause == nil {
		return
	}
	c.panics.Add(1)
	c.panicLog.Do(func() {
		log.Error("a request caused a panic", "service", c.service, "cause", fmt.Sprint(cause), "stack", string(debug.Stack()))
	})
}
