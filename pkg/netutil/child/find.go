package child

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

const pidFileLimit = 64

// Find returns the daemon's process id, or zero if it does not run. An error means that nobody can tell, and is no
// reason to stop or start anything. It matches ErrUnseen for a daemon that runs out of view.
func (p Process) Find() (int, error) {
	pid, err := p.readPIDFile()
	if err != nil || pid == 0 {
		return 0, err
	}
	// In another PID namespace, the daemon may have any number, ours too.
	matches, err := p.matches(pid)
	if err != nil {
		return 0, err
	} else if !matches {
		return 0, p.unseen()
	}
	return pid, nil
}

// Running is Find without the number.
func (p Process) Running() (bool, error) {
	pid, err := p.Find()
	return pid != 0, err
}

// FindIn is Find for a daemon that runs in the namespace that has this name now.
func (p Process) FindIn(ns spec.Namespace) (int, error) {
	pid, err := p.Find()
	if pid == 0 {
		return 0, err
	}
	var named fs.FileInfo
	err = namespace.Do(ns, func() (err error) {
		named, err = networkOf("thread-self")
		return err
	})
	if err != nil {
		return 0, unlessGone(err)
	}
	has, err := networkOf(strconv.Itoa(pid))
	if err != nil || !os.SameFile(has, named) {
		return 0, unlessGone(err)
	}
	return pid, nil
}

// readPIDFile returns zero for anything but a plain file with a number. Another user may have put a link or a pipe there.
func (p Process) readPIDFile() (int, error) {
	file, err := os.OpenFile(p.PIDFile, os.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0)
	if errors.Is(err, unix.ELOOP) || errors.Is(err, unix.ENXIO) {
		return 0, nil
	} else if err != nil {
		return 0, unlessGone(err)
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		return 0, err
	}
	text, err := io.ReadAll(io.LimitReader(file, pidFileLimit))
	if err != nil {
		return 0, err
	}
	if pid, err := strconv.ParseInt(string(bytes.TrimSpace(text)), 10, 32); err == nil && pid > 0 {
		return int(pid), nil
	}
	return 0, nil
}

// matches is false for a zombie, whose command line is empty.
func (p Process) matches(pid int) (bool, error) {
	if pid == 1 || pid == os.Getpid() {
		return false, nil
	}
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
	if err != nil {
		return false, unlessGone(err)
	}
	if !p.describes(strings.ReplaceAll(string(text), "\x00", " ")) {
		return false, nil
	}
	if p.OnHost {
		return true, nil
	}
	placed, err := placedByRoot(strconv.Itoa(pid))
	return placed, unlessGone(err)
}

func (p Process) describes(commandLine string) bool {
	return p.Marker != "" && strings.Contains(commandLine, p.Marker) && p.Program != "" && programOf(commandLine) == p.Program
}

// programOf looks past a script's interpreter, which Python's daemons name twice: "python3 (python3 script ...)".
func programOf(commandLine string) string {
	for word := range strings.FieldsSeq(commandLine) {
		name := filepath.Base(strings.TrimPrefix(word, "("))
		interpreter := name == "sh" || name == "bash" || strings.HasPrefix(strings.TrimPrefix(name, "platform-"), "python")
		if !interpreter && !strings.HasPrefix(word, "-") {
			return name
		}
	}
	return ""
}

// placedByRoot tells a daemon from a process that has only taken its name. Other users can leave the host's network
// only for a user namespace of their own.
func placedByRoot(process string) (bool, error) {
	ownUsers, err := os.ReadFile("/proc/self/uid_map")
	// A kernel without user namespaces has no such file.
	if err == nil {
		users, err := os.ReadFile("/proc/" + process + "/uid_map")
		if err != nil || !bytes.Equal(users, ownUsers) {
			return false, err
		}
	} else if !errors.Is(err, fs.ErrNotExist) {
		return false, err
	}
	host, err := networkOf("self")
	if err != nil {
		return false, err
	}
	has, err := networkOf(process)
	return err == nil && !os.SameFile(has, host), err
}

// networkOf returns a file that each network namespace has its own of. /proc/PID/ns would need CAP_SYS_PTRACE.
func networkOf(process string) (fs.FileInfo, error) { return os.Stat("/proc/" + process + "/net/dev") }

// unlessGone drops the errors which prove that a file, a process or a namespace is not there.
func unlessGone(err error) error {
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ESRCH) || errors.Is(err, unix.ENOTDIR) {
		return nil
	}
	return err
}
