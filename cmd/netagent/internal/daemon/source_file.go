package daemon

import (
	"context"
	"errors"
	"log/slog"
	"sync/atomic"
	"time"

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
	store, err := d.store(d.Config.Roles[0])
	if err != nil {
		return nil, err
	}
	f := &fileSource{log: d.log}
	f.status.Store(&control.Topology{File: d.Topology, LoadedAt: time.Now()})
	f.server, err = standalone.Open(standalone.Options{Path: d.Topology, DNSDomain: d.Config.Leases().Domain, Store: store, Logger: d.log})
	if err != nil {
		return nil, BadInput{err}
	}
	return f, nil
}

func (f *fileSource) l3Server(string, *slog.Logger) neutron.L3Server { return f.server }

func (f *fileSource) dhcpServer(string, *slog.Logger) neutron.DHCPServer { return f.server }

func (f *fileSource) metadataServer(*slog.Logger) neutron.MetadataServer { return f.server }

func (f *fileSource) attach(d *daemon) { f.notify = d.notifyAll }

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

func (f *fileSource) canSync() error { return nil }

func (f *fileSource) describe(status *control.Status) { status.Topology = f.status.Load() }

func (f *fileSource) confirmHost() error {
	return errors.New("with --topology, the host name decides nothing")
}
