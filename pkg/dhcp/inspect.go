package dhcp

import (
	"context"
	"errors"
	"net/netip"
	"slices"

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
	status := a.loop.Status()
	status.Outcomes, status.Overloads = a.backend.Counters()
	return status
}

// wanted returns the plan for what is known of a network, which has no links if the network has no DHCP port.
func (a *Agent) wanted(v store.View) (spec.Plan, []dhcpInterface) {
	interfaces := a.interfacesOf(v.Network.ID, a.layOut(v))
	return a.options.planNamespace(v.Network, interfaces), interfaces
}

// Show returns a network's devices and recent changes.
func (a *Agent) Show(_ context.Context, id neutron.ID) (inspect.Detail, bool) {
	detail, found := a.loop.Detail(id)
	if !found {
		return detail, false
	}
	if v := a.store.View(id); v.Network != nil {
		showLayout(&detail, described(a.store, v.Network))
		plan, interfaces := a.wanted(v)
		for _, route := range plan.Routes {
			detail.Routes = append(detail.Routes, inspect.Route{
				Namespace: string(plan.Namespace), Destination: route.Destination, NextHops: append([]netip.Addr{}, route.Via...), Device: route.Device,
			})
		}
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
func (a *Agent) Diff(ctx context.Context, only ...neutron.ID) (differences []inspect.Difference) {
	for _, id := range a.store.IDs() {
		if len(only) > 0 && !slices.Contains(only, id) {
			continue
		}
		for _, change := range a.diff(ctx, id) {
			differences = append(differences, inspect.Difference{
				Kind: inspect.KindNetwork, ID: id, Namespace: string(namespaceOf(id)), Change: change,
			})
		}
	}
	return differences
}

func (a *Agent) diff(ctx context.Context, id neutron.ID) (lines []string) {
	v := a.store.View(id)
	switch {
	case v.Scheduled && v.Network == nil:
		return []string{"cannot compare: the server has not described this network"}
	case !v.Scheduled || !store.WantsDHCP(v.Network):
		if _, err := namespace.FindDevice(namespaceOf(id), "lo"); err == nil {
			return []string{"remove namespace " + string(namespaceOf(id))}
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
	for _, iface := range interfaces {
		// Diff has told of a switch that cannot be read.
		state, unread := a.options.Host.PortState(ctx, iface.namespace, iface.device)
		if fault := wiringFault(state, iface.device); unread == nil && fault != "" && len(changes) == 0 {
			lines = append(lines, fault)
		}
	}
	ports := a.store.Ports(id)
	more, backendErr := a.backend.Diff(ctx, a.options.planServed(v, interfaces, ports), ports)
	changes = append(changes, more...)
	err = errors.Join(err, backendErr)
	for _, change := range changes {
		lines = append(lines, change.String())
	}
	if err != nil {
		lines = append(lines, "cannot compare: "+err.Error())
	}
	return lines
}

// wiringFault returns why a device cannot reach its network's guests, if it cannot.
func wiringFault(state netutil.PortState, device string) string {
	switch state {
	case netutil.PortMissing:
		return "our port " + device + " is missing from the host"
	case netutil.PortUnwired:
		return "our port " + device + " is still on the dead VLAN or in no bridge: the L2 agent has not wired it"
	default:
		return ""
	}
}
