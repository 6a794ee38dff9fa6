package l3

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil"
	"netagent/pkg/netutil/firewall"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// resolve does the stateful work that a plan needs, and ends the daemons that must not run. After an error, resolved is
// good only for a draft.
func (r *router) resolve(ctx context.Context, last *fetched) (resolved plan.Resolved, changes []spec.Change, err error) {
	resolved, err = r.observe(last)
	if err != nil {
		return resolved, nil, err
	}
	if ns := plan.HANamespace(last.router, r.node.settings); ns != "" {
		changes, err = r.ha.Resolve(ctx, last.router, ns, &resolved)
	} else if r.ha.HasDaemons() || !r.adopted {
		changes, err = r.ha.RemoveDaemons(ctx)
		if err == nil {
			r.node.loop.SetHAState(r.id, "")
		}
	}
	return resolved, changes, err
}

// observe is the part of resolve that writes nothing. What live traffic depends on comes from the kernel first.
func (r *router) observe(last *fetched) (resolved plan.Resolved, err error) {
	note := func(what string, failure error) {
		if failure != nil {
			err = errors.Join(err, fmt.Errorf("read %s: %w", what, failure))
		}
	}
	var failure error
	resolved.ScopeMarks, failure = r.resolveScopeMarks(last.router)
	note("the scope marks", failure)
	if before := r.planned.Load(); before != nil {
		resolved.InUse = before.Egress
	} else {
		resolved.InUse, failure = r.observeEgress(last)
		note("the SNAT address and the default routes", failure)
		note("the neighbour entries", r.dvr.AdoptHolders(last.router))
	}
	// Also after a failure, since a draft needs the link to find its guards.
	failure = r.dvr.Resolve(last.router, last.agentGateway, &resolved)
	return resolved, errors.Join(err, failure)
}

func (r *router) namespaces() []spec.Namespace {
	return []spec.Namespace{plan.RouterNamespace(r.id), plan.SNATNamespace(r.id)}
}

// observeEgress reads what the agent before chose, where there is a choice.
func (r *router) observeEgress(last *fetched) (inUse plan.Egress, err error) {
	var routes []spec.Route
	if plan.OffersChoice(last.router.GatewayPort) {
		for _, ns := range r.namespaces() {
			address, addressErr := firewall.SNATAddress(ns, plan.ChainPrefix)
			observed, observeErr := netutil.Observe(ns)
			if err := errors.Join(addressErr, namespace.IgnoreMissing(observeErr)); err != nil {
				return inUse, err
			}
			inUse.SNATAddress = cmp.Or(inUse.SNATAddress, address)
			routes = append(routes, observed.Routes...)
		}
	}
	if plan.OffersChoice(last.agentGateway) {
		fipRoutes, err := r.dvr.ObserveRoutes(last.agentGateway.NetworkID)
		if err != nil {
			return inUse, err
		}
		routes = append(routes, fipRoutes...)
	}
	inUse.DefaultRoutes = slices.DeleteFunc(routes, func(route spec.Route) bool { return route.Destination.Bits() != 0 })
	return inUse, nil
}

func (r *router) resolveScopeMarks(router *neutron.Router) (map[neutron.ID]uint32, error) {
	scopes := plan.Scopes(router)
	if len(scopes) == 0 {
		return nil, nil
	}
	marks := r.scopeMarks
	assign := func(scope neutron.ID, mark uint32) {
		if scope != "" && marks[scope] == 0 && mark > plan.NoScopeMark && !slices.Contains(slices.Collect(maps.Values(marks)), mark) {
			marks[scope] = mark
		}
	}
	if marks == nil {
		marks = map[neutron.ID]uint32{}
		for _, ns := range r.namespaces() {
			ipv4, ipv6, err := firewall.ScopeMarks(ns, plan.ChainPrefix)
			if err != nil {
				return nil, err
			}
			for device, port := range plan.ScopedPorts(router) {
				assign(port.AddressScopes.IPv4, ipv4[device])
				assign(port.AddressScopes.IPv6, ipv6[device])
			}
		}
	}
	// A scope that left keeps its mark, which its connections may still carry.
	for _, scope := range scopes {
		for mark := plan.NoScopeMark; marks[scope] == 0; mark += plan.ScopeMarkStep {
			if mark == 0 {
				return nil, errors.New("the router has run out of marks")
			}
			assign(scope, mark)
		}
	}
	r.scopeMarks = marks
	return marks, nil
}
