// Package child starts, adopts and stops daemons that outlive the agent, such as dnsmasq and keepalived.
package child

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"netagent/pkg/netutil/namespace"
)

// termGrace is how long a daemon has to act on SIGTERM. keepalived takes a second to say goodbye.
const termGrace = 5 * time.Second

// errNotRunning means that the pid file names no process that is the daemon.
var errNotRunning = errors.New("not running")

// Process is a daemon, whoever started it. Another user may write its pid file, so the process that the file names
// counts only if it runs Program with Marker in its command line, in a network namespace where root has put it.
// No other process is ever signalled, even if the number is reused meanwhile.
type Process struct {
	PIDFile string
	// Program is the name of the daemon's executable or script, without its folder. An empty one matches nothing.
	Program string
	// Marker is usually the id of the router or network. An empty one matches nothing.
	Marker string
	// Foreground is for a program that neither forks nor writes a pid file: its start writes one.
	Foreground bool
	// OnHost is for a daemon that may run in the host's own namespace, where any user can pose as it. Such a one may
	// be ended, and never relied on.
	OnHost bool
	// Binds give the daemon a view of the files of its own, for a program whose paths are compiled in.
	Binds []namespace.Bind
	// Dir, if set, is the working directory in which it starts.
	Dir string
	// Remove, if set, removes the pid file from a folder in which another user may have planted links.
	Remove func(path string) error
}

func (p Process) open() (pidFD, error) {
	pid, err := p.Find()
	if pid == 0 {
		return pidFD{}, cmp.Or(err, errNotRunning)
	}
	process, err := openPID(pid)
	if err != nil {
		return pidFD{}, err
	}
	// The number may have passed to another process before the descriptor pinned it.
	if matches, err := p.matches(pid); !matches {
		process.close()
		return pidFD{}, cmp.Or(err, errNotRunning)
	}
	return process, nil
}

// Signal sends a signal to the daemon. It is an error if there is none.
func (p Process) Signal(signal syscall.Signal) error {
	process, err := p.open()
	if err == nil {
		defer process.close()
		err = process.signal(signal)
	}
	if err != nil {
		return fmt.Errorf("send %s to the process of %s: %w", unix.SignalName(signal), p.PIDFile, err)
	}
	return nil
}

// Reload has the daemon read its files again.
func (p Process) Reload() error { return p.Signal(syscall.SIGHUP) }

// Wait returns nil once the daemon has ended, at once if it does not run, and otherwise the context's error.
// It holds no thread, and polls only for a daemon that is out of view.
func (p Process) Wait(ctx context.Context) error {
	process, err := p.open()
	if unseen, is := errors.AsType[*unseenError](err); is {
		return unseen.wait(ctx)
	} else if errors.Is(err, errNotRunning) {
		return nil
	} else if err != nil {
		return err
	}
	defer process.close()
	return process.wait(ctx)
}

// Stop ends the daemon, by SIGTERM and after five seconds by SIGKILL, removes the pid file, and reports whether the
// daemon ran. It is no error if the file stays: it then names no daemon.
func (p Process) Stop(ctx context.Context) (stopped bool, err error) {
	process, err := p.open()
	if err == nil {
		defer process.close()
		stopped = true
		err = process.end(ctx, termGrace)
	}
	if err != nil && !errors.Is(err, errNotRunning) {
		return false, fmt.Errorf("stop the process of %s: %w", p.PIDFile, err)
	}
	if stopped || !p.mayBeUnseen() {
		_ = p.removePIDFile()
	}
	return stopped, nil
}

func (p Process) removePIDFile() error {
	// A read-only disk refuses even to remove what is not there.
	if _, err := os.Lstat(p.PIDFile); err != nil {
		return unlessGone(err)
	}
	if p.Remove != nil {
		return p.Remove(p.PIDFile)
	}
	return unlessGone(os.Remove(p.PIDFile))
}
