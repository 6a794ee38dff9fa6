package standalone

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"netagent/pkg/neutron"
)

// RouterIDs implements neutron.L3Server.
func (s *Server) RouterIDs(context.Context) ([]neutron.ID, error) {
	return slices.Sorted(maps.Keys(s.current().routers)), nil
}

// Routers implements neutron.L3Server.
func (s *Server) Routers(_ context.Context, ids []neutron.ID) (batch neutron.Batch[neutron.Router], _ error) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	for _, id := range ids {
		if s.topology.routers[id] == nil {
			continue
		}
		router := *s.topology.routers[id]
		router.Interfaces = slices.Clone(router.Interfaces)
		router.Routes = slices.Clone(router.Routes)
		router.FloatingIPs = slices.Clone(router.FloatingIPs)
		router.PortForwardingIPs = slices.Clone(router.PortForwardingIPs)
		if router.GatewayPort != nil {
			router.GatewayPort = new(*router.GatewayPort)
		}
		for _, addresses := range [][]neutron.FloatingIP{router.FloatingIPs, router.PortForwardingIPs} {
			for i, floating := range addresses {
				addresses[i].Status = cmp.Or(s.statuses[id][floating.ID], floating.Status)
			}
		}
		batch.Items = append(batch.Items, router)
	}
	return batch, nil
}

// SetFloatingIPStatuses implements neutron.L3Server.
func (s *Server) SetFloatingIPStatuses(_ context.Context, id neutron.ID, reported map[neutron.ID]neutron.FloatingIPStatus) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if router := s.topology.routers[id]; router != nil {
		statuses := map[neutron.ID]neutron.FloatingIPStatus{}
		for _, floating := range slices.Concat(router.FloatingIPs, router.PortForwardingIPs) {
			statuses[floating.ID] = cmp.Or(reported[floating.ID], s.statuses[id][floating.ID])
		}
		s.statuses[id] = statuses
	}
	return nil
}

// ActiveNetworks implements neutron.DHCPServer.
func (s *Server) ActiveNetworks(context.Context) (batch neutron.Batch[neutron.Network], _ error) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	for _, id := range slices.Sorted(maps.Keys(s.topology.networks)) {
		if network := s.topology.networks[id]; network.AdminStateUp {
			batch.Items = append(batch.Items, s.withClaim(network))
		}
	}
	return batch, nil
}

// Network implements neutron.DHCPServer.
func (s *Server) Network(_ context.Context, id neutron.ID) (neutron.Network, error) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	if s.topology.networks[id] == nil {
		return neutron.Network{}, fmt.Errorf("network %s: %w", id, neutron.ErrNotFound)
	}
	return s.withClaim(s.topology.networks[id]), nil
}

func isDHCPPort(port neutron.Port) bool { return port.DeviceOwner == neutron.OwnerDHCP }

func (s *Server) withClaim(network *neutron.Network) neutron.Network {
	copied := *network
	copied.Subnets = slices.Clone(network.Subnets)
	copied.Ports = slices.Clone(network.Ports)
	if at := slices.IndexFunc(copied.Ports, isDHCPPort); at >= 0 {
		copied.Ports[at].DeviceID = cmp.Or(s.claims[network.ID], neutron.ReservedDHCPPort)
	}
	return copied
}

// CreateDHCPPort hands out the port that each network with DHCP has. The file decides its addresses.
func (s *Server) CreateDHCPPort(ctx context.Context, request neutron.DHCPPortRequest) (neutron.Port, error) {
	return s.UpdateDHCPPort(ctx, "", request)
}

// UpdateDHCPPort changes the port's device_id. The file decides its addresses.
func (s *Server) UpdateDHCPPort(_ context.Context, id neutron.ID, request neutron.DHCPPortRequest) (neutron.Port, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if network := s.topology.networks[request.NetworkID]; network != nil {
		if at := slices.IndexFunc(network.Ports, isDHCPPort); at >= 0 && (id == "" || id == network.Ports[at].ID) {
			port := network.Ports[at]
			port.DeviceID = cmp.Or(request.DeviceID, s.claims[network.ID], neutron.ReservedDHCPPort)
			s.claims[network.ID] = port.DeviceID
			return port, nil
		}
	}
	return neutron.Port{}, fmt.Errorf("the DHCP port of network %s: %w", request.NetworkID, neutron.ErrNotFound)
}

// ReleaseDHCPPort makes the port a reserved one again, so that its addresses stay.
func (s *Server) ReleaseDHCPPort(_ context.Context, network neutron.ID, deviceID string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.claims[network] == deviceID {
		delete(s.claims, network)
	}
	return nil
}

// DeclarePortsReady has nothing to do: no port waits for it.
func (*Server) DeclarePortsReady(context.Context, []neutron.ID) error { return nil }

// Ports implements neutron.MetadataServer.
func (s *Server) Ports(_ context.Context, filter neutron.PortFilter) (found []neutron.Port, _ error) {
	for id, network := range s.current().networks {
		if len(filter.NetworkIDs) > 0 && !slices.Contains(filter.NetworkIDs, id) {
			continue
		}
		for _, port := range network.Ports {
			if filter.Matches(&port) {
				found = append(found, port)
			}
		}
	}
	return found, nil
}

// A file has no HA or distributed router, and no delegated prefix.

// SubnetPorts implements neutron.L3Server.
func (*Server) SubnetPorts(context.Context, neutron.ID) ([]neutron.Port, error) {
	return nil, neutron.ErrUnsupported
}

// SetHAStates implements neutron.L3Server.
func (*Server) SetHAStates(context.Context, map[neutron.ID]neutron.HAState) error {
	return neutron.ErrUnsupported
}

// ResetHAPorts implements neutron.L3Server.
func (*Server) ResetHAPorts(context.Context) error { return nil }

// AgentGatewayPort implements neutron.L3Server.
func (*Server) AgentGatewayPort(context.Context, neutron.ID) (*neutron.RouterPort, error) {
	return nil, nil
}

// SetDelegatedPrefixes implements neutron.L3Server.
func (*Server) SetDelegatedPrefixes(context.Context, map[neutron.ID]netip.Prefix) error {
	return neutron.ErrUnsupported
}
