package netutil

import (
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"netagent/internal/nettest"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

func TestWorkThatBreaksOffLeavesNoThreadInTheNamespace(t *testing.T) {
	ns := spec.Namespace(nettest.NewPlace(t))
	var inside string
	err := namespace.Do(ns, func() error {
		inside, _ = os.Readlink("/proc/thread-self/ns/net")
		panic("on purpose")
	})
	if err == nil || !strings.Contains(err.Error(), "on purpose") {
		t.Errorf("a panic gave %v", err)
	}
	if err := namespace.Do(ns, func() error { runtime.Goexit(); return nil }); err == nil {
		t.Error("work that never returned gave no error")
	}
	nettest.Eventually(t, "every thread is home", func() bool {
		threads, _ := filepath.Glob("/proc/self/task/*/ns/net")
		for _, thread := range threads {
			if now, _ := os.Readlink(thread); now == inside {
				return false
			}
		}
		return len(threads) > 0
	})
}

func TestAStepThatPanicsFailsAlone(t *testing.T) {
	p := NewHost(Options{Driver: LinuxBridge}).newPass(t.Context(), spec.Plan{})
	defer p.close()
	p.write = true
	good := spec.Added(spec.KindPort, "good")
	p.doTogether([]step{
		{spec.Added(spec.KindPort, "bad"), func() error { panic("on purpose") }},
		{good, func() error { return nil }},
	})
	if err := errors.Join(p.errs...); err == nil || len(p.changes) != 1 || p.changes[0] != good {
		t.Errorf("changes %v, error %v", p.changes, err)
	}
}
