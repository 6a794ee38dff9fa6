package daemon

import (
	"context"
	"errors"

	"golang.org/x/sync/errgroup"

	"netagent/cmd/netagent/internal/config"
	"netagent/cmd/netagent/internal/standalone"
	"netagent/pkg/dhcp"
	"netagent/pkg/l3"
	"netagent/pkg/l3/ext/all"
	"netagent/pkg/netutil/bridges"
	"netagent/pkg/neutron/rpc"
)

// Cleanup removes what the roles made, and names each thing. It holds the daemon's locks, so the two exclude each other.
func Cleanup(ctx context.Context, options Options, dryRun bool) (removed []string, err error) {
	d, err := prepare(options, true)
	if err != nil {
		return nil, err
	}
	if !dryRun {
		// Its sockets would keep the namespaces alive.
		if _, err := d.guestOptions().Home.Release(); err != nil {
			return nil, err
		}
	}
	var steps []func() ([]string, error)
	if d.Config.Of(config.L3) != nil {
		routers, settings := d.l3Options(), d.Config.Of(config.L3)
		// All of them, as one may have been turned off since it left something. A removal asks the server nothing.
		routers.Extensions, err = all.Extensions(settings.ExtensionSettings).Enable(all.Names(), rpc.L3Client{})
		if err != nil {
			return nil, err
		}
		steps = append(steps,
			func() ([]string, error) { return l3.Cleanup(ctx, routers, dryRun) },
			func() ([]string, error) { return dhcp.CleanupDistributed(d.dhcpOptions(config.L3), dryRun) })
	}
	if d.Config.Of(config.DHCP) != nil {
		networks := d.dhcpOptions(config.DHCP)
		steps = append(steps, func() ([]string, error) { return dhcp.Cleanup(ctx, networks, dryRun) })
	}
	if d.Topology != "" && len(steps) > 0 {
		steps = append(steps, func() ([]string, error) { return bridges.Cleanup(ctx, d.Config.Of(config.L3) != nil, dryRun) })
	}

	var hosts errgroup.Group
	running, stop := context.WithCancel(ctx)
	for _, host := range d.hosts {
		hosts.Go(func() error { return host.Run(running) })
	}
	for _, step := range steps {
		items, stepErr := step()
		removed = append(removed, items...)
		err = errors.Join(err, stepErr)
	}
	stop()
	err = errors.Join(err, hosts.Wait())
	if err == nil && !dryRun {
		err = errors.Join(d.removeNames(), d.claim.Drop())
		for _, store := range d.stores {
			err = errors.Join(err, standalone.Forget(store))
		}
	}
	return removed, err
}
