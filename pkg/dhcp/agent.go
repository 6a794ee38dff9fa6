// Package dhcp is the DHCP agent: it gives each network that Neutron schedules to this host a namespace with DHCP,
// DNS and metadata service, either in process or by dnsmasq. Distributed answers DHCPv4 on distributed routers.
package dhcp

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"netagent/internal/panics"
	"netagent/internal/queue"
	"netagent/internal/retry"
	"netagent/pkg/dhcp/dnsmasq"
	"netagent/pkg/dhcp/store"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
	"netagent/pkg/reconcile"
	"netagent/pkg/stock"
)

const (
	kindNetwork     = "network"
	minSyncInterval = time.Second
)

// Agent is the DHCP agent of one host. Its methods are safe for concurrent use.
type Agent struct {
	options Options
	store   *store.Store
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
	a := &Agent{
		options:     options,
		store:       store.New(),
		stock:       stock.Children{Store: options.Store, ExternalPIDs: options.PIDDir},
		networks:    map[neutron.ID]*network{},
		onHostFault: retry.Fault{Log: options.Logger, Begins: "orphaned networks may be left until the next full sync"},
	}
	a.loop = reconcile.NewLoop(reconcile.Role{
		Name: "dhcp", Kind: kindNetwork, Logger: options.Logger,
		OnHost: a.onHost, List: a.list, Fetch: a.fetch, Apply: a.apply,
		// The loop keeps one of each for live changes.
		FetchWorkers: options.Workers + 1, ApplyWorkers: options.Workers + 1,
		SyncBackoff:     retry.Backoff{First: options.ResyncInterval, Max: options.ResyncInterval},
		MinSyncInterval: min(minSyncInterval, options.ResyncInterval),
	})
	a.saver = reconcile.NewSaver(options.Store, savedNetworks, options.Logger, a.store.Saved)
	a.ready = newReadyPorts(options, a.store, a.saver)
	a.moves = newMovePoller(a)
	a.dnsmasq = dnsmasq.New(dnsmasq.Options{
		Settings: options.forDnsmasq(), Store: options.Store, Logger: options.Logger, Revived: a.dnsmasqRevived,
	})
	if options.Driver == Native {
		a.backend = newNativeBackend(options, a.store)
		a.options.DnsmasqReloadInterval = 0
	} else {
		a.backend = dnsmasqBackend{a.dnsmasq}
	}
	return a
}

// Run serves from saved state at once, and builds and deletes nothing before the first neutron.ResyncNeeded. When ctx
// ends it saves, finishes the changes that it has begun, and returns nil. It leaves namespaces and dnsmasq processes
// in place. An Agent runs once.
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

	// Guests are answered until the last change is done.
	for _, n := range a.all() {
		n.withdraw()
	}
	a.backend.Close()
	return nil
}

// Load counts what the agent serves, for its state report.
func (a *Agent) Load() store.Load { return a.store.Load() }

// ownPortGrace is the wait before a DHCP port that someone changed is put right. The server deletes that port first
// when it deletes a network, and its address first when it deletes a subnet.
const ownPortGrace = time.Second

// Notify takes a notice, and waits for neither server nor disk. With the native back end, a changed port is answered
// from the moment that it returns.
func (a *Agent) Notify(notice neutron.Notice) {
	switch notice := notice.(type) {
	case neutron.ResyncNeeded:
		a.known.Store(true)
		a.requestSync()
	case neutron.NetworkScheduled:
		// Until then, the first sync is yet to ask, and will hear of it.
		if a.started.Load() {
			a.store.Schedule(notice.ID)
			a.loop.Fetch(notice.ID, queue.Live)
		}
	case neutron.NetworkRemoved:
		if a.started.Load() && a.store.Unschedule(notice.ID, a.store.Now()) {
			a.loop.Apply(notice.ID, queue.Live)
		}
	case neutron.NetworkChanged:
		a.networkChanged(notice.ID, notice.AdminStateUp)
	case neutron.SubnetsChanged:
		a.networkChanged(notice.NetworkID, true)
	case neutron.PortChanged:
		a.portChanged(notice.Port.NetworkID, notice.Port.ID, a.store.PutPort(&notice.Port))
	case neutron.PortRemoved:
		a.portChanged(notice.NetworkID, notice.ID, a.store.RemovePort(notice.NetworkID, notice.ID))
	}
}

func (a *Agent) requestSync() {
	if a.known.Load() {
		a.loop.Sync()
	}
}

func (a *Agent) requestApply(id neutron.ID, priority queue.Priority) {
	if a.started.Load() {
		a.loop.Apply(id, priority)
	}
}

func (a *Agent) networkChanged(id neutron.ID, mayBeUp bool) {
	scheduled, removed := a.store.Outdate(id)
	switch {
	case scheduled && a.started.Load():
		a.loop.Fetch(id, queue.Live)
	case !scheduled && !removed && mayBeUp:
		// It may have been down at the last sync. No other call tells whether it is scheduled here.
		a.requestSync()
	}
}

func (a *Agent) portChanged(networkID, id neutron.ID, change store.PortChange) {
	switch {
	case change.NeedsSync:
		a.requestSync()
	case change.UnknownNetwork && a.loop.Listed():
		// The server sends a port only to the hosts of its network.
		a.moves.promptListing()
	case change.NeedsFetch:
		a.networkChanged(networkID, false)
	case change.Before != nil || change.After != nil:
		if n := a.find(networkID); n != nil {
			a.followPort(n, id, change.Before, change.After)
		}
	}
}

// followPort acts on a port that the store has taken. before and after are nil for one that is new, or gone.
func (a *Agent) followPort(n *network, id neutron.ID, before, after *neutron.Port) {
	if after != nil && a.addressTaken(n, after) {
		// The other port's notice is late or lost.
		a.networkChanged(n.id, false)
	}
	if before != nil && a.owns(before) && (after == nil || !store.SameAddresses(before, after)) {
		n.graces.Add(1)
		panics.AfterFunc(ownPortGrace, "the wait for a changed DHCP port", func() {
			n.graces.Add(-1)
			a.networkChanged(n.id, false)
		})
		return
	}
	a.saver.Touch(n.id)
	err := panics.Catch(func() error { return a.servePort(n, id) })
	if err != nil || store.IsServicePort(before) || store.IsServicePort(after) {
		a.applySoon(n)
	}
}

// addressTaken reports whether another port is still believed to have one of a port's addresses.
func (a *Agent) addressTaken(n *network, p *neutron.Port) bool {
	now := n.served.Load()
	return now != nil && slices.ContainsFunc(p.FixedIPs, func(ip neutron.FixedIP) bool {
		holder := now.interfaces[0].model.ByAddress(ip.Address)
		if holder == nil || holder.PortID == p.ID {
			return false
		}
		other := a.store.Port(n.id, holder.PortID).Port
		return other != nil && slices.Contains(other.FixedIPs, ip)
	})
}

// applySoon holds a dnsmasq to bulk_reload_interval. The loop merges the changes that come during a reload.
func (a *Agent) applySoon(n *network) {
	if a.options.DnsmasqReloadInterval <= 0 {
		a.requestApply(n.id, queue.Live)
	} else if n.reloadDue.CompareAndSwap(false, true) {
		panics.AfterFunc(a.options.DnsmasqReloadInterval, "the wait for a reload", func() {
			n.reloadDue.Store(false)
			a.requestApply(n.id, queue.Live)
		})
	}
}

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
