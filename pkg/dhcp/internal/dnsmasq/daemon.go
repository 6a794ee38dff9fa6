package dnsmasq

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"netagent/pkg/dhcp/internal/model"
	"netagent/pkg/netutil"
	"netagent/pkg/netutil/child"
	"netagent/pkg/neutron"
)

const (
	// readTimeout is how long dnsmasq has to read its files.
	readTimeout = 10 * time.Second
	// restartTimeout bounds a stop and start, which go on when the agent exits.
	restartTimeout = 30 * time.Second
)

// daemon is the dnsmasq of one folder.
type daemon struct {
	supervisor *Supervisor
	network    neutron.ID
	process    child.Process
	supervised context.Context
	cancel     context.CancelFunc

	mutex    sync.Mutex
	instance Instance
	watched  bool
	// adopted is the command line of a dnsmasq whose files must stay as they are.
	adopted []string
	// loadedBy is the process that has read the files as they are now, or zero.
	loadedBy  int
	holders   map[netip.Addr]holder
	skipped   []string
	startedAt time.Time
}

func started(what string) []netutil.Change {
	return []netutil.Change{{Kind: "process", Action: "add", Detail: what}}
}

// converge makes the files and the process what the instance says.
func (d *daemon) converge(ctx context.Context) ([]netutil.Change, error) {
	settings := d.supervisor.Settings
	wanted, argv := settings.render(d.instance.Network), settings.commandLine(d.instance)
	if len(wanted.skipped) > 0 && !slices.Equal(wanted.skipped, d.skipped) {
		d.supervisor.Logger.Warn("dnsmasq cannot give some options", "network", d.network, "skipped", wanted.skipped)
	}
	d.skipped = wanted.skipped
	if err := d.write(wanted); err != nil {
		return nil, err
	}

	pid, running := d.process.PID()
	fault := "it did not run"
	if running {
		if fault = settings.unfit(d.instance, pid, argv); fault == "" && d.loadedBy != pid {
			fault = d.reload(ctx, wanted)
		}
	}
	var changes []netutil.Change
	if fault != "" {
		if err := d.restart(ctx, wanted, argv); err != nil {
			return nil, err
		}
		pid, _ = d.process.PID()
		changes = started("dnsmasq: " + fault)
	}
	d.loadedBy, d.holders = pid, wanted.holders
	return changes, nil
}

type namedFile struct {
	name string
	text []byte
}

func (f *files) list() []namedFile {
	return []namedFile{
		{serversFile, f.servers.Bytes()}, {namesFile, f.names.Bytes()}, {optsFile, f.opts.Bytes()}, {hostFile, f.host.Bytes()},
	}
}

func (f namedFile) current(instance Instance) bool {
	found, err := os.ReadFile(instance.path(f.name))
	return err == nil && bytes.Equal(found, f.text)
}

func (d *daemon) write(wanted *files) error {
	for _, file := range wanted.list() {
		if file.current(d.instance) {
			continue
		}
		d.loadedBy = 0
		if err := d.supervisor.Store.WriteFile(d.instance.path(file.name), file.text, 0o644); err != nil {
			return err
		}
	}
	return nil
}

// reload returns why the process must be restarted instead, if it must.
func (d *daemon) reload(ctx context.Context, wanted *files) (fault string) {
	leases := readLeases(d.instance.Folder)
	if err := d.untilRead(ctx, func() error { return d.process.Signal(syscall.SIGHUP) }); err != nil {
		return "its reload failed: " + err.Error()
	}
	// Only now, or the guest could renew its lease between the release and the reload.
	if !releaseStale(ctx, d.instance, leases, d.holders, wanted.holders) {
		return "it held leases of ports that went"
	}
	return ""
}

func (d *daemon) restart(ctx context.Context, wanted *files, argv []string) error {
	// An agent that is exiting must not end a dnsmasq without starting the next.
	if err := ctx.Err(); err != nil {
		return err
	}
	lasting, cancel := context.WithTimeout(context.WithoutCancel(ctx), restartTimeout)
	defer cancel()
	store, settings := d.supervisor.Store, d.supervisor.Settings
	if settings.LogDir != "" {
		if err := store.MkdirAll(settings.logFolder(d.instance)); err != nil {
			return fmt.Errorf("dnsmasq_base_log_dir: %w", err)
		}
	}
	// Before the stop, so that a full disk leaves the old process running. That one keeps the old file open.
	leases := readLeases(d.instance.Folder).servedBy(d.instance.Network.Own()).
		seed(d.holders, wanted.holders, d.instance.Network.Settings.LeaseDuration)
	if err := store.WriteFile(d.instance.path(leasesFile), leases, 0o644); err != nil {
		if _, running := d.process.PID(); running {
			return err
		}
		d.supervisor.Logger.Warn("dnsmasq starts with the leases that it had", "network", d.network, "error", err)
	}
	if err := d.process.Stop(lasting); err != nil {
		return err
	}
	d.startedAt = time.Now()
	return d.untilRead(ctx, func() error { return d.process.Start(lasting, d.instance.Namespace, argv) })
}

// untilRead runs cause, and waits until dnsmasq has read the last of its files. It answers nothing while it reads.
func (d *daemon) untilRead(ctx context.Context, cause func() error) error {
	last := d.instance.path(namesFile)
	if slices.ContainsFunc(d.instance.Network.Subnets, func(s model.Subnet) bool { return s.Served() }) {
		last = d.instance.path(optsFile)
	}
	read, stop, err := d.supervisor.reads.watch(last)
	if err != nil {
		return err
	}
	defer stop()
	if err := cause(); err != nil {
		return err
	}
	for deadline := time.Now().Add(readTimeout); time.Now().Before(deadline); {
		select {
		case <-read:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(100 * time.Millisecond):
		}
		if _, running := d.process.PID(); !running {
			return errors.New("dnsmasq died while it read its files")
		}
	}
	return fmt.Errorf("dnsmasq did not read %s within %v: the user that it runs as must be able to", last, readTimeout)
}

// unfit returns why a running process cannot serve the instance, whatever its files say.
func (s Settings) unfit(instance Instance, pid int, argv []string) (fault string) {
	if !equivalent(commandLineOf(pid), argv) {
		return "its command line was out of date"
	}
	if !runsIn(instance.Namespace, pid) {
		return "its namespace was made anew"
	}
	config, configErr := os.Stat(s.ConfigFile)
	start, startErr := os.Stat(instance.path(pidFile))
	if configErr == nil && startErr == nil && config.Mode().IsRegular() &&
		config.ModTime().After(start.ModTime()) && config.ModTime().Before(time.Now()) {
		return "dnsmasq_config_file changed"
	}
	return ""
}

func commandLineOf(pid int) []string {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
	return strings.Split(strings.TrimSuffix(string(text), "\x00"), "\x00")
}

// runsIn compares a file that each namespace has its own of, because /proc/PID/ns would need CAP_SYS_PTRACE.
func runsIn(namespace netutil.Namespace, pid int) bool {
	var ours os.FileInfo
	if namespace.Do(func() (err error) { ours, err = os.Stat("/proc/thread-self/net/dev"); return err }) != nil {
		return false
	}
	theirs, err := os.Stat(fmt.Sprintf("/proc/%d/net/dev", pid))
	return err == nil && os.SameFile(ours, theirs)
}

// Diff returns what Serve would change, and changes nothing.
func (s *Supervisor) Diff(instance Instance) (changes []netutil.Change) {
	if pid, running := Process(instance.Folder, instance.Network.ID).PID(); !running {
		changes = started("dnsmasq")
	} else if fault := s.Settings.unfit(instance, pid, s.Settings.commandLine(instance)); fault != "" {
		changes = started("dnsmasq: " + fault)
	}
	// A read of ours must not be taken for dnsmasq's.
	s.mutex.Lock()
	d := s.daemons[instance.Folder]
	s.mutex.Unlock()
	if d != nil {
		d.mutex.Lock()
		defer d.mutex.Unlock()
	}
	for _, file := range s.Settings.render(instance.Network).list() {
		if !file.current(instance) {
			changes = append(changes, netutil.Change{Kind: "file", Action: "change", Detail: instance.path(file.name)})
		}
	}
	return changes
}
