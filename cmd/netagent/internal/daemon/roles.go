package daemon

import (
	"context"
	"time"

	"netagent/cmd/netagent/internal/config"
	"netagent/cmd/netagent/internal/standalone"
	"netagent/internal/wait"
	"netagent/pkg/dhcp"
	"netagent/pkg/l3"
	"netagent/pkg/l3/ext/all"
	"netagent/pkg/metadata"
	"netagent/pkg/netutil"
	"netagent/pkg/state"
	"netagent/pkg/stock"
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

// openStores opens one Store for all roles that have the same host name.
func (d *daemon) openStores(roles []config.Role) (err error) {
	for _, role := range roles {
		settings := d.Config.Of(role)
		if d.stores[settings.Host] != nil {
			continue
		}
		d.stores[settings.Host], err = state.Open(settings.StatePath, settings.Host, d.log)
		if err != nil {
			return err
		}
	}
	return nil
}

func (d *daemon) addMetadata() {
	options := metadata.Options{Nova: d.Config.Shared().Nova, Socket: d.Config.Shared().MetadataSocket, Logger: d.log}
	if settings := d.Config.Of(config.Metadata); settings != nil {
		server := d.source.servers(config.Metadata).metadata
		options = metadata.Options{Server: server, Nova: settings.Nova, Socket: settings.MetadataSocket, Logger: d.logs[config.Metadata]}
	}
	if file, standalone := d.source.(*fileSource); standalone {
		options.Instances = file.server
	}
	options.Guests = d.guests
	if roles := d.Config.NamespaceRoles(); len(roles) > 0 {
		options.ProxyConfig = stock.Children{Store: d.stores[d.Config.Of(roles[0]).Host]}.ProxyConfig
	}
	d.metadata = metadata.New(options)
	d.parts = append(d.parts, d.metadata.Run)
}

// dhcpOptions returns all but the server, from the view of one role.
func (d *daemon) dhcpOptions(role config.Role) dhcp.Options {
	settings := d.Config.Of(role)
	return dhcp.Options{
		Host: d.host(settings), HostName: settings.Host, Store: d.stores[settings.Host], Logger: d.logs[role], Settings: settings.DHCP,
		Guests: d.guests, Names: d.names,
	}
}

func (d *daemon) l3Options() l3.Options {
	settings := d.Config.Of(config.L3)
	options := settings.L3
	options.HA.RunPath = haRunPath(settings)
	options.Host = d.host(settings)
	options.Guests = d.guests
	options.Names = d.names
	options.HostName = settings.Host
	options.Store = d.stores[settings.Host]
	options.Logger = d.logs[config.L3]
	return options
}

func (d *daemon) addDHCP() {
	options := d.dhcpOptions(config.DHCP)
	servers := d.source.servers(config.DHCP)
	options.Server = servers.dhcp
	options.Metadata = d.metadata
	if d.Topology == "" {
		options.Ports = servers.metadata
	} else {
		options.Dnsmasq.ResolvFile = upstreamResolvFile()
	}
	routersSynced := make(chan struct{})
	options.RoutersSynced = routersSynced
	d.networks = dhcp.New(options)
	d.roleLoops = append(d.roleLoops, d.networks.Run, func(ctx context.Context) error {
		d.awaitRouters(ctx)
		close(routersSynced)
		return nil
	})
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

func (d *daemon) addL3() (err error) {
	options := d.l3Options()
	settings := d.Config.Of(config.L3)
	options.Server = d.source.servers(config.L3).l3
	if d.Topology == "" {
		options.Extensions, err = all.Extensions(settings.ExtensionSettings).Enable(settings.Extensions, options.Server)
	} else {
		options.Extensions, err = standalone.Extensions()
	}
	if err != nil {
		return BadInput{err}
	}
	if settings.MetadataProxy {
		options.Metadata = d.metadata
	}
	if settings.DistributedDHCP {
		d.addDistributedDHCP()
		options.LocalInterfaces = d.distributed.SetInterfaces
	}
	d.routers = l3.New(options)
	d.roleLoops = append(d.roleLoops, d.routers.Run)
	return nil
}

// addDistributedDHCP works on the routers' ports, but gives the DHCP role's leases where that runs too.
func (d *daemon) addDistributedDHCP() {
	options := d.dhcpOptions(config.L3)
	options.Settings = d.Config.Leases()
	options.Server = d.source.servers(config.L3).dhcp
	d.distributed = dhcp.NewDistributed(options)
	d.roleLoops = append(d.roleLoops, d.distributed.Run)
}
