package l3

import (
	"context"
	"errors"
	"slices"
	"time"

	"netagent/internal/panics"
	"netagent/internal/queue"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
	"netagent/pkg/state"
)

// writeRetryInterval is between tries of a disk that takes no writes.
const writeRetryInterval = 30 * time.Second

// result gathers the changes and errors of steps that do not depend on each other.
type result struct {
	changes []spec.Change
	err     error
}

func (r *result) add(changes []spec.Change, err error) {
	r.changes = append(r.changes, changes...)
	r.fail(err)
}

func (r *result) fail(err error) {
	if err != nil {
		r.err = errors.Join(r.err, err)
	}
}

// failItem is for an error that leaves the router's floating IPs working.
func (r *result) failItem(err error) {
	if err != nil {
		r.fail(&spec.ItemError{Kind: spec.KindFile, Err: err})
	}
}

func (r *result) has(action spec.Action, kinds ...spec.Kind) bool {
	return slices.ContainsFunc(r.changes, func(change spec.Change) bool {
		return change.Action == action && slices.Contains(kinds, change.Kind)
	})
}

// apply asks the server nothing, so repairs go on during an outage.
func (r *router) apply(ctx context.Context, last *fetched) (done result) {
	resolved, changes, err := r.resolve(ctx, last)
	done.add(changes, err)
	planned := plan.Build(last.router, r.node.settings, resolved, r.node.Extensions.Parts(last.router, last.objects)...)
	if err != nil {
		r.failClosed(ctx, last.forExtensions(planned), err, &done)
		return done
	}
	before := r.planned.Swap(planned)

	// What speaks through a device that is about to go says its farewell first.
	r.withdrawAdverts(planned)
	done.fail(r.releasePrefixes(last.router, before, planned))
	r.applyKernel(ctx, last, before, planned, &done)
	kernel := done
	r.applyChildren(ctx, last.router, planned, &done)
	forwarding := done // floating IPs work without the services
	r.applyExtensions(ctx, last.forExtensions(planned), kernel, &done)
	r.applyServices(ctx, last.router, planned, &done)
	r.report(last, planned, forwarding)

	r.adopted = r.adopted || done.err == nil
	return done
}

func (r *router) applyKernel(ctx context.Context, last *fetched, before, planned *plan.Router, done *result) {
	host := r.node.Host
	elects := planned.VRRP != nil
	applyNamespace := func(planned *spec.Plan) ([]spec.Change, error) {
		host.Watch(planned.Namespace, func() { r.node.loop.Drift(r.id) })
		var patched []spec.Change
		// keepalived writes to the namespace too.
		if r.mayPatch && !elects {
			var whole bool
			if patched, whole = host.Patch(ctx, *planned); whole {
				return patched, nil
			}
		}
		changes, err := host.Apply(ctx, *planned)
		return append(patched, changes...), err
	}
	// The gateway port may be on its way from one namespace to the other.
	if planned.SNATNS == nil && (!r.adopted || before != nil && before.SNATNS != nil) {
		changes, err := host.Remove(ctx, plan.SNATNamespace(r.id))
		done.add(changes, err)
		r.adopted = r.adopted && err == nil
	}
	done.add(r.dvr.Join(ctx, planned.FIPShare, func() ([]spec.Change, error) { return applyNamespace(planned.RouterNS) }))
	if planned.SNATNS != nil {
		done.add(applyNamespace(planned.SNATNS))
	}
	r.applyFIPShare(ctx, done)
	announceArrivals(host, before, planned)
	done.failItem(r.dvr.FollowSharedAddresses(last.router))
	done.failItem(last.gatewayPortErr)
}

func (r *router) applyFIPShare(ctx context.Context, done *result) {
	replugged := done.has(spec.ActionAdd, spec.KindLink, spec.KindPort)
	done.add(r.dvr.ApplyShare(ctx, replugged))
	if r.node.Mode == Legacy {
		return
	}
	if err := r.node.dvr.SaveNumbers(); state.IsDiskFault(err) {
		r.retryWrites()
	} else {
		done.failItem(err)
	}
}

func (r *router) applyChildren(ctx context.Context, router *neutron.Router, planned *plan.Router, done *result) {
	if planned.VRRP == nil {
		return
	}
	changes, err := r.ha.Apply(ctx, router, planned)
	done.add(changes, nil)
	done.failItem(err)
	if missing, err := r.ha.Unsaved(); missing {
		done.failItem(err)
		r.retryWrites()
	}
}

// retryWrites has a later apply write the stock agent's files. The router works without them, and the store tells of
// its disk.
func (r *router) retryWrites() {
	if r.writeRetry != nil {
		r.writeRetry.Stop()
	}
	r.writeRetry = panics.AfterFunc(writeRetryInterval, "the retry of a write", func() { r.node.loop.Apply(r.id, queue.Repair) })
}

// remove takes all that a router may have had off this host, whichever agent made it.
func (r *router) remove(ctx context.Context) (done result) {
	r.stopServices(ctx)
	r.dvr.Stop()
	r.dismantle(ctx, &done)
	r.applyFIPShare(ctx, &done)
	if done.err != nil {
		return done
	}
	r.node.reports.floatingIPs.Forget(r.id)
	r.node.reports.haStates.Forget(r.id)
	r.node.dvr.Sweep()
	r.applied = applied{}
	r.planned.Store(nil)
	r.statuses.Store(nil)
	return done
}

// dismantle needs no memory of the router.
func (r *router) dismantle(ctx context.Context, done *result) {
	r.removeExtensions(ctx, done)
	done.add(r.node.stockChildren.End(ctx, r.id))
	done.add(r.ha.RemoveDaemons(ctx))
	done.add(r.node.Host.Remove(ctx, plan.SNATNamespace(r.id)))
	done.add(r.node.Host.Remove(ctx, plan.RouterNamespace(r.id)))
}
