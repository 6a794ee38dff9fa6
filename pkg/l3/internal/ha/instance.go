// Package ha runs an HA router's keepalived and conntrackd. Both outlive the agent, and use the stock agent's files.
package ha

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"

	"netagent/internal/state"
	"netagent/pkg/l3/internal/plan"
	"netagent/pkg/netutil"
	"netagent/pkg/netutil/child"
	"netagent/pkg/neutron"
)

const (
	conntrackdLock   = "conntrackd.lock"
	conntrackdSocket = "conntrackd.ctl"
	// keepalived may miss, or die of, a reload that comes while it starts or reloads.
	reloadPause  = 700 * time.Millisecond
	shortestLife = 2 * time.Second
)

// Options are the same for every router.
type Options struct {
	// ConfsPath is the folder of the daemons' files.
	ConfsPath              string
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
}

// Instance is one router's daemons, whoever started them. One goroutine at a time may use it.
type Instance struct {
	Options
	store  *state.Store
	router neutron.ID
	// loadedAt is zero until this process has had keepalived read its file.
	loadedAt      time.Time
	reloadPending bool
	// flowsPending is set from becoming active until conntrackd has taken the peer's flows as its own.
	flowsPending bool
	// Ended is called, from another goroutine, when a daemon ends.
	Ended     func()
	watching  map[string]int
	startedAt map[string]time.Time
}

// New returns a router's instance. It starts nothing.
func New(options Options, store *state.Store, router neutron.ID) *Instance {
	return &Instance{Options: options, store: store, router: router, watching: map[string]int{}, startedAt: map[string]time.Time{}}
}

func (i *Instance) path(name string) string {
	return filepath.Join(i.ConfsPath, string(i.router), name)
}

func (i *Instance) keepalived() child.Process {
	return child.Process{PIDFile: filepath.Join(i.ConfsPath, string(i.router)+".pid.keepalived"), Marker: string(i.router)}
}

func (i *Instance) vrrpChild() child.Process {
	return child.Process{PIDFile: i.keepalived().PIDFile + "-vrrp", Marker: string(i.router)}
}

func (i *Instance) conntrackd() child.Process {
	return child.Process{PIDFile: i.path("conntrackd.pid"), Marker: string(i.router), Foreground: true}
}

// RunsIn reports whether keepalived runs in the namespace that has this name now.
func (i *Instance) RunsIn(namespace netutil.Namespace) bool { return runsIn(i.keepalived(), namespace) }

func runsIn(daemon child.Process, namespace netutil.Namespace) bool {
	pid, running := daemon.PID()
	if !running {
		return false
	}
	has, hasErr := os.Stat(fmt.Sprintf("/proc/%d/ns/net", pid))
	named, namedErr := os.Stat(filepath.Join("/run/netns", string(namespace)))
	return hasErr == nil && namedErr == nil && os.SameFile(has, named)
}

// Differences lists what Run would do.
func (i *Instance) Differences(vrrp *plan.VRRP) (changes []netutil.Change) {
	if !i.RunsIn(vrrp.Namespace) {
		changes = append(changes, daemonChange("add", "keepalived"))
	} else if !holds(i.path("keepalived.conf"), i.keepalivedConfig(vrrp)) {
		changes = append(changes, daemonChange("change", "keepalived"))
	}
	if i.Conntrackd && !runsIn(i.conntrackd(), vrrp.Namespace) {
		changes = append(changes, daemonChange("add", "conntrackd"))
	}
	return changes
}

func daemonChange(action, name string) netutil.Change {
	return netutil.Change{Kind: "process", Action: action, Detail: name}
}

func holds(path, content string) bool {
	old, err := os.ReadFile(path)
	return err == nil && string(old) == content
}

func (i *Instance) write(path, content string, permissions fs.FileMode) (changed bool, err error) {
	if holds(path, content) {
		return false, nil
	}
	return true, i.store.WriteFile(path, []byte(content), permissions)
}

// Run starts or reloads the daemons. Set replugged when a device is new, which keepalived must look up again.
// The daemons are watched until ctx ends.
func (i *Instance) Run(ctx context.Context, vrrp *plan.VRRP, replugged bool) ([]netutil.Change, error) {
	// First, so that a new standby has its peer's flows by the time that it could take over.
	synced, syncErr := i.runConntrackd(ctx, vrrp)
	elected, err := i.runKeepalived(ctx, vrrp, replugged)
	i.watch(ctx, i.keepalived())
	i.watch(ctx, i.conntrackd())
	return append(synced, elected...), errors.Join(err, syncErr)
}

func (i *Instance) watch(ctx context.Context, daemon child.Process) {
	if pid, running := daemon.PID(); running && i.watching[daemon.PIDFile] != pid {
		i.watching[daemon.PIDFile] = pid
		go func() {
			if daemon.Wait(ctx) == nil {
				i.Ended()
			}
		}()
	}
}

func (i *Instance) runKeepalived(ctx context.Context, vrrp *plan.VRRP, replugged bool) (changes []netutil.Change, err error) {
	if i.checksHealth(vrrp) {
		if _, err := i.write(i.scriptPath(vrrp), healthScript(vrrp), 0o700); err != nil {
			return nil, err
		}
	}
	config, daemon := i.path("keepalived.conf"), i.keepalived()
	changed, err := i.write(config, i.keepalivedConfig(vrrp), 0o600)
	if err != nil {
		return nil, err
	}
	if !i.RunsIn(vrrp.Namespace) {
		if err := i.Resign(ctx); err != nil {
			return nil, err
		}
		argv := []string{"keepalived", "-P", "-f", config, "-p", daemon.PIDFile, "-r", i.vrrpChild().PIDFile}
		if err := i.start(ctx, daemon, vrrp, argv); err != nil {
			return nil, err
		}
		i.loadedAt, i.reloadPending = time.Now(), false
		return []netutil.Change{daemonChange("add", "keepalived")}, nil
	}
	if changed {
		changes = append(changes, daemonChange("change", "keepalived"))
	}
	// The process before us may have ended between writing the file and the signal.
	if i.reloadPending = i.reloadPending || changed || replugged || i.loadedAt.IsZero(); i.reloadPending {
		select {
		case <-time.After(time.Until(i.loadedAt.Add(reloadPause))):
		case <-ctx.Done():
		}
		if err := daemon.Signal(syscall.SIGHUP); err != nil {
			return changes, fmt.Errorf("reload keepalived: %w", err)
		}
		i.loadedAt, i.reloadPending = time.Now(), false
	}
	return changes, nil
}

func (i *Instance) runConntrackd(ctx context.Context, vrrp *plan.VRRP) ([]netutil.Change, error) {
	daemon, config := i.conntrackd(), i.path("conntrackd.conf")
	if !i.Conntrackd {
		return nil, daemon.Stop(ctx)
	}
	if runsIn(daemon, vrrp.Namespace) && holds(config, i.conntrackdConfig(vrrp)) {
		return nil, nil
	}
	if err := daemon.Stop(ctx); err != nil {
		return nil, err
	}
	if _, err := i.write(config, i.conntrackdConfig(vrrp), 0o644); err != nil {
		return nil, err
	}
	// One that was killed leaves these behind, and they would keep the next from starting.
	_, _ = os.Remove(i.path(conntrackdLock)), os.Remove(i.path(conntrackdSocket))
	if err := i.start(ctx, daemon, vrrp, []string{"conntrackd", "-C", config}); err != nil {
		return nil, err
	}
	return []netutil.Change{daemonChange("add", "conntrackd")}, nil
}

// start fails for a daemon that has only just been started, so that one which cannot run is not forked in a loop.
func (i *Instance) start(ctx context.Context, daemon child.Process, vrrp *plan.VRRP, argv []string) error {
	if time.Since(i.startedAt[daemon.PIDFile]) < shortestLife {
		return fmt.Errorf("%s ended right after its start; the system log says why", argv[0])
	}
	err := daemon.Start(ctx, vrrp.Namespace, argv)
	if err == nil {
		i.startedAt[daemon.PIDFile] = time.Now()
	}
	return err
}

// Entered notes this host's new state where a stock agent would look for it. A host that has become active takes
// the flows that its peer sent as its own, so that it can pass them on in turn.
func (i *Instance) Entered(ctx context.Context, active bool) error {
	word := "backup"
	if active {
		word = "primary"
	}
	changed, err := i.write(i.path("state"), word, 0o644)
	_, running := i.conntrackd().PID()
	if i.flowsPending = (i.flowsPending || changed) && active && running; i.flowsPending {
		ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
		defer cancel()
		for _, order := range []string{"-R", "-B"} {
			if output, failed := exec.CommandContext(ctx, "conntrackd", "-C", i.path("conntrackd.conf"), order).CombinedOutput(); failed != nil {
				return errors.Join(err, fmt.Errorf("conntrackd %s: %w: %s", order, failed, output))
			}
		}
		i.flowsPending = false
	}
	return err
}

// Resign ends keepalived. If it is active, it tells its peers to take over at once.
func (i *Instance) Resign(ctx context.Context) error {
	return errors.Join(i.keepalived().Stop(ctx), i.vrrpChild().Stop(ctx))
}

// Stop ends both daemons.
func (i *Instance) Stop(ctx context.Context) (changes []netutil.Change, err error) {
	if _, running := i.keepalived().PID(); running {
		changes = append(changes, daemonChange("remove", "keepalived"))
	}
	return changes, errors.Join(i.Resign(ctx), i.conntrackd().Stop(ctx))
}

// Remove ends both daemons and removes their files.
func (i *Instance) Remove(ctx context.Context) ([]netutil.Change, error) {
	changes, err := i.Stop(ctx)
	if err != nil {
		return changes, err
	}
	return changes, os.RemoveAll(i.path(""))
}
