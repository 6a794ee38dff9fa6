package daemon

import (
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"netagent/cmd/netagent/internal/claim"
	"netagent/cmd/netagent/internal/config"
	"netagent/cmd/netagent/internal/process"
	"netagent/pkg/control"
	"netagent/pkg/dhcp"
	"netagent/pkg/guest/monitor"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/stock"
)

func homeIn(runDirectory string, roles []string) monitor.Home {
	// The commands take every socket in the run directory itself for a daemon's.
	return monitor.Home{Directory: filepath.Join(runDirectory, "guests"), Roles: roles}
}

func (d *daemon) guestOptions() monitor.Options {
	options := monitor.Options{Logger: d.log}
	roles := d.Config.NamespaceRoles()
	for _, role := range roles {
		options.Signs = append(options.Signs, claim.RecordPath(role))
	}
	options.Home = homeIn(d.runDirectory, config.Names(roles))
	if len(roles) == 0 {
		// Each other role belongs to one agent on a host, but this one only to one on a state_path.
		options.Home.Roles = []string{string(config.Metadata) + "-" + control.Tag(d.Config.Shared().StatePath)}
		// It alone may run without capabilities, since it opens nothing in a namespace.
		options.KeepNetwork = !process.Has(unix.CAP_SYS_ADMIN)
		options.KeepUser = !process.Has(unix.CAP_SETUID, unix.CAP_SETGID, unix.CAP_SETPCAP)
	}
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
	if d.Topology != "" {
		options.Claimed = d.takeClaims
	}
	options.Settings.AsksNova = d.Config.Of(config.Metadata) != nil
	return options
}
