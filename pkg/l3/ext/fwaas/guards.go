package fwaas

import (
	"fmt"
	"net/netip"
	"slices"

	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// localToFIPPriority comes after every other policy rule of a distributed router.
const localToFIPPriority = 80001

// Guard adds to a router's plan those of the groups that have one of its ports. It is pure, and keeps the groups.
func Guard(to *plan.Router, router *neutron.Router, groups []*neutron.FirewallGroup) {
	taken := map[string]bool{}
	for _, group := range groups {
		ports := portsOf(router, group)
		if len(ports) == 0 {
			continue
		}
		to.FirewallGroups = append(to.FirewallGroups, group)
		chains := string(group.ID[:8])
		if taken[chains] {
			chains = fmt.Sprint("x", len(taken))
		}
		taken[chains] = true
		for _, port := range ports {
			for _, guard := range placesOf(to, router, port) {
				guard.Port, guard.Group, guard.Chains = port.ID, group, chains
				to.Guards = append(to.Guards, guard)
			}
		}
	}
	for _, ns := range to.Namespaces() {
		if guards := guardsIn(to, ns); len(guards) > 0 {
			addChains(ns, guards)
			addGuardedDevices(ns, guards, router)
		}
	}
	if slices.ContainsFunc(to.RouterNS.Firewall.Guarded, hasIPv6) && to.RFPDevice != "" {
		// IPv6 comes in by the SNAT host, so it must leave that way too for a filter to see whole flows.
		to.RouterNS.Routes = slices.DeleteFunc(to.RouterNS.Routes, func(route spec.Route) bool {
			return route.Device == to.RFPDevice && route.Table == 0 && route.Destination.Addr().Is6()
		})
	}
	if slices.ContainsFunc(to.Guards, rejectsFromOutside) {
		// The main table has no way out, so the router could not tell a sender that it is rejected.
		to.RouterNS.Rules = append(to.RouterNS.Rules, spec.Rule{Priority: localToFIPPriority, InputDevice: "lo", Table: plan.FIPTable})
	}
}

func portsOf(router *neutron.Router, group *neutron.FirewallGroup) (ports []*neutron.RouterPort) {
	for i, port := range router.Interfaces {
		if _, found := slices.BinarySearch(group.Ports, port.ID); found {
			ports = append(ports, &router.Interfaces[i])
		}
	}
	return ports
}

// placesOf finds where both directions of a port's flows pass. Between two subnets of a distributed router there is
// no such place, as each direction is routed on its sender's host.
func placesOf(to *plan.Router, router *neutron.Router, port *neutron.RouterPort) (places []plan.Guard) {
	if !router.Distributed || to.RFPDevice != "" {
		places = append(places, plan.Guard{Namespace: to.RouterNS, Device: port.ID.Device("qr-"), Outer: to.RFPDevice})
	}
	onSameSubnet := func(other neutron.FixedIP) bool {
		return slices.ContainsFunc(port.FixedIPs, func(own neutron.FixedIP) bool { return own.SubnetID == other.SubnetID })
	}
	for _, snat := range router.SNATInterfaces {
		if to.SNATNS != nil && slices.ContainsFunc(snat.FixedIPs, onSameSubnet) {
			places = append(places, plan.Guard{Namespace: to.SNATNS, Device: snat.ID.Device("sg-")})
		}
	}
	return places
}

func guardsIn(planned *plan.Router, ns *spec.Plan) []plan.Guard {
	return slices.DeleteFunc(slices.Clone(planned.Guards), func(guard plan.Guard) bool { return guard.Namespace != ns })
}

func addGuardedDevices(ns *spec.Plan, guards []plan.Guard, router *neutron.Router) {
	layout := layoutOf(ns, router)
	for _, guard := range guards {
		ns.Firewall.Guarded = append(ns.Firewall.Guarded, spec.GuardedDevice{Name: guard.Device, Behind: layout.behind(guard.Device)})
	}
}

func hasIPv6(device spec.GuardedDevice) bool {
	return slices.ContainsFunc(device.Behind, func(network netip.Prefix) bool { return network.Addr().Is6() })
}

func rejectsFromOutside(guard plan.Guard) bool {
	return guard.Outer != "" && slices.ContainsFunc(guard.Group.Ingress, func(rule neutron.FirewallRule) bool {
		return rule.Action == neutron.FirewallReject
	})
}

// isClosed reports whether a group lets nothing pass, whatever its rules.
func isClosed(group *neutron.FirewallGroup) bool { return !group.AdminStateUp || group.Fault != "" }
