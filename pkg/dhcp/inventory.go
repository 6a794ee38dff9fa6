package dhcp

import (
	"cmp"
	"net/netip"
	"slices"

	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
)

// Inventory lists the networks that the server, or saved state, has described.
func (a *Agent) Inventory() (inventory inspect.Inventory) {
	for _, network := range a.store.Networks() {
		inventory.Networks = append(inventory.Networks, a.described(network))
	}
	return inventory
}

func (a *Agent) described(network *neutron.Network) inspect.Network {
	return inspect.Network{Network: network, ListPorts: func() []*neutron.Port { return a.store.Ports(network.ID) }}
}

// Inventory lists the networks that the server, or saved state, has described.
func (d *Distributed) Inventory() (inventory inspect.Inventory) {
	for _, n := range d.snapshot() {
		if n.data != nil {
			inventory.Networks = append(inventory.Networks, n.described())
		}
	}
	return inventory
}

func (n distributedNetwork) described() inspect.Network {
	return inspect.Network{Network: n.data, ListPorts: func() (ports []*neutron.Port) {
		for i := range n.data.Ports {
			ports = append(ports, &n.data.Ports[i])
		}
		return ports
	}}
}

// showLayout adds a network's subnets, and its ports in the order of their addresses.
func showLayout(detail *inspect.Detail, network inspect.Network) {
	for _, subnet := range slices.Concat(network.Subnets, network.NonLocalSubnets) {
		shown := inspect.SubnetOf(network.ID, subnet)
		shown.EnableDHCP = new(subnet.EnableDHCP)
		detail.Subnets = append(detail.Subnets, shown)
	}
	for _, port := range network.ListPorts() {
		detail.Ports = append(detail.Ports, inspect.TargetOf(port))
	}
	slices.SortFunc(detail.Ports, func(a, b inspect.Target) int {
		return cmp.Or(slices.CompareFunc(a.Addresses, b.Addresses, netip.Addr.Compare), cmp.Compare(a.ID, b.ID))
	})
}
