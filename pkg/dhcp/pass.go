package dhcp

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"netagent/internal/inspect"
	"netagent/internal/panics"
	"netagent/internal/queue"
	"netagent/pkg/netutil"
	"netagent/pkg/neutron"
)

// presence is what the host holds of a network.
type presence struct {
	// drifted asks the next pass to compare the namespace, even if the plan is the same.
	drifted, reloadDue atomic.Bool
	// graces counts the waits of ownPortGrace that are running.
	graces atomic.Int32
	// serving is replaced only with publishing held, and may be read without.
	serving    atomic.Pointer[serving]
	publishing sync.Mutex

	// Only the worker that has the network uses the rest.

	// applied is the plan of the last apply, if that succeeded.
	applied *netutil.Plan
	watched bool
	// bare is set while the host is known to hold nothing.
	bare bool
	// deviceIDs are those under which the server may hold a port of ours. They outlast the ports of a network that goes.
	deviceIDs []string
	// problems holds those that have been logged.
	problems map[string]bool
}

func (a *Agent) work(ctx context.Context, ids []neutron.ID, priority queue.Priority) map[neutron.ID]error {
	failed := map[neutron.ID]error{}
	for _, id := range ids {
		pass := inspect.Pass{Began: time.Now(), Removed: true}
		if n := a.registry.find(id); n != nil {
			if a.registry.onlySaved(n) {
				continue // the full sync that is under way will queue it
			}
			pass.Removed = false
			pass.Err = panics.Catch(func() error { return a.reconcile(ctx, n, priority, &pass) })
		}
		a.ledger.Record(id, pass)
		failed[id] = pass.Err
	}
	return failed
}

// reconcile is the one path of create, update, restart, takeover and repair.
func (a *Agent) reconcile(ctx context.Context, n *network, priority queue.Priority, pass *inspect.Pass) error {
	v, fetchErr := a.refresh(ctx, n)
	switch {
	case !v.scheduled:
		pass.Removed = true
		if err := a.retire(ctx, n, v, pass); err != nil {
			return err
		}
		a.registry.forget(n)
		return nil
	case !v.confirmed():
		return fetchErr
	case !wantsDHCP(v.attributes):
		return errors.Join(fetchErr, a.retire(ctx, n, v, pass))
	}

	n.bare = false
	defer a.saver.touch(n.id)
	l := a.layOut(v)
	a.noteDeviceIDs(n, l)
	var resolveErr error
	if v.fresh && n.graces.Load() == 0 {
		if resolveErr = a.resolve(ctx, v, &l); resolveErr != nil && !a.registry.view(n).scheduled {
			return nil // it went meanwhile, and is queued for that
		}
	}
	outlets := a.outletsOf(n.id, l)
	if len(outlets) == 0 {
		// Whatever is there stays, until there is a port to put in its place.
		return errors.Join(fetchErr, resolveErr)
	}
	plan := a.options.planNamespace(v.attributes, outlets)
	usable, applyErr := a.apply(ctx, n, plan, pass)
	if !usable {
		return errors.Join(fetchErr, resolveErr, applyErr)
	}
	changes, serveErr := a.serve(ctx, n, v, outlets, priority)
	pass.Changes = append(pass.Changes, changes...)
	if serveErr != nil {
		n.drifted.Store(true)
	}
	return errors.Join(fetchErr, resolveErr, applyErr, serveErr)
}

// refresh fetches the network if need be. When that fails, the view is what was known before.
func (a *Agent) refresh(ctx context.Context, n *network) (view, error) {
	v := a.registry.viewForPass(n)
	if !v.scheduled || !v.outdated && (!v.confirmed() || v.fresh || !wantsDHCP(v.attributes) || a.layOut(v).settled(v.attributes)) {
		return v, nil
	}
	began := a.registry.now()
	answer, err := a.options.Server.Network(ctx, n.id)
	switch {
	case errors.Is(err, neutron.ErrNotFound):
		a.registry.unschedule(n.id, began)
	case err != nil:
		return a.registry.viewForPass(n), fmt.Errorf("fetch the network: %w", err)
	default:
		a.registry.absorb(answer, began)
	}
	return a.registry.viewForPass(n), nil
}

// apply reports whether the namespace can be served from. A route that the kernel refuses harms no lease.
func (a *Agent) apply(ctx context.Context, n *network, plan netutil.Plan, pass *inspect.Pass) (usable bool, err error) {
	unchanged := n.applied != nil && reflect.DeepEqual(*n.applied, plan)
	if drifted := n.drifted.Swap(false); unchanged && !drifted {
		return true, nil
	}
	if !n.watched {
		// The folder comes first: it is how a stock agent finds the namespace after a hand-back.
		if err := a.options.Store.MkdirAll(a.options.folderOf(n.id, site{})); err != nil {
			a.options.Logger.Warn("a stock agent would not find this network", kindNetwork, n.id, "error", err)
		}
		n.watched = true
		a.options.Host.Watch(plan.Namespace, func() {
			n.drifted.Store(true)
			a.queue.Add(n.id, queue.Repair)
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

func holdsAddresses(plan netutil.Plan) bool {
	observed, err := plan.Namespace.Observe()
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

// retire removes a network from the host, and then gives its port back.
func (a *Agent) retire(ctx context.Context, n *network, v view, pass *inspect.Pass) error {
	defer a.saver.touch(n.id)
	if !n.bare {
		var err error
		if pass.Changes, err = a.dismantle(ctx, n); len(pass.Changes) > 0 {
			n.noteDeviceID(deviceID(a.options.HostName, n.id))
		}
		if err != nil {
			return err
		}
		n.bare = true
	}
	for _, p := range v.providers {
		if a.owns(&p) {
			if err := a.release(ctx, &p); err != nil {
				return err
			}
		}
	}
	// The ports of a network that is no longer ours are not known.
	if v.attributes == nil {
		for _, id := range n.deviceIDs {
			if err := a.release(ctx, &neutron.Port{NetworkID: n.id, DeviceID: id}); err != nil {
				return err
			}
		}
	}
	n.deviceIDs = nil
	return nil
}

// noteDeviceIDs includes the sites that have no port yet, since a create that times out may have run.
func (a *Agent) noteDeviceIDs(n *network, l layout) {
	for _, s := range l.sites {
		n.noteDeviceID(s.deviceID(deviceID(a.options.HostName, n.id)))
	}
	for _, extra := range l.surplus {
		n.noteDeviceID(extra.DeviceID)
	}
}

func (p *presence) noteDeviceID(id string) {
	if !slices.Contains(p.deviceIDs, id) {
		p.deviceIDs = append(p.deviceIDs, id)
	}
}

func (a *Agent) dismantle(ctx context.Context, n *network) ([]netutil.Change, error) {
	folders := a.foldersOf(n.id)
	if was := n.withdraw(); was != nil {
		for _, o := range was.outlets {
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
