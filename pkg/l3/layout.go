package l3

import (
	"net/netip"

	"netagent/pkg/inspect"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// Layouts lists the routers that have a plan, in order of ID. It reads memory only.
func (a *Agent) Layouts() (layouts []inspect.Layout) {
	for _, r := range a.routers.sorted() {
		if planned := r.planned.Load(); planned != nil {
			layouts = append(layouts, layoutOf(r.id, planned))
		}
	}
	return layouts
}

func layoutOf(id neutron.ID, planned *plan.Router) inspect.Layout {
	layout := inspect.Layout{Kind: "router", ID: id}
	for _, ns := range planned.Namespaces() {
		for _, link := range ns.Links {
			layout.Devices = append(layout.Devices, deviceOf(planned, ns.Namespace, link))
		}
	}
	if share := planned.FIPShare; share != nil {
		link := plan.AgentGatewayLink(share.Port)
		layout.Devices = append(layout.Devices, inspect.Device{
			Namespace: string(plan.FIPNamespace(share.Port.NetworkID)), Name: link.Name, Side: inspect.SharedOutside,
			NetworkID: share.Port.NetworkID, Gateways: gatewaysOn(planned, link),
		})
	}
	for _, floating := range planned.FloatingIPs {
		layout.FloatingIPs = append(layout.FloatingIPs, inspect.FloatingIP{ID: floating.ID, Address: floating.Address, FixedAddress: floating.FixedAddress})
	}
	return layout
}

func deviceOf(planned *plan.Router, ns spec.Namespace, link spec.Link) inspect.Device {
	device := inspect.Device{Namespace: string(ns), Name: link.Name, Side: inspect.Inside}
	if link.Port != nil {
		device.NetworkID = neutron.ID(link.Port.NetworkID)
	}
	switch {
	case link.Name == planned.GatewayDevice || link.Name == planned.RFPDevice:
		device.Side = inspect.Outside
		device.Gateways = gatewaysOn(planned, link)
	case planned.VRRP != nil && link.Name == planned.VRRP.Device:
		device.Side = inspect.Peers
		device.PrimaryVIP = planned.VRRP.PrimaryVIP.Addr()
	default:
		for _, address := range link.Addresses {
			device.Subnets = append(device.Subnets, address.Masked())
		}
	}
	return device
}

func gatewaysOn(planned *plan.Router, link spec.Link) (gateways []netip.Addr) {
	for _, route := range planned.Egress.DefaultRoutes {
		if route.Device == link.Name && len(link.Addresses) > 0 {
			gateways = append(gateways, route.Via...)
		}
	}
	return gateways
}
