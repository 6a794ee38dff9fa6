package neutron

import (
	"context"
	"net/netip"
	"slices"
)

// DirectoryServer answers what operators' commands ask. Serving depends on none of it.
type DirectoryServer interface {
	// NetworkNames returns networks with only their ID, name and project, and leaves out those that are gone.
	NetworkNames(ctx context.Context, ids []ID) ([]Network, error)
	// SearchPorts leaves out a port that is invalid, and finds none without NetworkIDs.
	SearchPorts(ctx context.Context, search PortFilter) ([]Port, error)
}

// PortFilter selects the ports that match every field that is set.
type PortFilter struct {
	NetworkIDs   []ID
	ID           ID
	Name         string
	DeviceID     string
	DeviceOwners []string
	Address      netip.Addr
	MAC          MAC
}

// Matches is the server's judgement of a port.
func (s PortFilter) Matches(port *Port) bool {
	return (len(s.NetworkIDs) == 0 || slices.Contains(s.NetworkIDs, port.NetworkID)) &&
		(s.ID == "" || s.ID == port.ID) &&
		(s.Name == "" || s.Name == port.Name) &&
		(s.DeviceID == "" || s.DeviceID == port.DeviceID) &&
		(len(s.DeviceOwners) == 0 || slices.Contains(s.DeviceOwners, port.DeviceOwner)) &&
		(s.MAC == MAC{} || s.MAC == port.MAC) &&
		(!s.Address.IsValid() || port.HasAddress(s.Address))
}

// HasAddress reports whether an address is one of the port's fixed IPs.
func (p *Port) HasAddress(address netip.Addr) bool {
	return slices.ContainsFunc(p.FixedIPs, func(fixed FixedIP) bool { return fixed.Address == address })
}

// Ports lists the router's ports on tenants' networks and on the external one.
func (r *Router) Ports() []RouterPort {
	ports := slices.Concat(r.Interfaces, r.SNATInterfaces)
	if r.GatewayPort != nil {
		ports = append(ports, *r.GatewayPort)
	}
	return ports
}
