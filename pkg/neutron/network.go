package neutron

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"
	"strings"
)

// Network is a network as the DHCP agent is told of it.
type Network struct {
	ID ID `json:"id"`
	// Name is empty in what a DHCP agent is told. See [DirectoryServer].
	Name         string   `json:"name,omitempty"`
	ProjectID    string   `json:"project_id"`
	AdminStateUp bool     `json:"admin_state_up"`
	MTU          int      `json:"mtu"`
	Subnets      []Subnet `json:"subnets"`
	// NonLocalSubnets lie on segments that this host cannot reach; their guests come through a relay.
	NonLocalSubnets []Subnet  `json:"non_local_subnets,omitempty"`
	Ports           []Port    `json:"ports"`
	Segments        []Segment `json:"segments,omitempty"`
}

// Segment is one layer 2 domain of a routed network.
type Segment struct {
	ID             ID       `json:"id"`
	SegmentationID int      `json:"segmentation_id"`
	Hosts          []string `json:"hosts,omitempty"`
}

// IPv6Mode is a subnet's ipv6_ra_mode or ipv6_address_mode. It is empty when unset.
type IPv6Mode string

// The IPv6 modes.
const (
	SLAAC           IPv6Mode = "slaac"
	DHCPv6Stateless IPv6Mode = "dhcpv6-stateless"
	DHCPv6Stateful  IPv6Mode = "dhcpv6-stateful"
)

// Subnet is a subnet. Those that come with a router's port lack EnableDHCP, HostRoutes and IPv6AddressMode.
type Subnet struct {
	ID              ID           `json:"id"`
	CIDR            netip.Prefix `json:"cidr"`
	EnableDHCP      bool         `json:"enable_dhcp"`
	GatewayIP       netip.Addr   `json:"gateway_ip,omitzero"`
	DNSNameservers  []netip.Addr `json:"dns_nameservers,omitempty"`
	HostRoutes      []Route      `json:"host_routes,omitempty"`
	IPv6RAMode      IPv6Mode     `json:"ipv6_ra_mode,omitempty"`
	IPv6AddressMode IPv6Mode     `json:"ipv6_address_mode,omitempty"`
	// SubnetPoolID is a UUID, or "prefix_delegation".
	SubnetPoolID string `json:"subnetpool_id,omitempty"`
	SegmentID    ID     `json:"segment_id,omitempty"`
	// DynamicPool is set by a topology file that makes a port for each machine that asks for an address.
	DynamicPool bool `json:"dynamic_pool,omitempty"`
}

// Delegated reports whether the subnet takes its prefix from DHCPv6 prefix delegation.
func (s Subnet) Delegated() bool { return s.SubnetPoolID == "prefix_delegation" }

// Route is a subnet's host route or a router's extra route.
type Route struct {
	Destination netip.Prefix `json:"destination"`
	NextHop     netip.Addr   `json:"nexthop"`
}

// Port is a port of a network.
type Port struct {
	ID                  ID              `json:"id"`
	Name                string          `json:"name,omitempty"`
	NetworkID           ID              `json:"network_id"`
	ProjectID           string          `json:"project_id,omitempty"`
	MAC                 MAC             `json:"mac_address"`
	FixedIPs            []FixedIP       `json:"fixed_ips"`
	DeviceID            string          `json:"device_id,omitempty"`
	DeviceOwner         string          `json:"device_owner,omitempty"`
	Status              string          `json:"status,omitempty"`
	RevisionNumber      int             `json:"revision_number,omitempty"`
	BindingHost         string          `json:"binding:host_id,omitempty"`
	ExtraDHCPOptions    []DHCPOption    `json:"extra_dhcp_opts,omitempty"`
	DNSAssignments      []DNSAssignment `json:"dns_assignment,omitempty"`
	AllowedAddressPairs []AddressPair   `json:"allowed_address_pairs,omitempty"`
}

// PortActive is the status of a port that is wired, and that the server no longer holds back.
const PortActive = "ACTIVE"

// The device owners that agents tell apart.
const (
	OwnerDHCP                  = "network:dhcp"
	OwnerFloatingIP            = "network:floatingip"
	OwnerRouterInterface       = "network:router_interface"
	OwnerHAReplicatedInterface = "network:ha_router_replicated_interface"
	OwnerDistributedInterface  = "network:router_interface_distributed"
	OwnerRouterHAInterface     = "network:router_ha_interface"
	OwnerDistributed           = "network:distributed"
)

// RouterInterfaceOwners own the ports that join a router of any kind to a subnet.
var RouterInterfaceOwners = []string{OwnerRouterInterface, OwnerHAReplicatedInterface, OwnerDistributedInterface}

// IsRouterInterface reports whether the port has one of RouterInterfaceOwners.
func (p *Port) IsRouterInterface() bool { return slices.Contains(RouterInterfaceOwners, p.DeviceOwner) }

// FixedIP is an address of a port. Only routers' ports carry PrefixLen.
type FixedIP struct {
	SubnetID  ID         `json:"subnet_id"`
	Address   netip.Addr `json:"ip_address,omitzero"`
	PrefixLen int        `json:"prefixlen,omitempty"`
}

// DHCPOption is one of a port's extra_dhcp_opts. Name and Value are a tenant's text, in dnsmasq's syntax.
type DHCPOption struct {
	Name      string `json:"opt_name"`
	Value     string `json:"opt_value"`
	IPVersion int    `json:"ip_version"`
}

// DNSAssignment names one address of a port.
type DNSAssignment struct {
	Address  netip.Addr `json:"ip_address"`
	Hostname string     `json:"hostname"`
	FQDN     string     `json:"fqdn"`
}

// AddressPair is one of a port's allowed_address_pairs. A bare address decodes as a single-address prefix.
type AddressPair struct {
	Prefix netip.Prefix `json:"ip_address"`
	MAC    MAC          `json:"mac_address"`
}

// UnmarshalJSON implements json.Unmarshaler.
func (p *AddressPair) UnmarshalJSON(text []byte) error {
	var wire struct {
		Address string `json:"ip_address"`
		MAC     MAC    `json:"mac_address"`
	}
	if err := json.Unmarshal(text, &wire); err != nil {
		return err
	}
	*p = AddressPair{MAC: wire.MAC}
	if wire.Address == "" || strings.Contains(wire.Address, "/") {
		return p.Prefix.UnmarshalText([]byte(wire.Address))
	}
	address, err := netip.ParseAddr(wire.Address)
	if address.Zone() != "" {
		return fmt.Errorf("the address %s has a zone", address.WithZone(""))
	}
	p.Prefix = netip.PrefixFrom(address, address.BitLen())
	return err
}
