package l3

import (
	"context"
	"errors"
	"slices"

	"netagent/pkg/guest"
	"netagent/pkg/guest/monitor"
	"netagent/pkg/l3/ha"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/neutron"
)

const savedKind = "routers"

// savedRouter is what a router's guests are served, also after a restart and before the server has answered.
type savedRouter struct {
	Adverts      []guest.Advert `json:"adverts,omitempty"`
	MetadataPort uint16         `json:"metadata_port,omitempty"`
	MetadataIPv6 bool           `json:"metadata_ipv6,omitempty"`
	// PrimaryVIP is set for an HA router. Unless the router is distributed, only the host that holds it advertises.
	PrimaryVIP  ha.PrimaryVIP `json:"ha_token,omitzero"`
	Distributed bool          `json:"distributed,omitempty"`
}

// restore comes before the first apply.
func (r *router) restore(ctx context.Context, saved *savedRouter) {
	r.node.loop.Restored(r.id)
	r.node.saver.Loaded(r.id, saved)
	r.serving = *saved
	r.saved.Store(saved)
	r.serveSaved(ctx)
}

// serveSaved reopens sockets on devices that still exist. Saved state never builds: after a reboot or a long stop,
// the router may live elsewhere.
func (r *router) serveSaved(ctx context.Context) {
	if r.saved.Load() == nil || r.node.stockChildren.Running(r.id) {
		return
	}
	r.keepFilters(ctx)
	r.ha.Observe(r.serving.PrimaryVIP)
	if err := namespace.IgnoreMissing(r.serve(ctx, true)); err != nil {
		r.node.Logger.Warn("saved state is not served", "router", r.id, "error", err)
	}
}

// keepFilters stands in for the repair of the firewall, while the router has no plan.
func (r *router) keepFilters(ctx context.Context) {
	for _, ns := range r.namespaces() {
		changes, err := r.node.Host.KeepFilters(ctx, ns, func() { r.node.loop.Drift(r.id) })
		if len(changes) > 0 {
			r.node.Logger.Warn("filter rules had gone and are put back; ports with a firewall group forward nothing until the router is applied",
				"router", r.id, "namespace", ns)
		}
		if err != nil && ctx.Err() == nil {
			r.node.Logger.Error("the filter rules cannot be checked or put back", "router", r.id, "error", err)
		}
	}
}

func (r *router) applyServices(ctx context.Context, router *neutron.Router, planned *plan.Router, done *result) {
	if !r.adopted {
		// They have the ports that the services need.
		done.add(r.node.stockChildren.End(ctx, r.id))
	}
	r.serving = savedRouter{
		Adverts: planned.Adverts, MetadataPort: r.node.settings.MetadataPort, MetadataIPv6: plan.HasIPv6(planned.RouterNS),
		PrimaryVIP: ha.PrimaryVIPOf(planned.VRRP), Distributed: router.Distributed,
	}
	r.save(new(r.serving))
	done.fail(r.serve(ctx, false))
	done.fail(r.delegate(planned))
	if router.Distributed {
		r.tellLocalInterfaces(plan.Interfaces(router))
	}
}

// save takes nil to delete the file.
func (r *router) save(saved *savedRouter) {
	r.saved.Store(saved)
	r.node.saver.Touch(r.id)
}

func (r *router) tellLocalInterfaces(ports []neutron.RouterPort) {
	if r.node.LocalInterfaces != nil {
		r.node.LocalInterfaces(r.id, ports)
	}
}

// serve keeps the sockets open on a standby too, so that a failover needs no agent. Until the host is active, no request
// reaches them and no advert leaves.
func (r *router) serve(ctx context.Context, unconfirmed bool) error {
	n, ns := r.node, plan.RouterNamespace(r.id)
	r.ha.Watch(ctx, r.serving.PrimaryVIP)
	if !unconfirmed {
		r.withdrawAdvertsBut(r.serving.Adverts)
	}
	standby := !r.serving.PrimaryVIP.IsZero() && !r.serving.Distributed && !r.ha.Active()
	// Saved adverts too go to this agent's own process, which can then withdraw what the server no longer lists.
	var errs []error
	for _, advert := range r.serving.Adverts {
		errs = append(errs, n.Guests.Serve(monitor.Endpoint{Endpoint: guest.Endpoint{
			Key:     guest.Key{Service: guest.Advertising, Namespace: string(ns), Device: advert.Device},
			Adverts: &guest.Adverts{Advert: advert, Router: r.id, Standby: standby},
		}}))
	}
	if n.Metadata != nil && r.serving.MetadataPort != 0 {
		errs = append(errs, n.Metadata.Serve(ns, guest.MetadataEndpoint{
			RouterID: r.id, Port: r.serving.MetadataPort, IPv6: r.serving.MetadataIPv6,
			RateLimit: n.MetadataRateLimit, Timeouts: n.MetadataTimeouts,
		}, n.stockChildren.ProxyConfig(r.id)))
	}
	return errors.Join(errs...)
}

func (r *router) withdrawAdvertsBut(staying []guest.Advert) {
	var devices []string
	for _, advert := range staying {
		devices = append(devices, advert.Device)
	}
	r.node.Guests.WithdrawOthers(guest.Advertising, plan.RouterNamespace(r.id), devices...)
}

// withdrawAdverts says farewell on the devices that are about to go.
func (r *router) withdrawAdverts(planned *plan.Router) {
	staying := slices.DeleteFunc(slices.Clone(r.serving.Adverts), func(advert guest.Advert) bool {
		return planned.RouterNS.Link(advert.Device) == nil
	})
	if len(staying) < len(r.serving.Adverts) {
		r.withdrawAdvertsBut(staying)
	}
}

// stopServices says no farewell for an HA or distributed router, which other hosts go on advertising. Prefixes are
// not released either: a router is deleted only after its subnets have left it, so this one has moved or is down.
func (r *router) stopServices(ctx context.Context) {
	n, ns := r.node, plan.RouterNamespace(r.id)
	if r.serving.PrimaryVIP.IsZero() && !r.serving.Distributed {
		r.withdrawAdvertsBut(nil)
	}
	n.Guests.StopOthers(guest.Advertising, ns)
	r.stopDelegating(r.planned.Load())
	// A router that went while no agent ran has no plan, and may have an inherited client.
	n.Guests.StopOthers(guest.Delegating, ns)
	n.Guests.StopOthers(guest.Delegating, plan.SNATNamespace(r.id))
	r.ha.Watch(ctx, ha.PrimaryVIP{})
	if n.Metadata != nil {
		n.Metadata.Stop(ns)
	}
	r.tellLocalInterfaces(nil)
	r.save(nil)
}
