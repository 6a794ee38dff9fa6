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
	"netagent/pkg/netutil/child"
	"netagent/pkg/netutil/spec"
)

func TestMain(m *testing.M) { nettest.Main(m) }

const program = "daemon"

func find(t *testing.T, p child.Process) int {
	t.Helper()
	pid, err := p.Find()
	if pid == 0 {
		t.Fatalf("it does not run: %v", err)
	}
	return pid
}

// script makes a program of the daemon's name.
func script(t *testing.T, body string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), program)
	if err := os.WriteFile(path, []byte("#!/bin/sh\n"+body), 0o755); err != nil {
		t.Fatal(err)
	}
	return path
}

const idle = "while sleep 0.1; do :; done"

func start(ctx context.Context, p child.Process, ns spec.Namespace, argv []string) error {
	return (&child.Supervisor{Own: p}).Start(ctx, ns, argv)
}

func stop(t *testing.T, p child.Process) error {
	_, err := p.Stop(t.Context())
	return err
}

func newProcess(t *testing.T) (child.Process, spec.Namespace) {
	process := child.Process{PIDFile: filepath.Join(t.TempDir(), "pid"), Program: program, Marker: "marker-" + t.Name()}
	t.Cleanup(func() { _ = process.Signal(unix.SIGKILL) })
	return process, spec.Namespace(nettest.NewPlace(t))
}

// daemon forks, and only then writes its pid file.
func daemon(t *testing.T, p child.Process, prelude string) []string {
	return []string{script(t, `[ -n "$2" ] || { "$0" "$1" forked & exit; }; `+prelude+"; sleep 0.1; echo $$ >"+p.PIDFile+"; "+idle), p.Marker}
}

func TestDaemonLife(t *testing.T) {
	t.Setenv("NOTIFY_SOCKET", "/run/agents-own")
	t.Setenv("OS_DEFAULT__TRANSPORT_URL", "rabbit://user:agents-own@broker/")
	p, ns := newProcess(t)
	reloaded := filepath.Join(t.TempDir(), "reloaded")
	argv := daemon(t, p, "trap 'touch "+reloaded+"' USR1")
	if err := start(t.Context(), p, ns, argv); err != nil {
		t.Fatal(err)
	}
	pid := find(t, p)
	if here, err := p.FindIn(ns); here != pid {
		t.Errorf("it does not run in its namespace: %v", err)
	}
	for _, other := range []spec.Namespace{"missing", spec.Namespace(nettest.NewPlace(t))} {
		if there, err := p.FindIn(other); there != 0 || err != nil {
			t.Errorf("runs in %s: %v, %v", other, there, err)
		}
	}
	if got := nettest.Place("").Sh(t, "ip netns identify %d", pid); got != string(ns) {
		t.Errorf("runs in %q", got)
	}
	own, _ := unix.Getsid(0)
	environment, _ := os.ReadFile(fmt.Sprintf("/proc/%d/environ", pid))
	if session, _ := unix.Getsid(pid); session == own || strings.Contains(string(environment), "agents-own") {
		t.Error("it shares the agent's session, notify socket or password")
	}
	if err := errors.Join(start(t.Context(), p, ns, argv), p.Signal(unix.SIGUSR1)); err != nil {
		t.Fatal(err)
	}
	nettest.Eventually(t, "the signal arrives", func() bool { _, err := os.Stat(reloaded); return err == nil })
	if find(t, p) != pid {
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
	if err := stop(t, p); err != nil {
		t.Fatal(err)
	}
	waiting.Wait()
	if _, err := os.Stat(p.PIDFile); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("the pid file stays: %v", err)
	}
}

func TestStopKillsAStubbornDaemon(t *testing.T) {
	p, ns := newProcess(t)
	if err := start(t.Context(), p, ns, daemon(t, p, "trap '' TERM")); err != nil {
		t.Fatal(err)
	}
	pid := find(t, p)
	if err := stop(t, p); err != nil {
		t.Fatal(err)
	}
	if commandLine, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid)); len(commandLine) > 0 {
		t.Error("it lives")
	}
}

func TestForegroundProgramIsReaped(t *testing.T) {
	p, ns := newProcess(t)
	p.Foreground = true
	if err := start(t.Context(), p, ns, []string{script(t, idle), p.Marker}); err != nil {
		t.Fatal(err)
	}
	pid := find(t, p)
	if err := stop(t, p); err != nil {
		t.Fatal(err)
	}
	nettest.Eventually(t, "no zombie", func() bool { _, err := os.Stat(fmt.Sprint("/proc/", pid)); return err != nil })
}

func TestStartReportsWhyItFailed(t *testing.T) {
	p, ns := newProcess(t)
	for want, argv := range map[string][]string{
		"exit status 3: bad option": {script(t, "echo bad option >&2; exit 3"), p.Marker},
		"not found":                 {program, p.Marker},
		"lacks the marker":          {script(t, "")},
		"names no running process":  {script(t, ""), p.Marker},
	} {
		ctx, cancel := context.WithCancel(t.Context())
		if strings.HasPrefix(want, "names") {
			cancel()
		}
		if err := start(ctx, p, ns, argv); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
		cancel()
	}
}

func TestAStrangerIsNeverSignalled(t *testing.T) {
	p, ns := newProcess(t)
	inside, namesake := nettest.Place(ns), script(t, idle)
	strangers := map[string]int{
		"another router's daemon":   inside.Start(t, "exec %s other", namesake).Process.Pid,
		"another program":           inside.Start(t, "exec sh -c '%s' %s", idle, p.Marker).Process.Pid,
		"a namesake on the host":    nettest.Place("").Start(t, "exec %s %s", namesake, p.Marker).Process.Pid,
		"one in a user's own netns": nettest.Place("").Start(t, "exec unshare --map-root-user --net %s %s", namesake, p.Marker).Process.Pid,
	}
	for who, pid := range strangers {
		nettest.Eventually(t, who+" runs", func() bool {
			commandLine, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
			return len(commandLine) > 0 && !strings.Contains(string(commandLine), "exec") && !strings.HasPrefix(string(commandLine), "unshare")
		})
		for _, text := range []string{fmt.Sprintln(pid), fmt.Sprint(-pid), "", "nonsense"} {
			if err := os.WriteFile(p.PIDFile, []byte(text), 0o644); err != nil {
				t.Fatal(err)
			}
			if err := p.Signal(unix.SIGKILL); !strings.Contains(fmt.Sprint(err), "not running") {
				t.Errorf("%s, pid file %q: %v", who, text, err)
			}
			if err := errors.Join(p.Wait(t.Context()), stop(t, p)); err != nil {
				t.Errorf("%s, pid file %q: %v", who, text, err)
			}
		}
		if ended, err := unix.Wait4(pid, nil, unix.WNOHANG, nil); ended != 0 || err != nil {
			t.Errorf("%s ended: %v", who, err)
		}
	}
}

func TestAPipeOrALinkIsNoPIDFile(t *testing.T) {
	p, _ := newProcess(t)
	for _, plant := range []string{"mkfifo", "ln -s /dev/zero"} {
		nettest.Place("").Sh(t, "rm -f %[1]s; %[2]s %[1]s", p.PIDFile, plant)
		if running, err := p.Running(); running || err != nil {
			t.Errorf("after %s: %v, %v", plant, running, err)
		}
	}
}

func TestNothingIsStoppedOrStartedWhenNobodyCanTell(t *testing.T) {
	p, ns := newProcess(t)
	argv := daemon(t, p, ":")
	var limit unix.Rlimit
	if err := errors.Join(start(t.Context(), p, ns, argv), unix.Getrlimit(unix.RLIMIT_NOFILE, &limit)); err != nil {
		t.Fatal(err)
	}
	pid := find(t, p)

	if err := unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Max: limit.Max}); err != nil {
		t.Fatal(err)
	}
	_, findErr := p.Find()
	_, placeErr := p.FindIn(ns)
	failures := []error{findErr, placeErr, p.Wait(t.Context()), stop(t, p), start(t.Context(), p, ns, argv)}
	if err := unix.Setrlimit(unix.RLIMIT_NOFILE, &limit); err != nil {
		t.Fatal(err)
	}
	for i, err := range failures {
		if !errors.Is(err, unix.EMFILE) {
			t.Errorf("call %d, with no descriptor to be had: %v", i, err)
		}
	}
	if find(t, p) != pid {
		t.Error("another runs")
	}
}
