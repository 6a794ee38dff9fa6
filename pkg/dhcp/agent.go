// Package dhcp is the DHCP agent: it gives each network that Neutron schedules to this host a namespace with DHCP,
// DNS and metadata service, either natively or by dnsmasq. Distributed answers DHCPv4 on distributed routers.
package dhcp

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"netagent/internal/queue"
	"netagent/internal/retry"
	"netagent/pkg/dhcp/dnsmasq"
	"netagent/pkg/dhcp/store"
	"netagent/pkg/inspect"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
	"netagent/pkg/reconcile"
	"netagent/pkg/stock"
)

const (
	minSyncInterval = time.Second
)

// Agent is the DHCP agent of one host. Its methods are safe for concurrent use.
type Agent struct {
	options Options
	store   *store.Store
	source  *source
	loop    *reconcile.Loop
	saver   *reconcile.Saver[store.SavedNetwork]
	ready   *readyPorts
	moves   *movePoller
	backend backend
	// dnsmasq also finds and ends the processes that others left, whatever the back end.
	dnsmasq *dnsmasq.Daemons
	stock   stock.Children

	mu       sync.Mutex
	networks map[neutron.ID]*network

	// known is set once the server knows this agent, and started once the host has been looked at for the first sync.
	known, started atomic.Bool
	// segmentFolders are the names in dhcp_confs under which a stock agent keeps routed networks.
	segmentFolders atomic.Pointer[[]string]
	onHostFault    retry.Fault
}

// New returns an agent that does nothing until Run.
func New(options Options) *Agent {
	options.Dnsmasq.Domain = options.Domain
	a := &Agent{
		options:     options,
		store:       store.New(),
		stock:       stock.Children{Store: options.Store, ExternalPIDs: options.PIDDir},
		networks:    map[neutron.ID]*network{},
		onHostFault: retry.Fault{Log: options.Logger, Begins: "orphaned networks may be left until the next full sync"},
	}
	a.source = newSource(options, a.store)
	a.loop = reconcile.NewLoop(reconcile.Role{
		Name: "dhcp", Kind: inspect.KindNetwork, Logger: options.Logger,
		OnHost: a.onHost, List: a.list, Fetch: a.fetch, Apply: a.apply,
		// The loop keeps one of each for live changes.
		FetchWorkers: options.Workers + 1, ApplyWorkers: options.Workers + 1,
		SyncBackoff:     retry.Backoff{First: options.ResyncInterval, Max: options.ResyncInterval},
		MinSyncInterval: min(minSyncInterval, options.ResyncInterval),
	})
	a.saver = reconcile.NewJournalSaver(options.Store, savedNetworks, options.Logger, a.store.Saved, a.store.Unsaved)
	a.ready = newReadyPorts(options, a.store, a.saver)
	a.moves = newMovePoller(a)
	a.dnsmasq = dnsmasq.New(dnsmasq.Options{
		Settings: options.Dnsmasq, Store: options.Store, Logger: options.Logger, Revived: a.dnsmasqRevived,
	})
	if options.Driver == Native {
		a.backend = &nativeBackend{store: a.store, files: options.Store, guests: options.Guests, settings: options.GuestSettings}
		a.options.BulkReloadInterval = 0 // it has no reloads to space
	} else {
		a.backend = dnsmasqBackend{a.store, a.dnsmasq, options.Guests}
	}
	return a
}

// Run serves from saved state at once, and builds and deletes nothing before the first neutron.ResyncNeeded. When ctx
// ends it saves, finishes the changes that it has begun, and returns nil. It leaves namespaces and the servers for
// guests in place. An Agent runs once.
func (a *Agent) Run(ctx context.Context) error {
	warnings, err := a.options.Check()
	if err != nil {
		return err
	}
	for _, warning := range warnings {
		a.options.Logger.Warn(warning)
	}
	a.restore(ctx)
	reconcile.Tasks{
		"the networks' loop":           a.loop.Run,
		"the networks' saver":          a.saver.Run,
		"the report of ready ports":    a.ready.run,
		"the polls for moved networks": a.moves.run,
	}.Run(ctx)
	a.saver.Flush()
	a.saver.Compact()
	for _, n := range a.all() {
		n.withdraw()
	}
	a.backend.Close()
	return nil
}

// Load counts what the agent serves, for its state report.
func (a *Agent) Load() store.Load { return a.store.Load() }

func (a *Agent) dnsmasqRevived(id neutron.ID, changes []spec.Change, err error) {
	n := a.find(id)
	if n == nil {
		return
	}
	a.loop.Record(id, reconcile.Pass{Began: time.Now(), Changes: changes, Repair: true, Err: err})
	if a.store.View(id).Confirmed() {
		// The namespace may be what is wrong, and the apply says how the network fares as a whole.
		n.dirty.Store(true)
		a.requestApply(id, queue.Repair)
	} else if err == nil {
		a.loop.Restored(id)
	}
}
