package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"netagent/cmd/netagent/internal/config"
	"netagent/cmd/netagent/internal/process"
	"netagent/pkg/dhcp"
	"netagent/pkg/guest/monitor"
	"netagent/pkg/inspect"
	"netagent/pkg/l3"
	"netagent/pkg/l3/ext/all"
	"netagent/pkg/metadata"
	"netagent/pkg/netutil"
	"netagent/pkg/neutron/rpc"
	"netagent/pkg/rpcclient"
	"netagent/pkg/state"
)

// connectTimeout is how long a plan waits for the broker.
const connectTimeout = 15 * time.Second

// Plan says what the roles' first sync would change. It takes no lock and joins no agent's queue, and its server and
// its files take no writes.
func Plan(ctx context.Context, options Options) (forecasts []inspect.Forecast, err error) {
	if options.Topology != "" {
		return nil, BadInput{errors.New("plan asks neutron-server; with --topology, use `netagent check` and `netagent diff`")}
	}
	if err := process.RequireCapabilities(); err != nil {
		return nil, err
	}
	// The log file is the daemon's, and the parts' faults come back as results.
	log := slog.New(slog.DiscardHandler)
	d := &daemon{
		Options: options, log: log, logs: map[config.Role]*slog.Logger{}, guests: monitor.New(monitor.Options{Logger: log}),
		hosts: map[netutil.Options]*netutil.Host{}, stores: map[string]*state.Store{},
	}
	for _, role := range d.Config.NamespaceRoles() {
		settings := d.Config.Of(role)
		d.logs[role] = log
		d.stores[settings.Host] = state.OpenReadOnly(settings.StatePath, settings.Host, log)
		d.host(settings)
	}
	broker := d.Config.Shared().Broker
	broker.ConnectionName = "netagent plan on " + d.Config.Shared().Host
	broker.Logger = log
	client, err := rpcclient.New(broker)
	if err != nil {
		return nil, BadInput{err}
	}

	running, stop := context.WithCancelCause(ctx)
	ended := startParts(running, append(d.parts, client.Run), stop)
	defer func() {
		stop(nil)
		<-ended
	}()
	if err := awaitBroker(running, client); err != nil {
		return nil, err
	}
	for _, role := range d.Config.NamespaceRoles() {
		more, err := d.forecast(running, role, rpc.ReadOnly(client))
		if err != nil {
			return nil, fmt.Errorf("%s: %w", role, cmp.Or(context.Cause(running), err))
		}
		forecasts = append(forecasts, more...)
	}
	return forecasts, nil
}

func awaitBroker(ctx context.Context, client *rpcclient.Client) error {
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	if _, err := client.Connected(ctx); err != nil {
		return cmp.Or(brokerFault(client.Status()), err)
	}
	return nil
}

func (d *daemon) forecast(ctx context.Context, role config.Role, server rpc.Transport) ([]inspect.Forecast, error) {
	settings := d.Config.Of(role)
	survey := rpc.NewSurvey(server, settings.Host, d.log)
	programs, err := survey.AgentPrograms(ctx)
	if err != nil {
		return nil, fmt.Errorf("ask for this host's agents: %w", err)
	}
	if !slices.Contains(programs, role.Program()) {
		return nil, fmt.Errorf("the server knows no %s on the host %q, so there is nothing to take over; check `host` and --role",
			role.Program(), settings.Host)
	}
	if err := d.host(settings).Ready(ctx); err != nil {
		return nil, err
	}
	if role == config.DHCP {
		options := d.dhcpOptions(role)
		options.Server = rpc.NewDHCPServer(server, settings.Host, d.log)
		return dhcp.Forecast(ctx, options, survey)
	}
	options := d.l3Options()
	options.Server = rpc.NewL3Server(server, settings.Host, d.log)
	options.Extensions, err = all.Extensions(settings.ExtensionSettings).Enable(settings.Extensions, options.Server)
	if err != nil {
		return nil, BadInput{err}
	}
	if settings.MetadataProxy {
		options.Metadata = metadata.New(metadata.Options{Guests: d.guests, Logger: d.log})
	}
	return l3.Forecast(ctx, options, survey)
}
