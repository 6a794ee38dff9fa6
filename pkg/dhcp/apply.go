package dhcp

import (
	"context"
	"errors"
	"reflect"
	"slices"

	"netagent/internal/queue"
	"netagent/pkg/dhcp/store"
	"netagent/pkg/guest"
	"netagent/pkg/inspect"
	"netagent/pkg/netutil"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
	"netagent/pkg/reconcile"
)

// apply is the one path of create, update, restart, takeover, repair and removal. What needs the server, it leaves to
// a fetch.
func (a *Agent) apply(ctx context.Context, id neutron.ID, priority queue.Priority) (pass reconcile.Pass) {
	n := a.find(id)
	if n == nil {
		return reconcile.Pass{Removed: true}
	}
	v := a.store.View(id)
	if v.OnlySaved {
		return reconcile.Pass{Skipped: true} // the full sync that is under way will queue it
	}
	defer a.saver.Touch(id)
	if v.Confirmed() {
		a.options.Names.NoteNetwork(v.Network)
	}
	if v.Unwanted() {
		pass = a.remove(ctx, n)
		pass.Removed = !v.Scheduled
	} else if v.Confirmed() {
		pass = a.build(ctx, n, v, priority)
	}
	// A pending fetch may have begun before the removal, and so release nothing. The apply after it looks again.
	if a.needsFetch(n) {
		a.loop.EnsureFetch(id, priority)
	} else if pass.Removed && pass.Err == nil && !a.loop.FetchPending(id) {
		a.forget(n)
		a.options.Names.NoteRemoval()
	}
	return pass
}

func (a *Agent) build(ctx context.Context, n *network, v store.View, priority queue.Priority) reconcile.Pass {
	n.removed.Store(false)
	l := a.layOut(v)
	a.noteDeviceIDs(n, l)
	interfaces := a.interfacesOf(n.id, l)
	if len(interfaces) == 0 {
		// Whatever is there stays until there is a port to put in its place, unless it answers on another host too.
		if slices.ContainsFunc(v.ServicePorts, func(p neutron.Port) bool { return boundElsewhere(&p, a.options.HostName) && a.plugged(&p) }) {
			return a.tearDown(ctx, n)
		}
		return reconcile.Pass{}
	}
	plan := a.options.planNamespace(v.Network, interfaces)
	pass := a.applyNamespace(ctx, n, plan)
	// A route that the kernel refuses harms no lease.
	if pass.Err != nil && !holdsAddresses(plan) {
		return pass
	}
	changes, err := a.serve(ctx, n, v, interfaces, priority)
	if err != nil {
		n.dirty.Store(true)
	}
	pass.Changes = append(pass.Changes, changes...)
	pass.Err = errors.Join(pass.Err, err)
	return pass
}

func (a *Agent) applyNamespace(ctx context.Context, n *network, plan spec.Plan) reconcile.Pass {
	unchanged := n.applied != nil && reflect.DeepEqual(*n.applied, plan)
	dirty := n.dirty.Swap(false)
	if unchanged && !dirty {
		return reconcile.Pass{}
	}
	if !n.watched {
		// The folder comes first: it is how a stock agent finds the namespace after a hand-back.
		if err := a.options.Store.MkdirAll(a.options.folderOf(n.id, segment{})); err != nil {
			a.options.Logger.Warn("a stock agent would not find this network", inspect.KindNetwork, n.id, "error", err)
		}
		n.watched = true
		a.options.Host.Watch(plan.Namespace, func() {
			n.dirty.Store(true)
			a.loop.Drift(n.id)
		})
	}
	n.applied = nil
	changes, err := a.options.Host.Apply(ctx, plan)
	if err == nil {
		n.applied = &plan
	}
	return reconcile.Pass{Changes: changes, Repair: unchanged && len(changes) > 0, Err: err}
}

func holdsAddresses(plan spec.Plan) bool {
	observed, err := netutil.Observe(plan.Namespace)
	if err != nil {
		return false
	}
	for _, link := range plan.Links {
		found, ok := observed.Link(link.Name)
		if !ok || !found.Up {
			return false
		}
		for _, address := range link.Addresses {
			if !address.IsSingleIP() && !slices.Contains(found.Addresses, address) {
				return false
			}
		}
	}
	return true
}

// remove takes a network off the host, after which a fetch releases its port.
func (a *Agent) remove(ctx context.Context, n *network) reconcile.Pass {
	if n.removed.Load() {
		return reconcile.Pass{}
	}
	pass := a.tearDown(ctx, n)
	if len(pass.Changes) > 0 {
		n.deviceIDs.add(deviceID(a.options.HostName, n.id))
	}
	n.removed.Store(pass.Err == nil)
	return pass
}

func (a *Agent) tearDown(ctx context.Context, n *network) reconcile.Pass {
	was := n.withdraw()
	a.options.Guests.StopOthers(guest.NativeDHCP, namespaceOf(n.id))
	a.options.Metadata.Stop(namespaceOf(n.id))
	n.applied = nil
	n.watched = false
	n.problems = nil
	changes, err := a.removeFromHost(ctx, n.id, a.foldersOf(n.id, was))
	return reconcile.Pass{Changes: changes, Err: err}
}
