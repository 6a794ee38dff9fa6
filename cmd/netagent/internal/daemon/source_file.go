package daemon

import (
	"context"
	"errors"
	"log/slog"
	"sync/atomic"
	"time"

	"netagent/cmd/netagent/internal/config"
	"netagent/cmd/netagent/internal/standalone"
	"netagent/pkg/control"
	"netagent/pkg/neutron"
)

// fileSource is a topology file in the place of neutron-server.
type fileSource struct {
	server *standalone.Server
	log    *slog.Logger
	notify func(neutron.Notice)
	status atomic.Pointer[control.Topology]
}

func newFileSource(d *daemon) (source, error) {
	if err := d.openStores(d.Config.Roles[:1]); err != nil {
		return nil, err
	}
	server, err := standalone.Open(standalone.Options{
		Path: d.Topology, DNSDomain: d.Config.Leases().Domain, Store: d.stores[d.Config.Shared().Host], Logger: d.log,
	})
	if err != nil {
		return nil, BadInput{err}
	}
	f := &fileSource{server: server, log: d.log, notify: d.notifyAll}
	f.status.Store(&control.Topology{File: d.Topology, LoadedAt: time.Now()})
	return f, nil
}

func (f *fileSource) servers(config.Role) servers {
	return servers{f.server, f.server, f.server, f.server}
}

func (f *fileSource) run(context.Context) error {
	f.notify(neutron.ResyncNeeded{Reason: "started"})
	return nil
}

func (f *fileSource) reload() {
	status := *f.status.Load()
	notices, err := f.server.Reload()
	if err != nil {
		status.Error = err.Error()
		f.log.Error("the topology file is refused; what runs stays as it is", "error", err)
	} else {
		status.Error = ""
		status.LoadedAt = time.Now()
		f.log.Info("the topology file is reloaded", "file", status.File, "changes", len(notices))
	}
	for _, notice := range notices {
		f.notify(notice)
	}
	f.status.Store(&status)
}

func (f *fileSource) reconfigure(config.Role, *config.Settings) {}

func (f *fileSource) canSync() error { return nil }

func (f *fileSource) describe(status *control.Status) { status.Topology = f.status.Load() }

func (f *fileSource) confirmHost() error {
	return errors.New("with --topology, the host name decides nothing")
}
