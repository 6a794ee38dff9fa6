package ha

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"slices"
	"syscall"
	"time"

	"netagent/internal/wait"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil"
	"netagent/pkg/netutil/child"
	"netagent/pkg/netutil/child/environ"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

const (
	keepalivedFile = "keepalived.conf"
	entryFile      = "entry.conf"
	scriptFile     = "check.sh"
	// keepalived may miss, or die of, a reload that comes while it starts or reloads.
	reloadInterval = 700 * time.Millisecond
	// vrrpStartTimeout bounds the wait for keepalived's VRRP process, which starts a moment after it.
	vrrpStartTimeout = 2 * time.Second
	helpTimeout      = 5 * time.Second
)

// loaded is what this process has had keepalived read. It is zero at first: the process before may have ended between
// writing the file and the signal.
type loaded struct {
	at     time.Time
	pid    int
	config string
	// devices are what the names stood for. keepalived must look up again one that was plugged anew.
	devices map[string]namespace.Device
}

// findDevices returns those of the plan that exist. The daemons are left as they are while the HA device does not.
func findDevices(vrrp *plan.VRRP) (map[string]namespace.Device, error) {
	devices := map[string]namespace.Device{}
	for _, name := range vrrp.Devices() {
		device, err := namespace.FindDevice(vrrp.Namespace, name)
		if err == nil {
			devices[name] = device
		} else if name == vrrp.Device || !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
	}
	return devices, nil
}

func (i *instance) runKeepalived(ctx context.Context, vrrp *plan.VRRP, devices map[string]namespace.Device) (changes []spec.Change, err error) {
	running, err := i.keepalived.FindIn(vrrp.Namespace)
	if err != nil {
		return nil, err
	}
	config := i.keepalivedConfig(vrrp)
	changed := !holds(i.runPath(keepalivedFile), config)
	if i.checksHealth(vrrp) {
		if err := i.write(scriptFile, healthScript(vrrp)); err != nil {
			return nil, err
		}
	}
	replace, err := mayReplace(running, vrrp)
	if err != nil {
		return nil, err
	}
	switch {
	case running.PID == 0 || replace:
		running.PID, err = i.startKeepalived(ctx, vrrp, config, replace)
		if err != nil {
			return nil, err
		}
		changes = append(changes, spec.Added(spec.KindProcess, "keepalived"))
	case changed || i.loaded.pid != running.PID || i.loaded.config != config || !maps.Equal(i.loaded.devices, devices):
		if err := i.reloadKeepalived(ctx, running, config); err != nil {
			return nil, fmt.Errorf("reload keepalived: %w", err)
		}
		if changed {
			changes = append(changes, spec.Changed(spec.KindProcess, "keepalived"))
		}
	default:
		i.copyForStock(config)
		return nil, nil
	}
	i.loaded = loaded{time.Now(), running.PID, config, devices}
	i.copyForStock(config)
	return changes, nil
}

// mayReplace is true for a standby's keepalived that was started on the file in ConfsPath. It cannot be told to read
// another, and an active one cannot be replaced without a failover.
func mayReplace(running child.Daemon, vrrp *plan.VRRP) (bool, error) {
	if running.PID == 0 || !running.Inherited {
		return false, nil
	}
	observed, err := netutil.Observe(vrrp.Namespace)
	active := slices.ContainsFunc(observed.Links, func(link spec.ObservedLink) bool { return slices.Contains(link.Addresses, vrrp.PrimaryVIP) })
	return err == nil && !active, err
}

func (i *instance) startKeepalived(ctx context.Context, vrrp *plan.VRRP, config string, replace bool) (pid int, err error) {
	if err := i.writeKeepalived(config); err != nil {
		return 0, err
	}
	argv := []string{"keepalived", "-P", "-f", i.runPath(entryFile), "-p", i.keepalived.Own.PIDFile, "-r", i.vrrp.Own.PIDFile}
	if !child.InSideContainer("keepalived") && hasBFD(ctx) {
		// Such a build locks /run/bfd.pid while it starts, even with -P, and exits if another keepalived has the lock.
		argv = append(argv, "--bfd_pid", i.runPath("bfd.pid"))
	}
	if replace {
		// A standby has nothing to say, and SIGTERM would keep it out of the election for a second. Restart makes sure.
		_ = i.keepalived.Inherited.Signal(syscall.SIGKILL)
		_ = i.vrrp.Inherited.Signal(syscall.SIGKILL)
	}
	if err := i.keepalived.Restart(ctx, vrrp.Namespace, argv, func() error { return i.afterKeepalived(ctx) }); err != nil {
		return 0, err
	}
	i.awaitVRRP(ctx)
	return i.keepalived.Own.Find()
}

func (i *instance) awaitVRRP(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, vrrpStartTimeout)
	defer cancel()
	for ctx.Err() == nil {
		if running, _ := i.vrrp.Own.Running(); running {
			return
		}
		wait.For(ctx, 2*time.Millisecond)
	}
}

// hasBFD asks each time, since keepalived may be upgraded while the agent runs.
func hasBFD(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, helpTimeout)
	defer cancel()
	command := exec.CommandContext(ctx, "keepalived", "--help")
	command.Env = environ.Minimal()
	help, _ := command.CombinedOutput() // the start tells of a keepalived that cannot run
	return bytes.Contains(help, []byte("--bfd_pid"))
}

func (i *instance) reloadKeepalived(ctx context.Context, running child.Daemon, config string) error {
	wait.For(ctx, time.Until(i.loaded.at.Add(reloadInterval)))
	if err := i.writeKeepalived(config); err != nil {
		return err
	}
	if running.Inherited {
		if err := i.stock.Write(keepalivedFile, config, 0o600); err != nil {
			return err
		}
	}
	return running.Reload()
}

func (i *instance) writeKeepalived(config string) error {
	if err := errors.Join(i.write(keepalivedFile, config), i.write(i.choiceFile(), i.choiceConfig())); err != nil {
		return err
	}
	folder, err := os.Open(i.runPath(""))
	if err != nil {
		return err
	}
	if err := i.write(entryFile, i.entryConfig(folder)); err != nil {
		return errors.Join(err, folder.Close())
	}
	i.closeFolder()
	i.folder = folder
	return nil
}

func (i *instance) closeFolder() {
	if i.folder != nil {
		_ = i.folder.Close()
		i.folder = nil
	}
}

func (i *instance) copyForStock(config string) {
	_ = i.stock.Write(keepalivedFile, config, 0o600) // Unsaved tells
	if pid, _ := i.vrrp.Own.Find(); pid != 0 {
		i.stock.WritePID(i.vrrp.Inherited, pid)
	}
}

// Resign ends keepalived. If it is active, it tells its peers to take over at once.
func (i *instance) Resign(ctx context.Context) (stopped bool, err error) {
	stopped, err = i.keepalived.Stop(ctx)
	if err != nil {
		return stopped, err
	}
	return stopped, i.afterKeepalived(ctx)
}

// afterKeepalived clears away what an ended keepalived leaves.
func (i *instance) afterKeepalived(ctx context.Context) error {
	i.stock.ForgetUnsaved()
	_, err := i.vrrp.Stop(ctx)
	return err
}
