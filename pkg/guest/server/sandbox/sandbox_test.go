//go:build amd64 || arm64

package sandbox

import (
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

func TestRootAndInvalidIDsAreRefused(t *testing.T) {
	if !*isChild {
		newChild(t, neededCapabilities).run(t)
		return
	}
	for _, id := range []int{0, -1, math.MaxUint32, 1 << 32} {
		if _, err := Enter(id, testGroup); err == nil {
			t.Errorf("user %d was accepted", id)
		}
		if _, err := Enter(testUser, id); err == nil {
			t.Errorf("group %d was accepted", id)
		}
	}
	// The refusals took nothing away.
	enter(t)
}

func TestAMissingCapabilityIsAnError(t *testing.T) {
	if !*isChild {
		newChild(t, neededCapabilities+",-setgid").run(t)
		return
	}
	if _, err := Enter(testUser, testGroup); !errors.Is(err, unix.EPERM) {
		t.Fatalf("got %v, want EPERM", err)
	}
}

func TestEveryThreadIsConfined(t *testing.T) {
	const threadsEachSide = 8
	if *isChild {
		holdThreads(t, threadsEachSide)
		enter(t)
		holdThreads(t, threadsEachSide)
		parent := passed(0)
		must(parent.WriteString("ready"))
		must(io.ReadAll(parent))
		return
	}
	ours, theirs := socketPair()
	defer ours.Close()
	child := newChild(t, neededCapabilities, theirs)
	child.start(t)
	if _, err := ours.Read(make([]byte, 8)); err != nil {
		t.Fatal(err)
	}
	const none = "0000000000000000"
	want := map[string]string{
		"Uid": fmt.Sprintf("%[1]d\t%[1]d\t%[1]d\t%[1]d", testUser), "Gid": fmt.Sprintf("%[1]d\t%[1]d\t%[1]d\t%[1]d", testGroup),
		"CapInh": none, "CapPrm": none, "CapEff": none, "CapBnd": none, "CapAmb": none,
		"Groups": "", "NoNewPrivs": "1", "Seccomp": "2",
	}
	paths := must(filepath.Glob(fmt.Sprintf("/proc/%d/task/*/status", child.Process.Pid)))
	if len(paths) < 2*threadsEachSide {
		t.Errorf("only %d threads", len(paths))
	}
	for _, path := range paths {
		status := readStatus(path)
		for name, value := range want {
			if got, found := status[name]; !found || got != value {
				t.Errorf("%s: %s is %q, want %q", path, name, got, value)
			}
		}
		// The files of a process that is not dumpable belong to root.
		if owner := must(os.Stat(path)).Sys().(*syscall.Stat_t).Uid; owner != 0 {
			t.Errorf("%s belongs to user %d", path, owner)
		}
	}
	check(ours.Close())
	child.mustPass(t)
}

func readStatus(path string) map[string]string {
	status := map[string]string{}
	for line := range strings.Lines(string(must(os.ReadFile(path)))) {
		name, value, _ := strings.Cut(line, ":")
		status[name] = strings.TrimSpace(value)
	}
	return status
}

func TestACrashShowsItsStack(t *testing.T) {
	if *isChild {
		enter(t)
		must(unix.Mmap(-1, 0, os.Getpagesize(), unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS))[0] = 1
		return
	}
	child := newChild(t, neededCapabilities)
	child.start(t)
	err := child.Wait()
	said := child.output.String()
	if child.ProcessState.ExitCode() != 2 || !strings.Contains(said, "SIGSEGV") || !strings.Contains(said, "sandbox_test.go") {
		t.Fatalf("no report of the fault: %v", err)
	}
}
