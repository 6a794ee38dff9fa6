package stock

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"strconv"
	"sync"

	"golang.org/x/sys/unix"

	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

// LogReaders ends the processes that read a stock agent's firewall logs. That agent forks one into a router at each
// update, and they outlive it if it is killed. They have no pid file, so /proc is searched, once. The zero value is ready for use.
type LogReaders struct {
	mu sync.Mutex
	// byNamespace is nil before the search.
	byNamespace map[namespaceInode][]int
}

type namespaceInode uint64

// End ends those in a router's namespace, where only root can have put them.
func (l *LogReaders) End(ns spec.Namespace) (changes []spec.Change, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.byNamespace == nil {
		l.byNamespace = findLogReaders()
	}
	if len(l.byNamespace) == 0 {
		return nil, nil
	}
	inode := inodeOf(namespace.Path(ns))
	for _, pid := range l.byNamespace[inode] {
		ended, endErr := endLogReader(pid, inode)
		if ended {
			changes = append(changes, spec.Removed(spec.KindProcess, "the stock agent's log reader"))
		}
		err = errors.Join(err, endErr)
	}
	delete(l.byNamespace, inode)
	return changes, err
}

func findLogReaders() map[namespaceInode][]int {
	found := map[namespaceInode][]int{}
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil {
			if inode := namespaceOfLogReader(pid); inode != 0 {
				found[inode] = append(found[inode], pid)
			}
		}
	}
	return found
}

// namespaceOfLogReader returns zero for any other process. A reader has the command line of the helper that forked it.
func namespaceOfLogReader(pid int) namespaceInode {
	commandLine, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
	if !bytes.Contains(commandLine, []byte("privsep-helper")) || !bytes.Contains(commandLine, []byte("neutron_fwaas.privileged.default")) {
		return 0
	}
	return inodeOf(fmt.Sprintf("/proc/%d/ns/net", pid))
}

// inodeOf returns zero for a namespace that is gone.
func inodeOf(path string) namespaceInode {
	var stat unix.Stat_t
	_ = unix.Stat(path, &stat)
	return namespaceInode(stat.Ino)
}

func endLogReader(pid int, in namespaceInode) (ended bool, _ error) {
	// The handle pins the process, so that no other gets its number between the check and the signal.
	process, err := os.FindProcess(pid)
	if err != nil {
		return false, err
	}
	defer func() { _ = process.Release() }()
	if namespaceOfLogReader(pid) != in {
		return false, nil
	}
	if err := process.Kill(); err != nil && !errors.Is(err, os.ErrProcessDone) {
		return false, fmt.Errorf("end the stock agent's log reader %d: %w", pid, err)
	}
	return true, nil
}
