package rpc

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"net/netip"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"netagent/internal/logtest"
	"netagent/internal/tasktest"
	"netagent/pkg/neutron"
	"netagent/pkg/rpcclient"
)

var update = flag.Bool("update", false, "rewrite the golden files")

// TestTranscripts plays the server's side of each transcript. Each call must be the very one that the real server
// accepted, and the golden file shows what was made of its answer and of each notice.
func TestTranscripts(t *testing.T) {
	for _, release := range releases {
		t.Run(release, func(t *testing.T) {
			exchanges, expected := transcript(release), make(chan exchange, 1)
			server := newClient(t)
			for _, e := range exchanges {
				if e.To == "" && e.Topic != reportsTopic {
					server.Serve(rpcclient.Target{Topic: e.Topic}, rpcclient.Endpoint{Version: e.Version, Methods: map[string]rpcclient.Handler{
						e.Method: func(args json.RawMessage) (any, error) { return answer(t, <-expected, e.Method, args) },
					}})
				}
			}
			connect(t, server)

			var log logtest.Log
			client, notices := newClient(t), make(chan neutron.Notice, 10)
			options := AgentOptions{Host: "host1", Notify: func(n neutron.Notice) { notices <- n }, Logger: log.Logger()}
			NewL3Agent(client, options, []string{"port_forwarding", "conntrack_helper", "ndp_proxy", "gateway_ip_qos"}, nil)
			NewDHCPAgent(client, options, nil)
			WatchPorts(client, options.Notify)
			connect(t, client)

			var got strings.Builder
			for _, e := range exchanges {
				var outcome any
				var err error
				switch {
				case e.Topic == reportsTopic:
					continue
				case e.To == "":
					expected <- e
					outcome, err = repeatCall(t.Context(), newCaller(client, "", log.Logger()), e)
				default:
					outcome = repeatNotice(t, server, e, notices)
				}
				fmt.Fprintf(&got, "%s %s: %s\n", e.Topic, e.Method, describe(outcome, err))
			}
			if status := client.Status(); status.BadMessages != 0 || log.String() != "" {
				t.Errorf("%d bad messages; logged %s", status.BadMessages, &log)
			}
			golden := "testdata/" + release + ".golden"
			if *update {
				must(0, os.WriteFile(golden, []byte(got.String()), 0o644))
			}
			if diff := cmp.Diff(string(must(os.ReadFile(golden))), got.String()); diff != "" {
				t.Error(diff)
			}
		})
	}
}

func answer(t *testing.T, e exchange, method string, args json.RawMessage) (any, error) {
	if diff := cmp.Diff(parse[any](e.Args), parse[any](args)); diff != "" || method != e.Method {
		t.Errorf("%s in place of %s: %s", method, e.Method, diff)
	}
	if e.Failure != nil {
		return nil, e.Failure
	}
	return e.Result, nil
}

func repeatCall(ctx context.Context, c caller, e exchange) (any, error) {
	args := parse[struct {
		Host     string
		Routers  []neutron.ID                            `json:"router_ids"`
		Ports    []neutron.ID                            `json:"port_ids"`
		Router   neutron.ID                              `json:"router_id"`
		Network  neutron.ID                              `json:"network_id"`
		Subnet   neutron.ID                              `json:"subnet_id"`
		PortID   neutron.ID                              `json:"port_id"`
		Resource neutron.ID                              `json:"resource_id"`
		Device   string                                  `json:"device_id"`
		Type     string                                  `json:"resource_type"`
		Kwargs   map[string][]neutron.ID                 `json:"filter_kwargs"`
		Statuses map[neutron.ID]neutron.FloatingIPStatus `json:"fip_statuses"`
		States   map[neutron.ID]neutron.HAState
		Subnets  map[neutron.ID]netip.Prefix
		Port     struct{ Port neutron.Port }
		Filters  struct {
			Networks []neutron.ID             `json:"network_id"`
			Devices  [1]string                `json:"device_id"`
			Owners   []string                 `json:"device_owner"`
			MACs     [1]neutron.MAC           `json:"mac_address"`
			Fixed    map[string][1]netip.Addr `json:"fixed_ips"`
		}
	}](e.Args)
	c.host = args.Host
	l3, dhcp, port, filters := L3Client{c}, dhcpClient{c}, args.Port.Port, args.Filters
	request := neutron.DHCPPortRequest{NetworkID: port.NetworkID, ProjectID: port.ProjectID, DeviceID: port.DeviceID, FixedIPs: port.FixedIPs}
	switch e.Method + args.Type {
	case "get_router_ids":
		return l3.RouterIDs(ctx)
	case "sync_routers":
		return l3.Routers(ctx, args.Routers)
	case "update_floatingip_statuses":
		return nil, l3.SetFloatingIPStatuses(ctx, args.Router, args.Statuses)
	case "update_ha_routers_states":
		return nil, l3.SetHAStates(ctx, args.States)
	case "update_all_ha_network_port_statuses":
		return nil, l3.ResetHAPorts(ctx)
	case "get_ports_by_subnet":
		return l3.SubnetPorts(ctx, args.Subnet)
	case "get_agent_gateway_port":
		return l3.AgentGatewayPort(ctx, args.Network)
	case "process_prefix_update":
		return nil, l3.SetDelegatedPrefixes(ctx, args.Subnets)
	case "bulk_pullPortForwarding":
		return l3.PortForwardings(ctx, args.Kwargs["floatingip_id"])
	case "bulk_pullConntrackHelper":
		return l3.ConntrackHelpers(ctx, args.Kwargs["router_id"])
	case "bulk_pullNDPProxy":
		return l3.NDPProxies(ctx, args.Kwargs["router_id"])
	case "pullQosPolicy":
		return l3.QoSPolicy(ctx, args.Resource)
	case "get_active_networks_info":
		return dhcp.ActiveNetworks(ctx)
	case "get_network_info":
		return dhcp.Network(ctx, args.Network)
	case "create_dhcp_port":
		return dhcp.CreateDHCPPort(ctx, request)
	case "update_dhcp_port":
		return dhcp.UpdateDHCPPort(ctx, args.PortID, request)
	case "release_dhcp_port":
		return nil, dhcp.ReleaseDHCPPort(ctx, args.Network, args.Device)
	case "dhcp_ready_on_ports":
		return nil, dhcp.DeclarePortsReady(ctx, args.Ports)
	case "get_ports":
		return metadataClient{c}.Ports(ctx, neutron.PortFilter{
			NetworkIDs: filters.Networks, DeviceID: filters.Devices[0], DeviceOwners: filters.Owners,
			MAC: filters.MACs[0], Address: filters.Fixed["ip_address"][0],
		})
	}
	panic("no way to repeat " + e.Method)
}

// repeatNotice returns the notice that a message causes, or nil.
func repeatNotice(t *testing.T, server *rpcclient.Client, e exchange, notices <-chan neutron.Notice) neutron.Notice {
	request := rpcclient.Request{
		Target: rpcclient.Target{Topic: e.Topic, Server: e.To, Fanout: e.To == "all"}, Method: e.Method, Version: e.Version, Args: e.Args,
	}
	must(0, server.Cast(t.Context(), request))
	// A marker through the same queue shows when the message has been handled.
	request.Method, request.Version = "router_deleted", "1.0"
	request.Args = arguments{"router_id": idA, "payload": arguments{"network_id": idA}}
	if request.Target.Fanout {
		request.Target.Topic = l3AgentTopic
	} else if e.Topic == dhcpAgentTopic {
		request.Method = "network_delete_end"
	}
	must(0, server.Cast(t.Context(), request))
	var caused neutron.Notice
	for {
		notice := tasktest.Receive(t, notices)
		if strings.Contains(fmt.Sprint(notice), string(idA)) {
			return caused
		}
		caused = notice
	}
}

var uuidTail = regexp.MustCompile(`(-[0-9a-f]{4}){3}-[0-9a-f]{12}`)

func describe(outcome any, err error) string {
	for _, kind := range []error{neutron.ErrNotFound, neutron.ErrUnsupported, neutron.ErrRefused} {
		if errors.Is(err, kind) {
			return kind.Error()
		}
	}
	if err != nil {
		return err.Error()
	}
	text := fmt.Sprintf("%T %s", outcome, must(json.Marshal(outcome)))
	// One line for each port or subnet, and short ids, keep the golden files readable.
	return strings.NewReplacer(`{"id"`, "\n\t{id", `"`, "", "<nil> null", "nothing").Replace(uuidTail.ReplaceAllString(text, ""))
}

func TestAnswersThatMustNotPassForEmpty(t *testing.T) {
	results := make(chan json.RawMessage, 1)
	methods := make(map[string]rpcclient.Handler)
	for _, name := range []string{"get_router_ids", "sync_routers", "get_ports_by_subnet", "bulk_pull", "get_active_networks_info", "get_ports"} {
		methods[name] = func(json.RawMessage) (any, error) { return <-results, nil }
	}
	client := newClient(t)
	client.Serve(rpcclient.Target{Topic: l3Topic}, rpcclient.Endpoint{Version: "1.13", Methods: methods})
	client.Serve(rpcclient.Target{Topic: pluginTopic}, rpcclient.Endpoint{Version: "1.10", Methods: methods})
	connect(t, client)
	ctx, l3, dhcp, metadata := t.Context(), NewL3Server(client, "h", nil), NewDHCPServer(client, "h", nil), NewMetadataServer(client, nil)
	fault := func(_ any, err error) error { return err }
	for name, test := range map[string]struct {
		call func() error
		bad  []string
	}{
		"RouterIDs":       {func() error { return fault(l3.RouterIDs(ctx)) }, []string{`[null]`, `["../x"]`}},
		"Routers":         {func() error { return fault(l3.Routers(ctx, []neutron.ID{idA})) }, nil},
		"SubnetPorts":     {func() error { return fault(l3.SubnetPorts(ctx, idA)) }, nil},
		"PortForwardings": {func() error { return fault(l3.PortForwardings(ctx, []neutron.ID{idA})) }, []string{`[null]`, `[7]`}},
		"ActiveNetworks":  {func() error { return fault(dhcp.ActiveNetworks(ctx)) }, []string{`[null]`, `[{}]`, `[{"id":"../x"}]`}},
		"Ports":           {func() error { return fault(metadata.Ports(ctx, neutron.PortFilter{DeviceID: "r"})) }, []string{`[{}]`}},
	} {
		for _, result := range append(test.bad, `null`, `{}`, `""`, `0`, `[]`) {
			results <- json.RawMessage(result)
			if err := test.call(); (err == nil) != (result == `[]`) || errors.Is(err, neutron.ErrNotFound) {
				t.Errorf("%s, answered with %s, gave %v", name, result, err)
			}
		}
	}
}

func TestOneMissingResourceDoesNotStandForTheRest(t *testing.T) {
	raise := func(json.RawMessage) (any, error) {
		return nil, &rpcclient.RemoteError{Class: "PortNotFound", Module: "neutron_lib.exceptions", Message: "it was just deleted"}
	}
	methods := map[string]rpcclient.Handler{"get_network_info": raise, "update_ha_routers_states": raise}
	client := newClient(t)
	client.Serve(rpcclient.Target{Topic: l3Topic}, rpcclient.Endpoint{Version: "1.13", Methods: methods})
	client.Serve(rpcclient.Target{Topic: pluginTopic}, rpcclient.Endpoint{Version: "1.10", Methods: methods})
	connect(t, client)
	_, networkErr := NewDHCPServer(client, "h", nil).Network(t.Context(), idA)
	statesErr := NewL3Server(client, "h", nil).SetHAStates(t.Context(), map[neutron.ID]neutron.HAState{idA: "active", idB: "active"})
	for _, err := range []error{networkErr, statesErr} {
		if errors.Is(err, neutron.ErrNotFound) || !errors.Is(err, neutron.ErrRefused) {
			t.Errorf("%v counts as %q, want a refusal", err, describe(nil, err))
		}
	}
}

// To the server, an empty filter means everything. The client here is not even connected.
func TestEmptyFiltersAreNeverSent(t *testing.T) {
	client, ctx := clientOf("rabbit://"), t.Context()
	l3 := NewL3Server(client, "h", nil)
	if batch, err := l3.Routers(ctx, nil); err != nil || len(batch.Items) != 0 {
		t.Errorf("Routers gave %v, %v", batch, err)
	}
	if helpers, err := l3.ConntrackHelpers(ctx, nil); err != nil || len(helpers) != 0 {
		t.Errorf("ConntrackHelpers gave %v, %v", helpers, err)
	}
	_, portsErr := NewMetadataServer(client, nil).Ports(ctx, neutron.PortFilter{NetworkIDs: []neutron.ID{}, Address: netip.MustParseAddr("10.0.0.5")})
	for _, err := range []error{portsErr, NewDHCPServer(client, "h", nil).ReleaseDHCPPort(ctx, "", "reserved_dhcp_port")} {
		if err == nil || errors.Is(err, rpcclient.ErrUnavailable) {
			t.Errorf("got %v, want a refusal", err)
		}
	}
	if err := classify(fmt.Errorf("call: %w", rpcclient.ErrTimeout)); !errors.Is(err, neutron.ErrTimeout) {
		t.Errorf("a timeout became %v", err)
	}
}
