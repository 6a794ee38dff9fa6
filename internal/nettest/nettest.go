// Package nettest gives tests throw-away network namespaces, in a box with no route out.
package nettest

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

const sealedVariable = "NETAGENT_TEST_SEALED"

// Main runs a package's tests in network, mount and PID namespaces of their own, with an empty /run, so that
// nothing they make or start outlives them. Call it from TestMain. Without root the tests run unsealed, and
// NeedRoot keeps those that would touch the kernel from running.
func Main(m *testing.M) {
	if os.Geteuid() != 0 || os.Getenv(sealedVariable) != "" {
		os.Exit(m.Run())
	}
	// The shell stays as process 1, to reap the daemons that tests start.
	const prepare = `mount -t tmpfs tmpfs /run && mount -t sysfs sysfs /sys && ip link set lo up && "$@"; exit $?`
	box := exec.Command("unshare", append([]string{
		"--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c", prepare, "sh",
	}, os.Args...)...)
	box.Env = append(os.Environ(), sealedVariable+"=1", "PATH="+os.Getenv("PATH")+":/usr/sbin:/sbin")
	box.Stdin, box.Stdout, box.Stderr = os.Stdin, os.Stdout, os.Stderr
	box.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: unix.SIGKILL}
	err := box.Run()
	if exit := (*exec.ExitError)(nil); errors.As(err, &exit) {
		os.Exit(exit.ExitCode())
	} else if err != nil {
		fmt.Fprintln(os.Stderr, "seal the tests:", err)
		os.Exit(1)
	}
	os.Exit(0)
}

// NeedRoot skips a test that cannot run sealed. In CI it fails the test instead.
func NeedRoot(t testing.TB) {
	t.Helper()
	switch {
	case os.Getenv(sealedVariable) != "":
	case os.Getenv("CI") != "" || os.Geteuid() == 0:
		t.Fatal("this test needs root, and nettest.Main in TestMain")
	default:
		t.Skip("this test needs root: run `make test`")
	}
}

// Place is a network namespace by name. The empty Place is the box's own namespace.
type Place string

var places atomic.Int64

// NewPlace makes a namespace that goes with the test.
func NewPlace(t testing.TB) Place {
	t.Helper()
	place := Place(fmt.Sprintf("test%d", places.Add(1)))
	Place("").Sh(t, "ip netns add %[1]s && ip -n %[1]s link set lo up", place)
	t.Cleanup(func() { _, _ = Place("").Try("ip netns delete %s", place) })
	return place
}

// Command prepares a shell script, formatted as by fmt.Sprintf, to run in the place.
func (p Place) Command(format string, args ...any) *exec.Cmd {
	if os.Getenv(sealedVariable) == "" {
		panic("nettest: a command outside the sealed box")
	}
	script := fmt.Sprintf(format, args...)
	if p == "" {
		return exec.Command("sh", "-ec", script)
	}
	return exec.Command("ip", "netns", "exec", string(p), "sh", "-ec", script)
}

// Try runs a script and returns all that it printed, trimmed.
func (p Place) Try(format string, args ...any) (string, error) {
	output, err := p.Command(format, args...).CombinedOutput()
	return strings.TrimSpace(string(output)), err
}

// Sh is Try for a script that must succeed.
func (p Place) Sh(t testing.TB, format string, args ...any) string {
	t.Helper()
	NeedRoot(t)
	output, err := p.Try(format, args...)
	if err != nil {
		t.Fatalf("%s: %v\n%s", fmt.Sprintf(format, args...), err, output)
	}
	return output
}

// Start runs a script in the background until the test ends.
func (p Place) Start(t testing.TB, format string, args ...any) *exec.Cmd {
	t.Helper()
	NeedRoot(t)
	command := p.Command(format, args...)
	command.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	if err := command.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		_ = unix.Kill(-command.Process.Pid, unix.SIGKILL)
		_ = command.Wait()
	})
	return command
}

// WatchLife returns whether the kernel still has the namespace, which a socket keeps alive even without its name.
func (p Place) WatchLife(t testing.TB) (alive func() bool) {
	const box, numberOf = Place(""), `ip netns set %[1]s auto 2>/dev/null || true; ip netns list-id | grep -w %[1]s | cut -d' ' -f2`
	number := box.Sh(t, numberOf, p)
	return func() bool { return strings.Contains(box.Sh(t, "ip netns list-id")+" ", "nsid "+number+" ") }
}

// Join links two named places by a veth that is up and finishes its own checksums.
func Join(t testing.TB, a Place, deviceA string, b Place, deviceB string) {
	t.Helper()
	a.Sh(t, "ip link add %s type veth peer name %s netns %s", deviceA, deviceB, b)
	const raise = "ethtool -K %[1]s tx off; echo 0 >/proc/sys/net/ipv6/conf/%[1]s/accept_dad; ip link set %[1]s up"
	a.Sh(t, raise, deviceA)
	b.Sh(t, raise, deviceB)
}

// Eventually waits for a condition, and fails the test if a minute is not enough.
func Eventually(t testing.TB, what string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !condition(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("not within a minute: %s", what)
		}
	}
}
