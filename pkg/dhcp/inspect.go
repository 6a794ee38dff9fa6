package dhcp

import (
	"context"
	"errors"
	"slices"

	"netagent/internal/queue"
	"netagent/pkg/dhcp/store"
	"netagent/pkg/inspect"
	"netagent/pkg/netutil"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

var _ inspect.Role = (*Agent)(nil)

// Status returns the state of the role and of each network.
func (a *Agent) Status() inspect.RoleStatus {
	status := a.ledger.Status()
	describeQueues(&status, a.queue, a.fetches)
	if a.native != nil {
		status.Outcomes = slices.Concat(a.native.dhcp.Outcomes(), a.native.dns.Outcomes())
	}
	return status
}

func describeQueues(status *inspect.RoleStatus, applies, fetches *queue.Queue[neutron.ID]) {
	status.QueueDepth = applies.Len() + fetches.Len()
	status.LagSeconds = max(applies.Lag(), fetches.Lag()).Seconds()
	status.Stuck = applies.Stuck()
}

// wanted returns the plan for what is known of a network, which has no links if the network has no DHCP port.
func (a *Agent) wanted(v store.View) (spec.Plan, []dhcpInterface) {
	interfaces := a.interfacesOf(v.Network.ID, a.layOut(v))
	return a.options.planNamespace(v.Network, interfaces), interfaces
}

// Show returns a network's devices and recent changes.
func (a *Agent) Show(_ context.Context, id neutron.ID) (inspect.Detail, bool) {
	detail, found := a.ledger.Detail(id)
	n := a.find(id)
	if !found || n == nil {
		return detail, found
	}
	if v := a.store.View(n.id); v.Network != nil {
		plan, interfaces := a.wanted(v)
		for i, link := range plan.Links {
			detail.Interfaces = append(detail.Interfaces, inspect.Interface{
				Namespace: string(plan.Namespace), Name: link.Name, PortID: interfaces[i].port.ID,
				MAC: link.MAC, MTU: link.MTU, Addresses: link.Addresses,
			})
		}
	}
	return detail, true
}

// Diff compares the host with what the server last said, and changes nothing.
func (a *Agent) Diff(ctx context.Context) (differences []inspect.Difference) {
	for _, n := range a.all() {
		for _, change := range a.diff(ctx, n) {
			differences = append(differences, inspect.Difference{
				Kind: kindNetwork, ID: n.id, Namespace: string(namespaceOf(n.id)), Change: change,
			})
		}
	}
	return differences
}

func (a *Agent) diff(ctx context.Context, n *network) (lines []string) {
	v := a.store.View(n.id)
	switch {
	case v.Scheduled && v.Network == nil:
		return []string{"cannot compare: the server has not described this network"}
	case !v.Scheduled || !store.WantsDHCP(v.Network):
		if _, err := namespace.FindDevice(namespaceOf(n.id), "lo"); err == nil {
			return []string{"remove namespace " + string(namespaceOf(n.id))}
		}
		return nil
	}
	if !a.layOut(v).settled(v.Network) {
		lines = append(lines, "change port: this host's DHCP port is missing, is bound to another host, or is not in the right subnets")
	}
	plan, interfaces := a.wanted(v)
	if len(interfaces) == 0 {
		return lines
	}
	changes, err := a.options.Host.Diff(ctx, plan)
	for _, o := range interfaces {
		if unwired := wiringFault(ctx, a.options.Host, o.namespace, o.device); unwired != "" && len(changes) == 0 {
			lines = append(lines, unwired)
		}
	}
	if a.native == nil {
		more, failure := a.dnsmasq.Diff(ctx, a.options.describe(v, interfaces, a.store.Ports(n.id)).instance)
		changes, err = append(changes, more...), errors.Join(err, failure)
	}
	for _, change := range changes {
		lines = append(lines, change.String())
	}
	if err != nil {
		lines = append(lines, "cannot compare: "+err.Error())
	}
	return lines
}

// wiringFault returns why a device cannot reach its network's guests, if it cannot.
func wiringFault(ctx context.Context, host *netutil.Host, namespace spec.Namespace, device string) string {
	switch state, err := host.PortState(ctx, namespace, device); {
	case err != nil:
		return "the wiring of " + device + " cannot be read: " + err.Error()
	case state == netutil.PortMissing:
		return "our port " + device + " is missing from the host"
	case state == netutil.PortUnwired:
		return "our port " + device + " is still on the dead VLAN or in no bridge: the L2 agent has not wired it"
	}
	return ""
}
