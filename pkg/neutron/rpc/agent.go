package rpc

import (
	"context"
	"log/slog"
	"slices"
	"time"

	"netagent/pkg/neutron"
	"netagent/pkg/rpcclient"
)

// AgentOptions is what the three kinds of agent have in common.
type AgentOptions struct {
	// Host is the name that the server schedules to.
	Host string
	// Version is netagent's, which the API shows among the agent's configurations.
	Version string
	// AvailabilityZone is not reported by the metadata agent.
	AvailabilityZone string
	// ReportInterval is the time between state reports. With zero there is one report for each connection.
	ReportInterval time.Duration
	// LogHeartbeats asks the server to log each report.
	LogHeartbeats bool
	// Notify takes the agent's notices, from several goroutines, and must return at once. It may be nil.
	Notify func(neutron.Notice)
	// Guard may be nil.
	Guard HostGuard
	// Logger may be nil.
	Logger *slog.Logger
}

// HostGuard keeps an agent from registering, and from acting, under a host name that may be wrong.
type HostGuard interface {
	// AwaitReport returns when a report may be sent, or when ctx ends.
	AwaitReport(ctx context.Context)
	// Reported takes what a report has shown. With false, no resync follows until a later report.
	Reported(Registration) (proceed bool)
}

// Registration is what a state report shows of the server's knowledge of an agent.
type Registration int

// The registrations.
const (
	// NotDelivered means that the report has changed nothing.
	NotDelivered Registration = iota
	// Unanswered means that the report may have registered the agent.
	Unanswered
	// NewAgent means that the server did not know the agent.
	NewAgent
	// KnownAgent means that it did.
	KnownAgent
)

// L3Configurations is what an L3 agent reports of itself. The server schedules by the first two fields.
type L3Configurations struct {
	AgentMode                 string `json:"agent_mode"`
	HandleInternalOnlyRouters bool   `json:"handle_internal_only_routers"`
	InterfaceDriver           string `json:"interface_driver"`
	Routers                   int    `json:"routers"`
	GatewayPorts              int    `json:"ex_gw_ports"`
	Interfaces                int    `json:"interfaces"`
	FloatingIPs               int    `json:"floating_ips"`
}

// DHCPConfigurations is what a DHCP agent reports of itself. The server schedules by one of the counts.
type DHCPConfigurations struct {
	Driver string `json:"dhcp_driver"`
	// LeaseSeconds is -1 for leases without end.
	LeaseSeconds int `json:"dhcp_lease_duration"`
	Networks     int `json:"networks"`
	Subnets      int `json:"subnets"`
	Ports        int `json:"ports"`
}

// MetadataConfigurations is what a metadata agent reports of itself.
type MetadataConfigurations struct {
	ProxySocket string `json:"metadata_proxy_socket"`
	NovaHost    string `json:"nova_metadata_host"`
	NovaPort    int    `json:"nova_metadata_port"`
}

// commonConfigurations is what every kind of agent reports of itself.
type commonConfigurations struct {
	LogHeartbeats bool   `json:"log_agent_heartbeats"`
	Version       string `json:"netagent_version,omitempty"`
}

// NewL3Agent makes this host an L3 agent, which also hears of the objects of the extensions named. Call it before
// the client runs. configurations is called for each report.
func NewL3Agent(client *rpcclient.Client, options AgentOptions, extensions []string, configurations func() L3Configurations) *Agent {
	extensions = append([]string{}, extensions...)
	a := newAgent(client, options, agentState{
		Type: "L3 agent", Binary: "neutron-l3-agent", Topic: l3AgentTopic,
		AvailabilityZone: options.AvailabilityZone,
	}, func(common commonConfigurations) any {
		return struct {
			L3Configurations
			commonConfigurations
			Extensions []string `json:"extensions"`
		}{configurations(), common, extensions}
	})
	endpoint := l3Endpoint(a.options.Notify, a.agentUpdated)
	a.serve(endpoint)
	client.Serve(rpcclient.Target{Topic: networkUpdateTopic, Fanout: true}, endpoint)
	if slices.Contains(extensions, "vpnaas") {
		client.Serve(rpcclient.Target{Topic: vpnAgentTopic, Server: options.Host}, vpnEndpoint(a.options.Notify))
		// A distributed router's VPN concerns each of its hosts, but the server tells only the SNAT host.
		client.Overhear(vpnAgentTopic, vpnEndpoint(a.options.Notify))
	}
	for _, s := range extensionSubscriptions(extensions) {
		s.serve(client, a.options.Notify)
	}
	if slices.Contains(extensions, "fwaas_v2") {
		client.Serve(rpcclient.Target{Topic: firewallAgentTopic, Fanout: true}, firewallEndpoint(a.options.Notify))
	}
	return a
}

// NewDHCPAgent makes this host a DHCP agent. Call it before the client runs. configurations is called for each report.
func NewDHCPAgent(client *rpcclient.Client, options AgentOptions, configurations func() DHCPConfigurations) *Agent {
	a := newAgent(client, options, agentState{
		Type: "DHCP agent", Binary: "neutron-dhcp-agent", Topic: dhcpAgentTopic,
		AvailabilityZone: options.AvailabilityZone,
	}, func(common commonConfigurations) any {
		return struct {
			DHCPConfigurations
			commonConfigurations
		}{configurations(), common}
	})
	a.serve(dhcpEndpoint(newDecoder(options.Logger), a.options.Notify, a.agentUpdated))
	return a
}

// NewMetadataAgent makes this host a metadata agent, which only reports.
func NewMetadataAgent(client *rpcclient.Client, options AgentOptions, configurations func() MetadataConfigurations) *Agent {
	return newAgent(client, options, agentState{Type: "Metadata agent", Binary: "neutron-metadata-agent", Topic: "N/A"}, func(common commonConfigurations) any {
		return struct {
			MetadataConfigurations
			commonConfigurations
		}{configurations(), common}
	})
}

func (a *Agent) serve(endpoint rpcclient.Endpoint) {
	a.client.Serve(rpcclient.Target{Topic: a.state.Topic, Server: a.options.Host}, endpoint)
	a.client.Serve(rpcclient.Target{Topic: a.state.Topic, Fanout: true}, endpoint)
}
