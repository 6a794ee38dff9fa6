package dhcp

import (
	"slices"
	"time"

	"netagent/internal/panics"
	"netagent/internal/queue"
	"netagent/pkg/dhcp/store"
	"netagent/pkg/neutron"
)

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
	if a.options.BulkReloadInterval <= 0 {
		a.requestApply(n.id, queue.Live)
	} else if n.reloadDue.CompareAndSwap(false, true) {
		panics.AfterFunc(a.options.BulkReloadInterval, "the wait for a reload", func() {
			n.reloadDue.Store(false)
			a.requestApply(n.id, queue.Live)
		})
	}
}
