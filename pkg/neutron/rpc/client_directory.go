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

func (c directoryClient) SearchPorts(ctx context.Context, search neutron.PortSearch) ([]neutron.Port, error) {
	const method = "get_ports"
	// To the server, no filter means every tenant's ports.
	if len(search.NetworkIDs) == 0 {
		return nil, nil
	}
	filters := arguments{"network_id": search.NetworkIDs}
	for key, value := range map[string]string{"id": string(search.ID), "name": search.Name, "device_id": search.DeviceID} {
		if value != "" {
			filters[key] = []string{value}
		}
	}
	if len(search.DeviceOwners) > 0 {
		filters["device_owner"] = search.DeviceOwners
	}
	if search.Address.IsValid() {
		filters["fixed_ips"] = arguments{"ip_address": []netip.Addr{search.Address}}
	}
	if search.MAC != (neutron.MAC{}) {
		filters["mac_address"] = []neutron.MAC{search.MAC}
	}
	result, err := c.call(ctx, pluginTopic, method, "1.0", arguments{"filters": filters})
	if err != nil {
		return nil, err
	}
	ports, err := c.ports(newStream(result), c.skip)
	return ports, badAnswer(method, err)
}
