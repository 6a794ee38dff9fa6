// Package child starts, adopts and stops daemons that outlive the agent, such as dnsmasq and keepalived.
package child

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// termGrace is how long a daemon has to act on SIGTERM. keepalived takes a second to say goodbye.
const termGrace = 5 * time.Second

// errNotRunning means that the pid file names no process that has the marker.
var errNotRunning = errors.New("not running")

// Process is a daemon, whoever started it. It runs if PIDFile names a process whose command line contains Marker.
// No other process is ever signalled, even if the number is reused meanwhile.
type Process struct {
	PIDFile string
	// Marker is usually the id of the router or network. An empty one matches nothing.
	Marker string
	// Foreground is for a program that neither forks nor writes a pid file: Start writes it.
	Foreground bool
}

// PID returns the daemon's process id, if it runs.
func (p Process) PID() (int, bool) {
	text, err := os.ReadFile(p.PIDFile)
	if err != nil || p.Marker == "" {
		return 0, false
	}
	pid, err := strconv.Atoi(string(bytes.TrimSpace(text)))
	if err != nil || pid <= 1 || pid == os.Getpid() || !p.marks(pid) {
		return 0, false
	}
	return pid, true
}

// marks is false for a zombie, whose command line is empty.
func (p Process) marks(pid int) bool {
	commandLine, err := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/cmdline")
	return err == nil && bytes.Contains(bytes.ReplaceAll(commandLine, []byte{0}, []byte{' '}), []byte(p.Marker))
}

func (p Process) open() (pidFD, error) {
	pid, running := p.PID()
	if !running {
		return pidFD{}, errNotRunning
	}
	process, err := openPID(pid)
	if err != nil {
		return pidFD{}, err
	}
	// The number may have passed to another process before the descriptor pinned it.
	if !p.marks(pid) {
		process.close()
		return pidFD{}, errNotRunning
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

// Wait returns nil once the daemon has ended, at once if it does not run, and otherwise the context's error.
// It neither polls nor holds a thread.
func (p Process) Wait(ctx context.Context) error {
	process, err := p.open()
	if errors.Is(err, errNotRunning) {
		return nil
	} else if err != nil {
		return err
	}
	defer process.close()
	return process.wait(ctx)
}

// Stop ends the daemon, by SIGTERM and after five seconds by SIGKILL, and removes the pid file. It is no error
// if the daemon does not run.
func (p Process) Stop(ctx context.Context) error {
	process, err := p.open()
	if err == nil {
		defer process.close()
		err = process.end(ctx, termGrace)
	}
	if err != nil && !errors.Is(err, errNotRunning) {
		return fmt.Errorf("stop the process of %s: %w", p.PIDFile, err)
	}
	return p.removePIDFile()
}

func (p Process) removePIDFile() error {
	if err := os.Remove(p.PIDFile); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
