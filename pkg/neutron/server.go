package neutron

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
)

// Errors that callers branch on.
var (
	// ErrTimeout means that no answer came in time. The call may still have run.
	ErrTimeout = errors.New("the server did not answer in time")
	// ErrUnsupported means that the server's release lacks the call.
	ErrUnsupported = errors.New("the server lacks this call")
	// ErrNotFound means that what the call names is gone, or is not scheduled to this host.
	ErrNotFound = errors.New("not found")
	// ErrNotScheduled is how the server refuses to update a DHCP port for a host that the network is not scheduled to.
	// It is an ErrNotFound.
	ErrNotScheduled = fmt.Errorf("%w: the network is not scheduled to this host", ErrNotFound)
	// ErrRefused means that the server ran the call and it raised an error.
	ErrRefused = errors.New("the server answered with an error")
)

// Batch is an answer that holds many routers or networks. One that fails validation is named in Invalid, and must
// be left as it is on the host: it is neither changed nor deleted.
type Batch[T any] struct {
	Items   []T
	Invalid map[ID]error
}

// L3Server is what the L3 agent of one host asks of Neutron. Each extension declares its own calls.
type L3Server interface {
	// RouterIDs lists the routers scheduled to this host.
	RouterIDs(ctx context.Context) ([]ID, error)
	// Routers leaves out those that are deleted, down or not scheduled here, and may add related ones.
	Routers(ctx context.Context, ids []ID) (Batch[Router], error)
	// SetFloatingIPStatuses reports on all of a router's floating IPs.
	SetFloatingIPStatuses(ctx context.Context, router ID, statuses map[ID]FloatingIPStatus) error

	// SetHAStates reports this host's role in each of the routers.
	SetHAStates(ctx context.Context, states map[ID]HAState) error
	// ResetHAPorts sets this host's HA ports DOWN, so that the L2 agent reports them ACTIVE once they are wired.
	ResetHAPorts(ctx context.Context) error

	// SubnetPorts lists a subnet's bound ports.
	SubnetPorts(ctx context.Context, subnet ID) ([]Port, error)
	// AgentGatewayPort finds or creates this host's port on an external network. It may return nil.
	AgentGatewayPort(ctx context.Context, network ID) (*RouterPort, error)

	// SetDelegatedPrefixes gives subnets their delegated prefixes; ::/64 takes one back.
	SetDelegatedPrefixes(ctx context.Context, prefixes map[ID]netip.Prefix) error
}

// DHCPServer is what the DHCP agent of one host asks of Neutron.
type DHCPServer interface {
	// ActiveNetworks returns the networks that are up and scheduled to this host, with all their subnets.
	ActiveNetworks(ctx context.Context) (Batch[Network], error)
	// Network returns a network with all its subnets, scheduled here or not, or ErrNotFound.
	Network(ctx context.Context, id ID) (Network, error)
	// CreateDHCPPort returns the new port, or ErrNotFound if its network or a subnet is gone.
	CreateDHCPPort(ctx context.Context, port DHCPPortRequest) (Port, error)
	// UpdateDHCPPort returns the changed port, or ErrNotFound if it, its network or a subnet is gone.
	UpdateDHCPPort(ctx context.Context, id ID, port DHCPPortRequest) (Port, error)
	// ReleaseDHCPPort deletes the network's ports that have this device id.
	ReleaseDHCPPort(ctx context.Context, network ID, deviceID string) error
	// DeclarePortsReady lifts the ports' provisioning blocks.
	DeclarePortsReady(ctx context.Context, ports []ID) error
}

// DHCPPortRequest describes the DHCP port to create, or the fields to change. Empty fields are not sent.
type DHCPPortRequest struct {
	NetworkID ID
	ProjectID string
	DeviceID  string
	// FixedIPs without an address ask for any address of their subnet.
	FixedIPs []FixedIP
}

// MetadataServer is what the metadata agent asks of Neutron.
type MetadataServer interface {
	// Ports lists the ports that match, and fails if any of them is invalid. The filter needs NetworkIDs or DeviceID.
	Ports(ctx context.Context, filter PortFilter) ([]Port, error)
}
