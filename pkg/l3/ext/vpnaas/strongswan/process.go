package strongswan

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"netagent/internal/retry"
	"netagent/pkg/netutil/child"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/state"
)

// The files in the folder that charon has for its pid folder. AppArmor lets it use only names that begin with "charon.".
const (
	charonPIDFile  = "charon.pid"
	starterPIDFile = "starter.charon.pid"
	viciSocket     = "charon.vici"
	strokeSocket   = "charon.ctl"
	secretsLink    = "charon.secrets"
	settingsFile   = "strongswan.conf"
	saltFile       = "salt"
	// stockLink leads to the stock agent's folder, if that agent can take this charon back.
	stockLink = "stock"
)

const (
	startTimeout = 15 * time.Second
	stopTimeout  = 20 * time.Second
)

func (d *Daemon) ownCharon() child.Process {
	return child.Process{PIDFile: d.runPath(charonPIDFile), Program: "charon", Marker: "charon"}
}

// stockProcess has nothing of the router on its command line, so it counts only in the router's namespace.
func (d *Daemon) stockProcess(program, pidFile string) child.Process {
	return child.Process{PIDFile: d.stockPath("var", "run", pidFile), Program: program, Marker: program, Remove: d.store.RemoveAll}
}

func (d *Daemon) findIn(ns spec.Namespace) (child.Daemon, error) {
	either := child.Supervisor{Own: d.ownCharon(), Inherited: d.stockProcess("charon", charonPIDFile)}
	return either.FindIn(ns)
}

// processes lists the router's IKE daemons, each starter before the charon that it would start again.
func (d *Daemon) processes(namespaces ...spec.Namespace) (found []child.Process, err error) {
	seen := map[int]bool{0: true}
	note := func(process child.Process, pid int, failure error) {
		if !seen[pid] {
			found = append(found, process)
		}
		seen[pid] = true
		err = errors.Join(err, failure)
	}
	for _, process := range []child.Process{d.starter.Own, d.ownCharon()} {
		pid, err := process.Find()
		note(process, pid, err)
	}
	for _, process := range []child.Process{
		d.stockProcess("starter", starterPIDFile), d.stockProcess("charon", charonPIDFile),
		d.stockProcess("pluto", "pluto.pid"), d.stockProcess("pluto", "pluto/pluto.pid"),
	} {
		for _, ns := range namespaces {
			pid, err := process.FindIn(ns)
			note(process, pid, err)
		}
	}
	return found, err
}

func stopped(processes []child.Process) (changes []spec.Change) {
	for _, process := range processes {
		changes = append(changes, spec.Removed(spec.KindProcess, process.Program))
	}
	return changes
}

func (d *Daemon) wouldStop(ns spec.Namespace) ([]spec.Change, error) {
	processes, err := d.processes(ns)
	return stopped(processes), err
}

func (d *Daemon) stop(ctx context.Context, namespaces ...spec.Namespace) ([]spec.Change, error) {
	d.Close()
	clear(d.attempts)
	clear(d.waiting)
	processes, err := d.processes(namespaces...)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, stopTimeout)
	defer cancel()
	for i, process := range processes {
		if _, err := process.Stop(ctx); err != nil {
			return stopped(processes[:i]), err
		}
	}
	for _, ns := range namespaces {
		err = errors.Join(err, flushIPsec(ns))
	}
	return stopped(processes), err
}

// flushIPsec ends the SAs and policies that a daemon leaves in the kernel when it is killed.
func flushIPsec(ns spec.Namespace) error {
	err := namespace.Do(ns, func() error {
		kernel, err := netlink.NewHandle(unix.NETLINK_XFRM)
		if err != nil {
			return err
		}
		defer kernel.Close()
		return errors.Join(kernel.XfrmPolicyFlush(), kernel.XfrmStateFlush(0))
	})
	if namespace.IgnoreMissing(err) == nil || errors.Is(err, unix.EPROTONOSUPPORT) {
		return nil
	}
	return fmt.Errorf("flush IPsec in %s: %w", ns, err)
}

// Remove ends the router's daemons in these namespaces, and removes their files, whichever agent made them.
func (d *Daemon) Remove(ctx context.Context, namespaces ...spec.Namespace) ([]spec.Change, error) {
	changes, err := d.stop(ctx, namespaces...)
	if err != nil {
		return changes, err
	}
	if err := d.store.RemoveAll(d.stockPath()); err != nil && !state.IsDiskFault(err) {
		return changes, err
	}
	return changes, os.RemoveAll(d.runPath())
}

// restart ends no daemon unless it has one to start.
func (d *Daemon) restart(ctx context.Context, ns spec.Namespace) ([]spec.Change, error) {
	in, err := d.find()
	if err != nil {
		return nil, err
	}
	changes, err := d.stop(ctx, ns)
	if err != nil {
		return changes, err
	}
	d.starter.Own.Binds, err = d.prepareFolder(in)
	if err != nil {
		return changes, fmt.Errorf("prepare charon's folder: %w", err)
	}
	if err := d.starter.Start(ctx, ns, []string{in.program("starter"), "--conf", filepath.Join(in.pids, d.starterFile())}); err != nil {
		return changes, err
	}
	return append(changes, spec.Added(spec.KindProcess, "charon")), nil
}

// starterFile is starter's ipsec.conf. Its name is the marker on starter's command line.
func (d *Daemon) starterFile() string { return string(d.router) + ".conf" }

// prepareFolder returns charon's view of the files. The paths of its pid file and of its settings are compiled in.
func (d *Daemon) prepareFolder(in installation) (binds []namespace.Bind, err error) {
	if err := errors.Join(os.RemoveAll(d.runPath()), os.MkdirAll(d.runPath(), 0o700), os.MkdirAll(in.pids, 0o755)); err != nil {
		return nil, err
	}
	err = errors.Join(
		os.WriteFile(d.runPath(settingsFile), []byte(d.strongswanConf(in)), 0o600),
		os.WriteFile(d.runPath(d.starterFile()), []byte("config setup\n"), 0o600))
	binds = append(binds, namespace.Bind{Source: d.runPath(settingsFile), Target: filepath.Join(in.configs, settingsFile)})

	// systemd's /dev/log leads into the folder that is about to be hidden.
	log, _ := filepath.EvalSymlinks("/dev/log")
	if below, hidden := strings.CutPrefix(filepath.Dir(log), in.pids+"/"); hidden {
		err = errors.Join(err, os.MkdirAll(d.runPath(below), 0o755))
		binds = append(binds, namespace.Bind{Source: filepath.Dir(log), Target: d.runPath(below)})
	}
	return slices.Concat(binds, d.stockView(in), []namespace.Bind{{Source: d.runPath(), Target: in.pids}}), err
}

// awaitStart waits for the pid file, which charon writes once its plugins have opened their sockets.
func (d *Daemon) awaitStart(ctx context.Context, ns spec.Namespace) (child.Daemon, *session, error) {
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	for backoff := (retry.Backoff{First: 5 * time.Millisecond, Max: 100 * time.Millisecond}); ctx.Err() == nil; backoff.Wait(ctx) {
		if running, _ := d.findIn(ns); running.PID != 0 {
			opened, err := dial(ctx, d.runPath(), running.PID)
			return running, opened, err
		}
	}
	return child.Daemon{}, nil, errors.New("charon does not start; the system log says why")
}
