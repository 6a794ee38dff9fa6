// Package stock knows what Neutron's own agents keep on a host: the processes that they leave running, and the files
// that they need to take a router back.
package stock

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"netagent/pkg/netutil/child"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
	"netagent/pkg/state"
)

// Children finds and ends those of a stock agent's processes whose work netagent does itself.
type Children struct {
	Store *state.Store
	// ExternalPIDs, RAConfs and PDConfs are the settings of those names. Only routers need the last two.
	ExternalPIDs, RAConfs, PDConfs string
}

type leftover struct {
	child.Process
	name string
	// kill is for one that would answer SIGTERM by withdrawing a route or releasing a prefix.
	kill bool
	// config is a file or a folder, or empty.
	config string
}

func process(store *state.Store, program string, id neutron.ID, pidFile string) child.Process {
	return child.Process{PIDFile: pidFile, Program: program, Marker: string(id), Remove: store.RemoveAll}
}

func (c Children) pidFile(id neutron.ID, suffix string) string {
	return filepath.Join(c.ExternalPIDs, string(id)+suffix)
}

func (c Children) haproxy(id neutron.ID) leftover {
	return leftover{
		Process: process(c.Store, "haproxy", id, c.pidFile(id, ".pid.haproxy")),
		name:    "haproxy", config: c.Store.Path("ns-metadata-proxy", string(id)+".conf"),
	}
}

// ProxyConfig is the file that a stock agent writes before it starts the metadata proxy of a network or a router. It
// makes the file's folder, so that the folder can be watched.
func (c Children) ProxyConfig(id neutron.ID) string {
	path := c.haproxy(id).config
	if _, err := os.Stat(filepath.Dir(path)); err != nil {
		_ = c.Store.MkdirAll(filepath.Dir(path)) // the watch tells if it is missing
	}
	return path
}

// L3AgentSocket is what the stock L3 agent makes in state_path when it starts.
const L3AgentSocket = "keepalived-state-change"

func (c Children) ofRouter(id neutron.ID) []leftover {
	all := []leftover{c.haproxy(id), {
		Process: process(c.Store, "radvd", id, c.pidFile(id, ".pid.radvd")),
		name:    "radvd", kill: true, config: filepath.Join(c.RAConfs, string(id)+".radvd.conf"),
	}}
	for _, suffix := range []string{".monitor.pid.neutron-keepalived-state-change-monitor", ".monitor.pid"} {
		monitor := process(c.Store, "neutron-keepalived-state-change", id, c.pidFile(id, suffix))
		monitor.OnHost = true
		all = append(all, leftover{Process: monitor, name: "the HA state monitor"})
	}
	folders, _ := filepath.Glob(filepath.Join(c.PDConfs, string(id)+":*"))
	for _, folder := range folders {
		dibbler := process(c.Store, "dibbler-client", id, filepath.Join(folder, "client.pid"))
		all = append(all, leftover{Process: dibbler, name: "dibbler", kill: true, config: folder})
	}
	return all
}

// Running reports whether any of a router's children runs. It is also true if nobody can tell.
func (c Children) Running(router neutron.ID) bool {
	return slices.ContainsFunc(c.ofRouter(router), func(l leftover) bool {
		running, err := l.Running()
		return running || err != nil
	})
}

// WouldEnd lists the changes that End would make.
func (c Children) WouldEnd(router neutron.ID) (changes []spec.Change, err error) {
	for _, l := range c.ofRouter(router) {
		running, findErr := l.Running()
		err = errors.Join(err, findErr)
		if running {
			changes = append(changes, spec.Removed(spec.KindProcess, l.name))
		}
	}
	return changes, err
}

// End ends a router's children, and removes their files.
func (c Children) End(ctx context.Context, router neutron.ID) (changes []spec.Change, err error) {
	for _, l := range c.ofRouter(router) {
		ended, endErr := l.end(ctx)
		changes = append(changes, ended...)
		err = errors.Join(err, endErr)
		if endErr == nil && l.config != "" {
			// Nothing reads it again, so a disk that keeps it must not fail the router.
			_ = c.Store.RemoveAll(l.config)
		}
	}
	return changes, err
}

// ProxyRuns reports whether the metadata proxy of a network or a router runs.
func (c Children) ProxyRuns(id neutron.ID) (bool, error) { return c.haproxy(id).Running() }

// EndProxy ends the metadata proxy of a network or a router, and removes its files.
func (c Children) EndProxy(ctx context.Context, id neutron.ID) ([]spec.Change, error) {
	proxy := c.haproxy(id)
	changes, err := proxy.end(ctx)
	if err != nil {
		return nil, err
	}
	return changes, c.Store.RemoveAll(proxy.config)
}

func (l leftover) end(ctx context.Context) (changes []spec.Change, err error) {
	running, err := l.Running()
	if err != nil {
		return nil, err
	}
	if running {
		changes = []spec.Change{spec.Removed(spec.KindProcess, l.name)}
		if l.kill && l.Signal(syscall.SIGKILL) == nil {
			err = l.Wait(ctx)
		}
	}
	_, stopErr := l.Stop(ctx)
	return changes, errors.Join(err, stopErr)
}
