// Package container is what netagent does differently as a container's main process: it can be the init, it finds
// places to write, it shows its connection to health checks, and it knows which mounts are wrong.
package container

import (
	"os"
	"path/filepath"
	"slices"

	"github.com/prometheus/procfs"

	"netagent/cmd/netagent/internal/config"
	"netagent/pkg/netutil/child"
)

// launchers end when the program that they started ends.
var launchers = []string{
	"sh", "ash", "bash", "dash", "sudo", "dumb-init", "tini", "tini-static", "catatonit", "docker-init", "podman-init", "netagent",
}

// Inside reports whether a container's runtime started this process, so that all its children end with it. That is not
// so for a service in a container that has a service manager.
func Inside() bool {
	if !child.InOwnPIDNamespace() {
		ours, ourErr := os.Stat("/")
		hosts, hostErr := os.Stat("/proc/1/root")
		return ourErr == nil && hostErr == nil && !os.SameFile(ours, hosts)
	}
	process, err := statOf(os.Getpid())
	// A parent outside the PID namespace has the number zero.
	for err == nil && process.PPID != 0 {
		if !isLauncher(process.PPID) || process.PPID == 1 && !isFirstChildOfInit(process) {
			return false
		}
		process, err = statOf(process.PPID)
	}
	return err == nil
}

func statOf(pid int) (procfs.ProcStat, error) {
	process, err := procfs.NewProc(pid)
	if err != nil {
		return procfs.ProcStat{}, err
	}
	return process.Stat()
}

func isLauncher(pid int) bool {
	process, err := procfs.NewProc(pid)
	if err != nil {
		return false
	}
	words, _ := process.CmdLine()
	if len(words) == 0 {
		return false
	}
	// The second is for netagent as its own init.
	return slices.Contains(launchers, filepath.Base(words[0])) || config.RoleOfProgram(words[0]) != ""
}

// isFirstChildOfInit tells the process that an init waits for from the orphans that it has adopted.
func isFirstChildOfInit(process procfs.ProcStat) bool {
	return !slices.ContainsFunc(childrenOf(1), func(other procfs.ProcStat) bool { return other.Starttime < process.Starttime })
}

func childrenOf(parent int) (children []procfs.ProcStat) {
	processes, _ := procfs.AllProcs()
	for _, process := range processes {
		if stat, err := process.Stat(); err == nil && stat.PPID == parent {
			children = append(children, stat)
		}
	}
	return children
}
