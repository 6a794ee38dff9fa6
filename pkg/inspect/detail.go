package inspect

import (
	"net/netip"

	"netagent/pkg/neutron"
)

// Gateway is a router's way out.
type Gateway struct {
	NetworkID neutron.ID   `json:"network_id"`
	Addresses []netip.Addr `json:"addresses"`
	// SNAT is the address that guests without a floating IP leave from. It is unset if SNAT is off.
	SNAT     netip.Addr   `json:"snat_address,omitzero"`
	NextHops []netip.Addr `json:"next_hops"`
	// Host has the gateway port of a distributed router.
	Host string `json:"host,omitempty"`
}

// Route is a static route in one of a resource's namespaces.
type Route struct {
	Namespace   string       `json:"namespace"`
	Destination netip.Prefix `json:"destination"`
	NextHops    []netip.Addr `json:"next_hops"`
	Device      string       `json:"device,omitempty"`
	// Table is zero for the main table.
	Table uint32 `json:"table,omitempty"`
}

// Subnet is one of a network's, or one that a router is on.
type Subnet struct {
	ID          neutron.ID   `json:"id"`
	NetworkID   neutron.ID   `json:"network_id"`
	NetworkName string       `json:"network_name,omitempty"`
	CIDR        netip.Prefix `json:"cidr"`
	GatewayIP   netip.Addr   `json:"gateway_ip,omitzero"`
	// EnableDHCP is nil for a router's subnet, as a router is not told.
	EnableDHCP     *bool           `json:"enable_dhcp,omitempty"`
	DNSNameservers []netip.Addr    `json:"dns_nameservers,omitempty"`
	HostRoutes     []neutron.Route `json:"host_routes,omitempty"`
}

// SubnetOf describes a subnet, less whether it has DHCP.
func SubnetOf(network neutron.ID, subnet neutron.Subnet) Subnet {
	return Subnet{
		ID: subnet.ID, NetworkID: network, CIDR: subnet.CIDR, GatewayIP: subnet.GatewayIP,
		DNSNameservers: subnet.DNSNameservers, HostRoutes: subnet.HostRoutes,
	}
}
