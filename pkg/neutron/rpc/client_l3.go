package rpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"

	"netagent/pkg/neutron"
)

// NewL3Server returns the server as the L3 agent of host sees it. The log takes what is skipped in its answers.
func NewL3Server(client Transport, host string, log *slog.Logger) L3Client {
	return L3Client{newCaller(client, host, log)}
}

// L3Client is a neutron.L3Server that also has the calls of the extensions.
type L3Client struct{ caller }

func (c L3Client) RouterIDs(ctx context.Context) ([]neutron.ID, error) {
	result, err := c.call(ctx, l3Topic, "get_router_ids", "1.9", arguments{"host": c.host})
	if err != nil {
		return nil, err
	}
	ids, err := decodeList[neutron.ID](result)
	err = cmp.Or(err, checkIDs(ids...))
	if err != nil {
		return nil, badAnswer("get_router_ids", err)
	}
	return ids, nil
}

func (c L3Client) Routers(ctx context.Context, ids []neutron.ID) (neutron.Batch[neutron.Router], error) {
	if len(ids) == 0 {
		return neutron.Batch[neutron.Router]{}, nil // To the server, no ids mean all routers.
	}
	result, err := c.call(ctx, l3Topic, "sync_routers", "1.0", arguments{"host": c.host, "router_ids": ids})
	if err != nil {
		return neutron.Batch[neutron.Router]{}, err
	}
	batch, err := c.routers(result, ids)
	return batch, badAnswer("sync_routers", err)
}

func (c L3Client) SetFloatingIPStatuses(ctx context.Context, router neutron.ID, statuses map[neutron.ID]neutron.FloatingIPStatus) error {
	if statuses == nil {
		statuses = map[neutron.ID]neutron.FloatingIPStatus{}
	}
	return c.tell(ctx, l3Topic, "update_floatingip_statuses", "1.1", arguments{"router_id": router, "fip_statuses": statuses})
}

// SetHAStates calls where the stock agent casts, so that a report that the server lost is known to be lost.
func (c L3Client) SetHAStates(ctx context.Context, states map[neutron.ID]neutron.HAState) error {
	if len(states) == 0 {
		return nil
	}
	return inconclusive(c.tell(ctx, l3Topic, "update_ha_routers_states", "1.5", arguments{"host": c.host, "states": states}))
}

func (c L3Client) ResetHAPorts(ctx context.Context) error {
	return c.tell(ctx, l3Topic, "update_all_ha_network_port_statuses", "1.10", arguments{"host": c.host})
}

func (c L3Client) SubnetPorts(ctx context.Context, subnet neutron.ID) ([]neutron.Port, error) {
	result, err := c.call(ctx, l3Topic, "get_ports_by_subnet", "1.2", arguments{"host": c.host, "subnet_id": subnet})
	if err != nil {
		return nil, err
	}
	ports, err := c.ports(newStream(result), c.skip)
	return ports, badAnswer("get_ports_by_subnet", err)
}

func (c L3Client) AgentGatewayPort(ctx context.Context, network neutron.ID) (*neutron.RouterPort, error) {
	result, err := c.call(ctx, l3Topic, "get_agent_gateway_port", "1.2", arguments{"host": c.host, "network_id": network})
	if err != nil || isNull(result) {
		return nil, err
	}
	port, err := c.routerPort(result)
	return port, badAnswer("get_agent_gateway_port", err)
}

func (c L3Client) SetDelegatedPrefixes(ctx context.Context, prefixes map[neutron.ID]netip.Prefix) error {
	if len(prefixes) == 0 {
		return nil
	}
	return c.tell(ctx, l3Topic, "process_prefix_update", "1.6", arguments{"subnets": prefixes})
}

func (c L3Client) PortForwardings(ctx context.Context, floatingIPs []neutron.ID) ([]neutron.PortForwarding, error) {
	return bulkPull(ctx, c, portForwardingType, "floatingip_id", floatingIPs, wirePortForwarding.convert)
}

func (c L3Client) PortForwardingsByID(ctx context.Context, ids []neutron.ID) ([]neutron.PortForwarding, error) {
	return bulkPull(ctx, c, portForwardingType, "id", ids, wirePortForwarding.convert)
}

func (c L3Client) ConntrackHelpers(ctx context.Context, routers []neutron.ID) ([]neutron.ConntrackHelper, error) {
	return bulkPull(ctx, c, conntrackHelperType, "router_id", routers, wireConntrackHelper.convert)
}

func (c L3Client) NDPProxies(ctx context.Context, routers []neutron.ID) ([]neutron.NDPProxy, error) {
	return bulkPull(ctx, c, ndpProxyType, "router_id", routers, wireNDPProxy.convert)
}

func bulkPull[W, T any](ctx context.Context, c L3Client, kind objectType, key string, ids []neutron.ID, convert func(W) (T, error)) ([]T, error) {
	if len(ids) == 0 {
		return nil, nil
	}
	return pullWhere(ctx, c, kind, arguments{key: ids}, convert)
}

func pullWhere[W, T any](ctx context.Context, c L3Client, kind objectType, filter arguments, convert func(W) (T, error)) ([]T, error) {
	result, err := c.bulkPull(ctx, kind, filter)
	if err != nil {
		return nil, err
	}
	objects, err := decodeObjects(c.decoder, kind, result, convert)
	return objects, badAnswer("bulk_pull", err)
}

func (c L3Client) QoSPolicy(ctx context.Context, id neutron.ID) (neutron.QoSPolicy, error) {
	result, err := c.call(ctx, pluginTopic, "pull", "1.1", arguments{
		"resource_type": qosPolicyType.name, "version": qosPolicyType.version, "resource_id": id,
	})
	if err != nil {
		return neutron.QoSPolicy{}, err
	}
	if isNull(result) {
		return neutron.QoSPolicy{}, fmt.Errorf("QoS policy %s: %w", id, neutron.ErrNotFound)
	}
	policy, err := decodeObject(qosPolicyType, result, wireQoSPolicy.convert)
	if err == nil && policy.ID != id {
		return neutron.QoSPolicy{}, badAnswer("pull", errors.New("it holds another policy"))
	}
	return policy, badAnswer("pull", err)
}
