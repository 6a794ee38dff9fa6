package daemon

import (
	"path/filepath"
	"slices"

	"netagent/cmd/netagent/internal/claim"
	"netagent/cmd/netagent/internal/config"
	"netagent/pkg/control"
	"netagent/pkg/dhcp"
	"netagent/pkg/guest/monitor"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/stock"
)

func homeOf(roles []config.Role) monitor.Home {
	// The commands take every socket in the run directory itself for a daemon's.
	home := monitor.Home{Directory: filepath.Join(control.RunDirectory, "guests")}
	for _, role := range roles {
		home.Roles = append(home.Roles, string(role))
	}
	return home
}

func (d *daemon) guestOptions() monitor.Options {
	options := monitor.Options{Logger: d.log}
	// Several agents on a host may have the metadata role, but each of the others belongs to one.
	roles := d.Config.NamespaceRoles()
	for _, role := range roles {
		options.Signs = append(options.Signs, claim.RecordPath(role))
	}
	if len(roles) == 0 {
		roles = d.Config.Roles
	}
	options.Home = homeOf(roles)
	options.Foreign = func(ns spec.Namespace) bool {
		return !slices.ContainsFunc(roles, func(role config.Role) bool { return claim.Owns(role, ns) })
	}
	if settings := d.Config.Of(config.L3); settings != nil {
		options.Signs = append(options.Signs, filepath.Join(settings.StatePath, stock.L3AgentSocket))
		options.Settings = settings.Guests
		options.Settings.HostName = settings.Host
	}
	if settings := d.Config.Of(config.DHCP); settings != nil && settings.DHCP.Driver == dhcp.Native {
		resolver := settings.DHCP.Dnsmasq
		options.Settings.DNSServers = resolver.DNSServers
		options.Settings.HostResolver = resolver.LocalResolver && len(resolver.DNSServers) == 0
	}
	options.Settings.AsksNova = d.Config.Of(config.Metadata) != nil
	return options
}
