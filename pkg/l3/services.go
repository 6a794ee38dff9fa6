package l3

import (
	"context"
	"errors"
	"reflect"
	"slices"
	"time"

	"netagent/internal/panics"
	"netagent/internal/queue"
	"netagent/pkg/guest"
	"netagent/pkg/guest/monitor"
	"netagent/pkg/l3/plan"
	"netagent/pkg/neutron"
	"netagent/pkg/state"
)

const (
	savedKind = "routers"
	// saveRetryInterval is between tries of a disk that takes no writes.
	saveRetryInterval = 30 * time.Second
)

// services is what this process itself answers for a router. It is the router's saved state.
type services struct {
	Adverts      []guest.Advert `json:"adverts,omitempty"`
	MetadataPort uint16         `json:"metadata_port,omitempty"`
	MetadataIPv6 bool           `json:"metadata_ipv6,omitempty"`
	// Token is set for an HA router. Unless the router is distributed, only the host that holds it advertises.
	Token       token `json:"ha_token,omitzero"`
	Distributed bool  `json:"distributed,omitempty"`
}

func (a *Agent) servicesOf(router *neutron.Router, planned *plan.Router) services {
	wanted := services{
		Adverts: planned.Adverts, MetadataPort: a.settings.MetadataPort, MetadataIPv6: plan.HasIPv6(planned.RouterNS),
		Distributed: router.Distributed,
	}
	if planned.VRRP != nil {
		wanted.Token = tokenOf(planned.VRRP)
	}
	return wanted
}

// restore reopens sockets on devices that still exist. Saved state never builds: after a reboot or a long stop, the
// router may live elsewhere.
func (a *Agent) restore(ctx context.Context) {
	for id, saved := range state.Load[services](a.options.Store, savedKind) {
		a.mutex.Lock()
		r := a.enter(id)
		a.mutex.Unlock()
		a.ledger.Restored(id)
		panics.Log("the restoring of a router", func() {
			r.work.Lock()
			defer r.work.Unlock()
			r.services, r.role = saved, plan.Standby
			a.serveSaved(ctx, r)
		})
	}
}

func (a *Agent) serveSaved(ctx context.Context, r *router) {
	if a.stockChildrenRun(r.id) {
		return
	}
	if r.services.Token != (token{}) {
		switch held, err := r.services.Token.held(); {
		case err != nil:
			panics.AfterFunc(time.Second, "a look at an HA router's state", func() { a.applies.Add(r.id, queue.Repair) })
		case held:
			r.role = plan.Active
		default:
			r.role = plan.Standby
		}
	}
	if err := unlessMissing(a.listen(ctx, r)); err != nil {
		a.log.Warn("saved state is not served", "router", r.id, "error", err)
	}
}

// serve makes the services those wanted, and saves them.
func (a *Agent) serve(ctx context.Context, r *router, wanted services) error {
	r.unsaved = r.unsaved || !reflect.DeepEqual(r.services, wanted)
	r.services = wanted
	err := a.listen(ctx, r)
	return errors.Join(err, a.excuseDisk(r, a.save(r)))
}

func (a *Agent) save(r *router) error {
	if !r.unsaved {
		return nil
	}
	err := state.Save(a.options.Store, savedKind, r.id, r.services)
	r.unsaved = err != nil
	return err
}

// excuseDisk keeps a disk that takes no writes from failing a router, which works without its files. The store tells
// of the disk.
func (a *Agent) excuseDisk(r *router, saveErr error) error {
	if !state.IsDiskFault(saveErr) {
		return saveErr
	}
	a.saveLater(r)
	return nil
}

// saveLater has a later pass write the files that this one could not.
func (a *Agent) saveLater(r *router) {
	if r.saveRetry != nil {
		r.saveRetry.Stop()
	}
	r.saveRetry = panics.AfterFunc(saveRetryInterval, "the retry of a save", func() { a.applies.Add(r.id, queue.Repair) })
}

// listen keeps the metadata listener open on a standby too: no request reaches it until the host is active.
func (a *Agent) listen(ctx context.Context, r *router) (err error) {
	namespace, wanted := plan.RouterNamespace(r.id), r.services
	a.watchToken(ctx, r, wanted.Token)
	if r.advertises() {
		err = a.adverts.Serve(monitor.Namespace(namespace), wanted.Adverts)
	} else {
		a.adverts.Stop(monitor.Namespace(namespace))
	}
	if a.options.Metadata != nil && wanted.MetadataPort != 0 {
		err = errors.Join(err, a.options.Metadata.Serve(namespace, guest.MetadataEndpoint{
			RouterID: r.id, Port: wanted.MetadataPort, IPv6: wanted.MetadataIPv6, RateLimit: a.options.MetadataRateLimit,
			Timeouts: a.options.MetadataTimeouts,
		}))
	}
	return err
}

func (r *router) advertises() bool {
	return r.services.Token == (token{}) || r.services.Distributed || r.role == plan.Active
}

// withdrawDeparting withdraws the adverts of interfaces that are about to go, and releases the prefixes of subnets
// that are.
func (a *Agent) withdrawDeparting(r *router, router *neutron.Router, before, planned *plan.Router) (err error) {
	staying := slices.DeleteFunc(slices.Clone(r.services.Adverts), func(advert guest.Advert) bool {
		return plan.Link(planned.RouterNS, advert.Device) == nil
	})
	if len(staying) < len(r.services.Adverts) && r.advertises() {
		err = unlessMissing(a.adverts.Serve(monitor.Namespace(planned.RouterNS.Namespace), staying))
	}
	if before == nil || len(before.Delegations) == 0 {
		return err
	}
	// The gateway is on another host, which has the say over its prefixes.
	if planned.GatewayNS == nil && router.GatewayPort != nil || !r.delegates(before) {
		a.stopDelegating(before)
		return err
	}
	var kept []guest.Delegation
	for _, old := range before.Delegations {
		if slices.ContainsFunc(planned.Delegations, func(now guest.Delegation) bool { return now.Subnet == old.Subnet && now.Device == old.Device }) {
			kept = append(kept, old)
		} else {
			a.outbox.prefixDelegated(old.Subnet, plan.Undelegated)
		}
	}
	if len(kept) < len(before.Delegations) {
		err = errors.Join(err, unlessMissing(a.delegation.Want(monitor.Namespace(before.GatewayNS.Namespace), kept)))
	}
	return err
}

func (r *router) delegates(planned *plan.Router) bool {
	return planned.VRRP == nil || r.role == plan.Active
}

func (a *Agent) delegate(r *router, planned *plan.Router) error {
	if len(planned.Delegations) == 0 {
		return nil
	}
	if !r.delegates(planned) {
		a.stopDelegating(planned)
		return nil
	}
	for _, request := range planned.Delegations {
		a.outbox.prefixSeen(request.Subnet, request.Current)
	}
	return a.delegation.Want(monitor.Namespace(planned.GatewayNS.Namespace), planned.Delegations)
}

// stopDelegating leaves a router's prefixes to another host.
func (a *Agent) stopDelegating(planned *plan.Router) {
	if planned == nil || len(planned.Delegations) == 0 {
		return
	}
	a.delegation.Stop(monitor.Namespace(planned.GatewayNS.Namespace))
	for _, request := range planned.Delegations {
		a.outbox.forgetPrefix(request.Subnet)
	}
}

// stopServices says no farewell for an HA or distributed router, which other hosts go on advertising. Prefixes are
// not released either: a router is deleted only after its subnets have left it, so this one has moved or is down.
func (a *Agent) stopServices(ctx context.Context, r *router) {
	namespace := plan.RouterNamespace(r.id)
	if r.services.Token == (token{}) && !r.services.Distributed {
		a.adverts.Withdraw(monitor.Namespace(namespace))
	}
	a.adverts.Stop(monitor.Namespace(namespace))
	a.stopDelegating(a.view(r).planned)
	a.watchToken(ctx, r, token{})
	if a.options.Metadata != nil {
		a.options.Metadata.Stop(namespace)
	}
}
