package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"netagent/cmd/netagent/internal/config"
	"netagent/cmd/netagent/internal/hostname"
	"netagent/cmd/netagent/internal/stockagents"
	"netagent/pkg/control"
	"netagent/pkg/dhcp"
	"netagent/pkg/neutron"
	"netagent/pkg/neutron/rpc"
	"netagent/pkg/rpcclient"
	"netagent/pkg/state"
)

// neutronSource is neutron-server, over one connection for all roles.
type neutronSource struct {
	broker *rpcclient.Client
	log    *slog.Logger
	logs   map[config.Role]*slog.Logger
	agents map[config.Role]*rpc.Agent
	proof  *hostname.Proof
	// records are those of the roles that have namespaces.
	records []hostname.Records
	config  *config.Config
}

func newNeutronSource(d *daemon) (source, error) {
	shared := d.Config.Shared()
	options := shared.Broker
	options.ConnectionName = "netagent on " + shared.Host
	options.Logger = d.log
	options.Observe = d.calls.Observe
	options.Dialed = d.witness()
	client, err := rpcclient.New(options)
	if err != nil {
		return nil, BadInput{err}
	}
	n := &neutronSource{broker: client, log: d.log, logs: d.logs, config: d.Config, agents: map[config.Role]*rpc.Agent{}}
	n.proof = hostname.NewProof(d.log, func(ctx context.Context, macs []neutron.MAC) ([]neutron.Port, error) {
		return rpc.PortsWithMACs(ctx, client, macs, d.log)
	})
	for _, role := range d.Config.NamespaceRoles() {
		host := d.Config.Of(role).Host
		run, err := state.Open(control.RunDirectory, host, d.log)
		if err != nil {
			return nil, err
		}
		n.records = append(n.records, hostname.Records{Role: role, Run: run, State: d.stores[host]})
	}
	n.subscribe(d)
	return n, nil
}

func (n *neutronSource) servers(role config.Role) servers {
	host, log := n.config.Of(role).Host, n.logs[role]
	return servers{
		rpc.NewL3Server(n.broker, host, log), rpc.NewDHCPServer(n.broker, host, log), rpc.NewMetadataServer(n.broker, log),
		rpc.NewDirectoryServer(n.broker, log),
	}
}

// subscribe may come before the roles are made, since no notice arrives until the source runs.
func (n *neutronSource) subscribe(d *daemon) {
	for _, role := range d.Config.Roles {
		settings := d.Config.Of(role)
		options := settings.Report
		options.Host = settings.Host
		options.Version = d.Version
		options.Logger = d.logs[role]
		options.Guard = n.proof.Guard(role)
		switch role {
		case config.L3:
			options.Notify = d.notifyL3
			n.agents[role] = rpc.NewL3Agent(n.broker, options, settings.Extensions, d.l3Report)
		case config.DHCP:
			options.Notify = d.notifyDHCP
			n.agents[role] = rpc.NewDHCPAgent(n.broker, options, d.dhcpReport)
		case config.Metadata:
			n.agents[role] = rpc.NewMetadataAgent(n.broker, options, d.metadataReport)
		}
	}
	if d.Config.Shared().DistributedDHCP {
		rpc.WatchPorts(n.broker, func(notice neutron.Notice) { d.distributed.Notify(notice) })
	}
}

func (d *daemon) l3Report() rpc.L3Configurations {
	settings, load := d.Config.Of(config.L3), d.routers.Load()
	return rpc.L3Configurations{
		AgentMode: string(settings.L3.Mode), HandleInternalOnlyRouters: settings.L3.HandleInternalOnlyRouters,
		InterfaceDriver: string(settings.Interface.Driver),
		Routers:         load.Routers, GatewayPorts: load.GatewayPorts, Interfaces: load.Interfaces, FloatingIPs: load.FloatingIPs,
	}
}

func (d *daemon) dhcpReport() rpc.DHCPConfigurations {
	settings, load := d.Config.Of(config.DHCP).DHCP, d.networks.Load()
	driver := string(settings.Driver)
	if settings.Driver == dhcp.Dnsmasq {
		driver = config.StockDHCPDriver
	}
	return rpc.DHCPConfigurations{
		Driver: driver, LeaseSeconds: int(settings.LeaseDuration / time.Second),
		Networks: load.Networks, Subnets: load.Subnets, Ports: load.Ports,
	}
}

func (d *daemon) metadataReport() rpc.MetadataConfigurations {
	settings := d.Config.Of(config.Metadata)
	return rpc.MetadataConfigurations{
		ProxySocket: settings.MetadataSocket.Path, NovaHost: settings.Nova.Host, NovaPort: int(settings.Nova.Port),
	}
}

func (n *neutronSource) run(ctx context.Context) error {
	for _, records := range n.records {
		n.proof.Add(n.config.Of(records.Role).Host, records)
	}
	parts := []part{n.broker.Run, n.proof.Run}
	for role, agent := range n.agents {
		parts = append(parts, func(ctx context.Context) error {
			if role == config.Metadata {
				// A stock metadata agent holds up no other role, since it shares no namespace with them.
				stockagents.Await(ctx, []config.Role{role}, func(found stockagents.Agent) {
					n.log.Warn("the metadata role sends no state report while the stock agent runs", "agent", found.String())
				})
			}
			return agent.Run(ctx)
		})
	}
	running, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	<-startParts(running, parts, fail)
	if ctx.Err() != nil {
		return nil //nolint:nilerr // Being told to stop is no fault.
	}
	return context.Cause(running)
}

func (n *neutronSource) confirmHost() error { return n.proof.Confirm() }

func (n *neutronSource) reload() {}

func (n *neutronSource) reconfigure(role config.Role, settings *config.Settings) {
	n.agents[role].SetReporting(settings.Report.ReportInterval, settings.Report.LogHeartbeats)
}

func brokerFault(status rpcclient.Status) error {
	switch {
	case status.WaitingFor != "":
		return fmt.Errorf("another agent consumes the broker's queue %s; netagent changes nothing until it is stopped", status.WaitingFor)
	case !status.Connected:
		return fmt.Errorf("the broker is not connected: %w", cmp.Or(status.LastError, errors.New("trying "+status.Broker)))
	case status.Blocked != "":
		return fmt.Errorf("the broker refuses messages: %s", status.Blocked)
	}
	return nil
}

func (n *neutronSource) serverFault() error {
	for _, role := range n.config.Roles {
		report := n.agents[role].Status()
		if report.Err != nil {
			return report.Err
		}
		// The metadata role may be waiting for a stock agent, and the other roles show as well whether the server answers.
		if report.Accepted.IsZero() && (role != config.Metadata || len(n.config.Roles) == 1) {
			return errors.New("the first has had no answer yet")
		}
	}
	return nil
}

func (n *neutronSource) canSync() error {
	if err := brokerFault(n.broker.Status()); err != nil {
		return err
	}
	if doubt := n.proof.Doubt(); doubt != "" {
		return errors.New(doubt)
	}
	if err := n.serverFault(); err != nil {
		return fmt.Errorf("neutron-server does not accept state reports: %w", err)
	}
	return nil
}

func (n *neutronSource) describe(status *control.Status) {
	broker := n.broker.Status()
	status.HostDoubt = n.proof.Doubt()
	status.Broker = &control.Broker{
		Connected: broker.Connected, Address: broker.Broker, Since: broker.Since,
		Connections: broker.Connections, BadMessages: broker.BadMessages,
	}
	for _, missing := range broker.Missing {
		status.Broker.MissingListeners = append(status.Broker.MissingListeners,
			fmt.Sprintf("no notice arrives by the queue %s: %v", missing.Name, missing.Err))
	}
	if err := brokerFault(broker); err != nil {
		status.Broker.Error = err.Error()
	} else if err := n.serverFault(); err != nil && status.HostDoubt == "" {
		status.Broker.ServerError = err.Error()
	}
}
