package daemon

import (
	"context"
	"os"

	"netagent/cmd/netagent/internal/config"
	"netagent/internal/wait"
	"netagent/pkg/control"
	"netagent/pkg/neutron"
)

// source is where the roles learn what to serve: neutron-server, or a topology file.
type source interface {
	servers(role config.Role) servers
	run(ctx context.Context) error
	// reload answers SIGHUP, and reconfigure takes a role's settings as they are after it.
	reload()
	reconfigure(role config.Role, settings *config.Settings)
	// canSync returns an error while a full sync would not get a true answer.
	canSync() error
	describe(status *control.Status)
	// confirmHost takes an operator's word that the host name is right.
	confirmHost() error
}

// servers answer under one role's host name, and write to its log.
type servers struct {
	l3        neutron.L3Server
	dhcp      neutron.DHCPServer
	metadata  neutron.MetadataServer
	directory neutron.DirectoryServer
}

func (d *daemon) reloadOn(ctx context.Context, hangups <-chan os.Signal) error {
	current := d.Config
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-hangups:
			current = d.reloadConfig(current)
			d.source.reload()
		}
	}
}

func (d *daemon) notifyL3(notice neutron.Notice) {
	d.names.Notify(notice)
	if d.routers != nil {
		d.routers.Notify(notice)
	}
	if d.distributed != nil {
		d.distributed.Notify(notice)
	}
	d.noteSync(notice)
}

func (d *daemon) notifyDHCP(notice neutron.Notice) {
	d.names.Notify(notice)
	if d.networks != nil {
		d.networks.Notify(notice)
	}
	d.noteSync(notice)
}

func (d *daemon) notifyAll(notice neutron.Notice) {
	d.notifyL3(notice)
	d.notifyDHCP(notice)
}

func (d *daemon) noteSync(notice neutron.Notice) {
	if _, syncs := notice.(neutron.ResyncNeeded); syncs {
		wait.Signal(d.syncStarts)
	}
}
