package neutron

import "context"

// The owners of a router's ports on the external network, and in a distributed router's SNAT namespace.
const (
	OwnerRouterGateway   = "network:router_gateway"
	OwnerCentralizedSNAT = "network:router_centralized_snat"
)

// PortBinding is a port with the host that it is bound to.
type PortBinding struct {
	ID, NetworkID         ID
	DeviceID, DeviceOwner string
	Subnets               []ID
	Host                  string
	// Bound is false if the binding is still to be made, or has failed.
	Bound bool
}

// BindingFilter selects the ports that have one of DeviceOwners, and match every other field that is set.
type BindingFilter struct {
	DeviceOwners []string
	Host         string
	DeviceIDs    []ID
	NetworkIDs   []ID
}

// BindingServer tells where ports are bound. Unlike the agents' own listings, asking it schedules and binds nothing.
type BindingServer interface {
	PortBindings(ctx context.Context, filter BindingFilter) ([]PortBinding, error)
}
