package ha

import (
	"context"
	"errors"
	"slices"
	"time"

	"netagent/internal/panics"
	"netagent/internal/queue"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil"
	"netagent/pkg/netutil/child"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// wiringInterval is between looks at an HA port that the server calls ACTIVE, and that was plugged again since.
const wiringInterval = 2 * time.Second

// Router is this host's part in a router's election. It belongs to whoever has the router's key.
type Router struct {
	node *Node
	id   neutron.ID

	daemons   *instance
	state     plan.State
	wasActive bool
	// drained is set if the last Apply kept keepalived stopped because the host is drained.
	drained   bool
	watched   PrimaryVIP
	stopWatch context.CancelFunc
	nextLook  *time.Timer
}

// NewRouter starts nothing.
func (n *Node) NewRouter(id neutron.ID) *Router { return &Router{node: n, id: id} }

// Active reports whether this host held the router at the last look.
func (r *Router) Active() bool { return r.state == plan.Active }

// Status is the HA state that operators are shown.
func (r *Router) Status() string {
	switch {
	case r.Active():
		return "active"
	case r.drained:
		return "drained"
	}
	return "standby"
}

func (r *Router) applyAgain(priority queue.Priority) { r.node.Loop.Apply(r.id, priority) }

// applyLater replaces the look that is due. Otherwise every other apply would start one more chain of them.
func (r *Router) applyLater(delay time.Duration, priority queue.Priority) {
	if r.nextLook != nil {
		r.nextLook.Stop()
	}
	r.nextLook = panics.AfterFunc(delay, "a look at an HA router", func() { r.applyAgain(priority) })
}

func (r *Router) instance() *instance {
	if r.daemons == nil {
		r.daemons = newInstance(r.node, r.id, func() { r.applyAgain(queue.Repair) })
	}
	return r.daemons
}

// Resolve is Look, and stops the daemons that must not run.
func (r *Router) Resolve(ctx context.Context, router *neutron.Router, ns spec.Namespace, into *plan.Resolved) (changes []spec.Change, err error) {
	if err := r.Look(router, ns, into); err != nil {
		return nil, err
	}
	if into.State == plan.Stopped {
		// One may still run in a namespace that was deleted.
		changes, err = r.daemons.Stop(ctx)
		if err != nil {
			return changes, err
		}
	}
	r.state = into.State
	return changes, nil
}

// Look finds this host's state in a router whose keepalived belongs in ns, and changes nothing.
func (r *Router) Look(router *neutron.Router, ns spec.Namespace, into *plan.Resolved) error {
	held, err := PrimaryVIP{ns, router.HAInterface.ID.Device("ha-"), plan.PrimaryVIP(router)}.held()
	if err != nil {
		return err
	}
	running, err := r.instance().RunsIn(ns)
	if err != nil {
		return err
	}
	// An active router leaves a drained host only by HandOver, which makes sure of a peer.
	into.Drained = r.node.staysOut(r.id) && (!running || !held)
	switch {
	case into.Drained || !running:
		into.State = plan.Stopped
	case held:
		into.State = plan.Active
	case r.wasActive:
		into.State = plan.Demoted
	default:
		into.State = plan.Standby
	}
	return nil
}

// Apply runs the daemons, after Resolve and the kernel's part of the plan.
func (r *Router) Apply(ctx context.Context, router *neutron.Router, planned *plan.Router) (changes []spec.Change, err error) {
	vrrp := planned.VRRP
	r.drained = r.state == plan.Stopped && r.node.staysOut(r.id)
	if r.state != plan.Stopped || !r.drained && r.portIsWired(ctx, router, vrrp) {
		changes, err = r.daemons.Run(ctx, vrrp)
		if running, _ := r.daemons.RunsIn(vrrp.Namespace); running && (r.state == plan.Stopped || r.state == plan.Demoted) {
			// The plan that was applied would call keepalived's addresses drift.
			r.applyAgain(queue.Live)
		}
	}
	if r.Active() && !r.wasActive && planned.GatewayNS != nil {
		go solicitRouters(ctx, planned.GatewayNS.Namespace, planned.GatewayDevice)
	}
	r.wasActive = r.Active()
	return changes, errors.Join(err, r.daemons.Entered(ctx, vrrp.Namespace, r.Active()))
}

// portIsWired reports whether keepalived may start: one that hears no peer takes the router over.
func (r *Router) portIsWired(ctx context.Context, router *neutron.Router, vrrp *plan.VRRP) bool {
	if router.HAInterface.Status != neutron.PortActive {
		return false
	}
	state, err := r.node.Host.PortState(ctx, vrrp.Namespace, vrrp.Device)
	wired := err == nil && state == netutil.PortWired
	if !wired {
		r.applyLater(wiringInterval, queue.Resync)
	}
	return wired
}

// Unsaved reports, after Apply, whether a file that a stock agent would need is missing. The next Apply tries again.
func (r *Router) Unsaved() (missing bool, err error) { return r.daemons.stock.Unsaved() }

// HasDaemons is false before the first Resolve, and after RemoveDaemons.
func (r *Router) HasDaemons() bool { return r.daemons != nil }

// RemoveDaemons ends the daemons and removes their files, whichever agent started them.
func (r *Router) RemoveDaemons(ctx context.Context) ([]spec.Change, error) {
	changes, err := r.instance().Remove(ctx)
	if err != nil {
		return changes, err
	}
	r.daemons = nil
	r.wasActive = false
	// If the router returns to a drained host, it must not run.
	if r.node.SetNoPeer(r.id, false) {
		_ = r.node.Save() // the store tells of its disk
	}
	return changes, nil
}

// WouldRemove lists the daemons that RemoveDaemons would end.
func (r *Router) WouldRemove() (changes []spec.Change, err error) {
	i := r.instance()
	for _, daemon := range []child.Process{i.keepalived.Own, i.keepalived.Inherited, i.conntrackd.Own, i.conntrackd.Inherited} {
		runs, findErr := daemon.Running()
		err = errors.Join(err, findErr)
		if runs {
			changes = append(changes, spec.Removed(spec.KindProcess, daemon.Program))
		}
	}
	return slices.Compact(changes), err
}

// Close leaves the daemons running.
func (r *Router) Close() {
	if r.daemons != nil {
		r.daemons.Close()
	}
}
