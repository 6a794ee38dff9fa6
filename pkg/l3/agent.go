// Package l3 runs the routers that Neutron schedules to a host: legacy, HA and distributed.
//
// A notice marks a router dirty. It is then fetched, resolved, planned, applied and reported; creation, update,
// restart, takeover and repair are all that one path.
package l3

import (
	"context"
	"log/slog"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"netagent/internal/panics"
	"netagent/internal/queue"
	"netagent/pkg/guest/holder"
	"netagent/pkg/guest/pd"
	"netagent/pkg/guest/ra"
	"netagent/pkg/inspect"
	"netagent/pkg/l3/dvr/alloc"
	"netagent/pkg/l3/plan"
	"netagent/pkg/neutron"
)

const (
	applyWorkers = 8
	liveFetchers = 3
)

// Agent is the L3 role. Its methods may be called from any goroutine.
type Agent struct {
	options    Options
	settings   plan.Settings
	log        *slog.Logger
	ledger     *inspect.Ledger
	adverts    *ra.Server
	delegation *pd.Client
	holders    *holder.Finder
	uplinks    *alloc.Pool[neutron.ID, netip.Prefix]
	priorities *alloc.Pool[netip.Addr, uint32]
	externals  *externals
	outbox     *outbox

	syncs *queue.Queue[struct{}]
	// A full sync has a fetch queue of its own, so that a router in a slow chunk can still be fetched live.
	liveFetches, syncFetches, applies *queue.Queue[neutron.ID]
	chunks                            *chunks
	// listed is closed once the server has listed this host's routers. Nothing is fetched before.
	listed  chan struct{}
	drained atomic.Bool
	life    life

	mutex    sync.Mutex
	routers  map[neutron.ID]*router
	schedule map[neutron.ID]scheduling
	pushes   pushes
}

// New returns an agent that does nothing until Run.
func New(options Options) *Agent {
	options = withDefaults(options)
	log := options.Logger
	a := &Agent{
		options: options, log: log, ledger: inspect.NewLedger("l3", "router", log),
		settings: plan.Settings{
			HostName: options.HostName, CentralSNAT: options.Mode == DVRSNAT, RandomFully: options.RandomFully,
			MetadataAccessMark: options.MetadataAccessMark, ExternalIngressMark: options.ExternalIngressMark,
			IPv6Gateway: options.IPv6Gateway,
		},
		adverts: ra.New(ra.Options{MinInterval: options.MinAdvertInterval, MaxInterval: options.MaxAdvertInterval, Logger: log}),
		uplinks: alloc.Uplinks(options.Store), priorities: alloc.Priorities(options.Store),
		outbox: newOutbox(options.Server, log), holders: holder.New(options.HostName),
		syncs: queue.New[struct{}](), liveFetches: queue.New[neutron.ID](), syncFetches: queue.New[neutron.ID](),
		applies: queue.New[neutron.ID](), listed: make(chan struct{}), routers: map[neutron.ID]*router{},
		schedule: map[neutron.ID]scheduling{}, chunks: newChunks(), pushes: newPushes(),
	}
	if options.Metadata != nil {
		a.settings.MetadataPort = options.MetadataPort
	}
	a.delegation = pd.New(pd.Options{VendorPEN: options.VendorPEN, Logger: log, Changed: a.outbox.prefixDelegated})
	a.externals = newExternals(a)
	a.ledger.Synced = a.externals.sweep
	return a
}

// Run serves from saved state at once, and builds and deletes nothing before the first neutron.ResyncNeeded.
// When ctx ends it returns, and leaves every router forwarding.
func (a *Agent) Run(ctx context.Context) error {
	defer a.adverts.Close()
	defer a.delegation.Close()
	defer a.holders.Close()
	a.begin(ctx)
	defer a.end()

	var loops sync.WaitGroup
	loops.Go(func() { a.syncs.Work(ctx, 1, 1, a.fullSync) })
	loops.Go(func() { a.applies.Work(ctx, applyWorkers, 1, a.pass) })
	loops.Go(func() { a.externals.run(ctx) })
	loops.Go(func() { a.outbox.run(ctx) })
	loops.Go(func() { panics.Restart(ctx, "the periodic announcer", func() { a.announcePeriodically(ctx) }) })
	select {
	case <-a.listed:
		loops.Go(func() { a.syncFetches.Work(ctx, 1, largestChunk, a.fetch) })
		loops.Go(func() { a.liveFetches.Work(ctx, liveFetchers, largestChunk, a.fetch) })
	case <-ctx.Done():
	}
	loops.Wait()
	return nil
}

// Notify takes news from the server, and returns at once.
func (a *Agent) Notify(notice neutron.Notice) {
	switch notice := notice.(type) {
	case neutron.ResyncNeeded:
		a.syncs.Add(struct{}{}, queue.Live)
	case neutron.RoutersChanged:
		a.noteScheduled(notice.IDs...)
		a.liveFetches.AddAll(notice.IDs, queue.Live)
	case neutron.RouterRemoved:
		a.noteUnscheduled(notice.ID)
		a.refetchIfKnown(notice.ID)
	case neutron.RouterObjectChanged:
		a.objectChanged(notice)
	case neutron.NeighbourChanged:
		a.neighbourChanged(notice)
	case neutron.NetworkTouched:
		a.refetchWhere(func(router *neutron.Router) bool { return usesNetwork(router, notice.ID) })
	case neutron.ExternalNetworkUnused:
		a.refetchWhere(func(router *neutron.Router) bool { return router.Distributed && usesNetwork(router, notice.ID) })
	}
}

func (a *Agent) refetchIfKnown(id neutron.ID) {
	if a.find(id) != nil {
		a.liveFetches.Add(id, queue.Live)
	}
}

// refetchWhere also takes the routers with a fetch in flight, whose answer may be older than the notice.
func (a *Agent) refetchWhere(concerned func(*neutron.Router) bool) {
	a.mutex.Lock()
	defer a.mutex.Unlock()
	for id, r := range a.routers {
		if r.fetches > 0 || r.wanted() != nil && concerned(r.wanted()) {
			a.liveFetches.Add(id, queue.Live)
		}
	}
}

func usesNetwork(router *neutron.Router, network neutron.ID) bool {
	on := func(port *neutron.RouterPort) bool { return port != nil && port.NetworkID == network }
	return on(router.GatewayPort) || on(router.HAInterface) ||
		slices.ContainsFunc(router.Interfaces, func(port neutron.RouterPort) bool { return on(&port) })
}

// Load is what the agent carries, for its state report.
type Load struct {
	Routers, GatewayPorts, Interfaces, FloatingIPs int
}

// Load counts what the agent carries.
func (a *Agent) Load() (load Load) {
	a.mutex.Lock()
	defer a.mutex.Unlock()
	for _, r := range a.routers {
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
