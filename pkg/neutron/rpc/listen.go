package rpc

import (
	"cmp"
	"encoding/json"
	"errors"
	"net/netip"
	"slices"

	"netagent/pkg/neutron"
	"netagent/pkg/rpcclient"
)

const (
	l3AgentTopic       = "l3_agent"
	dhcpAgentTopic     = "dhcp_agent"
	networkUpdateTopic = "q-agent-notifier-network-update"
)

// method makes a handler of a function from a method's arguments to the notice that they mean.
func method[A any](notify func(neutron.Notice), translate func(A) (neutron.Notice, error)) rpcclient.Handler {
	return func(text json.RawMessage) (any, error) {
		var args A
		if err := json.Unmarshal(text, &args); err != nil {
			return nil, err
		}
		notice, err := translate(args)
		if err == nil {
			notify(notice)
		}
		return nil, err
	}
}

type payload[T any] struct {
	Payload T `json:"payload"`
}

type resource struct {
	ID           neutron.ID `json:"id"`
	NetworkID    neutron.ID `json:"network_id"`
	RouterID     neutron.ID `json:"router_id"`
	AdminStateUp *bool      `json:"admin_state_up"`
}

// routersChanged takes ids, or routers with ids.
func routersChanged(items []json.RawMessage) (neutron.Notice, error) {
	ids := make([]neutron.ID, len(items))
	for i, item := range items {
		if json.Unmarshal(item, &ids[i]) != nil {
			ids[i] = idOf(item)
		}
	}
	if items == nil || slices.Contains(ids, "") {
		return nil, errors.New("the routers are no list of UUIDs")
	}
	return neutron.RoutersChanged{IDs: ids}, nil
}

type wireNeighbour struct {
	RouterID neutron.ID `json:"router_id"`
	Entry    struct {
		Address  netip.Addr  `json:"ip_address"`
		MAC      neutron.MAC `json:"mac_address"`
		SubnetID neutron.ID  `json:"subnet_id"`
	} `json:"arp_table"`
}

func l3Endpoint(notify func(neutron.Notice), agentUpdated rpcclient.Handler) rpcclient.Endpoint {
	removed := func(r resource) (neutron.Notice, error) {
		return neutron.RouterRemoved{ID: r.RouterID}, checkIDs(r.RouterID)
	}
	neighbour := func(removed bool) rpcclient.Handler {
		return method(notify, func(args payload[wireNeighbour]) (neutron.Notice, error) {
			router, entry := args.Payload.RouterID, args.Payload.Entry
			err := cmp.Or(checkIDs(router, entry.SubnetID), checkAddress(entry.Address))
			if !removed {
				err = cmp.Or(err, checkMAC(entry.MAC))
			}
			return neutron.NeighbourChanged{
				RouterID: router, SubnetID: entry.SubnetID, Address: entry.Address, MAC: entry.MAC, Removed: removed,
			}, err
		})
	}
	return rpcclient.Endpoint{Version: "1.4", Methods: map[string]rpcclient.Handler{
		"agent_updated": agentUpdated,
		"routers_updated": method(notify, func(args struct{ Routers []json.RawMessage }) (neutron.Notice, error) {
			return routersChanged(args.Routers)
		}),
		"router_added_to_agent": method(notify, func(args payload[[]json.RawMessage]) (neutron.Notice, error) {
			return routersChanged(args.Payload)
		}),
		"router_deleted":            method(notify, removed),
		"router_removed_from_agent": method(notify, func(args payload[resource]) (neutron.Notice, error) { return removed(args.Payload) }),
		"add_arp_entry":             neighbour(false),
		"del_arp_entry":             neighbour(true),
		"fipnamespace_delete_on_ext_net": method(notify, func(args struct {
			ID neutron.ID `json:"ext_net_id"`
		}) (neutron.Notice, error) {
			return neutron.ExternalNetworkUnused{ID: args.ID}, checkIDs(args.ID)
		}),
		"network_update": method(notify, func(args struct{ Network resource }) (neutron.Notice, error) {
			return neutron.NetworkTouched{ID: args.Network.ID}, checkIDs(args.Network.ID)
		}),
	}}
}

// dhcpEvent is the payload of any of the DHCP agent's casts.
type dhcpEvent struct {
	Network   resource        `json:"network"`
	Subnet    resource        `json:"subnet"`
	Port      json.RawMessage `json:"port"`
	NetworkID neutron.ID      `json:"network_id"`
	PortID    neutron.ID      `json:"port_id"`
}

func dhcpEndpoint(d *decoder, notify func(neutron.Notice), agentUpdated rpcclient.Handler) rpcclient.Endpoint {
	on := func(translate func(dhcpEvent) (neutron.Notice, error)) rpcclient.Handler {
		return method(notify, func(args payload[dhcpEvent]) (neutron.Notice, error) { return translate(args.Payload) })
	}
	subnetChanged := on(func(e dhcpEvent) (neutron.Notice, error) {
		network := cmp.Or(e.Subnet.NetworkID, e.NetworkID)
		return neutron.SubnetsChanged{NetworkID: network}, checkIDs(network)
	})
	portChanged := on(func(e dhcpEvent) (neutron.Notice, error) {
		port, err := d.port(newStream(e.Port))
		return neutron.PortChanged{Port: port}, err
	})
	return rpcclient.Endpoint{Version: "1.0", Methods: map[string]rpcclient.Handler{
		"agent_updated": agentUpdated,
		"network_create_end": on(func(e dhcpEvent) (neutron.Notice, error) {
			return neutron.NetworkScheduled{ID: e.Network.ID}, checkIDs(e.Network.ID)
		}),
		"network_update_end": on(func(e dhcpEvent) (neutron.Notice, error) {
			if e.Network.AdminStateUp == nil {
				return nil, errors.New("admin_state_up is missing")
			}
			return neutron.NetworkChanged{ID: e.Network.ID, AdminStateUp: *e.Network.AdminStateUp}, checkIDs(e.Network.ID)
		}),
		"network_delete_end": on(func(e dhcpEvent) (neutron.Notice, error) {
			return neutron.NetworkRemoved{ID: e.NetworkID}, checkIDs(e.NetworkID)
		}),
		"subnet_create_end": subnetChanged,
		"subnet_update_end": subnetChanged,
		"subnet_delete_end": subnetChanged,
		"port_create_end":   portChanged,
		"port_update_end":   portChanged,
		"port_delete_end": on(func(e dhcpEvent) (neutron.Notice, error) {
			return neutron.PortRemoved{ID: e.PortID, NetworkID: e.NetworkID}, checkIDs(e.PortID, e.NetworkID)
		}),
	}}
}

// subscription is a fanout of versioned objects, and the notice that each object means, which may be nil.
type subscription struct {
	kind      objectType
	translate func(object json.RawMessage, deleted bool) (neutron.Notice, error)
}

func subscribe[W any](kind objectType, translate func(data W, deleted bool) (neutron.Notice, error)) subscription {
	return subscription{kind, func(object json.RawMessage, deleted bool) (neutron.Notice, error) {
		return decodeObject(kind, object, func(data W) (neutron.Notice, error) { return translate(data, deleted) })
	}}
}

func (s subscription) endpoint(notify func(neutron.Notice)) rpcclient.Endpoint {
	push := func(text json.RawMessage) (any, error) {
		var args struct {
			Objects []json.RawMessage `json:"resource_list"`
			Event   string            `json:"event_type"`
		}
		if err := json.Unmarshal(text, &args); err != nil {
			return nil, err
		}
		var fault error
		for _, object := range args.Objects {
			if notice, err := s.translate(object, args.Event == "deleted"); err != nil {
				fault = cmp.Or(fault, err)
			} else if notice != nil {
				notify(notice)
			}
		}
		return nil, fault
	}
	return rpcclient.Endpoint{Version: "1.1", Methods: map[string]rpcclient.Handler{"push": push}}
}

func (s subscription) serve(client *rpcclient.Client, notify func(neutron.Notice)) {
	client.Serve(rpcclient.Target{Topic: s.kind.topic(), Fanout: true}, s.endpoint(notify))
}

func subscribeToRouterObject[W any, T neutron.RouterObject](kind objectType, convert func(W) (T, error)) subscription {
	return subscription{kind, func(text json.RawMessage, deleted bool) (neutron.Notice, error) {
		notice, err := decodeObject(kind, text, func(r resource) (neutron.RouterObjectChanged, error) {
			return neutron.RouterObjectChanged{RouterID: r.RouterID, ID: r.ID}, checkIDs(r.RouterID, r.ID)
		})
		// A fetch leaves an unusable object out too, and logs why.
		if object, fault := decodeObject(kind, text, convert); fault == nil && !deleted {
			notice.Object = object
		}
		return notice, err
	}}
}

func extensionSubscriptions(extensions []string) (subscriptions []subscription) {
	if slices.Contains(extensions, "port_forwarding") {
		subscriptions = append(subscriptions, subscribeToRouterObject(portForwardingType, wirePortForwarding.convert))
	}
	if slices.Contains(extensions, "conntrack_helper") {
		subscriptions = append(subscriptions, subscribeToRouterObject(conntrackHelperType, wireConntrackHelper.convert))
	}
	if slices.Contains(extensions, "fwaas_v2_log") {
		subscriptions = append(subscriptions, firewallLogSubscription())
	}
	if slices.Contains(extensions, "ndp_proxy") {
		subscriptions = append(subscriptions, subscribeToRouterObject(ndpProxyType, wireNDPProxy.convert))
	}
	if slices.Contains(extensions, "fip_qos") || slices.Contains(extensions, "gateway_ip_qos") {
		subscriptions = append(subscriptions, subscribe(qosPolicyType, func(wire wireQoSPolicy, deleted bool) (neutron.Notice, error) {
			if deleted {
				return nil, nil // Only a policy that nothing uses can be deleted.
			}
			policy, err := wire.convert()
			return neutron.RouterObjectChanged{ID: policy.ID, Object: policy}, err
		}))
	}
	return subscriptions
}

// portSubscriptions covers each version from Zed's to the newest, since a server pushes only its own.
func portSubscriptions() (subscriptions []subscription) {
	for _, version := range []string{"1.7", "1.8", "1.9", "1.10", "1.11"} {
		subscriptions = append(subscriptions, subscribeToPort(objectType{"Port", version}))
	}
	for _, version := range []string{"1.1", "1.2", "1.3"} {
		subscriptions = append(subscriptions, subscribe(objectType{"Network", version}, func(r resource, _ bool) (neutron.Notice, error) {
			return neutron.NetworkTouched{ID: r.ID}, checkIDs(r.ID)
		}))
	}
	for _, version := range []string{"1.1", "1.2"} {
		subscriptions = append(subscriptions, subscribe(objectType{"Subnet", version}, func(r resource, deleted bool) (neutron.Notice, error) {
			if deleted && r.NetworkID == "" {
				return nil, nil // It has only its id. The ports that lose an address with it name the network.
			}
			return neutron.NetworkTouched{ID: r.NetworkID}, checkIDs(r.NetworkID)
		}))
	}
	return subscriptions
}

// WatchPorts passes a [PortTouched] or [NetworkTouched] to notify for each change of any port, subnet or network in
// the cloud, as distributed DHCP needs. Call it before the client runs. notify must return at once.
func WatchPorts(client *rpcclient.Client, notify func(neutron.Notice)) {
	for _, s := range portSubscriptions() {
		s.serve(client, notify)
	}
}
