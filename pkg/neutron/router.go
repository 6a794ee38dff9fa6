package neutron

import (
	"net/netip"
	"slices"
)

// Router is a router with all that sync_routers attaches to it.
type Router struct {
	ID          ID
	Name        string
	ProjectID   string
	Distributed bool
	HA          bool
	// VRID is the VRRP router id of an HA router.
	VRID int
	// HAState is what the server believes of this host.
	HAState        HAState
	EnableSNAT     bool
	EnableNDPProxy bool
	Routes         []Route

	GatewayPort *RouterPort
	// GatewayPortHost is the host that does the SNAT of a distributed router.
	GatewayPortHost    string
	GatewayQoSPolicyID ID
	Interfaces         []RouterPort
	HAInterface        *RouterPort
	// SNATInterfaces are a distributed router's ports on the SNAT host.
	SNATInterfaces []RouterPort
	// AgentGatewayPorts are this host's own ports on external networks, for distributed floating IPs.
	AgentGatewayPorts []RouterPort

	FloatingIPs []FloatingIP
	// PortForwardingIPs are the floating IPs that port forwardings use. They are not among FloatingIPs.
	PortForwardingIPs []FloatingIP
	// Objects come with a router of a topology file. neutron-server must be asked for them.
	Objects []RouterObject `json:"-"`
	// PortForwardings are by floating IP. One is missing if the server has not listed its forwardings.
	PortForwardings map[ID]ListedForwardings
}

// ListedForwardings are a floating IP's port forwardings, as they come with its router.
type ListedForwardings struct {
	Described []PortForwarding
	// Others must be asked for. The server leaves out the ports of a range.
	Others []ID
}

// HAState is the role of one host in an HA router.
type HAState string

// The HA states.
const (
	HAActive  HAState = "active"
	HAStandby HAState = "standby"
	HAUnknown HAState = "unknown"
)

// RouterPort is a port of a router, with what the router must know of its network.
type RouterPort struct {
	Port
	AdminStateUp bool     `json:"admin_state_up"`
	MTU          int      `json:"mtu"`
	Subnets      []Subnet `json:"subnets"`
	// ExtraSubnets are the network's subnets in which the port has no address.
	ExtraSubnets  []Subnet      `json:"extra_subnets"`
	AddressScopes AddressScopes `json:"address_scopes"`
}

// AddressScopes are a network's address scopes. An empty ID means no scope.
type AddressScopes struct {
	IPv4 ID `json:"4"`
	IPv6 ID `json:"6"`
}

// FloatingIPsThat lists some of the floating IPs. The list may be the router's own, and must not be changed.
func (r *Router) FloatingIPsThat(fit func(*FloatingIP) bool) (fitting []FloatingIP) {
	first := 0
	for first < len(r.FloatingIPs) && fit(&r.FloatingIPs[first]) {
		first++
	}
	if first > 0 {
		fitting = slices.Clip(r.FloatingIPs[:first])
	}
	for i := first + 1; i < len(r.FloatingIPs); i++ {
		if fit(&r.FloatingIPs[i]) {
			fitting = append(fitting, r.FloatingIPs[i])
		}
	}
	return fitting
}

// FloatingIP is an external address that stands for a fixed one. FixedAddress may be missing.
type FloatingIP struct {
	ID           ID               `json:"id"`
	Address      netip.Addr       `json:"floating_ip_address"`
	FixedAddress netip.Addr       `json:"fixed_ip_address"`
	FixedScope   ID               `json:"fixed_ip_address_scope"`
	PortID       ID               `json:"port_id"`
	Status       FloatingIPStatus `json:"status"`
	QoSPolicyID  ID               `json:"qos_policy_id"`
	// Host runs the machine behind a distributed router's floating IP; DestHost is where it migrates to.
	Host     string `json:"host"`
	DestHost string `json:"dest_host"`
	// SNATBound puts a distributed router's floating IP on the SNAT host.
	SNATBound bool `json:"dvr_snat_bound"`
}

// FloatingIPStatus is what an agent reports of a floating IP.
type FloatingIPStatus string

// The statuses of a floating IP.
const (
	FloatingIPActive FloatingIPStatus = "ACTIVE"
	FloatingIPDown   FloatingIPStatus = "DOWN"
	FloatingIPError  FloatingIPStatus = "ERROR"
)

// RouterObject is what an L3 extension adds to a router: a [PortForwarding], [ConntrackHelper], [NDPProxy] or
// [QoSPolicy]. Such values can be compared.
type RouterObject interface{ ObjectID() ID }

// ObjectID implements RouterObject.
func (f PortForwarding) ObjectID() ID { return f.ID }

// ObjectID implements RouterObject.
func (h ConntrackHelper) ObjectID() ID { return h.ID }

// ObjectID implements RouterObject.
func (p NDPProxy) ObjectID() ID { return p.ID }

// ObjectID implements RouterObject.
func (p QoSPolicy) ObjectID() ID { return p.ID }

// PortRange is a range of transport ports, both ends included.
type PortRange struct{ First, Last uint16 }

// PortForwarding maps ports of a floating IP to a fixed address.
type PortForwarding struct {
	ID              ID
	FloatingIPID    ID
	FloatingAddress netip.Addr
	// Protocol is an IP protocol number.
	Protocol        uint8
	ExternalPorts   PortRange
	InternalAddress netip.Addr
	InternalPorts   PortRange
}

// ConntrackHelper attaches a kernel helper, such as tftp, to a router's flows to one port.
type ConntrackHelper struct {
	ID       ID
	RouterID ID
	// Protocol is an IP protocol number.
	Protocol uint8
	Port     uint16
	Helper   string
}

// NDPProxy publishes an internal IPv6 address on a router's external network.
type NDPProxy struct {
	ID       ID
	RouterID ID
	PortID   ID
	Address  netip.Addr
}

// QoSPolicy holds a policy's bandwidth limits, with directions as a machine sees them.
type QoSPolicy struct {
	ID      ID
	Ingress BandwidthLimit
	Egress  BandwidthLimit
}

// BandwidthLimit is in kilobits. A zero rate means no limit, and a zero burst the default.
type BandwidthLimit struct {
	MaxKbps      uint64
	MaxBurstKbit uint64
}
