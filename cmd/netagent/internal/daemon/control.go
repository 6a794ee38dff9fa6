package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"

	"netagent/cmd/netagent/internal/config"
	"netagent/pkg/control"
	"netagent/pkg/guest"
	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
)

// Roles implements control.Daemon.
func (d *daemon) Roles() (roles []inspect.Role) {
	if d.routers != nil {
		roles = append(roles, d.routers)
	}
	if file, standalone := d.source.(*fileSource); standalone && d.networks != nil {
		roles = append(roles, networksWithPorts{d.networks, file.server})
	} else if d.networks != nil {
		roles = append(roles, d.networks)
	}
	if d.distributed != nil {
		roles = append(roles, d.distributed)
	}
	return roles
}

// Status implements control.Daemon.
func (d *daemon) Status() control.Status {
	d.guests.Refresh()
	return d.status()
}

// status reads memory only, so its counters may be old.
func (d *daemon) status() control.Status {
	status := control.Status{
		Version: d.Version, Host: d.Config.Shared().Host, PID: os.Getpid(), StartedAt: d.startedAt,
		GuestServices: d.guests.Status(),
	}
	status.Metadata, status.MetadataOverloads = d.guests.Counters(guest.Metadata)
	d.source.describe(&status)
	if err := d.stockFault(); err != nil && status.Broker != nil {
		status.Broker.Error = err.Error()
	}
	for _, store := range d.stores {
		if err := store.Fault(); err != nil {
			status.StateError = err.Error()
		}
	}
	for _, role := range d.Roles() {
		status.Roles = append(status.Roles, d.withLabels(role.Status()))
	}
	if d.Config.Of(config.Metadata) != nil {
		// This role keeps nothing, and so has nothing to sync.
		status.Roles = append(status.Roles, inspect.RoleStatus{
			Role: string(config.Metadata), Sync: inspect.Sync{Ready: true}, Resources: []inspect.Resource{},
		})
	}
	return status
}

// Resync implements control.Daemon. A server that does not know this host would answer that it serves nothing, and
// the roles would act on that.
func (d *daemon) Resync() error {
	if err := cmp.Or(d.stockFault(), d.source.canSync()); err != nil {
		return fmt.Errorf("no sync is possible now, and one will follow by itself when it is: %w", err)
	}
	d.notifyAll(neutron.ResyncNeeded{Reason: "an operator asked"})
	return nil
}

// ConfirmHost implements control.Daemon.
func (d *daemon) ConfirmHost() error { return d.source.confirmHost() }

// Drain implements control.Daemon.
func (d *daemon) Drain(ctx context.Context) error {
	if err := d.canDrain(); err != nil {
		return err
	}
	return d.routers.Drain(ctx)
}

// Undrain implements control.Daemon.
func (d *daemon) Undrain(ctx context.Context) error {
	if err := d.canDrain(); err != nil {
		return err
	}
	return d.routers.Undrain(ctx)
}

func (d *daemon) canDrain() error {
	if d.routers == nil {
		return errors.New("the l3 role does not run here")
	}
	return d.stockFault()
}
