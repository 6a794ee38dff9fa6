package dnsmasq

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"netagent/internal/wait"
	"netagent/pkg/guest/model"
	"netagent/pkg/netutil/child"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
	"netagent/pkg/state"
)

const (
	// readTimeout bounds the wait for a dnsmasq that is hard at work on its files, to less than a worker's deadline.
	readTimeout = 2 * time.Minute

	hungReason = "it was hung"
)

var errBusy = fmt.Errorf("dnsmasq is still at work on its files after %v: so large a network needs dhcp_driver = native", readTimeout)

// daemon is the dnsmasq of one folder.
type daemon struct {
	all        *Daemons
	network    neutron.ID
	supervised context.Context
	cancel     context.CancelFunc

	mu       sync.Mutex
	instance Instance
	// child needs no lock for its Own, which never changes.
	child   child.Supervisor
	watched bool
	// adopted is set while only saved state speaks for a running dnsmasq, so that it and its files must stay as they are.
	adopted bool
	// restartDue is why the next pass must start a new dnsmasq, if it must.
	restartDue string
	// loadedBy is the process that has read the files as they are now, or zero.
	loadedBy int
	holders  map[netip.Addr]holder
	skipped  []string
}

func started(what string) []spec.Change {
	return []spec.Change{spec.Added(spec.KindProcess, what)}
}

// converge makes the files and the process what the instance says.
func (d *daemon) converge(ctx context.Context) ([]spec.Change, error) {
	wanted := d.all.Settings.render(d.instance.Network)
	if len(wanted.skipped) > 0 && !slices.Equal(wanted.skipped, d.skipped) {
		d.all.Logger.Warn("dnsmasq cannot give some options", "network", d.network, "skipped", wanted.skipped)
	}
	d.skipped = wanted.skipped
	pid, err := d.child.Own.Find()
	if errors.Is(err, child.ErrUnseen) && d.filesAre(wanted) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	// On a disk that takes no writes, a running dnsmasq is left alone, and a dead one starts with the files that it had.
	writeErr := d.write(wanted)
	if writeErr != nil && (pid != 0 || !state.IsDiskFault(writeErr)) {
		return nil, writeErr
	}
	reason, err := d.refresh(ctx, pid, wanted)
	if err != nil {
		return nil, err
	}
	var changes []spec.Change
	if reason != "" {
		pid, err = d.restart(ctx, wanted)
		if err != nil {
			return nil, errors.Join(writeErr, err)
		}
		changes = started("dnsmasq: " + reason)
	}
	if writeErr == nil {
		d.loadedBy = pid
		d.holders = wanted.holders
	}
	return changes, writeErr
}

// refresh has a running dnsmasq read its files if need be. It returns why one must be started instead, if one must.
func (d *daemon) refresh(ctx context.Context, pid int, wanted *files) (reason string, err error) {
	if d.restartDue != "" {
		return d.restartDue, nil
	} else if pid == 0 {
		return "it did not run", nil
	}
	reason, err = d.all.restartReason(d.instance, pid)
	if reason != "" || err != nil || d.loadedBy == pid {
		return reason, err
	}
	return d.reload(ctx, wanted)
}

// filesAre tells whether a dnsmasq that is out of reach serves what is wanted, since its files are left as it read them.
func (d *daemon) filesAre(wanted *files) bool {
	for _, file := range wanted.list() {
		if !file.current(d.all.Store, d.instance) {
			return false
		}
	}
	return true
}

func (d *daemon) write(wanted *files) error {
	for _, file := range wanted.list() {
		if file.current(d.all.Store, d.instance) {
			continue
		}
		d.loadedBy = 0
		if err := d.all.Store.WriteFile(d.instance.path(file.name), file.text, 0o644); err != nil {
			return err
		}
	}
	return nil
}

func (d *daemon) reload(ctx context.Context, wanted *files) (reason string, err error) {
	leases := d.all.readLeases(d.instance.Folder)
	if leases.holdsSharableID(wanted.holders) {
		return "its leases went by client ids", nil
	}
	began := time.Now()
	switch err := d.reread(ctx); {
	case errors.Is(err, errHung):
		d.killHung()
		reason = hungReason
	case errors.Is(err, errDied):
		reason = "dnsmasq died while it read its files"
	case err != nil:
		return "", err
	// Only now, or the guest could renew its lease between the release and the reload.
	case !d.all.releaseStale(ctx, d.instance, leases, d.holders, wanted.holders):
		reason = "it held leases of ports that went"
	}
	if reason != "" && time.Since(began) > readTimeout/4 {
		// A start takes as long again, which is too long for one pass.
		d.restartDue = reason
		return "", errors.New("dnsmasq must be started again: " + reason)
	}
	return reason, nil
}

func (d *daemon) reread(ctx context.Context) error {
	read := d.lastRead()
	defer read.stop()
	read.watch()
	if err := d.child.Own.Reload(); err != nil {
		return err
	}
	_, err := d.awaitRead(ctx, read)
	return err
}

// killHung spares the restart the wait for SIGTERM to work. The restart tells if the process lives on.
func (d *daemon) killHung() {
	d.restartDue = hungReason
	_ = d.child.Own.Signal(syscall.SIGKILL)
}

// seed replaces the lease file. A running dnsmasq keeps the old one open.
func (d *daemon) seed(wanted *files) error {
	leases := d.all.readLeases(d.instance.Folder).servedBy(d.instance.Network.Own())
	return d.all.Store.WriteFile(d.instance.path(leasesFile), leases.seed(d.holders, wanted.holders), 0o644)
}

func (d *daemon) restart(ctx context.Context, wanted *files) (pid int, err error) {
	if err := ctx.Err(); err != nil {
		return 0, err
	}
	// All that can fail comes before the stop, so that the old process then goes on.
	argv, err := d.all.prepare(d.instance)
	if err != nil {
		return 0, err
	}
	if err := d.seed(wanted); err != nil {
		if running, _ := d.child.Own.Running(); running && d.restartDue != hungReason || !state.IsDiskFault(err) {
			return 0, err
		}
		// dnsmasq opens the file as root, and would follow a link.
		if info, missing := os.Lstat(d.instance.path(leasesFile)); missing == nil && !info.Mode().IsRegular() {
			return 0, err
		}
		d.all.Logger.Warn("dnsmasq starts with the leases that it had", "network", d.network, "error", err)
	}
	// An agent that is exiting must not end a dnsmasq without starting the next.
	lasting, cancel := wait.WithGrace(ctx)
	defer cancel()
	read := d.lastRead()
	defer read.stop()
	err = d.child.Restart(lasting, d.instance.Namespace, argv, func() error {
		d.restartDue = ""
		// Only now, or the old process could close the file as it ends. Guests are served even if the watch fails.
		read.watch()
		return nil
	})
	if err != nil {
		return 0, err
	}
	return d.awaitRead(ctx, read)
}

func (d *daemon) hangLimits() hangLimits {
	return hangLimits{stall: d.all.stallTimeout, cpu: cpuLimit(d.instance.Network.Len())}
}

// lastRead stands for the next read of the file that dnsmasq reads last, which marks the end of a start or reload.
func (d *daemon) lastRead() *fileRead {
	last := namesFile
	if slices.ContainsFunc(d.instance.Network.Subnets, func(s model.Subnet) bool { return s.Served() }) {
		last = optsFile
	}
	return &fileRead{watcher: &d.all.reads, path: d.instance.path(last)}
}

// awaitRead waits until dnsmasq has read its files and answers again.
func (d *daemon) awaitRead(ctx context.Context, read *fileRead) (pid int, err error) {
	if read.err != nil {
		return 0, read.err
	}
	pid, err = d.child.Own.Find()
	if pid == 0 {
		return 0, cmp.Or(err, errDied)
	}
	ctx, cancel := context.WithTimeoutCause(ctx, readTimeout, errBusy)
	defer cancel()
	p := newProbe(ctx, d.instance.Namespace)
	defer p.close()
	// dnsmasq answers nothing while it reads, so answers without a read mean that it could not open the file.
	var answers time.Duration
	unreadable := false
	err = d.hangLimits().await(ctx, pid, func() bool {
		select {
		case <-read.done:
			return true
		case <-time.After(pollInterval):
		}
		if p.ask(time.Millisecond) == answered {
			answers += pollInterval
		}
		unreadable = answers > d.all.stallTimeout/2
		return unreadable
	})
	if unreadable {
		return pid, fmt.Errorf("dnsmasq answers, but has not read %s: the user that it runs as must be able to", read.path)
	} else if err != nil {
		return pid, err
	}
	return pid, d.hangLimits().await(ctx, pid, func() bool { return p.responsive(pid, pollInterval) })
}
