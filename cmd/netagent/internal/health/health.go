// Package health finds out whether what guests depend on works: metadata, the DNS upstreams, the upstream gateways and
// the conntrack tables.
//
// It looks only when it is asked, so it costs nothing in between. It judges only what a guest has needed since the
// start, and only by requests of its own, since a tenant can make its own requests fail.
package health

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"netagent/internal/panics"
	"netagent/pkg/inspect"
	"netagent/pkg/metadata"
	"netagent/pkg/netutil/conntrack"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

const (
	// freshFor is how long the verdicts serve all who ask.
	freshFor = 500 * time.Millisecond
	// metadataTimeout is as long as the other checks take when nothing answers.
	metadataTimeout = 1200 * time.Millisecond
	// searchTimeout bounds the search for a namespace that has needed something. Each search has another order.
	searchTimeout = 200 * time.Millisecond
	// nearlyFullPercent is also in etc/alerts.yaml.
	nearlyFullPercent = 80
)

// Options configure a Monitor.
type Options struct {
	Layouts  func() []inspect.Layout
	Metadata *metadata.Service
	DNS      DNS
}

// Monitor is safe for concurrent use.
type Monitor struct {
	options Options
	checks  atomic.Pointer[[]inspect.Check]

	// mu is held through a look, which is bounded.
	mu        sync.Mutex
	lookedAt  time.Time
	gateways  gateways
	upstreams upstreams
}

// New starts nothing.
func New(options Options) *Monitor {
	m := &Monitor{options: options, upstreams: upstreams{DNS: options.DNS}}
	m.checks.Store(new([]inspect.Check))
	return m
}

// Last sends nothing. It has the verdicts of the last look, and for metadata what guests' requests have shown since.
func (m *Monitor) Last() []inspect.Check {
	others := slices.DeleteFunc(slices.Clone(*m.checks.Load()), func(check inspect.Check) bool { return check.Kind == inspect.CheckMetadata })
	return append(m.options.Metadata.LastHealth(), others...)
}

// Checks returns at once if all is well, and otherwise after little over a second.
func (m *Monitor) Checks() []inspect.Check {
	m.mu.Lock()
	defer m.mu.Unlock()
	if time.Since(m.lookedAt) < freshFor {
		return *m.checks.Load()
	}
	// Others wait for this look, so no caller's context may cut it short.
	ctx := context.Background()
	layouts := m.options.Layouts()
	looks := []func() []inspect.Check{
		func() []inspect.Check {
			ctx, cancel := context.WithTimeout(ctx, metadataTimeout)
			defer cancel()
			return m.options.Metadata.Health(ctx)
		},
		func() []inspect.Check { return m.upstreams.check(ctx, shuffled(layouts)) },
		func() []inspect.Check { return m.gateways.check(ctx, shuffled(layouts)) },
		func() []inspect.Check { return checkConntrack(layouts) },
	}
	checks := slices.Concat(inParallel(looks, func(look func() []inspect.Check) []inspect.Check { return look() })...)
	m.lookedAt = time.Now()
	for i := range checks {
		checks[i].At = cmp.Or(checks[i].At, m.lookedAt)
	}
	m.checks.Store(&checks)
	return checks
}

// inParallel returns each item's result, which is zero after a panic.
func inParallel[Item, Result any](items []Item, work func(Item) Result) []Result {
	results := make([]Result, len(items))
	var group sync.WaitGroup
	for i, item := range items {
		group.Go(func() { panics.Log("a health check", func() { results[i] = work(item) }) })
	}
	group.Wait()
	return results
}

// shuffled keeps any one tenant from always being in a sample.
func shuffled(layouts []inspect.Layout) []inspect.Layout {
	layouts = slices.Clone(layouts)
	rand.Shuffle(len(layouts), func(i, j int) { layouts[i], layouts[j] = layouts[j], layouts[i] })
	return layouts
}

// checkConntrack lists only the tables that are nearly full.
func checkConntrack(layouts []inspect.Layout) (checks []inspect.Check) {
	judge := func(usage conntrack.Usage, subject, whose string, router neutron.ID) {
		if usage.Limit > 0 && usage.Entries*100 > usage.Limit*nearlyFullPercent {
			checks = append(checks, inspect.Check{Kind: inspect.CheckConntrack, Subject: subject, RouterID: router, Text: fmt.Sprintf(
				"the conntrack table of %s is nearly full, at %d of %d connections", whose, usage.Entries, usage.Limit)})
		}
	}
	host, _ := conntrack.HostUsage()
	judge(host, "host", "the host itself", "")
	for _, layout := range layouts {
		if layout.Kind != inspect.KindRouter {
			continue
		}
		for _, ns := range layout.Namespaces() {
			usage, _ := conntrack.UsageOf(spec.Namespace(ns))
			judge(usage, ns, layout.Call(layout.Kind, layout.ID), layout.ID)
		}
	}
	return checks
}
