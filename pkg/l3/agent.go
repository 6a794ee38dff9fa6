// Package l3 runs the routers that Neutron schedules to a host: legacy, HA and distributed.
//
// A notice marks a router dirty. It is then fetched, resolved, planned, applied and reported; creation, update,
// restart, takeover and repair are all that one path.
package l3

import (
	"context"
	"sync"

	"netagent/internal/panics"
	"netagent/internal/queue"
	"netagent/internal/retry"
	"netagent/internal/wait"
	"netagent/pkg/l3/dvr"
	"netagent/pkg/l3/ext"
	"netagent/pkg/l3/ha"
	"netagent/pkg/l3/plan"
	"netagent/pkg/neutron"
	"netagent/pkg/neutron/rpc"
	"netagent/pkg/reconcile"
	"netagent/pkg/state"
	"netagent/pkg/stock"
)

const (
	applyWorkers = 8
	fetchWorkers = 3
	// largestBatch is small enough that the first routers are built while the server gathers the next.
	largestBatch = 32
)

// Agent is the L3 role. Its methods may be called from any goroutine.
type Agent struct {
	node    *node
	routers *routerTable
	fetcher *fetcher

	// lifecycle is held through the start, the exit, and each Drain and Undrain.
	lifecycle sync.Mutex
	// running ends when the agent is told to exit, and no work begins after that. Work that has begun runs under graced.
	running, graced context.Context
}

// node is what a host's routers share.
type node struct {
	Options
	settings      plan.Settings
	loop          *reconcile.Loop
	saver         *reconcile.Saver[savedRouter]
	reports       *reports
	ha            *ha.Node
	dvr           *dvr.Node
	stockChildren stock.Children
}

// New returns an agent that does nothing until Run.
func New(o Options) *Agent {
	n := &node{Options: o, settings: o.planSettings()}
	routers := &routerTable{node: n, byID: map[neutron.ID]*router{}}
	fetcher := &fetcher{node: n, routers: routers, schedule: newSchedule(), pushes: newPushes(n, routers)}

	n.loop = reconcile.NewLoop(reconcile.Role{
		Name: "l3", Kind: "router", Logger: o.Logger,
		OnHost: fetcher.onHost, List: fetcher.list, Fetch: fetcher.fetch, Apply: routers.apply,
		Synced:       func() { n.dvr.Sweep() },
		FetchWorkers: fetchWorkers, ApplyWorkers: applyWorkers,
		Batches:        &reconcile.Batches{Max: largestBatch, IsOutage: rpc.IsOutage},
		FetchAfterList: true, SyncBackoff: retry.Default(),
	})
	n.saver = reconcile.NewSaver(o.Store, savedKind, o.Logger, routers.saved)
	n.reports = newReports(o.Server, o.Logger)
	n.ha = &ha.Node{Options: o.HA, Server: o.Server, Host: o.Host, Store: o.Store, Logger: o.Logger, Loop: n.loop}
	n.dvr = dvr.NewNode(dvr.Options{
		Server: o.Server, Host: o.Host, Guests: o.Guests, HostName: o.HostName, Store: o.Store, Loop: n.loop, Routers: routers.dvrRouters,
	})
	n.stockChildren = stock.Children{Store: o.Store, ExternalPIDs: o.ExternalPIDs, RAConfs: o.RAConfs, PDConfs: o.PDConfs}
	fetcher.attachExtensions()
	return &Agent{node: n, routers: routers, fetcher: fetcher}
}

// Run serves from saved state at once, and builds and deletes nothing before the first neutron.ResyncNeeded.
// When ctx ends it returns, and leaves every router forwarding.
func (a *Agent) Run(ctx context.Context) error {
	n := a.node
	graced, cancel := wait.WithGrace(ctx)
	defer cancel()
	a.start(ctx, graced)
	defer a.stop()

	tasks := reconcile.Tasks{
		"the routers' loop":      n.loop.Run,
		"the routers' saver":     n.saver.Run,
		"the fip- namespaces":    n.dvr.Run,
		"floating IP reports":    n.reports.floatingIPs.Run,
		"HA state reports":       n.reports.haStates.Run,
		"prefix reports":         n.reports.prefixes.Run,
		"periodic announcements": a.routers.announcePeriodically,
	}
	for name, runner := range ext.Each[ext.Runner](n.Extensions) {
		tasks["extension "+name] = runner.Run
	}
	tasks.Run(ctx)
	return nil
}

func (a *Agent) start(running, graced context.Context) {
	a.lifecycle.Lock()
	defer a.lifecycle.Unlock()
	a.running, a.graced = running, graced
	a.node.ha.Load()
	for id, saved := range state.Load[savedRouter](a.node.Store, savedKind) {
		panics.Log("the restoring of a router", func() { a.routers.enter(id).restore(graced, &saved) })
	}
}

// stop comes after the last apply, and waits for the hand-overs that have begun.
func (a *Agent) stop() {
	a.lifecycle.Lock()
	defer a.lifecycle.Unlock()
	a.node.saver.Flush()
	for _, r := range a.routers.all() {
		r.ha.Close()
	}
}

// Notify takes news from the server, and returns at once.
func (a *Agent) Notify(notice neutron.Notice) {
	loop, f := a.node.loop, a.fetcher
	for _, listener := range ext.Each[ext.Listener](a.node.Extensions) {
		listener.Notify(notice)
	}
	switch notice := notice.(type) {
	case neutron.ResyncNeeded:
		loop.Sync()
	case neutron.RoutersChanged:
		f.schedule.add(notice.IDs...)
		loop.FetchAll(notice.IDs, queue.Live)
	case neutron.RouterRemoved:
		f.schedule.remove(notice.ID, loop.Listing())
		if a.routers.find(notice.ID) != nil {
			loop.Fetch(notice.ID, queue.Live)
		}
	case neutron.RouterObjectChanged:
		f.objectChanged(notice)
	case neutron.NeighbourChanged:
		if r := a.routers.find(notice.RouterID); r != nil {
			r.dvr.NeighbourChanged(notice)
		}
	case neutron.NetworkTouched:
		loop.FetchAll(f.affected(func(_ *router, last *fetched) bool { return last.usesNetwork(notice.ID) }), queue.Live)
	case neutron.ExternalNetworkUnused:
		loop.FetchAll(f.affected(func(_ *router, last *fetched) bool { return last.router.Distributed && last.usesNetwork(notice.ID) }), queue.Live)
	}
}

// Load is what the agent carries, for its state report.
type Load struct {
	Routers, GatewayPorts, Interfaces, FloatingIPs int
}

// Load counts what the agent carries.
func (a *Agent) Load() (load Load) {
	for _, r := range a.routers.all() {
		if router := r.wanted(); router != nil {
			load.Routers++
			load.Interfaces += len(router.Interfaces)
			load.FloatingIPs += len(router.FloatingIPs)
			if router.GatewayPort != nil {
				load.GatewayPorts++
			}
		}
	}
	return load
}
