package rpc

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"

	"netagent/pkg/neutron"
	"netagent/pkg/rpcclient"
)

// NewDHCPServer returns the server as the DHCP agent of host sees it. The log takes what is skipped in its answers.
func NewDHCPServer(client Transport, host string, log *slog.Logger) neutron.DHCPServer {
	return dhcpClient{newCaller(client, host, log)}
}

type dhcpClient struct{ caller }

func (c dhcpClient) ActiveNetworks(ctx context.Context) (neutron.Batch[neutron.Network], error) {
	const method = "get_active_networks_info"
	result, err := c.call(ctx, pluginTopic, method, "1.1", arguments{"host": c.host, "enable_dhcp_filter": false})
	if err != nil {
		return neutron.Batch[neutron.Network]{}, err
	}
	batch, err := c.networks(result)
	return batch, badAnswer(method, err)
}

func (c dhcpClient) Network(ctx context.Context, id neutron.ID) (neutron.Network, error) {
	const method = "get_network_info"
	result, err := c.call(ctx, pluginTopic, method, "1.0", arguments{"host": c.host, "network_id": id, "enable_dhcp": nil})
	if err != nil {
		return neutron.Network{}, inconclusive(err) // The answer for a network that is gone is null.
	}
	if isNull(result) {
		return neutron.Network{}, fmt.Errorf("network %s: %w", id, neutron.ErrNotFound)
	}
	network, err := c.network(newStream(result))
	if err == nil && network.ID != id {
		err = errors.New("it holds another network")
	}
	if err != nil {
		return neutron.Network{}, badAnswer(method, err)
	}
	return network, nil
}

func portFields(r neutron.DHCPPortRequest) arguments {
	fields := arguments{"network_id": r.NetworkID}
	if r.ProjectID != "" {
		fields["project_id"] = r.ProjectID
	}
	if r.DeviceID != "" {
		fields["device_id"] = r.DeviceID
	}
	if len(r.FixedIPs) > 0 {
		fixedIPs := make([]neutron.FixedIP, len(r.FixedIPs))
		for i, fixed := range r.FixedIPs {
			fixedIPs[i] = neutron.FixedIP{SubnetID: fixed.SubnetID, Address: fixed.Address}
		}
		fields["fixed_ips"] = fixedIPs
	}
	return fields
}

func (c dhcpClient) CreateDHCPPort(ctx context.Context, port neutron.DHCPPortRequest) (neutron.Port, error) {
	fields := portFields(port)
	fields["name"], fields["admin_state_up"], fields["project_id"] = "", true, port.ProjectID
	return c.portCall(ctx, "create_dhcp_port", arguments{"host": c.host, "port": arguments{"port": fields}})
}

func (c dhcpClient) UpdateDHCPPort(ctx context.Context, id neutron.ID, port neutron.DHCPPortRequest) (neutron.Port, error) {
	port.ProjectID = "" // A port never changes its project.
	updated, err := c.portCall(ctx, "update_dhcp_port", arguments{"host": c.host, "port_id": id, "port": arguments{"port": portFields(port)}})
	// For anything that is gone, the answer is null.
	if remote, raised := errors.AsType[*rpcclient.RemoteError](err); raised && strings.HasPrefix(remote.Class, "NetworkNotFound") {
		err = classified{err, neutron.ErrNotScheduled}
	}
	return updated, err
}

func (c dhcpClient) portCall(ctx context.Context, method string, args arguments) (neutron.Port, error) {
	result, err := c.call(ctx, pluginTopic, method, "1.1", args)
	if err != nil {
		return neutron.Port{}, err
	}
	if isNull(result) {
		return neutron.Port{}, fmt.Errorf("%s: the port, its network or its subnet: %w", method, neutron.ErrNotFound)
	}
	port, err := c.port(newStream(result))
	return port, badAnswer(method, err)
}

func (c dhcpClient) ReleaseDHCPPort(ctx context.Context, network neutron.ID, deviceID string) error {
	// The server deletes every port that matches, and takes a missing network for any network.
	if network == "" || deviceID == "" {
		return errors.New("release_dhcp_port needs a network and a device id")
	}
	return c.tell(ctx, pluginTopic, "release_dhcp_port", "1.0", arguments{"host": c.host, "network_id": network, "device_id": deviceID})
}

func (c dhcpClient) DeclarePortsReady(ctx context.Context, ports []neutron.ID) error {
	if len(ports) == 0 {
		return nil
	}
	return c.tell(ctx, pluginTopic, "dhcp_ready_on_ports", "1.5", arguments{"port_ids": ports})
}

// NewMetadataServer returns the server as the metadata agent sees it.
func NewMetadataServer(client Transport, log *slog.Logger) neutron.MetadataServer {
	return metadataClient{newCaller(client, "", log)}
}

type metadataClient struct{ caller }

// Ports skips nothing: leaving out one of two ports that match would give a guest the other's identity.
func (c metadataClient) Ports(ctx context.Context, filter neutron.PortFilter) ([]neutron.Port, error) {
	if len(filter.NetworkIDs) == 0 && filter.DeviceID == "" {
		return nil, errors.New("a port filter without a network or a device would search every tenant")
	}
	// Any version above 1.0 reaches only the DHCP endpoint, which lacks the method.
	result, err := c.call(ctx, pluginTopic, "get_ports", "1.0", portFilters(filter))
	if err != nil {
		return nil, err
	}
	var fault error
	ports, err := c.ports(newStream(result), func(err error) { fault = err })
	if err := errors.Join(err, fault); err != nil {
		return nil, badAnswer("get_ports", err)
	}
	return ports, nil
}
