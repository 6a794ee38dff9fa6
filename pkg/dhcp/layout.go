package dhcp

import (
	"slices"

	"netagent/pkg/inspect"
)

// Layouts lists the networks that are served, in order of ID. It reads memory only.
func (a *Agent) Layouts() (layouts []inspect.Layout) {
	for _, n := range a.all() {
		served := n.served.Load()
		if served == nil {
			continue
		}
		layout := inspect.Layout{Kind: inspect.KindNetwork, ID: n.id}
		for _, iface := range served.interfaces {
			device := inspect.Device{Namespace: string(iface.namespace), Name: iface.device, Side: inspect.Inside, NetworkID: n.id}
			for _, subnet := range slices.Concat(served.network.Subnets, served.network.NonLocalSubnets) {
				device.Subnets = append(device.Subnets, subnet.CIDR)
			}
			layout.Devices = append(layout.Devices, device)
		}
		layouts = append(layouts, layout)
	}
	return layouts
}
