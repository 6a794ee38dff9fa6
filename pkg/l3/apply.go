package l3

import (
	"context"
	"errors"
	"slices"
	"time"

	"netagent/internal/panics"
	"netagent/internal/queue"
	"netagent/pkg/guest/monitor"
	"netagent/pkg/inspect"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
	"netagent/pkg/state"
)

// outcome gathers the changes and errors of steps that do not depend on each other.
type outcome struct {
	changes []spec.Change
	err     error
}

func (o *outcome) add(changes []spec.Change, err error) {
	o.changes = append(o.changes, changes...)
	o.fail(err)
}

func (o *outcome) fail(err error) {
	if err != nil {
		o.err = errors.Join(o.err, err)
	}
}

func (o *outcome) has(kind spec.Kind, action spec.Action) bool {
	return slices.ContainsFunc(o.changes, func(change spec.Change) bool { return change.Kind == kind && change.Action == action })
}

// pass makes one router what the server last said. It asks the server nothing, so repairs go on during an outage.
// An exit does not cut it short.
func (a *Agent) pass(_ context.Context, ids []neutron.ID, priority queue.Priority) map[neutron.ID]error {
	r := a.find(ids[0])
	if r == nil {
		return nil
	}
	r.work.Lock()
	defer r.work.Unlock()
	fetched := a.view(r).answer
	if fetched == nil {
		a.serveSaved(a.life.graced, r)
		return nil
	}
	return map[neutron.ID]error{r.id: a.converge(a.life.graced, r, fetched, priority)}
}

// converge needs r.work.
func (a *Agent) converge(ctx context.Context, r *router, fetched *answer, priority queue.Priority) error {
	began := time.Now()
	var done outcome
	done.fail(panics.Catch(func() error {
		if fetched.router == nil {
			a.remove(ctx, r, fetched, &done)
		} else {
			a.apply(ctx, r, fetched, &done)
		}
		return nil
	}))
	a.ledger.Record(r.id, inspect.Pass{
		Began: began, Changes: done.changes, Repair: priority == queue.Repair, Removed: fetched.router == nil,
		Err: errors.Join(a.view(r).fetchErr, done.err),
	})
	return done.err
}

func (a *Agent) apply(ctx context.Context, r *router, fetched *answer, done *outcome) {
	host, before := a.options.Host, a.view(r).planned
	resolved, err := a.resolve(r, fetched)
	if err == nil {
		err = a.resolveRole(ctx, r, fetched.router, &resolved, done)
	}
	if err != nil {
		done.fail(err)
		return
	}
	planned := plan.Build(fetched.router, a.settings, resolved, fetched.additions...)
	a.mutex.Lock()
	r.planned = planned
	a.mutex.Unlock()

	// What speaks through a device that is about to go says its farewell first.
	done.fail(a.withdrawDeparting(r, fetched.router, before, planned))
	// The gateway port may be on its way from one namespace to the other.
	if planned.SNATNS == nil && (!r.adopted || before != nil && before.SNATNS != nil) {
		changes, err := host.Remove(ctx, plan.SNATNamespace(r.id))
		done.add(changes, err)
		r.adopted = r.adopted && err == nil
	}
	a.detach(r, planned.FIPShare)
	applyNamespace := func(namespace *spec.Plan) {
		host.Watch(namespace.Namespace, func() { a.applies.AddDrift(r.id) })
		done.add(host.Apply(ctx, *namespace))
	}
	if planned.FIPShare != nil {
		a.externals.join(ctx, r.id, planned.FIPShare, func() { applyNamespace(planned.RouterNS) }, done)
	} else {
		applyNamespace(planned.RouterNS)
	}
	if planned.SNATNS != nil {
		applyNamespace(planned.SNATNS)
	}
	a.attach(ctx, r, planned.FIPShare, done)
	a.announceArrivals(before, planned)
	done.fail(asItem(a.followSharedAddresses(r, fetched.router)))
	done.fail(asItem(fetched.lack))
	if planned.VRRP != nil {
		a.runDaemons(ctx, r, fetched, planned.VRRP, done)
	}
	a.reportFloatingIPs(r, fetched, planned, done)

	if !r.adopted {
		done.add(a.endStockChildren(ctx, r.id))
	}
	done.fail(a.serve(ctx, r, a.servicesOf(fetched.router, planned)))
	done.fail(a.delegate(r, planned))
	if fetched.router.Distributed {
		a.tellLocalInterfaces(r.id, plan.Interfaces(fetched.router))
	}
	r.adopted = r.adopted || done.err == nil
}

// detach takes the router's share from an external network that it leaves. That comes before its veth goes, which
// would look like damage.
func (a *Agent) detach(r *router, staying *plan.FIPShare) {
	if r.attachedTo != "" && (staying == nil || staying.Port.NetworkID != r.attachedTo) {
		a.externals.detach(r.id, r.attachedTo)
		r.attachedTo = ""
	}
}

// attach gives the router's share, if it has one, to the namespace of its external network.
func (a *Agent) attach(ctx context.Context, r *router, attachment *plan.FIPShare, done *outcome) {
	if attachment != nil {
		r.attachedTo = attachment.Port.NetworkID
		done.add(a.externals.attach(ctx, r.attachedTo, done.has(spec.KindLink, spec.ActionAdd) || done.has(spec.KindPort, spec.ActionAdd)))
	}
	if a.options.Mode != Legacy {
		done.fail(asItem(a.excuseDisk(r, a.saveAllocations())))
	}
	a.mutex.Lock()
	defer a.mutex.Unlock()
	r.attached = true
}

// asItem marks an error as one that leaves the router's floating IPs working.
func asItem(err error) error {
	if err == nil {
		return nil
	}
	return &spec.ItemError{Kind: spec.KindFile, Err: err}
}

func (a *Agent) tellLocalInterfaces(id neutron.ID, ports []neutron.RouterPort) {
	if a.options.LocalInterfaces != nil {
		a.options.LocalInterfaces(id, ports)
	}
}

// remove takes all that a router may have had off this host, whichever agent made it.
func (a *Agent) remove(ctx context.Context, r *router, fetched *answer, done *outcome) {
	a.stopServices(ctx, r)
	a.holders.Stop(monitor.Namespace(plan.RouterNamespace(r.id)))
	a.tellLocalInterfaces(r.id, nil)
	a.detach(r, nil)
	a.dismantle(ctx, r, done)
	a.attach(ctx, r, nil, done)
	if done.err != nil {
		return
	}
	a.outbox.forget(r.id)
	a.externals.sweep()
	r.built = built{}

	a.mutex.Lock()
	defer a.mutex.Unlock()
	r.planned, r.statuses = nil, nil
	if r.answer == fetched {
		r.removed = true
		a.forgetIfDone(r)
	}
}

// dismantle needs no memory of the router.
func (a *Agent) dismantle(ctx context.Context, r *router, done *outcome) {
	done.add(a.endStockChildren(ctx, r.id))
	done.add(a.removeDaemons(ctx, r))
	done.add(a.options.Host.Remove(ctx, plan.SNATNamespace(r.id)))
	done.add(a.options.Host.Remove(ctx, plan.RouterNamespace(r.id)))
	r.unsaved = false
	// A file that stays builds nothing, and the next start removes it.
	if err := a.options.Store.Delete(savedKind, r.id); !state.IsDiskFault(err) {
		done.fail(err)
	}
}
