package top

import (
	"cmp"
	"math"
	"net/netip"
	"slices"
	"time"

	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
)

// Result is what happened between two readings.
type Result struct {
	At       time.Time `json:"at"`
	Seconds  float64   `json:"seconds"`
	Routers  []Router  `json:"routers"`
	Networks []Network `json:"networks"`
	// Guests are those that have done anything.
	Guests []Guest `json:"guests"`
	// Notes say what could not be counted.
	Notes []string `json:"notes"`
}

// Requests are those that arrived, answered or not.
type Requests struct {
	DHCP     float64 `json:"dhcp_per_second"`
	DNS      float64 `json:"dns_per_second"`
	Metadata float64 `json:"metadata_per_second"`
}

// Load is what routers and guests are compared by. In leads towards the guest.
type Load struct {
	InBits  float64 `json:"in_bits_per_second"`
	OutBits float64 `json:"out_bits_per_second"`
	Packets float64 `json:"packets_per_second"`
	// Connections is nil if they were not counted.
	Connections *int    `json:"connections,omitempty"`
	Drops       float64 `json:"drops_per_second"`
	Requests
}

// Router has the bits that pass its external devices, the packets that enter by any, and its networks' requests.
type Router struct {
	ID neutron.ID `json:"id"`
	inspect.Label
	Load
	DropsBy DropsBy `json:"drops_by"`
}

// DropsBy splits a router's drops by their cause.
type DropsBy struct {
	Firewall  float64 `json:"firewall"`
	RateLimit float64 `json:"rate_limit"`
	Conntrack float64 `json:"conntrack"`
	Device    float64 `json:"device"`
}

// Network is one whose DHCP runs here.
type Network struct {
	ID neutron.ID `json:"id"`
	inspect.Label
	Requests
}

// Guest is a port or, where this host knows none, an address or a MAC.
type Guest struct {
	PortID neutron.ID `json:"port_id,omitempty"`
	inspect.Label
	InstanceID string      `json:"device_id,omitempty"`
	Owner      string      `json:"device_owner,omitempty"`
	Address    netip.Addr  `json:"address,omitzero"`
	MAC        neutron.MAC `json:"mac_address,omitzero"`
	NetworkID  neutron.ID  `json:"network_id"`
	RouterID   neutron.ID  `json:"router_id,omitempty"`
	Load
}

// Order is a figure to sort by.
type Order string

// Orders lists them, the usual one first.
var Orders = []Order{"bandwidth", "packets", "connections", "drops", "dhcp", "dns", "metadata"}

func (l Load) figure(by Order) float64 {
	switch by {
	case "packets":
		return l.Packets
	case "connections":
		return float64(*cmp.Or(l.Connections, new(0)))
	case "drops":
		return l.Drops
	case "dhcp":
		return l.DHCP
	case "dns":
		return l.DNS
	case "metadata":
		return l.Metadata
	}
	return l.InBits + l.OutBits
}

// Idle reports whether every figure is zero.
func (l Load) Idle() bool { return heavierFirst(l, Load{}, Orders[0]) == 0 }

func heavierFirst(a, b Load, by Order) int {
	order := cmp.Compare(b.figure(by), a.figure(by))
	for _, next := range Orders {
		if order != 0 {
			break
		}
		order = cmp.Compare(b.figure(next), a.figure(next))
	}
	return order
}

// Sort puts the busiest first. The other figures break ties.
func (r *Result) Sort(by Order) {
	slices.SortStableFunc(r.Routers, func(a, b Router) int { return heavierFirst(a.Load, b.Load, by) })
	slices.SortStableFunc(r.Networks, func(a, b Network) int {
		return heavierFirst(Load{Requests: a.Requests}, Load{Requests: b.Requests}, by)
	})
	slices.SortFunc(r.Guests, func(a, b Guest) int {
		return cmp.Or(heavierFirst(a.Load, b.Load, by), cmp.Compare(a.NetworkID, b.NetworkID), a.Address.Compare(b.Address), slices.Compare(a.MAC[:], b.MAC[:]))
	})
}

// rate is zero for a counter that has begun anew, as when a rule was replaced.
func rate(before, after uint64, over time.Duration) float64 {
	if after <= before {
		return 0
	}
	return math.Round(float64(after-before)/over.Seconds()*100) / 100
}
