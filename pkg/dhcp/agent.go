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
	"netagent/pkg/dhcp/dnsmasq"
	"netagent/pkg/dhcp/store"
	"netagent/pkg/inspect"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

const (
	kindNetwork = "network"
	// ownPortGrace is the wait before a DHCP port that someone changed is put right. The server deletes that port
	// first when it deletes a network, and its address first when it deletes a subnet.
	ownPortGrace = time.Second
)

// Agent is the DHCP agent of one host. Its methods are safe for concurrent use.
type Agent struct {
	options Options
	store   *store.Store
	// queue changes the host, and never waits for the server. fetches does that.
	queue, fetches *queue.Queue[neutron.ID]
	ledger         *inspect.Ledger
	outbox         *outbox
	saver          *saver[store.SavedNetwork]
	dnsmasq        *dnsmasq.Daemons
	// native is nil with the dnsmasq back end.
	native *nativeServers

	mu       sync.Mutex
	networks map[neutron.ID]*network

	syncWanted, listingWanted chan struct{}
	// known is set once the server knows this agent, and started once the host has been looked at for the first sync.
	known, started atomic.Bool
	// answered is set once a sync has had its answer.
	answered atomic.Bool

	paces movePaces
	// reservations is claimReserved's alone.
	reservations map[neutron.ID]reservation
	// reservedRevisions is listUnprompted's alone. reservedAt is when it last found a newly reserved port.
	reservedRevisions map[neutron.ID]int
	reservedAt        time.Time

	// segmentFolders are the names in dhcp_confs under which a stock agent keeps routed networks.
	segmentFolders atomic.Pointer[[]string]
}

// New returns an agent that does nothing until Run.
func New(options Options) *Agent {
	a := &Agent{
		options:       options,
		store:         store.New(),
		networks:      map[neutron.ID]*network{},
		queue:         queue.New[neutron.ID](),
		ledger:        inspect.NewLedger("dhcp", kindNetwork, options.Logger),
		syncWanted:    make(chan struct{}, 1),
		listingWanted: make(chan struct{}, 1),
		fetches:       queue.New[neutron.ID](),
		paces:         defaultMovePaces,
	}
	a.saver = newSaver(options, savedNetworks, a.store.Saved)
	a.outbox = newOutbox(options, a.store, a.saver)
	a.dnsmasq = dnsmasq.New(dnsmasq.Options{
		Settings: dnsmasq.Settings{
			Domain: options.Domain, DNSServers: options.DNSServers, LocalResolver: options.LocalResolver,
			TXTRecord: options.DnsmasqTXTRecord, ConfigFile: options.DnsmasqConfigFile, LogDir: options.DnsmasqLogDir,
			LeaseMax: options.DnsmasqLeaseMax, Addr6List: options.DnsmasqAddr6List,
		},
		Store: options.Store, Logger: options.Logger, Revived: a.recordRevival,
	})
	if options.Driver == Native {
		a.native = newNativeServers(options)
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
	runLoops(ctx, a.loops())

	a.saver.flush()
	a.dnsmasq.Close()
	// Guests are answered until the last change is done.
	if a.native != nil {
		for _, n := range a.all() {
			n.withdraw()
		}
		a.native.dhcp.Close()
		a.native.dns.Close()
	}
	return nil
}

// loops maps a name, for the log, to work that lasts until its context ends.
type loops map[string]func(context.Context)

func runLoops(ctx context.Context, all loops) {
	var running sync.WaitGroup
	for name, loop := range all {
		running.Go(func() { panics.Restart(ctx, name, func() { loop(ctx) }) })
	}
	running.Wait()
}

func (a *Agent) loops() loops {
	// A queue keeps one more worker for live changes.
	workers := a.options.Workers + 1
	all := loops{
		"the networks' sync":        a.syncOnDemand,
		"the look for a network":    a.listWhenPrompted,
		"the report of ready ports": a.outbox.run,
		"the networks' saver":       a.saver.run,
		"the networks' fetches":     func(ctx context.Context) { a.fetches.Work(ctx, workers, 1, a.fetchWork) },
		"the networks' changes":     func(ctx context.Context) { a.queue.Work(ctx, workers, 1, a.work) },
	}
	// Neutron 29.0.0 tells neither host of a move.
	if a.options.Ports != nil {
		all["the look at reserved ports"] = func(ctx context.Context) { a.recur(ctx, a.paces.reserved, a.claimReserved) }
		all["the look at our ports"] = func(ctx context.Context) { a.recur(ctx, a.paces.ownPorts, a.compareOwnPorts) }
		all["the look at all networks"] = func(ctx context.Context) { a.recur(ctx, a.paces.listing, a.listUnprompted) }
	}
	return all
}

// Load counts what the agent serves, for its state report.
func (a *Agent) Load() store.Load { return a.store.Load() }

// Notify takes the server's news, and waits for neither server nor disk. With the native back end, a changed port is
// answered from the moment that it returns.
func (a *Agent) Notify(notice neutron.Notice) {
	switch notice := notice.(type) {
	case neutron.ResyncNeeded:
		a.known.Store(true)
		a.requestSync()
	case neutron.NetworkScheduled:
		// Until then, the first sync is yet to ask, and will hear of it.
		if a.started.Load() {
			a.store.Schedule(notice.ID)
			a.requestFetch(notice.ID, queue.Live)
		}
	case neutron.NetworkRemoved:
		if a.started.Load() && a.store.Unschedule(notice.ID, a.store.Now()) {
			a.enqueue(notice.ID, queue.Live)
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

func (a *Agent) enqueue(id neutron.ID, priority queue.Priority) {
	if a.started.Load() {
		a.queue.Add(id, priority)
	}
}

func (a *Agent) networkChanged(id neutron.ID, mayBeUp bool) {
	switch scheduled, removed := a.store.Outdate(id); {
	case scheduled:
		a.requestFetch(id, queue.Live)
	case !removed && mayBeUp:
		// It may have been down at the last sync. No other call tells whether it is scheduled here.
		a.requestSync()
	}
}

func (a *Agent) portChanged(networkID, id neutron.ID, change store.PortChange) {
	n := a.find(networkID)
	if n != nil && change.After != nil && a.addressTaken(n, change.After) {
		// The other port's notice is late or lost.
		a.networkChanged(n.id, false)
	}
	switch {
	case change.NeedsSync:
		a.requestSync()
	case change.UnknownNetwork && a.answered.Load():
		// The server sends a port only to the hosts of its network.
		signal(a.listingWanted)
	case n == nil || change.UnknownNetwork || change == store.PortChange{}:
	case change.NeedsFetch:
		a.networkChanged(n.id, false)
	case change.Before != nil && a.owns(change.Before) && (change.After == nil || !store.SameAddresses(change.Before, change.After)):
		n.graces.Add(1)
		panics.AfterFunc(ownPortGrace, "the wait for a changed DHCP port", func() {
			n.graces.Add(-1)
			a.networkChanged(n.id, false)
		})
	case a.native == nil:
		a.saver.touch(n.id)
		a.reloadSoon(n)
	default:
		a.saver.touch(n.id)
		err := panics.Catch(func() error { return a.servePort(n, id) })
		if err != nil || store.IsServicePort(change.Before) || store.IsServicePort(change.After) {
			a.enqueue(n.id, queue.Live)
		}
	}
}

// addressTaken reports whether another port is still believed to have one of a port's addresses.
func (a *Agent) addressTaken(n *network, p *neutron.Port) bool {
	now := n.serving.Load()
	return now != nil && slices.ContainsFunc(p.FixedIPs, func(ip neutron.FixedIP) bool {
		holder := now.interfaces[0].model.ByAddress(ip.Address)
		if holder == nil || holder.PortID == p.ID {
			return false
		}
		other := a.store.Port(n.id, holder.PortID).Port
		return other != nil && slices.Contains(other.FixedIPs, ip)
	})
}

// reloadSoon holds a dnsmasq to bulk_reload_interval. The queue merges the changes that come during a reload.
func (a *Agent) reloadSoon(n *network) {
	if a.options.DnsmasqReloadInterval <= 0 {
		a.enqueue(n.id, queue.Live)
	} else if n.reloadDue.CompareAndSwap(false, true) {
		panics.AfterFunc(a.options.DnsmasqReloadInterval, "the wait for a reload", func() {
			n.reloadDue.Store(false)
			a.enqueue(n.id, queue.Live)
		})
	}
}

func (a *Agent) recordRevival(id neutron.ID, changes []spec.Change, err error) {
	if n := a.find(id); n != nil {
		a.ledger.Record(id, inspect.Pass{Began: time.Now(), Changes: changes, Repair: true, Err: err})
		if a.store.View(n.id).Confirmed() {
			// The namespace may be what is wrong, and the pass says how the network fares as a whole.
			n.drifted.Store(true)
			a.enqueue(id, queue.Repair)
		} else if err == nil {
			a.ledger.Restored(id)
		}
	}
}
