package rpc

import (
	"context"
	"log/slog"
	"net/netip"

	"netagent/pkg/neutron"
)

// NewDirectoryServer returns the server as operators' commands see it.
func NewDirectoryServer(client Transport, log *slog.Logger) neutron.DirectoryServer {
	return directoryClient{newCaller(client, "", log)}
}

type directoryClient struct{ caller }

// NetworkNames is a call of its own, as no answer that an agent needs has a network's name.
func (c directoryClient) NetworkNames(ctx context.Context, ids []neutron.ID) (networks []neutron.Network, _ error) {
	const method = "get_networks"
	if len(ids) == 0 {
		return nil, nil
	}
	result, err := c.call(ctx, pluginTopic, method, "1.7", arguments{
		"filters": arguments{"id": ids}, "fields": []string{"id", "name", "project_id"},
	})
	if err != nil {
		return nil, err
	}
	named, err := decodeList[struct {
		ID        neutron.ID `json:"id"`
		Name      string     `json:"name"`
		ProjectID string     `json:"project_id"`
	}](result)
	for _, network := range named {
		networks = append(networks, neutron.Network{ID: network.ID, Name: network.Name, ProjectID: network.ProjectID})
	}
	return networks, badAnswer(method, err)
}

func (c directoryClient) SearchPorts(ctx context.Context, search neutron.PortFilter) ([]neutron.Port, error) {
	const method = "get_ports"
	// To the server, no filter means every tenant's ports.
	if len(search.NetworkIDs) == 0 {
		return nil, nil
	}
	result, err := c.call(ctx, pluginTopic, method, "1.0", portFilters(search))
	if err != nil {
		return nil, err
	}
	ports, err := c.ports(newStream(result), c.skip)
	return ports, badAnswer(method, err)
}

// portFilters are the arguments of get_ports.
func portFilters(filter neutron.PortFilter) arguments {
	filters := arguments{}
	if len(filter.NetworkIDs) > 0 {
		filters["network_id"] = filter.NetworkIDs
	}
	for key, value := range map[string]string{"id": string(filter.ID), "name": filter.Name, "device_id": filter.DeviceID} {
		if value != "" {
			filters[key] = []string{value}
		}
	}
	if len(filter.DeviceOwners) > 0 {
		filters["device_owner"] = filter.DeviceOwners
	}
	if filter.Address.IsValid() {
		filters["fixed_ips"] = arguments{"ip_address": []netip.Addr{filter.Address.Unmap().WithZone("")}}
	}
	if filter.MAC != (neutron.MAC{}) {
		filters["mac_address"] = []neutron.MAC{filter.MAC}
	}
	return arguments{"filters": filters}
}
