package l3

import (
	"net/netip"

	"netagent/pkg/inspect"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// Inventory lists the routers that the server has described.
func (a *Agent) Inventory() (inventory inspect.Inventory) {
	for _, r := range a.routers.sorted() {
		if router := r.wanted(); router != nil {
			inventory.Routers = append(inventory.Routers, router)
		}
	}
	return inventory
}

// showLayout adds a router's subnets, ports, gateway and routes.
func showLayout(detail *inspect.Detail, router *neutron.Router, planned *plan.Router) {
	listed := map[neutron.ID]bool{}
	for _, port := range router.Ports() {
		detail.Ports = append(detail.Ports, inspect.TargetOf(&port.Port))
		for _, subnet := range port.Subnets {
			if !listed[subnet.ID] {
				listed[subnet.ID] = true
				detail.Subnets = append(detail.Subnets, inspect.SubnetOf(port.NetworkID, subnet))
			}
		}
	}
	if router.GatewayPort != nil {
		detail.Gateway = gatewayOf(router, planned)
	}
	for _, ns := range planned.Namespaces() {
		routes := ns.Routes
		// A standby's plan has none, and keepalived would raise these.
		if planned.VRRP != nil && planned.VRRP.Namespace == ns.Namespace {
			routes = planned.VRRP.Routes
		}
		detail.Routes = append(detail.Routes, shownRoutes(ns.Namespace, routes)...)
	}
	if share := planned.FIPShare; share != nil {
		detail.Routes = append(detail.Routes, shownRoutes(plan.FIPNamespace(share.Port.NetworkID), share.Routes)...)
	}
}

func gatewayOf(router *neutron.Router, planned *plan.Router) *inspect.Gateway {
	port := router.GatewayPort
	gateway := &inspect.Gateway{NetworkID: port.NetworkID, Addresses: []netip.Addr{}, NextHops: []netip.Addr{}}
	for _, fixed := range port.FixedIPs {
		gateway.Addresses = append(gateway.Addresses, fixed.Address)
	}
	if router.EnableSNAT {
		gateway.SNAT = planned.Egress.SNATAddress
	}
	if router.Distributed {
		gateway.Host = router.GatewayPortHost
	}
	for _, route := range planned.Egress.DefaultRoutes {
		if route.Device == port.ID.Device("qg-") {
			gateway.NextHops = append(gateway.NextHops, route.Via...)
		}
	}
	return gateway
}

func shownRoutes(ns spec.Namespace, routes []spec.Route) (shown []inspect.Route) {
	for _, route := range routes {
		shown = append(shown, inspect.Route{
			Namespace: string(ns), Destination: route.Destination, NextHops: append([]netip.Addr{}, route.Via...),
			Device: route.Device, Table: route.Table,
		})
	}
	return shown
}
