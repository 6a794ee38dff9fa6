package child_test

import (
	"errors"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"netagent/internal/nettest"
	"netagent/pkg/netutil/child"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestAnInheritedDaemonIsAdoptedAndThenReplaced(t *testing.T) {
	own, ns := newProcess(t)
	inherited := own
	inherited.PIDFile = filepath.Join(t.TempDir(), "pid")
	t.Cleanup(func() { _ = inherited.Signal(unix.SIGKILL) })
	check(t, start(t.Context(), inherited, ns, daemon(t, inherited, ":")))

	s := child.Supervisor{Own: own, Inherited: inherited}
	found, err := s.FindIn(ns)
	if err != nil || !found.Inherited || found.PID != find(t, inherited) {
		t.Fatalf("found %+v, %v", found, err)
	}
	ended := make(chan struct{}, 1)
	s.Watch(t.Context(), found, func() { ended <- struct{}{} })

	check(t, s.Restart(t.Context(), ns, daemon(t, own, ":"), func() error {
		if now, err := s.FindIn(ns); now.PID != 0 || err != nil {
			t.Errorf("between the two, found %+v, %v", now, err)
		}
		return nil
	}))
	found, err = s.FindIn(ns)
	if err != nil || found.Inherited || found.PID != find(t, own) {
		t.Errorf("after the restart, found %+v, %v", found, err)
	}
	nettest.Eventually(t, "the watch tells of the end", func() bool { return len(ended) == 1 })
}

func TestADaemonThatDiesAtOnceIsNotForkedInALoop(t *testing.T) {
	own, ns := newProcess(t)
	s := child.Supervisor{Own: own, ShortestLife: time.Hour}
	argv := daemon(t, own, ":")
	check(t, s.Start(t.Context(), ns, argv))
	// One that was stopped did not die.
	check(t, s.Restart(t.Context(), ns, argv, func() error { return nil }))

	check(t, errors.Join(own.Signal(unix.SIGKILL), own.Wait(t.Context())))
	err := s.Restart(t.Context(), ns, argv, func() error { return nil })
	if err == nil || !strings.Contains(err.Error(), "ended right after its start") {
		t.Errorf("the start after a death: %v", err)
	}
}
