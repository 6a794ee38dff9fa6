package dhcp

import (
	"context"
	"errors"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"netagent/internal/panics"
	"netagent/internal/queue"
	"netagent/internal/wait"
	"netagent/pkg/dhcp/store"
	"netagent/pkg/inspect"
	"netagent/pkg/netutil"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// network is what the host holds of a network.
type network struct {
	id neutron.ID
	// drifted asks the next pass to compare the namespace, even if the plan is the same.
	drifted, reloadDue atomic.Bool
	// graces counts the waits of ownPortGrace that are running.
	graces atomic.Int32
	// serving is replaced only with publishing held, and may be read without.
	serving    atomic.Pointer[serving]
	publishing sync.Mutex

	// bare is set while the host is known to hold nothing.
	bare  atomic.Bool
	fetch fetchState

	// Only the apply worker that has the network uses the rest.

	// applied is the plan of the last apply, if that succeeded.
	applied *spec.Plan
	watched bool
	// problems holds those that have been logged.
	problems map[string]bool
}

// find returns nil for a network that the store does not have.
func (a *Agent) find(id neutron.ID) *network {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.networks[id] == nil && a.store.Has(id) {
		a.networks[id] = &network{id: id}
	}
	return a.networks[id]
}

// all returns the networks in order of ID.
func (a *Agent) all() (networks []*network) {
	for _, id := range a.store.IDs() {
		if n := a.find(id); n != nil {
			networks = append(networks, n)
		}
	}
	return networks
}

// forget drops a network that has left the host, unless it came back meanwhile.
func (a *Agent) forget(n *network) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.store.Forget(n.id) {
		delete(a.networks, n.id)
	}
}

// work changes the host. It never calls the server, so that repairs go on however slow that is.
func (a *Agent) work(ctx context.Context, ids []neutron.ID, priority queue.Priority) map[neutron.ID]error {
	ctx, cancel := wait.WithGrace(ctx)
	defer cancel()
	failed := map[neutron.ID]error{}
	for _, id := range ids {
		// One that is only saved will be queued by the full sync that is under way.
		if n := a.find(id); n == nil {
			a.ledger.Record(id, inspect.Pass{Began: time.Now(), Removed: true})
		} else if !a.store.View(n.id).OnlySaved {
			failed[id] = a.workOn(ctx, n, priority)
		}
	}
	return failed
}

// workOn returns only the host's errors, since the fetch queue retries its own.
func (a *Agent) workOn(ctx context.Context, n *network, priority queue.Priority) error {
	v := a.store.View(n.id)
	pass := inspect.Pass{Began: time.Now(), Removed: !v.Scheduled}
	err := panics.Catch(func() error { return a.reconcile(ctx, n, v, priority, &pass) })
	if a.needsServer(n, a.store.View(n.id)) && n.fetch.begin() {
		a.fetches.Add(n.id, priority)
	}
	pending, fetchErr := n.fetch.status()
	pass.Err = errors.Join(fetchErr, err)
	// A pass that did nothing while the server is being asked does not tell how the network fares.
	if !pending || pass.Err != nil || len(pass.Changes) > 0 {
		a.ledger.Record(n.id, pass)
	}
	if !v.Scheduled && !pending && err == nil {
		a.forget(n)
	}
	return err
}

// reconcile is the one path of create, update, restart, takeover and repair.
func (a *Agent) reconcile(ctx context.Context, n *network, v store.View, priority queue.Priority, pass *inspect.Pass) (err error) {
	defer a.saver.touch(n.id)
	if v.Unwanted() {
		return a.retire(ctx, n, pass)
	} else if !v.Confirmed() {
		return nil
	}
	n.bare.Store(false)
	l := a.layOut(v)
	a.noteDeviceIDs(n, l)
	interfaces := a.interfacesOf(n.id, l)
	if len(interfaces) == 0 {
		// Whatever is there stays until there is a port to put in its place, unless it answers on another host too.
		if slices.ContainsFunc(v.ServicePorts, func(p neutron.Port) bool { return boundElsewhere(&p, a.options.HostName) && a.plugged(&p) }) {
			pass.Changes, err = a.dismantle(ctx, n)
		}
		return err
	}
	plan := a.options.planNamespace(v.Network, interfaces)
	usable, applyErr := a.apply(ctx, n, plan, pass)
	if !usable {
		return applyErr
	}
	changes, serveErr := a.serve(ctx, n, v, interfaces, priority)
	pass.Changes = append(pass.Changes, changes...)
	if serveErr != nil {
		n.drifted.Store(true)
	}
	return errors.Join(applyErr, serveErr)
}

// apply reports whether the namespace can be served from. A route that the kernel refuses harms no lease.
func (a *Agent) apply(ctx context.Context, n *network, plan spec.Plan, pass *inspect.Pass) (usable bool, err error) {
	unchanged := n.applied != nil && reflect.DeepEqual(*n.applied, plan)
	if drifted := n.drifted.Swap(false); unchanged && !drifted {
		return true, nil
	}
	if !n.watched {
		// The folder comes first: it is how a stock agent finds the namespace after a hand-back.
		if err := a.options.Store.MkdirAll(a.options.folderOf(n.id, segment{})); err != nil {
			a.options.Logger.Warn("a stock agent would not find this network", kindNetwork, n.id, "error", err)
		}
		n.watched = true
		a.options.Host.Watch(plan.Namespace, func() {
			n.drifted.Store(true)
			a.queue.AddDrift(n.id)
		})
	}
	n.applied = nil
	pass.Changes, err = a.options.Host.Apply(ctx, plan)
	pass.Repair = unchanged && len(pass.Changes) > 0
	if err == nil {
		n.applied = &plan
		return true, nil
	}
	return holdsAddresses(plan), err
}

func holdsAddresses(plan spec.Plan) bool {
	observed, err := netutil.Observe(plan.Namespace)
	if err != nil {
		return false
	}
	for _, link := range plan.Links {
		at := slices.IndexFunc(observed.Links, func(found netutil.ObservedLink) bool { return found.Name == link.Name })
		if at < 0 || !observed.Links[at].Up {
			return false
		}
		for _, address := range link.Addresses {
			if !address.IsSingleIP() && !slices.Contains(observed.Links[at].Addresses, address) {
				return false
			}
		}
	}
	return true
}

// retire removes a network from the host, after which the fetch queue gives its port back.
func (a *Agent) retire(ctx context.Context, n *network, pass *inspect.Pass) (err error) {
	if n.bare.Load() {
		return nil
	}
	if pass.Changes, err = a.dismantle(ctx, n); len(pass.Changes) > 0 {
		n.fetch.noteDeviceID(deviceID(a.options.HostName, n.id))
	}
	n.bare.Store(err == nil)
	return err
}

func (a *Agent) dismantle(ctx context.Context, n *network) ([]spec.Change, error) {
	folders := a.foldersOf(n.id)
	if was := n.withdraw(); was != nil {
		for _, o := range was.interfaces {
			folders = append(folders, o.folder)
			if a.native != nil {
				a.native.stop(o)
			}
		}
	}
	if a.options.Metadata != nil {
		a.options.Metadata.Stop(namespaceOf(n.id))
	}
	n.applied, n.watched, n.problems = nil, false, nil
	return a.removeFromHost(ctx, n.id, folders)
}
