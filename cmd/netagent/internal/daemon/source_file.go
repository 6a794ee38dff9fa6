package daemon

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"sync"

	"netagent/cmd/netagent/internal/config"
	"netagent/cmd/netagent/internal/standalone"
	"netagent/pkg/control"
	"netagent/pkg/netutil/bridges"
	"netagent/pkg/neutron"
)

// fileSource is a topology file in the place of neutron-server.
type fileSource struct {
	server *standalone.Server
	log    *slog.Logger
	notify func(neutron.Notice)
	// file and statePath are as status tells them.
	file, statePath string
	changing        sync.Mutex
	host            hostSide
}

func newFileSource(d *daemon) (source, error) {
	if err := d.openStores(d.Config.Roles[:1]); err != nil {
		return nil, err
	}
	options := standalone.OptionsOf(d.Config, d.Topology)
	options.Store, options.Logger = d.stores[d.Config.Shared().Host], d.log
	options.Claims = bridges.NewClaims(d.log)
	server, err := standalone.Open(options)
	if err != nil {
		return nil, BadInput{err}
	}
	f := &fileSource{server: server, log: d.log, notify: d.notifyAll, file: d.Topology, statePath: d.Config.Shared().StatePath}
	f.addHostSide(d, options.Claims)
	return f, nil
}

func (f *fileSource) servers(config.Role) servers {
	return servers{f.server, f.server, f.server, f.server}
}

func (f *fileSource) run(ctx context.Context) error {
	f.keepHost(ctx)
	f.notify(neutron.ResyncNeeded{Reason: "started"})
	return nil
}

func (f *fileSource) reload() {
	f.change(func() []neutron.Notice {
		notices, err := f.server.Reload()
		if err != nil {
			f.log.Error("the topology file is refused; what runs stays as it is", "error", err)
		} else {
			f.log.Info("the topology file is reloaded", "file", f.file, "changes", len(notices))
			f.keepHost(context.Background())
		}
		return notices
	})
}

// change passes on the notices of one change of the server's before another begins.
func (f *fileSource) change(step func() []neutron.Notice) {
	f.changing.Lock()
	defer f.changing.Unlock()
	for _, notice := range step() {
		f.notify(notice)
	}
}

// upstreamResolvFile names the servers behind systemd-resolved, whose loopback address no namespace can reach.
func upstreamResolvFile() string {
	const path = "/run/systemd/resolve/resolv.conf"
	if _, err := os.Stat(path); err != nil {
		return ""
	}
	return path
}

func (f *fileSource) reconfigure(config.Role, *config.Settings) {}

func (f *fileSource) canSync() error { return nil }

func (f *fileSource) describe(status *control.Status) {
	source := f.server.Source()
	status.Topology = &control.Topology{File: f.file, StatePath: f.statePath, LoadedAt: source.LoadedAt, FromCopy: source.FromCopy}
	status.Topology.FullPools = f.server.FullPools()
	status.Topology.HostProblems = f.host.problems()
	if source.Refusal != nil {
		status.Topology.Error = source.Refusal.Error()
	}
}

func (f *fileSource) confirmHost() error {
	return errors.New("with --topology, the host name decides nothing")
}
