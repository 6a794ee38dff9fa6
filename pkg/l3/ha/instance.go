// Package ha runs an HA router's keepalived and conntrackd. Both outlive the agent, and can pass between it and the
// stock agent.
package ha

import (
	"context"
	"errors"
	"net/netip"
	"os"
	"time"

	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil/child"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
	"netagent/pkg/stock"
)

const shortestLife = 2 * time.Second

// Options are the same for every router.
type Options struct {
	// ConfsPath is the stock agent's folder of the daemons' files.
	ConfsPath string
	// RunPath is the folder of the files that the daemons really use. Only root may be able to change it.
	RunPath                string
	AdvertInterval         time.Duration
	AuthType, AuthPassword string
	// HealthCheckInterval is zero for no pings of the gateway.
	HealthCheckInterval time.Duration

	// Conntrackd keeps connections over a failover.
	Conntrackd          bool
	ConntrackdMulticast netip.Addr
	// ConntrackdGroup, plus a router's VRRP id, is that router's UDP port.
	ConntrackdGroup                         int
	ConntrackdHashSize, ConntrackdHashLimit int
	// ConntrackdEventBuffer takes the kernel's events, and grows up to ConntrackdEventBufferLimit. Both are in bytes.
	ConntrackdEventBuffer, ConntrackdEventBufferLimit int
	// ConntrackdSendBuffer and ConntrackdReceiveBuffer are those of the multicast sockets, in bytes.
	ConntrackdSendBuffer, ConntrackdReceiveBuffer int
	// ResendInterval is the time after which the active host sends all its flows again.
	ResendInterval time.Duration
}

// instance is one router's daemons, whoever started them. One goroutine at a time may use it.
type instance struct {
	Options
	stock  *stock.HAFiles
	router neutron.ID
	// ended is called, from another goroutine, when a daemon ends.
	ended func()

	// vrrp is the process that keepalived forks, and which outlives one that is killed.
	keepalived, vrrp, conntrackd child.Supervisor
	loaded                       loaded
	// folder is the router's in RunPath, held open for keepalived: see entryConfig.
	folder *os.File
	flows  flows
}

func newInstance(node *Node, router neutron.ID, ended func()) *instance {
	i := &instance{Options: node.Options, router: router, ended: ended, stock: stock.NewHAFiles(node.Store, node.Options.ConfsPath, router)}
	i.keepalived = i.newSupervisor("keepalived.pid", i.stock.Keepalived())
	i.vrrp = i.newSupervisor("vrrp.pid", i.stock.VRRP())
	i.conntrackd = i.newSupervisor("conntrackd.pid", i.stock.Conntrackd())
	i.conntrackd.Own.Foreground, i.conntrackd.Own.Dir = true, i.runPath("")
	return i
}

func (i *instance) newSupervisor(pidFile string, inherited child.Process) child.Supervisor {
	own := child.Process{PIDFile: i.runPath(pidFile), Program: inherited.Program, Marker: inherited.Marker}
	return child.Supervisor{Own: own, Inherited: inherited, ShortestLife: shortestLife}
}

// RunsIn reports whether keepalived runs in the namespace that has this name now. An error means that nobody can tell.
func (i *instance) RunsIn(ns spec.Namespace) (bool, error) {
	keepalived, err := i.keepalived.FindIn(ns)
	return keepalived.PID != 0, err
}

// Differences lists what Run would do.
func (i *instance) Differences(vrrp *plan.VRRP) (changes []spec.Change, err error) {
	keepalived, keepalivedErr := i.keepalived.FindIn(vrrp.Namespace)
	conntrackd, conntrackdErr := i.conntrackd.FindIn(vrrp.Namespace)
	if err := errors.Join(keepalivedErr, conntrackdErr); err != nil {
		return nil, err
	}
	replace, err := mayReplace(keepalived, vrrp)
	if err != nil {
		return nil, err
	}
	if keepalived.PID == 0 || replace {
		changes = append(changes, spec.Added(spec.KindProcess, "keepalived"))
	} else if !holds(i.runPath(keepalivedFile), i.keepalivedConfig(vrrp)) {
		changes = append(changes, spec.Changed(spec.KindProcess, "keepalived"))
	}
	if i.Conntrackd && !i.isCurrent(conntrackd, vrrp) {
		changes = append(changes, spec.Added(spec.KindProcess, "conntrackd"))
	} else if !i.Conntrackd && conntrackd.PID != 0 {
		changes = append(changes, spec.Removed(spec.KindProcess, "conntrackd"))
	}
	return changes, nil
}

// Run starts or reloads the daemons, for as much of the plan as has its devices. They are watched until ctx ends.
func (i *instance) Run(ctx context.Context, vrrp *plan.VRRP) ([]spec.Change, error) {
	devices, err := findDevices(vrrp)
	if err != nil {
		return nil, err
	}
	// keepalived exits if its file names a device that does not exist.
	vrrp = vrrp.Only(func(name string) bool { return devices[name] != namespace.Device{} })
	// First, so that a new standby has its peer's flows by the time that it could take over.
	synced, syncErr := i.runConntrackd(ctx, vrrp, devices[vrrp.Device])
	elected, err := i.runKeepalived(ctx, vrrp, devices)
	return append(synced, elected...), errors.Join(err, syncErr,
		i.watch(ctx, &i.keepalived, vrrp.Namespace), i.watch(ctx, &i.conntrackd, vrrp.Namespace))
}

// watch also tells a stock agent where the daemon is.
func (i *instance) watch(ctx context.Context, supervisor *child.Supervisor, ns spec.Namespace) error {
	daemon, err := supervisor.FindIn(ns)
	if daemon.PID == 0 {
		return err
	}
	if !daemon.Inherited {
		i.stock.WritePID(supervisor.Inherited, daemon.PID)
	}
	supervisor.Watch(ctx, daemon, i.ended)
	return nil
}

// Entered notes this host's state where a stock agent would look for it, and has conntrackd act on it.
func (i *instance) Entered(ctx context.Context, ns spec.Namespace, active bool) error {
	i.stock.WriteState(active)
	return i.directFlows(ctx, ns, active)
}

// Stop ends both daemons.
func (i *instance) Stop(ctx context.Context) (changes []spec.Change, err error) {
	stopped, err := i.Resign(ctx)
	if stopped {
		changes = append(changes, spec.Removed(spec.KindProcess, "keepalived"))
	}
	// While keepalived may still hold the router, its peers need the flows.
	if err == nil {
		err = i.stopConntrackd(ctx)
	}
	return changes, err
}

// Remove ends both daemons and removes their files.
func (i *instance) Remove(ctx context.Context) ([]spec.Change, error) {
	changes, err := i.Stop(ctx)
	if err != nil {
		return changes, err
	}
	i.closeFolder()
	if err := i.stock.Remove(); err != nil {
		return changes, err
	}
	return changes, os.RemoveAll(i.runPath(""))
}

// Close leaves the daemons running, and lets a stock agent configure keepalived.
func (i *instance) Close() {
	i.stopResending()
	if i.folder != nil {
		// keepalived must have read root's file by then.
		time.Sleep(time.Until(i.loaded.at.Add(reloadInterval)))
	}
	i.closeFolder()
}
