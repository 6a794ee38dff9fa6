package rpc

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"slices"

	"netagent/pkg/neutron"
	"netagent/pkg/rpcclient"
)

// readingMethods write nothing on the server. Many a getter is missing because it schedules or creates.
var readingMethods = []string{
	"get_ports", "get_ports_by_subnet", "get_network_info", "pull", "bulk_pull",
	"get_firewall_groups_for_project",
	"get_vpn_services_on_host",
	// This one binds the ports that are not bound as they should be, so its caller must have looked at those.
	"sync_routers",
}

// ErrWouldWrite means that a call was not sent, because it could change something on the server.
var ErrWouldWrite = errors.New("the call could change something on the server")

// ReadOnly returns a transport that sends only the calls that are known to read.
func ReadOnly(client Transport) Transport { return readOnly{client} }

type readOnly struct{ client Transport }

func (r readOnly) Call(ctx context.Context, request rpcclient.Request) (json.RawMessage, error) {
	if !slices.Contains(readingMethods, request.Method) {
		return nil, classified{fmt.Errorf("call %s: %w", request.Method, ErrWouldWrite), neutron.ErrRefused}
	}
	return r.client.Call(ctx, request)
}

// Survey asks what a host has, by calls that only read. It is a neutron.BindingServer.
type Survey struct{ caller }

// NewSurvey returns the survey of a host.
func NewSurvey(client Transport, host string, log *slog.Logger) Survey {
	return Survey{newCaller(client, host, log)}
}

var agentType = objectType{"Agent", "1.1"}

// AgentPrograms lists the agents that the server knows on the host, by names such as neutron-l3-agent.
func (s Survey) AgentPrograms(ctx context.Context) ([]string, error) {
	type wireAgent struct {
		Binary string `json:"binary"`
	}
	result, err := s.call(ctx, pluginTopic, "bulk_pull", "1.1", arguments{
		"resource_type": agentType.name, "version": agentType.version, "filter_kwargs": arguments{"host": s.host},
	})
	if err != nil {
		return nil, err
	}
	programs, err := decodeObjects(s.decoder, agentType, result, func(wire wireAgent) (string, error) { return wire.Binary, nil })
	return programs, badAnswer("bulk_pull", err)
}

type wireBinding struct {
	ID          neutron.ID        `json:"id"`
	NetworkID   neutron.ID        `json:"network_id"`
	DeviceID    string            `json:"device_id"`
	DeviceOwner string            `json:"device_owner"`
	FixedIPs    []neutron.FixedIP `json:"fixed_ips"`
	Host        string            `json:"binding:host_id"`
	VIFType     string            `json:"binding:vif_type"`
}

// PortBindings skips no port: one that is left out could be the one that is not bound.
func (s Survey) PortBindings(ctx context.Context, filter neutron.BindingFilter) (bindings []neutron.PortBinding, err error) {
	filters := arguments{"device_owner": filter.DeviceOwners}
	if filter.Host != "" {
		filters["binding:host_id"] = []string{filter.Host}
	}
	if len(filter.DeviceIDs) > 0 {
		filters["device_id"] = filter.DeviceIDs
	}
	if len(filter.NetworkIDs) > 0 {
		filters["network_id"] = filter.NetworkIDs
	}
	if len(filters) == 1 {
		return nil, errors.New("a filter with no host, device or network would list the whole cloud's ports")
	}
	result, err := s.call(ctx, pluginTopic, "get_ports", "1.0", arguments{"filters": filters})
	if err != nil {
		return nil, err
	}
	ports, err := decodeList[wireBinding](result)
	if err != nil {
		return nil, badAnswer("get_ports", err)
	}
	for _, port := range ports {
		if err := checkIDs(port.ID, port.NetworkID); err != nil {
			return nil, badAnswer("get_ports", err)
		}
		binding := neutron.PortBinding{
			ID: port.ID, NetworkID: port.NetworkID, DeviceID: port.DeviceID, DeviceOwner: port.DeviceOwner, Host: port.Host,
			Bound: port.VIFType != "unbound" && port.VIFType != "binding_failed",
		}
		for _, fixed := range port.FixedIPs {
			binding.Subnets = append(binding.Subnets, fixed.SubnetID)
		}
		bindings = append(bindings, binding)
	}
	return bindings, nil
}
