//go:build amd64 || arm64

package sandbox

import (
	"errors"
	"os"
	"os/exec"
	"strconv"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"netagent/internal/nettest"
)

// These are in the sealed box's own /run.
const (
	openFolder = "/run/sandbox"
	openFile   = openFolder + "/file"
)

// runWithTargets gives the child files and a process that its user could reach, if it were not confined.
func runWithTargets(t *testing.T) {
	nettest.Place("").Sh(t, "mkdir -m 777 %s; install -m 666 /dev/null %s", openFolder, openFile)
	t.Cleanup(func() { check(os.RemoveAll(openFolder)) })
	neighbour := exec.CommandContext(t.Context(), "sleep", "600")
	neighbour.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: testUser, Gid: testGroup}}
	check(neighbour.Start())
	t.Cleanup(func() { _ = neighbour.Wait() })
	child := newChild(t, neededCapabilities)
	child.Args = append(child.Args, strconv.Itoa(neighbour.Process.Pid))
	child.run(t)
}

func neighbourPID() int { return must(strconv.Atoi(os.Args[len(os.Args)-1])) }

func errorOf(_ int, err error) error { return err }

func call(number, first, second, third uintptr) error {
	_, _, errno := unix.RawSyscall(number, first, second, third)
	return asError(errno)
}

func fork() error {
	pid, _, errno := syscall.RawSyscall(unix.SYS_CLONE, uintptr(unix.SIGCHLD), 0, 0)
	if errno == 0 && pid == 0 {
		_, _, _ = syscall.RawSyscall(unix.SYS_EXIT_GROUP, 0, 0, 0)
	}
	return asError(errno)
}

func TestTheFilterRefusesWhatTheUserAloneCouldDo(t *testing.T) {
	if !*isChild {
		runWithTargets(t)
		return
	}
	neighbour := neighbourPID()
	socket := must(unix.Socket(unix.AF_INET, unix.SOCK_DGRAM, 0))
	const anonymous = unix.MAP_PRIVATE | unix.MAP_ANONYMOUS
	page := must(unix.Mmap(-1, 0, os.Getpagesize(), unix.PROT_READ, anonymous))
	fcntl := func(command, value int) error { return errorOf(unix.FcntlInt(uintptr(socket), command, value)) }
	attempts := map[string]func() error{
		"open":       func() error { return errorOf(unix.Open(openFile, unix.O_RDONLY, 0)) },
		"stat":       func() error { return unix.Stat(openFile, &unix.Stat_t{}) },
		"socket":     func() error { return errorOf(unix.Socket(unix.AF_INET, unix.SOCK_STREAM, 0)) },
		"socketpair": func() error { return call(unix.SYS_SOCKETPAIR, unix.AF_UNIX, unix.SOCK_STREAM, 0) },
		"bind":       func() error { return unix.Bind(socket, &unix.SockaddrInet4{}) },
		"listen":     func() error { return unix.Listen(socket, 1) },
		"setsockopt": func() error { return unix.SetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_BROADCAST, 1) },
		"ioctl":      func() error { return errorOf(unix.IoctlGetInt(socket, unix.SIOCINQ)) },
		// The file is not executable, so the attempt outside the sandbox does not replace the test.
		"execve":         func() error { return unix.Exec(openFile, []string{openFile}, nil) },
		"fork":           fork,
		"kill":           func() error { return unix.Kill(neighbour, 0) },
		"tgkill":         func() error { return unix.Tgkill(neighbour, neighbour, 0) },
		"tkill":          func() error { return call(unix.SYS_TKILL, uintptr(neighbour), 0, 0) },
		"ptrace":         func() error { return unix.PtraceCont(neighbour, 0) },
		"unshare":        func() error { return unix.Unshare(0) },
		"setns":          func() error { return unix.Setns(-1, 0) },
		"mmap code":      func() error { return call(unix.SYS_MMAP, 0, 0, unix.PROT_EXEC) },
		"mprotect code":  func() error { return unix.Mprotect(page, unix.PROT_READ|unix.PROT_EXEC) },
		"F_SETOWN":       func() error { return fcntl(unix.F_SETOWN, 0) },
		"F_SETLEASE":     func() error { return fcntl(unix.F_SETLEASE, unix.F_UNLCK) },
		"O_ASYNC":        func() error { return fcntl(unix.F_SETFL, unix.O_ASYNC) },
		"prctl dumpable": func() error { return unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0) },
	}
	check(dropPrivileges(testUser, testGroup))
	for name, attempt := range attempts {
		if errors.Is(attempt(), unix.EPERM) {
			t.Errorf("%s is refused without the filter", name)
		}
	}
	check(installFilter(systemCallRules()))
	for name, attempt := range attempts {
		if err := attempt(); !errors.Is(err, unix.EPERM) {
			t.Errorf("%s: got %v, want EPERM", name, err)
		}
	}
	if err := call(unix.SYS_CLONE3, 0, 0, 0); !errors.Is(err, unix.ENOSYS) {
		t.Errorf("clone3: got %v, want ENOSYS", err)
	}
}

func TestNoFileSocketProgramOrSignalInTheSandbox(t *testing.T) {
	if !*isChild {
		runWithTargets(t)
		return
	}
	socket := must(unix.Socket(unix.AF_INET, unix.SOCK_DGRAM, 0))
	enter(t)
	for name, err := range map[string]error{
		"open":   errorOf(unix.Open(openFile, unix.O_RDONLY, 0)),
		"socket": errorOf(unix.Socket(unix.AF_INET, unix.SOCK_STREAM, 0)),
		"bind":   unix.Bind(socket, &unix.SockaddrInet4{}),
		"exec":   unix.Exec("/bin/false", []string{"false"}, nil),
		"fork":   fork(),
		"kill":   unix.Kill(neighbourPID(), 0),
	} {
		if !errors.Is(err, unix.EPERM) {
			t.Errorf("%s: got %v, want EPERM", name, err)
		}
	}
}

func TestLandlockAloneDeniesOnEveryThread(t *testing.T) {
	if kernelLandlock < 1 {
		t.Skip("this kernel has no Landlock")
	}
	if !*isChild {
		t.Log("Landlock version", kernelLandlock)
		runWithTargets(t)
		return
	}
	bindTCP := func() error {
		return unix.Bind(must(unix.Socket(unix.AF_INET, unix.SOCK_STREAM, 0)), &unix.SockaddrInet4{})
	}
	// Version 7 is the first that surely has the scoping of signals in a form that works with threads.
	attempts := []struct {
		name    string
		since   int
		attempt func() error
	}{
		{"read", 1, func() error { return errorOf(unix.Open(openFile, unix.O_RDONLY, 0)) }},
		{"write", 1, func() error { return errorOf(unix.Open(openFile, unix.O_WRONLY, 0)) }},
		{"list", 1, func() error { return errorOf(unix.Open(openFolder, unix.O_DIRECTORY, 0)) }},
		{"create", 1, func() error { return errorOf(unix.Open(openFolder, unix.O_TMPFILE|unix.O_WRONLY, 0o600)) }},
		{"bind", 4, bindTCP},
		{"signal", 7, func() error { return unix.Kill(neighbourPID(), 0) }},
	}
	earlier := holdThreads(t, 4)
	check(dropPrivileges(testUser, testGroup))
	for _, a := range attempts {
		if err := a.attempt(); err != nil {
			t.Errorf("%s without Landlock: %v", a.name, err)
		}
	}
	if !must(enterLandlock()) {
		t.Fatal("Landlock was not found")
	}
	expectDenials := func() {
		for _, a := range attempts {
			if err := a.attempt(); kernelLandlock >= a.since && !errors.Is(err, os.ErrPermission) {
				t.Errorf("%s: got %v, want a denial", a.name, err)
			}
		}
	}
	earlier.each(expectDenials)
	holdThreads(t, 8).each(expectDenials)
}

func TestAKernelWithoutLandlockIsNoError(t *testing.T) {
	if !*isChild {
		newChild(t, neededCapabilities+",+sys_admin").run(t)
		return
	}
	const calls = 512
	rules := []rule{{call: unix.SYS_LANDLOCK_CREATE_RULESET, verdict: missing}}
	for number := range uint32(calls) {
		rules = append(rules, allow(number))
	}
	check(installFilter(rules))
	if must(Enter(testUser, testGroup)) {
		t.Error("Landlock was reported")
	}
	if _, err := os.Open(os.DevNull); !errors.Is(err, unix.EPERM) {
		t.Errorf("open: got %v, want EPERM", err)
	}
}
