package kit

import (
	"bytes"
	"context"
	"fmt"
	"net"
	"net/netip"
	"os/exec"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/vishvananda/netns"
)

// Place is where commands run and sockets live: the controller, a host, or a namespace of either.
type Place struct {
	pid       int
	namespace string
}

// The places that every lab has. Outside is the external network's gateway.
var (
	Controller = Place{pid: 1}
	Outside    = Controller.Namespace("outside")

	OutsideAddress  = netip.MustParseAddr("203.0.113.1")
	OutsideAddress6 = netip.MustParseAddr("2001:db8:ffff::1")
)

// Namespace is a named network namespace of the same machine.
func (p Place) Namespace(name string) Place { return Place{p.pid, name} }

func (p Place) path() string {
	if p.namespace == "" {
		return fmt.Sprintf("/proc/%d/ns/net", p.pid)
	}
	return fmt.Sprintf("/proc/%d/root/run/netns/%s", p.pid, p.namespace)
}

// Command prepares a program to run in the place.
func (p Place) Command(ctx context.Context, argv ...string) *exec.Cmd {
	mustBeSealed()
	args := []string{"-t", strconv.Itoa(p.pid), "-n", "-m", "-u"}
	if p.namespace != "" {
		args = append(args, "ip", "netns", "exec", p.namespace)
	}
	command := exec.CommandContext(ctx, "nsenter", append(args, argv...)...)
	command.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	command.Cancel = func() error { return syscall.Kill(-command.Process.Pid, syscall.SIGKILL) }
	return command
}

// Try runs a shell script, formatted as by fmt.Sprintf, and returns its trimmed output. An error holds all it printed.
func (p Place) Try(format string, args ...any) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), awaitTimeout)
	defer cancel()
	script := fmt.Sprintf(format, args...)
	command := p.Command(ctx, "sh", "-ec", script)
	var stderr bytes.Buffer
	command.Stderr = &stderr
	output, err := command.Output()
	if err != nil {
		err = fmt.Errorf("%s: %w\n%s%s", script, err, output, &stderr)
	}
	return strings.TrimSpace(string(output)), err
}

// Sh is Try for a script that must succeed.
func (p Place) Sh(t testing.TB, format string, args ...any) string {
	t.Helper()
	output, err := p.Try(format, args...)
	Check(t, err)
	return output
}

// Background runs a program until the test ends, and shows its output if the test failed.
func (p Place) Background(t testing.TB, argv ...string) {
	t.Helper()
	command := p.Command(t.Context(), argv...)
	var output bytes.Buffer
	command.Stdout, command.Stderr = &output, &output
	Check(t, command.Start())
	t.Cleanup(func() {
		_ = command.Wait()
		if t.Failed() {
			t.Logf("%s:\n%s", argv, &output)
		}
	})
}

// Open calls a function that opens a socket on a thread inside the place.
func Open[Socket any](p Place, open func() (Socket, error)) (socket Socket, err error) {
	mustBeSealed()
	inside, err := netns.GetFromPath(p.path())
	if err != nil {
		return socket, fmt.Errorf("open %s: %w", p.path(), err)
	}
	defer inside.Close()
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home, err := netns.Get()
	if err != nil {
		return socket, err
	}
	defer home.Close()
	if err := netns.Set(inside); err != nil {
		return socket, err
	}
	defer func() {
		if err := netns.Set(home); err != nil {
			panic(err)
		}
	}()
	return open()
}

// Dial connects from the place.
func (p Place) Dial(network string, to netip.AddrPort) (net.Conn, error) {
	return Open(p, func() (net.Conn, error) { return net.DialTimeout(network, to.String(), time.Second) })
}
