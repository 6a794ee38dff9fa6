// Package ha runs an HA router's keepalived and conntrackd. Both outlive the agent, and can pass between it and the
// stock agent.
package ha

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"time"

	"netagent/internal/panics"
	"netagent/internal/wait"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil/child"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
	"netagent/pkg/state"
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

// Instance is one router's daemons, whoever started them. One goroutine at a time may use it.
type Instance struct {
	Options
	store  *state.Store
	router neutron.ID
	// Ended is called, from another goroutine, when a daemon ends.
	Ended func()

	keepalived, conntrackd daemon
	loaded                 loaded
	// folder is the router's in RunPath, held open for keepalived: see entryConfig.
	folder *os.File
	flows  flows
	// unsaved holds the files in ConfsPath that could not be written.
	unsaved map[string]error
}

// daemon has two pid files. Only one that the stock agent or an earlier release started needs the second.
type daemon struct {
	own, inherited child.Process
	watched        int
	startedAt      time.Time
}

// found is a daemon at one moment. Its pid is zero unless it runs in the router's namespace.
type found struct {
	child.Process
	pid       int
	inherited bool
}

// New returns a router's instance. It starts nothing.
func New(options Options, store *state.Store, router neutron.ID) *Instance {
	i := &Instance{Options: options, store: store, router: router, unsaved: map[string]error{}}
	i.keepalived = i.newDaemon("keepalived", "keepalived.pid", i.stockFolder()+".pid.keepalived")
	i.conntrackd = i.newDaemon("conntrackd", "conntrackd.pid", i.stockPath("conntrackd.pid"))
	i.conntrackd.own.Foreground = true
	return i
}

func (i *Instance) newDaemon(program, pidFile, stockPIDFile string) daemon {
	return daemon{
		own:       child.Process{PIDFile: i.runPath(pidFile), Program: program, Marker: string(i.router)},
		inherited: child.Process{PIDFile: stockPIDFile, Program: program, Marker: string(i.router), Remove: i.store.RemoveAll},
	}
}

func (d *daemon) findIn(namespace spec.Namespace) (found, error) {
	for _, process := range []child.Process{d.own, d.inherited} {
		runs, err := process.RunsIn(namespace)
		if err == nil && !runs {
			continue
		}
		pid, findErr := process.Find()
		if err = errors.Join(err, findErr); err != nil {
			return found{}, fmt.Errorf("tell whether %s runs: %w", process.Program, err)
		}
		return found{process, pid, process.PIDFile != d.own.PIDFile}, nil
	}
	return found{}, nil
}

// stop ends the daemon in whatever namespace it runs.
func (d *daemon) stop(ctx context.Context) (stopped bool, err error) {
	for _, process := range []child.Process{d.own, d.inherited} {
		running, err := process.Running()
		if err == nil {
			err = process.Stop(ctx)
		}
		if err != nil {
			return stopped, err
		}
		if running {
			stopped, d.startedAt = true, time.Time{}
		}
	}
	return stopped, nil
}

// start fails for a daemon that has only just been started, so that one which cannot run is not forked in a loop.
func (d *daemon) start(ctx context.Context, namespace spec.Namespace, arguments ...string) error {
	if time.Since(d.startedAt) < shortestLife {
		return fmt.Errorf("%s ended right after its start; the system log says why", d.own.Program)
	}
	err := d.own.Start(ctx, namespace, append([]string{d.own.Program}, arguments...))
	if err == nil {
		d.startedAt = time.Now()
	}
	return err
}

// RunsIn reports whether keepalived runs in the namespace that has this name now. An error means that nobody can tell.
func (i *Instance) RunsIn(namespace spec.Namespace) (bool, error) {
	keepalived, err := i.keepalived.findIn(namespace)
	return keepalived.pid != 0, err
}

// Differences lists what Run would do.
func (i *Instance) Differences(vrrp *plan.VRRP) (changes []spec.Change, err error) {
	keepalived, keepalivedErr := i.keepalived.findIn(vrrp.Namespace)
	conntrackd, conntrackdErr := i.conntrackd.findIn(vrrp.Namespace)
	if err := errors.Join(keepalivedErr, conntrackdErr); err != nil {
		return nil, err
	}
	if keepalived.pid == 0 {
		changes = append(changes, daemonChange(spec.ActionAdd, "keepalived"))
	} else if !holds(i.runPath(keepalivedFile), i.keepalivedConfig(vrrp)) {
		changes = append(changes, daemonChange(spec.ActionChange, "keepalived"))
	}
	if i.Conntrackd && !i.isCurrent(conntrackd, vrrp) {
		changes = append(changes, daemonChange(spec.ActionAdd, "conntrackd"))
	}
	return changes, nil
}

func daemonChange(action spec.Action, name string) spec.Change {
	return spec.Change{Kind: spec.KindProcess, Action: action, Detail: name}
}

// Run starts or reloads the daemons, for as much of the plan as has its devices. They are watched until ctx ends.
func (i *Instance) Run(ctx context.Context, vrrp *plan.VRRP) ([]spec.Change, error) {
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
func (i *Instance) watch(ctx context.Context, d *daemon, namespace spec.Namespace) error {
	process, err := d.findIn(namespace)
	if process.pid == 0 {
		return err
	}
	if !process.inherited {
		i.sharePID(d.inherited, process.pid)
	}
	if d.watched != process.pid {
		d.watched = process.pid
		go panics.Log("the watch of "+process.Program, func() {
			for process.Wait(ctx) != nil && ctx.Err() == nil {
				wait.For(ctx, time.Second)
			}
			if ctx.Err() == nil {
				i.Ended()
			}
		})
	}
	return nil
}

// Entered notes this host's state where a stock agent would look for it, and has conntrackd act on it.
func (i *Instance) Entered(ctx context.Context, namespace spec.Namespace, active bool) error {
	word := "backup"
	if active {
		word = "primary"
	}
	_ = i.share(i.stockPath("state"), word, 0o644) // Unsaved tells
	return i.directFlows(ctx, namespace, active)
}

// Stop ends both daemons.
func (i *Instance) Stop(ctx context.Context) (changes []spec.Change, err error) {
	stopped, err := i.stopKeepalived(ctx)
	if stopped {
		changes = append(changes, daemonChange(spec.ActionRemove, "keepalived"))
	}
	// While keepalived may still hold the router, its peers need the flows.
	if err == nil {
		err = i.stopConntrackd(ctx)
	}
	return changes, err
}

// Remove ends both daemons and removes their files.
func (i *Instance) Remove(ctx context.Context) ([]spec.Change, error) {
	changes, err := i.Stop(ctx)
	if err != nil {
		return changes, err
	}
	i.closeFolder()
	if err := i.store.RemoveAll(i.stockFolder()); err != nil && !state.IsDiskFault(err) {
		return changes, err
	}
	return changes, os.RemoveAll(i.runPath(""))
}

// Close leaves the daemons running, and lets a stock agent configure keepalived.
func (i *Instance) Close() {
	i.stopResending()
	if i.folder != nil {
		// keepalived must have read root's file by then.
		time.Sleep(time.Until(i.loaded.at.Add(reloadPause)))
	}
	i.closeFolder()
}
