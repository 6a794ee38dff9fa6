package child_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime/pprof"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"netagent/internal/nettest"
	"netagent/pkg/netutil"
	"netagent/pkg/netutil/child"
)

func TestMain(m *testing.M) { nettest.Main(m) }

func newProcess(t *testing.T) (child.Process, netutil.Namespace) {
	process := child.Process{PIDFile: filepath.Join(t.TempDir(), "pid"), Marker: "marker-" + t.Name()}
	t.Cleanup(func() { _ = process.Signal(unix.SIGKILL) })
	return process, netutil.Namespace(nettest.NewPlace(t))
}

// daemon forks, and only then writes its pid file.
func daemon(p child.Process, prelude string) []string {
	return []string{"sh", "-c", `sh -c "$1" "$0" &`, p.Marker, prelude + "; sleep 0.1; echo $$ >" + p.PIDFile + "; while sleep 0.1; do :; done"}
}

func TestDaemonLife(t *testing.T) {
	t.Setenv("NOTIFY_SOCKET", "/run/notify")
	p, ns := newProcess(t)
	reloaded := filepath.Join(t.TempDir(), "reloaded")
	argv := daemon(p, "trap 'touch "+reloaded+"' HUP")
	if err := p.Start(t.Context(), ns, argv); err != nil {
		t.Fatal(err)
	}
	pid, running := p.PID()
	if !running {
		t.Fatal("not running")
	}
	if got := nettest.Place("").Sh(t, "ip netns identify %d", pid); got != string(ns) {
		t.Errorf("runs in %q", got)
	}
	own, _ := unix.Getsid(0)
	environment, _ := os.ReadFile(fmt.Sprintf("/proc/%d/environ", pid))
	if session, _ := unix.Getsid(pid); session == own || strings.Contains(string(environment), "NOTIFY_SOCKET") {
		t.Error("it shares the agent's session or notify socket")
	}
	if err := errors.Join(p.Start(t.Context(), ns, argv), p.Signal(unix.SIGHUP)); err != nil {
		t.Fatal(err)
	}
	nettest.Eventually(t, "the signal arrives", func() bool { _, err := os.Stat(reloaded); return err == nil })
	if again, _ := p.PID(); again != pid {
		t.Error("a second Start started another")
	}

	brief, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	if err := p.Wait(brief); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("Wait on a live daemon: %v", err)
	}
	const waiters = 200
	var waiting sync.WaitGroup
	for range waiters {
		waiting.Go(func() {
			if err := p.Wait(t.Context()); err != nil {
				t.Error(err)
			}
		})
	}
	nettest.Eventually(t, "all wait", func() bool { open, _ := os.ReadDir("/proc/self/fd"); return len(open) > waiters })
	if threads := pprof.Lookup("threadcreate").Count(); threads > waiters/2 {
		t.Errorf("%d threads", threads)
	}
	if err := p.Stop(t.Context()); err != nil {
		t.Fatal(err)
	}
	waiting.Wait()
	if _, err := os.Stat(p.PIDFile); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("the pid file stays: %v", err)
	}
}

func TestStopKillsAStubbornDaemon(t *testing.T) {
	p, ns := newProcess(t)
	if err := p.Start(t.Context(), ns, daemon(p, "trap '' TERM")); err != nil {
		t.Fatal(err)
	}
	pid, _ := p.PID()
	if err := p.Stop(t.Context()); err != nil {
		t.Fatal(err)
	}
	if commandLine, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid)); len(commandLine) > 0 {
		t.Error("it lives")
	}
}

func TestForegroundProgramIsReaped(t *testing.T) {
	p, ns := newProcess(t)
	p.Foreground = true
	if err := p.Start(t.Context(), ns, []string{"sh", "-c", "while sleep 0.1; do :; done", p.Marker}); err != nil {
		t.Fatal(err)
	}
	pid, running := p.PID()
	if err := p.Stop(t.Context()); err != nil || !running {
		t.Fatal(running, err)
	}
	nettest.Eventually(t, "no zombie", func() bool { _, err := os.Stat(fmt.Sprint("/proc/", pid)); return err != nil })
}

func TestStartReportsWhyItFailed(t *testing.T) {
	p, ns := newProcess(t)
	for want, argv := range map[string][]string{
		"exit status 3: bad option": {"sh", "-c", "echo bad option >&2; exit 3", p.Marker},
		"not found":                 {"no-such-program", p.Marker},
		"lacks the marker":          {"true"},
		"names no running process":  {"true", p.Marker},
	} {
		ctx, cancel := context.WithCancel(t.Context())
		if strings.HasPrefix(want, "names") {
			cancel()
		}
		if err := p.Start(ctx, ns, argv); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
		cancel()
	}
}

func TestAStrangerIsNeverSignalled(t *testing.T) {
	p, ns := newProcess(t)
	stranger := nettest.Place(ns).Start(t, "exec sleep 600").Process.Pid
	for _, text := range []string{fmt.Sprintln(stranger), fmt.Sprint(-stranger), "", "nonsense"} {
		if err := os.WriteFile(p.PIDFile, []byte(text), 0o644); err != nil {
			t.Fatal(err)
		}
		if err := p.Signal(unix.SIGKILL); !strings.Contains(fmt.Sprint(err), "not running") {
			t.Errorf("pid file %q: %v", text, err)
		}
		if err := errors.Join(p.Wait(t.Context()), p.Stop(t.Context())); err != nil {
			t.Errorf("pid file %q: %v", text, err)
		}
	}
	if ended, err := unix.Wait4(stranger, nil, unix.WNOHANG, nil); ended != 0 || err != nil {
		t.Errorf("the stranger ended: %v", err)
	}
}
