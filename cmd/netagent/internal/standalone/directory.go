package standalone

import (
	"context"

	"netagent/pkg/neutron"
)

// NetworkNames implements neutron.DirectoryServer.
func (s *Server) NetworkNames(_ context.Context, ids []neutron.ID) (named []neutron.Network, _ error) {
	networks := s.current().networks
	for _, id := range ids {
		if network := networks[id]; network != nil {
			named = append(named, neutron.Network{ID: id, Name: network.Name, ProjectID: network.ProjectID})
		}
	}
	return named, nil
}

// SearchPorts implements neutron.DirectoryServer.
func (s *Server) SearchPorts(_ context.Context, search neutron.PortFilter) (found []neutron.Port, _ error) {
	networks := s.current().networks
	for _, id := range search.NetworkIDs {
		if networks[id] == nil {
			continue
		}
		for _, port := range networks[id].Ports {
			if search.Matches(&port) {
				found = append(found, port)
			}
		}
	}
	return found, nil
}
