// Package dhcp is the DHCP agent: it gives each network that Neutron schedules to this host a namespace with DHCP,
// DNS and metadata service, either in process or by dnsmasq. Distributed answers DHCPv4 on distributed routers.
package dhcp

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"netagent/internal/inspect"
	"netagent/internal/panics"
	"netagent/internal/queue"
	"netagent/internal/wait"
	"netagent/pkg/dhcp/internal/dnsmasq"
	"netagent/pkg/netutil"
	"netagent/pkg/neutron"
)

const (
	kindNetwork = "network"
	// syncThrottle is the least time between two full syncs.
	syncThrottle = time.Second
	// ownPortGrace is the wait before a DHCP port that someone changed is put right. The server deletes that port
	// first when it deletes a network, and its address first when it deletes a subnet.
	ownPortGrace = time.Second
)

// Agent is the DHCP agent of one host. Its methods are safe for concurrent use.
type Agent struct {
	options  Options
	registry *registry
	queue    *queue.Queue[neutron.ID]
	ledger   *inspect.Ledger
	outbox   *outbox
	saver    *saver[savedNetwork]
	dnsmasq  *dnsmasq.Supervisor
	// native is nil with the dnsmasq back end.
	native *nativeServers

	syncWanted chan struct{}
	// known is set once the server knows this agent, and started once the host has been looked at for the first sync.
	known, started atomic.Bool
	// segmentFolders are the names in dhcp_confs under which a stock agent keeps routed networks.
	segmentFolders atomic.Pointer[[]string]
}

// New returns an agent that does nothing until Run.
func New(options Options) *Agent {
	options = options.withDefaults()
	a := &Agent{
		options:    options,
		registry:   newRegistry(),
		queue:      queue.New[neutron.ID](),
		ledger:     inspect.NewLedger("dhcp", kindNetwork, options.Logger),
		syncWanted: make(chan struct{}, 1),
	}
	a.saver = newSaver(options, savedNetworks, a.registry.record)
	a.outbox = newOutbox(options, a.registry, a.saver)
	a.dnsmasq = dnsmasq.New(dnsmasq.Options{
		Settings: dnsmasq.Settings{
			Domain: options.Domain, DNSServers: options.DNSServers, LocalResolver: options.LocalResolver,
			TXTRecord: options.DnsmasqTXTRecord, ConfigFile: options.DnsmasqConfigFile, LogDir: options.DnsmasqLogDir,
			LeaseMax: options.DnsmasqLeaseMax, Addr6List: options.DnsmasqAddr6List,
		},
		Store: options.Store, Logger: options.Logger, Revived: a.recordRevival,
	})
	if options.Backend == Native {
		a.native = newNativeServers(options)
	}
	return a
}

// Run serves from saved state at once, and builds and deletes nothing before the first neutron.ResyncNeeded. It returns
// nil when ctx ends, and leaves namespaces and dnsmasq processes in place. An Agent runs once.
func (a *Agent) Run(ctx context.Context) error {
	warnings, err := a.options.Check()
	if err != nil {
		return err
	}
	for _, warning := range warnings {
		a.options.Logger.Warn(warning)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	var parts sync.WaitGroup
	if a.native != nil {
		parts.Go(func() {
			defer cancel()
			if failure := a.native.dns.Run(ctx); ctx.Err() == nil {
				err = failure
			}
		})
	}
	a.restore(ctx)
	parts.Go(func() { a.syncOnDemand(ctx) })
	parts.Go(func() { a.outbox.run(ctx) })
	parts.Go(func() { a.saver.run(ctx) })
	// The queue keeps one more worker for live changes.
	a.queue.Work(ctx, a.options.Workers+1, 1, a.work)
	parts.Wait()

	a.saver.flush()
	a.dnsmasq.Close()
	if a.native != nil {
		for _, n := range a.registry.all() {
			n.withdraw()
		}
		a.native.dhcp.Close()
	}
	return err
}

// Load is what the agent serves, by which the server's scheduler weighs it: the networks that are up and have DHCP on,
// with all their subnets and ports.
type Load struct{ Networks, Subnets, Ports int }

// Load counts what the agent serves, for its state report.
func (a *Agent) Load() Load { return a.registry.load() }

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
			a.registry.schedule(notice.ID)
			a.enqueue(notice.ID, queue.Live)
		}
	case neutron.NetworkRemoved:
		if a.started.Load() && a.registry.unschedule(notice.ID, a.registry.now()) {
			a.enqueue(notice.ID, queue.Live)
		}
	case neutron.NetworkChanged:
		a.networkChanged(notice.ID, notice.AdminStateUp)
	case neutron.SubnetsChanged:
		a.networkChanged(notice.NetworkID, true)
	case neutron.PortChanged:
		a.portChanged(notice.Port.ID, a.registry.putPort(&notice.Port))
	case neutron.PortRemoved:
		a.portChanged(notice.ID, a.registry.removePort(notice.NetworkID, notice.ID))
	}
}

func (a *Agent) enqueue(id neutron.ID, priority queue.Priority) {
	if a.started.Load() {
		a.queue.Add(id, priority)
	}
}

func (a *Agent) requestSync() {
	if a.known.Load() {
		select {
		case a.syncWanted <- struct{}{}:
		default:
		}
	}
}

func (a *Agent) networkChanged(id neutron.ID, mayBeUp bool) {
	switch scheduled, removed := a.registry.outdate(id); {
	case scheduled:
		a.enqueue(id, queue.Live)
	case !removed && mayBeUp:
		// It may have been down at the last sync. No other call tells whether it is scheduled here.
		a.requestSync()
	}
}

func (a *Agent) portChanged(id neutron.ID, news portNews) {
	n := news.network
	if news.after != nil && a.addressTaken(n, news.after) {
		// The other port's notice is late or lost.
		a.networkChanged(n.id, false)
	}
	switch {
	case news.lost:
		a.requestSync()
	case n == nil:
	case news.doubtful:
		a.networkChanged(n.id, false)
	case news.before != nil && a.owns(news.before) && (news.after == nil || !sameAddresses(news.before, news.after)):
		n.graces.Add(1)
		time.AfterFunc(ownPortGrace, func() {
			n.graces.Add(-1)
			a.networkChanged(n.id, false)
		})
	case a.native == nil:
		a.saver.touch(n.id)
		a.reloadSoon(n)
	default:
		a.saver.touch(n.id)
		err := panics.Catch(func() error { return a.servePort(n, id) })
		if err != nil || provides(news.before) || provides(news.after) {
			a.enqueue(n.id, queue.Live)
		}
	}
}

// addressTaken reports whether another port is still believed to have one of a port's addresses.
func (a *Agent) addressTaken(n *network, p *neutron.Port) bool {
	now := n.serving.Load()
	return now != nil && slices.ContainsFunc(p.FixedIPs, func(ip neutron.FixedIP) bool {
		holder := now.outlets[0].model.ByAddress(ip.Address)
		if holder == nil || holder.PortID == p.ID {
			return false
		}
		other := a.registry.portOf(n.id, holder.PortID).Port
		return other != nil && slices.Contains(other.FixedIPs, ip)
	})
}

// reloadSoon holds a dnsmasq to bulk_reload_interval. The queue merges the changes that come during a reload.
func (a *Agent) reloadSoon(n *network) {
	if a.options.DnsmasqReloadInterval <= 0 {
		a.enqueue(n.id, queue.Live)
	} else if n.reloadDue.CompareAndSwap(false, true) {
		time.AfterFunc(a.options.DnsmasqReloadInterval, func() {
			n.reloadDue.Store(false)
			a.enqueue(n.id, queue.Live)
		})
	}
}

func (a *Agent) recordRevival(id neutron.ID, changes []netutil.Change, err error) {
	if n := a.registry.find(id); n != nil {
		a.ledger.Record(id, inspect.Pass{Began: time.Now(), Changes: changes, Repair: true, Err: err})
		if a.registry.view(n).confirmed() {
			// The namespace may be what is wrong, and the pass says how the network fares as a whole.
			n.drifted.Store(true)
			a.enqueue(id, queue.Repair)
		} else if err == nil {
			a.ledger.Restored(id)
		}
	}
}

func (a *Agent) syncOnDemand(ctx context.Context) {
	var retry <-chan time.Time
	for {
		select {
		case <-ctx.Done():
			return
		case <-a.syncWanted:
		case <-retry:
		}
		retry = nil
		if err := panics.Catch(func() error { return a.sync(ctx) }); err != nil {
			a.registry.abandonSync()
			a.ledger.SyncFailed(err)
			retry = time.After(a.options.ResyncInterval)
		}
		wait.For(ctx, min(syncThrottle, a.options.ResyncInterval))
	}
}

// sync asks for all networks in one call. It lists the host first, so that a network that is made meanwhile is never
// taken for an orphan.
func (a *Agent) sync(ctx context.Context) error {
	a.ledger.SyncAsking()
	found, listErr := a.networksOnHost(ctx)
	began := a.registry.beginSync()
	a.started.Store(true)
	answer, err := a.options.Server.ActiveNetworks(ctx)
	if err != nil {
		return err
	}
	a.ledger.Answered()
	kept, swept, unsure := a.registry.absorbSync(answer, began, found)
	ids := append(kept, swept...)
	a.ledger.SyncListed(ids)
	for _, id := range ids {
		if n := a.registry.find(id); n != nil {
			n.drifted.Store(true)
		}
		a.queue.Add(id, queue.Resync)
	}
	if unsure {
		a.requestSync()
	}
	if listErr != nil && !errors.Is(listErr, context.Canceled) {
		a.options.Logger.Warn("orphaned networks may be left until the next full sync", "error", listErr)
	}
	return nil
}
