package dhcp

import (
	"cmp"
	"net/netip"
	"slices"

	"netagent/pkg/dhcp/store"
	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
)

// Inventory lists the networks that the server, or saved state, has described.
func (a *Agent) Inventory() inspect.Inventory { return inventoryOf(a.store) }

// Inventory lists the networks that the server, or saved state, has described.
func (d *Distributed) Inventory() inspect.Inventory { return inventoryOf(d.store) }

func inventoryOf(s *store.Store) (inventory inspect.Inventory) {
	for _, network := range s.Networks() {
		inventory.Networks = append(inventory.Networks, described(s, network))
	}
	return inventory
}

func described(s *store.Store, network *neutron.Network) inspect.Network {
	return inspect.Network{Network: network, ListPorts: func() []*neutron.Port { return s.Ports(network.ID) }}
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
