package l3

import (
	"context"
	"net/netip"
	"slices"
	"time"

	"netagent/internal/panics"
	"netagent/internal/queue"
	"netagent/pkg/l3/ha"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// token is the address that an HA router's active host holds.
type token struct {
	Namespace spec.Namespace `json:"namespace"`
	Device    string         `json:"device"`
	Address   netip.Prefix   `json:"address"`
}

func tokenOf(vrrp *plan.VRRP) token { return token{vrrp.Namespace, vrrp.Device, vrrp.PrimaryVIP} }

func (t token) held() (bool, error) {
	observed, err := netutil.Observe(t.Namespace)
	link, _ := observedLink(observed, t.Device)
	return slices.Contains(link.Addresses, t.Address), unlessMissing(err)
}

// watchToken has the router applied again whenever its token comes or goes. The zero token ends the watch.
func (a *Agent) watchToken(ctx context.Context, r *router, t token) {
	if r.watched == t {
		return
	}
	if r.stopWatch != nil {
		r.stopWatch()
	}
	r.watched, r.stopWatch = t, nil
	if t == (token{}) {
		return
	}
	ctx, r.stopWatch = context.WithCancel(ctx)
	go panics.Restart(ctx, "the watch of an HA router's state", func() {
		a.options.Host.WatchAddress(ctx, t.Namespace, t.Device, t.Address.Addr(), func(bool) { a.applies.Add(r.id, queue.Live) })
	})
}

func (a *Agent) newDaemons(id neutron.ID) *ha.Instance {
	daemons := ha.New(a.options.HA, a.options.Store, id)
	daemons.Ended = func() { a.applies.Add(id, queue.Repair) }
	return daemons
}

// removeDaemons needs no memory of the router.
func (a *Agent) removeDaemons(ctx context.Context, r *router) ([]spec.Change, error) {
	if r.daemons == nil {
		r.daemons = a.newDaemons(r.id)
	}
	changes, err := r.daemons.Remove(ctx)
	if err == nil {
		r.daemons = nil
		a.forgetNoPeer(r.id)
	}
	return changes, err
}

// resolveRole finds this host's part in an HA router, and stops the daemons where it has none.
func (a *Agent) resolveRole(ctx context.Context, r *router, router *neutron.Router, resolved *plan.Resolved, done *outcome) error {
	namespace := plan.HANamespace(router, a.settings)
	if namespace == "" {
		if r.daemons == nil && r.adopted {
			return nil
		}
		changes, err := a.removeDaemons(ctx, r)
		done.add(changes, nil)
		if err == nil {
			a.ledger.SetHAState(r.id, "")
		}
		return err
	}
	if r.daemons == nil {
		r.daemons = a.newDaemons(r.id)
	}
	held, err := token{namespace, router.HAInterface.ID.Device("ha-"), plan.PrimaryVIP(router)}.held()
	if err != nil {
		return err
	}
	running, err := r.daemons.RunsIn(namespace)
	if err != nil {
		return err
	}
	// An active router leaves a drained host only by Drain, which makes sure of a peer.
	resolved.Drained = a.staysOut(r.id) && (!running || !held)
	switch {
	case resolved.Drained || !running:
		// One may still run in a namespace that was deleted.
		changes, err := r.daemons.Stop(ctx)
		done.add(changes, nil)
		if err != nil {
			return err
		}
		r.role = plan.Stopped
	case held:
		r.role = plan.Active
	case r.wasActive:
		r.role = plan.Demoted
	default:
		r.role = plan.Standby
	}
	resolved.State = r.role
	return nil
}

// runDaemons starts keepalived only on a wired HA port: one that hears no peer takes the router over.
func (a *Agent) runDaemons(ctx context.Context, r *router, fetched *answer, vrrp *plan.VRRP, done *outcome) {
	state, shown := neutron.HAStandby, "standby"
	drained := r.role == plan.Stopped && a.staysOut(r.id)
	switch {
	case r.role == plan.Active:
		state, shown = neutron.HAActive, "active"
	case drained:
		shown = "drained"
	}
	mayStart := !drained && fetched.router.HAInterface.Status == "ACTIVE"
	if r.role == plan.Stopped && mayStart && !a.wired(ctx, vrrp) {
		mayStart = false
		panics.AfterFunc(wiringPause, "a look at an HA port", func() { a.applies.Add(r.id, queue.Resync) })
	}
	if r.role != plan.Stopped || mayStart {
		changes, err := r.daemons.Run(ctx, vrrp)
		done.add(changes, asItem(err))
		if running, _ := r.daemons.RunsIn(vrrp.Namespace); running && (r.role == plan.Stopped || r.role == plan.Demoted) {
			// The plan that was applied would call keepalived's addresses drift.
			a.applies.Add(r.id, queue.Live)
		}
	}
	if planned := a.view(r).planned; r.role == plan.Active && !r.wasActive && planned.GatewayNS != nil {
		go solicitRouters(ctx, planned.GatewayNS.Namespace, planned.GatewayDevice)
	}
	r.wasActive = r.role == plan.Active
	done.fail(asItem(r.daemons.Entered(ctx, vrrp.Namespace, r.role == plan.Active)))
	if missing, err := r.daemons.Unsaved(); missing {
		done.fail(asItem(err))
		a.saveLater(r)
	}
	a.ledger.SetHAState(r.id, shown)
	gateway := fetched.router.GatewayPort
	a.outbox.haState(r.id, state, fetched, r.role == plan.Active && gateway != nil && gateway.BindingHost != a.options.HostName)
}

// wiringPause is between looks at an HA port that the server calls ACTIVE, and that was plugged again since.
const wiringPause = 2 * time.Second

func (a *Agent) wired(ctx context.Context, vrrp *plan.VRRP) bool {
	state, err := a.options.Host.PortState(ctx, vrrp.Namespace, vrrp.Device)
	return err == nil && state == netutil.PortWired
}
