package daemon

import (
	"context"
	"net/netip"
	"slices"

	"netagent/cmd/netagent/internal/bugreport"
	"netagent/cmd/netagent/internal/config"
	"netagent/cmd/netagent/internal/health"
	"netagent/pkg/dhcp"
	"netagent/pkg/guest"
	"netagent/pkg/guest/dns"
	"netagent/pkg/guest/monitor/hostdns"
	"netagent/pkg/inspect"
)

// Layouts implements control.Daemon.
func (d *daemon) Layouts() []inspect.Layout {
	layouts := []inspect.Layout{}
	if d.routers != nil {
		layouts = append(layouts, d.routers.Layouts()...)
	}
	if d.networks != nil {
		layouts = append(layouts, d.networks.Layouts()...)
	}
	for i := range layouts {
		layouts[i].Label = d.names.Of(layouts[i].ID)
	}
	return layouts
}

// Guests implements control.Daemon.
func (d *daemon) Guests() []inspect.Target { return d.directory.Guests() }

// Account implements control.Daemon.
func (d *daemon) Account(ctx context.Context) []inspect.Document {
	return bugreport.Account(ctx, d.Config, d.reloaded.Load())
}

// Health implements control.Daemon.
func (d *daemon) Health() []inspect.Check { return d.health.Checks() }

func (d *daemon) newHealth() *health.Monitor {
	return health.New(health.Options{Layouts: d.Layouts, Metadata: d.metadata, DNS: d.upstreamDNS()})
}

func (d *daemon) upstreamDNS() (upstreams health.DNS) {
	settings := d.Config.Of(config.DHCP)
	if settings == nil {
		return upstreams
	}
	resolver := settings.DHCP.Dnsmasq
	if resolver.LocalResolver && len(resolver.DNSServers) == 0 {
		upstreams.Servers = hostdns.New("/etc/resolv.conf").Servers
		if settings.DHCP.Driver == dhcp.Native {
			upstreams.HostHasAsked = d.hasForwarded
		}
		return upstreams
	}
	var servers []netip.AddrPort
	for _, text := range resolver.DNSServers {
		// dnsmasq takes forms that we cannot ask by, such as one with a source address.
		if upstream, _ := dns.ParseUpstream(text); upstream.Address().IsValid() {
			servers = append(servers, upstream.Address())
		}
	}
	upstreams.Servers = func() []netip.AddrPort { return servers }
	return upstreams
}

func (d *daemon) hasForwarded() bool {
	outcomes, _ := d.guests.Counters(guest.NativeDHCP)
	return slices.ContainsFunc(outcomes, func(o inspect.Outcome) bool {
		return o.Count > 0 && (o.Result == "forwarded" || o.Result == "upstream_failed")
	})
}
