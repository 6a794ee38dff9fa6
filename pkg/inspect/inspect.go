// Package inspect is what a role tells an operator about itself. The JSON names are those of `--json`.
package inspect

import (
	"context"
	"net/netip"
	"time"

	"netagent/pkg/neutron"
)

// Role is a running role. Its methods change nothing and work while the broker is down.
type Role interface {
	// Status is cheap: it reads memory only.
	Status() RoleStatus
	// Show reports false for a resource that the role does not have.
	Show(ctx context.Context, id neutron.ID) (Detail, bool)
	// Inventory reads memory only.
	Inventory() Inventory
	// Diff compares the host with what the server last said: of these resources, or with none of all.
	Diff(ctx context.Context, only ...neutron.ID) []Difference
}

// RoleStatus is the state of a role and of all that it serves.
type RoleStatus struct {
	Role       string `json:"role"`
	Sync       Sync   `json:"sync"`
	QueueDepth int    `json:"queue_depth"`
	// LagSeconds is how long the oldest queued change has waited.
	LagSeconds float64    `json:"lag_seconds"`
	Repairs    uint64     `json:"repairs"`
	Resources  []Resource `json:"resources"`
	Services   []Service  `json:"services,omitempty"`
	Outcomes   []Outcome  `json:"outcomes,omitempty"`
	Overloads  []Overload `json:"overloads,omitempty"`
	// Stuck names the resources whose worker has passed its deadline.
	Stuck []neutron.ID `json:"stuck,omitempty"`
	// Drain is set while the host is drained.
	Drain *Drain `json:"drain,omitempty"`
}

// Sync is the progress of the latest full sync.
type Sync struct {
	// Ready is true once a full sync has tried every resource.
	Ready    bool      `json:"ready"`
	Running  bool      `json:"running"`
	Done     int       `json:"done"`
	Total    int       `json:"total"`
	Finished time.Time `json:"finished,omitzero"`
	Error    string    `json:"error,omitempty"`
}

// State is how a resource fares.
type State string

// The states.
const (
	// Saved means served from saved state, and not yet confirmed by the server.
	Saved   State = "saved"
	Pending State = "pending"
	OK      State = "ok"
	Failing State = "failing"
)

// Resource is a router or a network.
type Resource struct {
	Kind string     `json:"kind"`
	ID   neutron.ID `json:"id"`
	Label
	State   State  `json:"state"`
	HAState string `json:"ha_state,omitempty"`
	// LastError stays after a recovery; State tells whether it still holds.
	LastError   string    `json:"last_error,omitempty"`
	LastErrorAt time.Time `json:"last_error_at,omitzero"`
	AppliedAt   time.Time `json:"applied_at,omitzero"`
}

// Service is what an extension does on one router, such as a firewall group or a VPN connection.
type Service struct {
	// Kind is the API's name for the resource.
	Kind     string     `json:"kind"`
	ID       neutron.ID `json:"id"`
	Name     string     `json:"name,omitempty"`
	RouterID neutron.ID `json:"router_id"`
	// Status is the API's word, as this host sees it.
	Status  string `json:"status"`
	Summary string `json:"summary"`
	// Fault says why the service does not do what its owner asked.
	Fault string `json:"fault,omitempty"`
}

// Outcome counts the requests to one service (such as dhcp4, dns, metadata or ra) that ended one way.
type Outcome struct {
	Service string `json:"service"`
	Result  string `json:"result"`
	Count   uint64 `json:"count"`
}

// Overload is a router or network whose guests have lately met one of a service's limits.
type Overload struct {
	Service string     `json:"service"`
	Kind    string     `json:"kind"`
	ID      neutron.ID `json:"id"`
	// Guest met the limits most. It is unset for sources that belong to no port.
	Guest netip.Addr `json:"guest,omitzero"`
	// Count is how often a limit was met since the overload began.
	Count  uint64    `json:"count"`
	LastAt time.Time `json:"last_at"`
}

// Detail is all that `show` prints of a resource.
type Detail struct {
	Resource
	Interfaces  []Interface  `json:"interfaces"`
	Gateway     *Gateway     `json:"gateway,omitempty"`
	Routes      []Route      `json:"routes,omitempty"`
	Subnets     []Subnet     `json:"subnets,omitempty"`
	Ports       []Target     `json:"ports,omitempty"`
	FloatingIPs []FloatingIP `json:"floating_ips,omitempty"`
	Services    []Service    `json:"services,omitempty"`
	Changes     []Event      `json:"recent_changes"`
}

// Interface is a device of a resource.
type Interface struct {
	Namespace string         `json:"namespace"`
	Name      string         `json:"name"`
	PortID    neutron.ID     `json:"port_id,omitempty"`
	MAC       neutron.MAC    `json:"mac_address,omitzero"`
	MTU       int            `json:"mtu"`
	Addresses []netip.Prefix `json:"addresses"`
}

// FloatingIP is a floating IP of a router.
type FloatingIP struct {
	ID           neutron.ID               `json:"id"`
	Address      netip.Addr               `json:"address"`
	FixedAddress netip.Addr               `json:"fixed_address,omitzero"`
	Status       neutron.FloatingIPStatus `json:"status"`
}

// Event is a change that was made to the host.
type Event struct {
	At     time.Time `json:"at"`
	Change string    `json:"change"`
	Repair bool      `json:"repair,omitempty"`
}

// Difference is one way in which the host is not what the server wants, or a reason why it could not be compared.
type Difference struct {
	Kind string     `json:"kind"`
	ID   neutron.ID `json:"id"`
	Label
	Namespace string `json:"namespace"`
	Change    string `json:"change"`
}

// GuestServices is the process that reads guests' packets.
type GuestServices struct {
	// PID is zero while none runs.
	PID int `json:"pid"`
	// Restarts counts how often the agent had to replace it.
	Restarts uint64 `json:"restarts"`
	// Error says why it does not start.
	Error string `json:"error,omitempty"`
}
