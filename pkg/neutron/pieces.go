package neutron

import "context"

// PiecewiseDHCPServer is a DHCPServer that can also tell in small answers what ActiveNetworks and Network tell in one.
// It is for answers that the broker refuses for their size, since it takes many more calls.
type PiecewiseDHCPServer interface {
	// AgentEnabled reports whether the server knows this host's DHCP agent, and has it administratively up.
	AgentEnabled(ctx context.Context) (bool, error)
	// ScheduledNetworks lists the networks that are up and scheduled to this host. It schedules none.
	ScheduledNetworks(ctx context.Context) ([]ID, error)
	// NetworkInPieces is Network, less the guests' ports that have no address.
	NetworkInPieces(ctx context.Context, id ID) (Network, error)
}

// ReservedDHCPPort is the device_id of a DHCP port that no agent has, and that any agent of its network may take.
const ReservedDHCPPort = "reserved_dhcp_port"

// AutoAddressed reports whether the subnet's addresses follow from the MAC, so that none can be asked for.
func (s Subnet) AutoAddressed() bool {
	formed := func(mode IPv6Mode) bool { return mode == SLAAC || mode == DHCPv6Stateless }
	return formed(s.IPv6AddressMode) || formed(s.IPv6RAMode)
}
