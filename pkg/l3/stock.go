package l3

import (
	"context"
	"errors"
	"path/filepath"
	"slices"
	"syscall"

	"netagent/pkg/netutil/child"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// stockChild is a process of the stock agent's whose work this one does itself.
type stockChild struct {
	name string
	child.Process
	// unannounced ends it by SIGKILL, because it would answer SIGTERM by withdrawing a route or releasing a prefix.
	unannounced bool
	files       []string
}

func (a *Agent) stockChildren(router neutron.ID) []stockChild {
	id := string(router)
	process := func(program, pidFile string) child.Process {
		return child.Process{PIDFile: pidFile, Program: program, Marker: id, Remove: a.options.Store.RemoveAll}
	}
	external := filepath.Join(a.options.ExternalPIDs, id)
	children := []stockChild{
		{"haproxy", process("haproxy", external+".pid.haproxy"), false, []string{a.options.Store.Path("ns-metadata-proxy", id+".conf")}},
		{"radvd", process("radvd", external+".pid.radvd"), true, []string{filepath.Join(a.options.RAConfs, id+".radvd.conf")}},
	}
	for _, suffix := range []string{".monitor.pid.neutron-keepalived-state-change-monitor", ".monitor.pid"} {
		monitor := process("neutron-keepalived-state-change", external+suffix)
		monitor.OnHost = true
		children = append(children, stockChild{"the HA state monitor", monitor, false, nil})
	}
	folders, _ := filepath.Glob(filepath.Join(a.options.PDConfs, id+":*"))
	for _, folder := range folders {
		dibbler := process("dibbler-client", filepath.Join(folder, "client.pid"))
		children = append(children, stockChild{"dibbler", dibbler, true, []string{folder}})
	}
	return children
}

// stockChildrenRun is also true if nobody can tell.
func (a *Agent) stockChildrenRun(router neutron.ID) bool {
	return slices.ContainsFunc(a.stockChildren(router), func(c stockChild) bool {
		running, err := c.Running()
		return running || err != nil
	})
}

func (a *Agent) endStockChildren(ctx context.Context, router neutron.ID) (changes []spec.Change, err error) {
	for _, c := range a.stockChildren(router) {
		running, findErr := c.Running()
		if findErr != nil {
			err = errors.Join(err, findErr)
			continue
		}
		if running {
			changes = append(changes, spec.Removed(spec.KindProcess, c.name))
			if c.unannounced && c.Signal(syscall.SIGKILL) == nil {
				err = errors.Join(err, c.Wait(ctx))
			}
		}
		_, stopErr := c.Stop(ctx)
		err = errors.Join(err, stopErr)
		for _, file := range c.files {
			// Nothing reads these again, so a disk that keeps them must not fail the router.
			_ = a.options.Store.RemoveAll(file)
		}
	}
	return changes, err
}
