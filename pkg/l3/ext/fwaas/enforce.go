package fwaas

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"netagent/pkg/l3/ext"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil/conntrack"
	"netagent/pkg/netutil/firewall"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

var errNotWritten = errors.New("its rules could not be written")

// enforcement is how a router's last apply went. A router without groups has none.
type enforcement struct {
	// groups are the versions that it planned. After a fault they also have the groups that it could not remove.
	groups map[neutron.ID]*neutron.FirewallGroup
	fault  error
	// bystander is set where none of the router's traffic passes a guard of this host, but does pass another's.
	bystander bool
	standby   bool
}

// Apply ends the flows that the groups forbid, and only then lets their statuses out.
func (e *extension) Apply(ctx context.Context, applied ext.Applied) (changes []spec.Change, err error) {
	last := e.enforcementOf(applied.ID)
	if len(applied.Plan.FirewallGroups)+len(last.groups) == 0 {
		return nil, nil
	}
	now := enforcement{groups: map[neutron.ID]*neutron.FirewallGroup{}, standby: applied.Standby, bystander: isBystander(applied)}
	// Also while the ports are closed for want of their rules: the apply that reopens them comes before this step.
	if mayHaveForbiddenFlows(last, applied) {
		changes, err = endForbiddenFlows(applied.Router)
		now.fault = err
	}
	if slices.ContainsFunc(applied.Plan.Namespaces(), func(ns *spec.Plan) bool { return !e.role.Host.Filters(ns) }) {
		now.fault = errors.Join(errNotWritten, applied.Err)
		// The apply may have failed before it came to the firewall.
		_, closing, closeErr := e.closeUnfiltered(ctx, applied.Plan)
		changes, err = append(changes, closing...), errors.Join(err, closeErr)
	}
	if now.fault != nil && ctx.Err() != nil {
		return changes, err // an exit is no fault of the groups
	}
	if now.fault != nil {
		maps.Copy(now.groups, last.groups)
	}
	for _, group := range applied.Plan.FirewallGroups {
		if group.Fault != "" && last.groups[group.ID] != group {
			e.role.Logger.Error("a firewall group cannot be read, so its ports forward nothing", "group", group.ID, "router", applied.ID, "error", group.Fault)
		}
		now.groups[group.ID] = group
	}
	e.setEnforcement(applied.ID, now)
	return changes, err
}

// FailClosed leaves a router's ports open, and the statuses as they are, only if the groups' rules stand already.
func (e *extension) FailClosed(ctx context.Context, draft ext.Router, cause error) ([]spec.Change, error) {
	closed, changes, err := e.closeUnfiltered(ctx, draft.Plan)
	if !closed {
		return changes, err
	}
	ended, endErr := endForbiddenFlows(draft)
	now := e.enforcementOf(draft.ID)
	groups := map[neutron.ID]*neutron.FirewallGroup{}
	maps.Copy(groups, now.groups)
	for _, group := range draft.Plan.FirewallGroups {
		groups[group.ID] = group
	}
	now.groups, now.fault = groups, errors.Join(errNotWritten, cause)
	e.setEnforcement(draft.ID, now)
	return append(changes, ended...), errors.Join(err, endErr)
}

func (e *extension) closeUnfiltered(ctx context.Context, planned *plan.Router) (closed bool, changes []spec.Change, err error) {
	for _, ns := range planned.Namespaces() {
		closedHere, closing, closeErr := e.role.Host.CloseUnlessFiltered(ctx, *ns)
		closed, changes, err = closed || closedHere, append(changes, closing...), errors.Join(err, closeErr)
	}
	return closed, changes, err
}

func (e *extension) Remove(_ context.Context, router neutron.ID) ([]spec.Change, error) {
	e.setEnforcement(router, enforcement{})
	e.mu.Lock()
	defer e.mu.Unlock()
	delete(e.listedPorts, router)
	return nil, nil
}

func isBystander(applied ext.Applied) bool {
	if applied.Distributed {
		return applied.GatewayPort != nil && len(applied.Plan.Guards) == 0
	}
	return applied.Standby
}

// mayHaveForbiddenFlows is true of the first apply too: the agent before may have been killed right after its commit.
// A repair counts as a change, since any flow could begin while rules were missing.
func mayHaveForbiddenFlows(last enforcement, applied ext.Applied) bool {
	isNew := func(group *neutron.FirewallGroup) bool { return last.groups[group.ID] != group }
	return slices.ContainsFunc(applied.Plan.FirewallGroups, isNew) || last.fault != nil || last.standby != applied.Standby ||
		slices.ContainsFunc(applied.Changes, func(change spec.Change) bool {
			return firewall.ChangesFilter(change) || change.Kind == spec.KindRoute
		})
}

func endForbiddenFlows(router ext.Router) (changes []spec.Change, err error) {
	for _, ns := range router.Plan.Namespaces() {
		guards := guardsIn(router.Plan, ns)
		if len(guards) == 0 {
			continue
		}
		ended, screenErr := conntrack.Screen(ns.Namespace, endedMark, forbidden(ns, guards, router.Router))
		err = errors.Join(err, screenErr)
		if ended > 0 {
			changes = append(changes, spec.Removed(spec.KindFirewall, fmt.Sprintf("flows that are forbidden in %s: %d", ns.Namespace, ended)))
		}
	}
	return changes, err
}

func (e *extension) enforcementOf(router neutron.ID) enforcement {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.enforced[router]
}

func (e *extension) setEnforcement(router neutron.ID, now enforcement) {
	e.mu.Lock()
	defer e.mu.Unlock()
	concerned := slices.Concat(slices.Collect(maps.Keys(e.enforced[router].groups)), slices.Collect(maps.Keys(now.groups)))
	e.enforced[router] = now
	if len(now.groups) == 0 {
		delete(e.enforced, router)
	}
	for _, id := range concerned {
		if known := e.groups[id]; known != nil {
			e.settle(known, e.role.Routers.All())
		}
	}
}
