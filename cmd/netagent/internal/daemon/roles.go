package daemon

import (
	"context"
	"time"

	"netagent/cmd/netagent/internal/config"
	"netagent/internal/wait"
	"netagent/pkg/dhcp"
	"netagent/pkg/l3"
	"netagent/pkg/l3/ext/all"
	"netagent/pkg/metadata"
	"netagent/pkg/netutil"
	"netagent/pkg/state"
)

// host returns one Host for all roles that plug their ports alike.
func (d *daemon) host(settings *config.Settings) *netutil.Host {
	if d.hosts[settings.Interface] == nil {
		options := settings.Interface
		options.Logger = d.log
		d.hosts[settings.Interface] = netutil.NewHost(options)
		d.parts = append(d.parts, d.hosts[settings.Interface].Run)
	}
	return d.hosts[settings.Interface]
}

// store returns one Store for all roles that have the same host name.
func (d *daemon) store(role config.Role) (*state.Store, error) {
	settings := d.Config.Of(role)
	if store := d.stores[settings.Host]; store != nil {
		return store, nil
	}
	store, err := state.Open(settings.StatePath, settings.Host, d.log)
	if err == nil {
		d.stores[settings.Host] = store
	}
	return store, err
}

func (d *daemon) addMetadata() {
	options := metadata.Options{Socket: d.Config.Shared().MetadataSocket, Logger: d.log}
	if settings := d.Config.Of(config.Metadata); settings != nil {
		log := d.logs[config.Metadata]
		options = metadata.Options{Server: d.source.metadataServer(log), Nova: settings.Nova, Socket: settings.MetadataSocket, Logger: log}
	}
	d.metadata = metadata.New(options)
	d.parts = append(d.parts, d.metadata.Run)
}

// dhcpOptions returns all but the server, from the view of one role.
func (d *daemon) dhcpOptions(role config.Role) (dhcp.Options, error) {
	settings := d.Config.Of(role)
	store, err := d.store(role)
	return dhcp.Options{
		Host: d.host(settings), HostName: settings.Host, Store: store, Logger: d.logs[role], Settings: settings.DHCP,
	}, err
}

func (d *daemon) l3Options() (options l3.Options, err error) {
	settings := d.Config.Of(config.L3)
	options = settings.L3
	options.Host = d.host(settings)
	options.HostName = settings.Host
	options.Logger = d.logs[config.L3]
	options.Store, err = d.store(config.L3)
	return options, err
}

func (d *daemon) addDHCP() error {
	options, err := d.dhcpOptions(config.DHCP)
	if err != nil {
		return err
	}
	options.Server = d.source.dhcpServer(options.HostName, options.Logger)
	options.Metadata = d.metadata
	if d.Topology == "" {
		options.Ports = d.source.metadataServer(options.Logger)
	}
	routersSynced := make(chan struct{})
	options.RoutersSynced = routersSynced
	d.networks = dhcp.New(options)
	d.roleLoops = append(d.roleLoops, d.networks.Run, func(ctx context.Context) error {
		d.awaitRouters(ctx)
		close(routersSynced)
		<-ctx.Done()
		return nil
	})
	return nil
}

// awaitRouters waits for the routers' first sync, but not for ever. The server shares its time among all calls, so
// after a reboot each other call delays the routers.
func (d *daemon) awaitRouters(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Minute)
	defer cancel()
	for d.routers != nil && !d.routers.Status().Sync.Ready && ctx.Err() == nil {
		wait.For(ctx, busyInterval)
	}
}

func (d *daemon) addL3() error {
	options, err := d.l3Options()
	if err != nil {
		return err
	}
	settings := d.Config.Of(config.L3)
	options.Server = d.source.l3Server(options.HostName, options.Logger)
	options.Extensions, err = all.Extensions.Enable(settings.Extensions, options.Server)
	if err != nil {
		return BadInput{err}
	}
	if settings.MetadataProxy {
		options.Metadata = d.metadata
	}
	if settings.DistributedDHCP {
		if err := d.addDistributedDHCP(); err != nil {
			return err
		}
		options.LocalInterfaces = d.distributed.SetInterfaces
	}
	d.routers = l3.New(options)
	d.roleLoops = append(d.roleLoops, d.routers.Run)
	return nil
}

// addDistributedDHCP works on the routers' ports, but gives the DHCP role's leases where that runs too.
func (d *daemon) addDistributedDHCP() error {
	options, err := d.dhcpOptions(config.L3)
	if err != nil {
		return err
	}
	options.Settings = d.Config.Leases()
	options.Server = d.source.dhcpServer(options.HostName, options.Logger)
	d.distributed = dhcp.NewDistributed(options)
	d.roleLoops = append(d.roleLoops, d.distributed.Run)
	return nil
}
