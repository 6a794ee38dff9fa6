package inspect

import (
	"net/netip"
	"slices"

	"netagent/pkg/neutron"
)

// Layout says where a router's or a network's packets pass on this host.
type Layout struct {
	Kind string     `json:"kind"`
	ID   neutron.ID `json:"id"`
	Label
	Devices     []Device     `json:"devices"`
	FloatingIPs []FloatingIP `json:"floating_ips,omitempty"`
}

// Side is what a device faces.
type Side string

// The sides.
const (
	// Inside faces guests.
	Inside Side = "inside"
	// Outside leads to an external network.
	Outside Side = "outside"
	// SharedOutside is the device of a fip- namespace, which other routers use too.
	SharedOutside Side = "shared-outside"
	// Peers faces an HA router's other hosts.
	Peers Side = "peers"
)

// Device is a device of a Layout.
type Device struct {
	Namespace string     `json:"namespace"`
	Name      string     `json:"name"`
	Side      Side       `json:"side"`
	NetworkID neutron.ID `json:"network_id,omitempty"`
	// Subnets are those of the guests behind it.
	Subnets []netip.Prefix `json:"subnets,omitempty"`
	// Gateways are the upstream routers that this host uses through it. An HA standby has none.
	Gateways []netip.Addr `json:"gateways,omitempty"`
	// PrimaryVIP is the address of an HA router's active host.
	PrimaryVIP netip.Addr `json:"primary_vip,omitzero"`
}

// Namespaces lists the resource's own.
func (l Layout) Namespaces() (namespaces []string) {
	for _, device := range l.Devices {
		if device.Side != SharedOutside && !slices.Contains(namespaces, device.Namespace) {
			namespaces = append(namespaces, device.Namespace)
		}
	}
	return namespaces
}
