// Package fwaaslog logs the packets that firewall groups accept and drop. The kernel hands them to the guest-services
// process, which sends their headers' numbers here to be written.
//
// No fault of a log reaches a firewall: a router's fetch never fails for it, and its rules only watch.
package fwaaslog

import (
	"context"
	"errors"
	"sync"

	"netagent/pkg/guest"
	"netagent/pkg/guest/budget"
	"netagent/pkg/guest/monitor"
	"netagent/pkg/l3/ext"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
	"netagent/pkg/stock"
)

// Name is the extension's in [agent] extensions.
const Name = "fwaas_v2_log"

// MaxLimit is the highest rate, and the largest burst, that iptables takes.
const MaxLimit = 10_000

// Settings are those of [network_log].
type Settings struct {
	// RateLimit, in packets a second, and BurstLimit hold for each port, verdict, direction and IP version.
	RateLimit, BurstLimit uint32
	// File takes the lines. If it is empty, SyslogSocket does.
	File, SyslogSocket string
}

// Server is what the extension asks of Neutron.
type Server interface {
	FirewallLogs(ctx context.Context) ([]neutron.FirewallLog, error)
}

type extension struct {
	settings     Settings
	role         ext.Role
	catalog      *catalog
	output       *output
	rates        *budget.RatePool
	counts       counts
	stockReaders stock.LogReaders

	mu sync.Mutex
	// feeds has the namespaces that log, and routers those that have a firewall.
	feeds   map[spec.Namespace]*feed
	routers map[neutron.ID]logging
}

type logging struct {
	// plannedWith is the version of the catalog in the router's latest plan. The rest is what its last apply has left.
	plannedWith *[]neutron.FirewallLog
	taps        []tap
	err         error
}

// New returns the extension.
func (s Settings) New(server Server) ext.Extension {
	return &extension{
		settings: s, catalog: newCatalog(server), rates: budget.NewRatePool(ratesOf(s)),
		feeds: map[spec.Namespace]*feed{}, routers: map[neutron.ID]logging{},
	}
}

// ratesOf gives each namespace twice the limit, whatever the others log. A tenant can have many ports, each with its
// own limit, so the rest comes from a part that bounds the host's work.
func ratesOf(settings Settings) budget.Rates {
	const sharedPackets = 10_000
	assured := 2 * max(int(settings.RateLimit), 1)
	shared := max(sharedPackets, assured)
	return budget.Rates{Assured: assured, Each: assured + shared, Shared: shared}
}

func (e *extension) Attach(role ext.Role) {
	e.role = role
	e.output = newOutput(e.settings, role.Logger)
}

func (e *extension) Notify(notice neutron.Notice) {
	switch notice.(type) {
	case neutron.ResyncNeeded, neutron.FirewallLogsChanged:
		e.catalog.reload()
	}
}

func (e *extension) Run(ctx context.Context) {
	e.catalog.run(ctx, e.role.Logger, func(changed []neutron.FirewallLog) {
		for _, router := range e.role.Routers.All() {
			if router.Plan != nil && len(tapsOf(router.Plan, changed)) > 0 {
				e.role.Routers.Apply(router.ID)
			}
		}
	})
}

func (e *extension) Fetch(ctx context.Context, _ []*neutron.Router, _ map[neutron.ID]ext.Objects) error {
	e.catalog.awaitFirstAnswer(ctx)
	return nil
}

// AddTo reads the catalog, each change of which applies the routers that it concerns.
func (e *extension) AddTo(to *plan.Router, router *neutron.Router, _ ext.Objects) {
	logs := e.catalog.logs.Load()
	e.update(router.ID, to, func(l *logging) { l.plannedWith = logs })
	limit := spec.Limit{PerSecond: e.settings.RateLimit, Burst: e.settings.BurstLimit}
	for _, t := range tapsOf(to, *logs) {
		t.Log(limit, spec.NFLog{Group: guest.LogGroup, Prefix: t.tag.Prefix()})
	}
}

// Apply reads on a standby too, so that a failover needs no agent.
func (e *extension) Apply(_ context.Context, applied ext.Applied) ([]spec.Change, error) {
	logs := e.catalog.logs.Load()
	taps := tapsOf(applied.Plan, *logs)
	changes, err := e.settle(applied.ID, taps)
	var outdated bool
	e.update(applied.ID, applied.Plan, func(l *logging) {
		l.taps, l.err = taps, errors.Join(err, refusedRules(applied.Err))
		outdated = l.plannedWith != logs
	})
	// The catalog has changed while the router was planned, and so may have missed a new guard.
	if outdated {
		e.role.Routers.Apply(applied.ID)
	}
	return changes, err
}

// update forgets a router that has no firewall.
func (e *extension) update(router neutron.ID, planned *plan.Router, change func(*logging)) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if len(planned.Guards) == 0 {
		delete(e.routers, router)
		return
	}
	l := e.routers[router]
	change(&l)
	e.routers[router] = l
}

func (e *extension) Remove(_ context.Context, router neutron.ID) ([]spec.Change, error) {
	e.update(router, new(plan.Router), nil)
	return e.settle(router, nil)
}

func namespacesOf(router neutron.ID) []spec.Namespace {
	return []spec.Namespace{plan.RouterNamespace(router), plan.SNATNamespace(router)}
}

// settle has a reader in each of a router's namespaces that has a tap, and no other.
func (e *extension) settle(router neutron.ID, taps []tap) ([]spec.Change, error) {
	// A stock reader would keep a deleted namespace alive.
	changes, err := e.stockReaders.End(plan.RouterNamespace(router))
	for _, ns := range namespacesOf(router) {
		heads := headsIn(ns, taps)
		change := e.difference(ns, len(heads) > 0)
		if len(heads) == 0 {
			e.stopReading(ns)
		} else if readErr := e.read(ns, heads); readErr != nil {
			err = errors.Join(err, readErr)
			continue
		}
		changes = append(changes, change...)
	}
	return changes, err
}

func headsIn(ns spec.Namespace, taps []tap) map[guest.LogTag][]string {
	heads := map[guest.LogTag][]string{}
	for _, t := range taps {
		if t.Namespace.Namespace == ns {
			heads[t.tag] = headsOf(t.tag, t.logs)
		}
	}
	return heads
}

func (e *extension) read(ns spec.Namespace, heads map[guest.LogTag][]string) error {
	e.mu.Lock()
	f := e.feeds[ns]
	if f == nil {
		f = &feed{output: e.output, counts: &e.counts, rate: e.rates.Tenant(nil)}
		e.feeds[ns] = f
	}
	e.mu.Unlock()
	f.heads.Store(&heads)
	key := guest.Key{Service: guest.FirewallLog, Namespace: string(ns)}
	return e.role.Guests.Serve(monitor.Endpoint{Endpoint: guest.Endpoint{Key: key}, Logged: f.logged})
}

func (e *extension) stopReading(ns spec.Namespace) {
	e.role.Guests.StopOthers(guest.FirewallLog, ns)
	e.mu.Lock()
	defer e.mu.Unlock()
	delete(e.feeds, ns)
}
