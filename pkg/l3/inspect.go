package l3

import (
	"context"
	"errors"
	"net/netip"
	"slices"

	"netagent/pkg/guest"
	"netagent/pkg/inspect"
	"netagent/pkg/l3/ext"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// Status tells how each router fares.
func (a *Agent) Status() inspect.RoleStatus {
	status := a.node.loop.Status()
	status.Outcomes, status.Overloads = a.node.Guests.Counters(guest.Advertising)
	for _, counter := range ext.Each[ext.Counter](a.node.Extensions) {
		status.Outcomes = slices.Concat(status.Outcomes, counter.Outcomes())
	}
	status.Stuck = append(status.Stuck, a.node.dvr.Stuck()...)
	slices.Sort(status.Stuck)
	status.Services = a.routers.services()
	status.Drain = a.routers.drain()
	return status
}

// Show describes a router as it is planned.
func (a *Agent) Show(_ context.Context, id neutron.ID) (inspect.Detail, bool) {
	detail, known := a.node.loop.Detail(id)
	r := a.routers.find(id)
	if r == nil {
		return detail, known
	}
	planned := r.planned.Load()
	if planned == nil {
		return detail, known
	}
	for _, ns := range planned.Namespaces() {
		for _, link := range ns.Links {
			shown := inspect.Interface{
				Namespace: string(ns.Namespace), Name: link.Name, MAC: link.MAC, MTU: link.MTU,
				Addresses: append([]netip.Prefix{}, link.Addresses...),
			}
			if link.Port != nil {
				shown.PortID = neutron.ID(link.Port.ID)
			}
			detail.Interfaces = append(detail.Interfaces, shown)
		}
	}
	for _, floating := range planned.FloatingIPs {
		detail.FloatingIPs = append(detail.FloatingIPs, inspect.FloatingIP{
			ID: floating.ID, Address: floating.Address, FixedAddress: floating.FixedAddress, Status: r.lastStatuses()[floating.ID],
		})
	}
	if router := r.wanted(); router != nil {
		showLayout(&detail, router, planned)
	}
	detail.Services = r.services()
	return detail, known
}

// Diff lists where the host differs from what the server last said. It changes nothing.
func (a *Agent) Diff(ctx context.Context, only ...neutron.ID) (differences []inspect.Difference) {
	unasked := func(id neutron.ID) bool { return len(only) > 0 && !slices.Contains(only, id) }
	for _, r := range a.routers.sorted() {
		if !unasked(r.id) {
			differences = append(differences, r.diff(ctx)...)
		}
	}
	for _, id := range slices.DeleteFunc(a.node.dvr.Networks(), unasked) {
		changes, err := a.node.dvr.Diff(ctx, id)
		differences = append(differences, asDifferences("network", id, plan.FIPNamespace(id), changes, err)...)
	}
	namespaces, _ := namespace.List()
	for _, id := range owners(namespaces, spec.RouterPrefix) {
		if a.routers.find(id) == nil && !unasked(id) {
			differences = append(differences, wholeRouter(id, "the server has not named this router for this host")...)
		}
	}
	return differences
}

func (r *router) diff(ctx context.Context) (differences []inspect.Difference) {
	last, planned := r.fetched.Load(), r.planned.Load()
	switch {
	case last != nil && last.router == nil:
		return wholeRouter(r.id, "remove the router")
	case planned == nil:
		return wholeRouter(r.id, "cannot be compared: the server has given no usable answer for it yet")
	}
	for _, ns := range planned.Namespaces() {
		changes, err := r.node.Host.Diff(ctx, *ns)
		if vrrp := planned.VRRP; vrrp != nil && vrrp.Namespace == ns.Namespace {
			daemonChanges, daemonErr := r.node.ha.Diff(r.id, vrrp)
			changes = append(changes, daemonChanges...)
			err = errors.Join(err, daemonErr)
		}
		differences = append(differences, asDifferences("router", r.id, ns.Namespace, changes, err)...)
	}
	return append(differences, r.diffExtensions(ctx, last.forExtensions(planned))...)
}

func wholeRouter(id neutron.ID, text string) []inspect.Difference {
	return []inspect.Difference{{Kind: "router", ID: id, Namespace: string(plan.RouterNamespace(id)), Change: text}}
}

func asDifferences(kind string, id neutron.ID, ns spec.Namespace, changes []spec.Change, err error) (differences []inspect.Difference) {
	for _, change := range changes {
		differences = append(differences, inspect.Difference{Kind: kind, ID: id, Namespace: string(ns), Change: change.String()})
	}
	if err != nil {
		differences = append(differences, inspect.Difference{Kind: kind, ID: id, Namespace: string(ns), Change: "cannot be compared: " + err.Error()})
	}
	return differences
}
