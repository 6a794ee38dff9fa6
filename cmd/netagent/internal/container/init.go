package container

import (
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// leftoverTimeout outlasts a daemon's hand-over and its exit.
const leftoverTimeout = 25 * time.Second

// Init runs a program as a container's init does, and returns its exit code: it passes signals on, and reaps orphans.
// It needs a process of its own, as it would take the exit codes of other code's children.
//
// A shell that is told to stop tells none of its children. So what is left of the program's process group is then told
// too, and waited for.
func Init(path string, argv []string) (exitCode int, err error) {
	// This is for a container in the host's PID namespace.
	if err := unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0); err != nil {
		return 0, fmt.Errorf("adopt orphans: %w", err)
	}
	passed, deaths := make(chan os.Signal, 16), make(chan os.Signal, 1)
	signal.Notify(passed, unix.SIGTERM, unix.SIGINT, unix.SIGHUP, unix.SIGQUIT, unix.SIGABRT, unix.SIGUSR1, unix.SIGUSR2)
	signal.Notify(deaths, unix.SIGCHLD)
	_, noTerminal := unix.IoctlGetInt(unix.Stdin, unix.TIOCGPGRP)
	program, err := syscall.ForkExec(path, argv, &syscall.ProcAttr{
		Env: os.Environ(), Files: []uintptr{0, 1, 2}, Sys: &syscall.SysProcAttr{Setpgid: true, Foreground: noTerminal == nil},
	})
	if err != nil {
		return 0, fmt.Errorf("start %s: %w", path, err)
	}
	for {
		select {
		case received := <-passed:
			_ = unix.Kill(program, received.(syscall.Signal))
		case <-deaths:
			status, ended := reap()[program]
			if !ended {
				continue
			}
			endGroup(program, deaths)
			if status.Signaled() {
				return 128 + int(status.Signal()), nil
			}
			return status.ExitStatus(), nil
		}
	}
}

func reap() map[int]unix.WaitStatus {
	ended := map[int]unix.WaitStatus{}
	for {
		var status unix.WaitStatus
		pid, _ := unix.Wait4(-1, &status, unix.WNOHANG, nil)
		if pid <= 0 {
			return ended
		}
		ended[pid] = status
	}
}

// endGroup signals only the orphans, and not their own children: an iptables-restore must run to its end.
func endGroup(group int, deaths <-chan os.Signal) {
	told := map[int]bool{}
	for deadline := time.After(leftoverTimeout); ; reap() {
		left := false
		for _, orphan := range childrenOf(os.Getpid()) {
			if orphan.PGRP != group {
				continue
			}
			left = true
			if !told[orphan.PID] {
				told[orphan.PID] = true
				_ = unix.Kill(orphan.PID, unix.SIGTERM)
			}
		}
		if !left {
			return
		}
		select {
		case <-deaths:
		case <-deadline:
			return
		}
	}
}
