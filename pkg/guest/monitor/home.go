package monitor

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"netagent/internal/sockpath"
	"netagent/pkg/guest/link"
)

// Home is where an agent's processes listen: each on a socket named guest-services.ROLE+ROLE.PID.PIDNAMESPACE.
type Home struct {
	// Directory must be root's alone.
	Directory string
	// Roles tell the processes of several agents on one host apart. An agent takes over those that share a role with it.
	// A role that several agents may have takes a hyphen and a tag. Without one it stands for all of them.
	Roles []string
}

func (h Home) pathOf(pid int) string {
	return filepath.Join(h.Directory, fmt.Sprintf("%s.%s.%d.%s", link.Command, strings.Join(h.Roles, "+"), pid, pidNamespace()))
}

// pidNamespace is needed since containers that share the directory have the same pids.
func pidNamespace() string {
	name, _ := os.Readlink("/proc/self/ns/pid")
	return strings.Trim(name, "pid:[]")
}

// listen makes the socket of a process whose pid is not known yet.
func (h Home) listen() (_ *os.File, path string, _ error) {
	path = h.pathOf(-os.Getpid())
	_ = os.Remove(path)
	if err := os.MkdirAll(h.Directory, 0o700); err != nil {
		return nil, "", err
	}
	listener, err := sockpath.Use(path, func(short string) (*net.UnixListener, error) {
		return net.ListenUnix("unix", &net.UnixAddr{Name: short, Net: "unix"})
	})
	if err != nil {
		return nil, "", err
	}
	listener.SetUnlinkOnClose(false)
	defer listener.Close()
	file, err := listener.File()
	return file, path, err
}

// connect returns the processes that share a role with h, and removes the sockets of those that have ended.
func (h Home) connect() (found []*process) {
	paths, _ := filepath.Glob(filepath.Join(h.Directory, link.Command+".*.*"))
	for _, path := range paths {
		fields := strings.Split(filepath.Base(path), ".")
		if !slices.ContainsFunc(strings.Split(fields[1], "+"), h.hasRole) {
			continue
		}
		conn, err := dial(path)
		if errors.Is(err, unix.ECONNREFUSED) {
			_ = os.Remove(path)
		}
		if err == nil {
			pid, _ := strconv.Atoi(fields[2])
			p := &process{conn: conn, pid: pid, path: path, isPredecessor: true}
			if len(fields) == 3 || fields[3] == pidNamespace() {
				p.handle = findProcess(pid)
			}
			found = append(found, p)
		}
	}
	return found
}

func (h Home) hasRole(role string) bool {
	untagged, _, _ := strings.Cut(role, "-")
	return slices.Contains(h.Roles, role) || slices.Contains(h.Roles, untagged)
}

// findProcess returns nil for a pid that is not such a process's, as when it is of another PID namespace.
func findProcess(pid int) *os.Process {
	handle, err := os.FindProcess(pid)
	running, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
	if err != nil || string(running) != strings.Join(commandLine, "\x00")+"\x00" {
		return nil
	}
	return handle
}

// ErrInUse means that a running agent feeds a process.
var ErrInUse = errors.New("netagent is running; stop it first")

// Release ends the processes that agents of these roles have left, and counts them. Their ports are then free.
func (h Home) Release() (ended int, err error) {
	for _, p := range h.connect() {
		go func() { _ = p.conn.Run(nil, processLimits) }()
		if p.release() {
			ended++
		} else {
			err = ErrInUse
		}
	}
	return ended, err
}

// release reports false if an agent is attached.
func (p *process) release() bool {
	// The process may not have noticed the end of its agent yet.
	const noticeTimeout, releaseTimeout = time.Second, 5 * time.Second
	ctx, cancel := context.WithTimeout(context.Background(), releaseTimeout)
	defer cancel()
	for began := time.Now(); time.Since(began) < noticeTimeout; time.Sleep(20 * time.Millisecond) {
		if released, err := link.Release.Do(ctx, p.conn, link.None{}); released || err != nil {
			p.kill()
			p.awaitEnd()
			return true
		}
	}
	p.conn.Close()
	return false
}

// closeHandle is for a killed process that is not our child, and so has no Wait to do it.
func (p *process) closeHandle() {
	p.awaitEnd() // others may wait by the handle
	// Without a pidfd there is nothing to close, and Release would change the pid under a concurrent kill.
	if p.handle != nil && p.handle.WithHandle(func(uintptr) {}) == nil {
		_ = p.handle.Release()
	}
}

// awaitEnd returns when a process that was killed has closed its descriptors, and so freed its ports.
func (p *process) awaitEnd() {
	const timeoutMilliseconds = 10_000
	if p.handle != nil {
		_ = p.handle.WithHandle(func(pidfd uintptr) {
			_, _ = unix.Poll([]unix.PollFd{{Fd: int32(pidfd), Events: unix.POLLIN}}, timeoutMilliseconds)
		})
	}
}
