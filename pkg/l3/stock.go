package l3

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"netagent/pkg/netutil"
	"netagent/pkg/netutil/child"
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
	process := func(pidFile string) child.Process {
		return child.Process{PIDFile: filepath.Join(a.options.ExternalPIDs, id+pidFile), Marker: id}
	}
	children := []stockChild{
		{"haproxy", process(".pid.haproxy"), false, []string{a.options.Store.Path("ns-metadata-proxy", id+".conf")}},
		{"radvd", process(".pid.radvd"), true, []string{filepath.Join(a.options.RAConfs, id+".radvd.conf")}},
		{"the HA state monitor", process(".monitor.pid.neutron-keepalived-state-change-monitor"), false, nil},
		{"the HA state monitor", process(".monitor.pid"), false, nil},
	}
	folders, _ := filepath.Glob(filepath.Join(a.options.PDConfs, id+":*"))
	for _, folder := range folders {
		dibbler := child.Process{PIDFile: filepath.Join(folder, "client.pid"), Marker: id}
		children = append(children, stockChild{"dibbler", dibbler, true, []string{folder}})
	}
	return children
}

func (a *Agent) stockChildrenRun(router neutron.ID) bool {
	return slices.ContainsFunc(a.stockChildren(router), func(c stockChild) bool {
		_, running := c.PID()
		return running
	})
}

func (a *Agent) endStockChildren(ctx context.Context, router neutron.ID) (changes []netutil.Change, err error) {
	for _, c := range a.stockChildren(router) {
		if _, running := c.PID(); running {
			changes = append(changes, netutil.Change{Kind: "process", Action: "remove", Detail: c.name})
			if c.unannounced && c.Signal(syscall.SIGKILL) == nil {
				err = errors.Join(err, c.Wait(ctx))
			}
		}
		err = errors.Join(err, c.Stop(ctx))
		for _, file := range c.files {
			err = errors.Join(err, os.RemoveAll(file))
		}
	}
	return changes, err
}
