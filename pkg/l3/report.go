package l3

import (
	"context"
	"errors"
	"net/netip"
	"slices"

	"netagent/internal/queue"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

type floatingIPStatuses = map[neutron.ID]neutron.FloatingIPStatus

// lastStatuses is nil before the first report.
func (r *router) lastStatuses() floatingIPStatuses {
	if statuses := r.statuses.Load(); statuses != nil {
		return *statuses
	}
	return nil
}

// report tells the server where it is wrong about the router.
func (r *router) report(last *fetched, planned *plan.Router, done result) {
	if planned.VRRP != nil {
		r.reportHAState(last)
	}
	// The server follows each such report with a notice, so correcting an old answer again could go on for ever.
	if r.reported != last {
		for _, delegation := range planned.Delegations {
			r.node.reports.prefixSeen(delegation.Subnet, delegation.Current)
		}
	}
	if !errors.Is(done.err, context.Canceled) {
		r.reportFloatingIPs(last, planned, done)
		r.reported = last
	}
}

// reportHAState reports each change, and corrects each answer in which the server believes otherwise. Saying
// "active" again also has the server bind the router's ports to this host.
func (r *router) reportHAState(last *fetched) {
	r.node.loop.SetHAState(r.id, r.ha.Status())
	state, misbound := neutron.HAStandby, false
	if r.ha.Active() {
		gateway := last.router.GatewayPort
		state = neutron.HAActive
		misbound = gateway != nil && gateway.BindingHost != r.node.HostName
	}
	changed := r.reportedHA != "" && r.reportedHA != state
	if changed || r.reported != last && (last.router.HAState != state || misbound) {
		r.node.reports.haStates.Put(r.id, state, queue.Live)
	}
	r.reportedHA = state
}

func (r *router) reportFloatingIPs(last *fetched, planned *plan.Router, done result) {
	broken := map[netip.Addr]bool{}
	failures, onlyItems := spec.ItemErrors(done.err)
	routerFailed := !onlyItems
	for _, failure := range failures {
		broken[failure.Address] = true
	}
	for _, floating := range last.unusable {
		broken[floating.Address] = true
	}
	standby := planned.VRRP != nil && planned.SNATNS == nil && !r.ha.Active()

	before := r.lastStatuses()
	statuses := make(floatingIPStatuses, len(planned.FloatingIPs))
	news := floatingIPStatuses{}
	for _, floating := range append(slices.Clip(planned.FloatingIPs), last.unusable...) {
		believed := floating.Status
		if r.reported == last {
			believed = before[floating.ID]
		}
		// Trouble with the whole router, such as OVSDB being away, does not stop what already works.
		failed := broken[floating.Address] || routerFailed && believed != neutron.FloatingIPActive
		status := neutron.FloatingIPError
		switch {
		case !failed:
			status = neutron.FloatingIPActive
		case standby: // its trouble is not the floating IP's
			status = believed
		}
		statuses[floating.ID] = status
		if status != believed {
			news[floating.ID] = status
		}
	}
	// Any report has the server mark the router's loose floating IPs DOWN. Naming one could overrule its next router.
	loose := before == nil && done.has(spec.ActionRemove, spec.KindAddress, spec.KindRule)
	for id := range before {
		loose = loose || statuses[id] == ""
	}
	if r.reported != nil {
		for _, floating := range r.reported.router.PortForwardingIPs {
			if before[floating.ID] != "" && statuses[floating.ID] == "" {
				news[floating.ID] = neutron.FloatingIPDown
			}
		}
	}
	if len(news) > 0 || loose {
		r.node.reports.putFloatingIPs(r.id, news, statuses)
	}
	r.statuses.Store(&statuses)
}
