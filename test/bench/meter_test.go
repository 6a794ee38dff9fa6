//go:build e2e

package bench

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/prometheus/procfs"

	"netagent/test/bench/figures"
	"netagent/test/internal/kit"
)

const cgroupRoot = "/run/bench-cgroup"

// meter is a cgroup, which counts every descendant of what runs in it, however short-lived.
type meter struct {
	name, folder string
	// quietBelow is the share of a core under which settle calls it quiet. With zero, settle does not wait for it.
	quietBelow float64
}

// newMeter makes a meter, and moves running daemons of the lab into it. All that it holds at the test's end is killed.
func newMeter(t testing.TB, name string, quietBelow float64, daemons ...string) *meter {
	t.Helper()
	// Mounted from a new cgroup namespace, the tree starts at our own cgroup, and the machine's mount options stay.
	kit.Controller.Sh(t, "[ -d %[1]s ] || { mkdir %[1]s; unshare --cgroup mount -t cgroup2 none %[1]s; }", cgroupRoot)
	// The same lab gets the same names, and so takes over what an interrupted run left.
	m := &meter{name, filepath.Join(cgroupRoot, filepath.Base(kit.Path())+" "+name), quietBelow}
	kit.Check(t, os.MkdirAll(m.folder, 0o755))
	t.Cleanup(func() {
		m.kill(t)
		kit.Check(t, os.Remove(m.folder))
	})
	for _, daemon := range daemons {
		m.adopt(t, kit.PID(daemon))
	}
	return m
}

// adopt moves in a daemon with its session, and the descendants that have left that.
func (m *meter) adopt(t testing.TB, leader int) {
	t.Helper()
	if leader == 0 {
		return
	}
	processes, err := procfs.AllProcs()
	kit.Check(t, err)
	family := map[int]bool{}
	for grown := true; grown; {
		grown = false
		for _, process := range processes {
			stat, err := process.Stat()
			if err != nil || family[stat.PID] || stat.PID != leader && stat.Session != leader && !family[stat.PPID] {
				continue
			}
			family[stat.PID], grown = true, true
			if err := os.WriteFile(m.file("cgroup.procs"), []byte(strconv.Itoa(stat.PID)), 0); !errors.Is(err, syscall.ESRCH) {
				kit.Check(t, err)
			}
		}
	}
}

func (m *meter) file(name string) string { return filepath.Join(m.folder, name) }

func (m *meter) read(t testing.TB, name string) string {
	t.Helper()
	text, err := os.ReadFile(m.file(name))
	kit.Check(t, err)
	return string(text)
}

// command prepares a program to run in the meter. The place is the controller or one of its namespaces.
func (m *meter) command(place kit.Place, argv ...string) *exec.Cmd {
	enter := []string{"sh", "-c", `echo $$ >"$0" && exec "$@"`, m.file("cgroup.procs")}
	return place.Command(context.Background(), append(enter, argv...)...)
}

// lab is kit.Run for a verb that starts something in the meter. The stock agents run as root, so that sudo is not held
// against them.
func (m *meter) lab(t testing.TB, args ...string) {
	t.Helper()
	command := m.command(kit.Controller, append([]string{os.Getenv("LAB")}, args...)...)
	command.Env = append(os.Environ(), "LAB_STOCK_USER=root")
	if output, err := command.CombinedOutput(); err != nil {
		t.Fatalf("lab %s: %v\n%s", strings.Join(args, " "), err, output)
	}
}

// daemon is a program that runs in a meter.
type daemon struct {
	*os.Process
	log   string
	ended chan struct{}
}

func (m *meter) start(t testing.TB, place kit.Place, argv ...string) *daemon {
	t.Helper()
	log, err := os.CreateTemp(t.TempDir(), "log")
	kit.Check(t, err)
	defer log.Close()
	command := m.command(place, argv...)
	command.Stdout, command.Stderr = log, log
	kit.Check(t, command.Start())
	started := &daemon{command.Process, log.Name(), make(chan struct{})}
	go func() {
		_ = command.Wait() // mustRun tells of an early end
		close(started.ended)
	}()
	return started
}

func (d *daemon) mustRun(t testing.TB) {
	t.Helper()
	select {
	case <-d.ended:
		said, _ := os.ReadFile(d.log)
		t.Fatalf("the program has ended:\n%s", said[max(0, len(said)-2000):])
	default:
	}
}

func (d *daemon) stop(t testing.TB) {
	t.Helper()
	kit.Check(t, d.Signal(syscall.SIGTERM))
	<-d.ended
}

func (m *meter) kill(t testing.TB) {
	t.Helper()
	kit.Check(t, os.WriteFile(m.file("cgroup.kill"), []byte("1"), 0))
	kit.Await(t, "the end of "+m.name, func() error {
		return kit.Expect(strings.Contains(m.read(t, "cgroup.events"), "populated 0"), true)
	})
}

// cpu is the time spent so far.
func (m *meter) cpu(t testing.TB) time.Duration {
	t.Helper()
	var microseconds int64
	_, err := fmt.Sscanf(m.read(t, "cpu.stat"), "usage_usec %d", &microseconds)
	kit.Check(t, err)
	return time.Duration(microseconds) * time.Microsecond
}

// footprint is the PSS in MiB, and the number of processes, of which there must be some.
func (m *meter) footprint(t testing.TB) (mebibytes, processes float64) {
	t.Helper()
	for field := range strings.FieldsSeq(m.read(t, "cgroup.procs")) {
		pid, err := strconv.Atoi(field)
		kit.Check(t, err)
		var memory procfs.ProcSMapsRollup
		process, err := procfs.NewProc(pid)
		if err == nil {
			memory, err = process.ProcSMapsRollup()
		}
		if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ESRCH) {
			continue
		}
		kit.Check(t, err)
		mebibytes += float64(memory.Pss) / (1 << 20)
		processes++
	}
	if processes == 0 {
		t.Fatalf("nothing runs of %s", m.name)
	}
	return mebibytes, processes
}

func (s sheet) recordFootprint(t testing.TB, m *meter) {
	t.Helper()
	mebibytes, processes := m.footprint(t)
	s.record(t, figures.Memory, mebibytes)
	s.record(t, figures.Processes, processes)
}

type meters []*meter

// reading is the CPU time of meters.
type reading map[*meter]time.Duration

func (all meters) read(t testing.TB) reading {
	t.Helper()
	now := reading{}
	for _, m := range all {
		now[m] = m.cpu(t)
	}
	return now
}

func (r reading) since(before reading) reading {
	spent := reading{}
	for m := range r {
		spent[m] = r[m] - before[m]
	}
	return spent
}

func (r reading) sum(some meters) (total time.Duration) {
	for _, m := range some {
		total += r[m]
	}
	return total
}

// settle waits until all have been quiet for some seconds.
func (all meters) settle(t testing.TB, seconds int) reading {
	t.Helper()
	var history []reading
	poll(t, "all goes quiet", time.Second, func() bool {
		history = append(history, all.read(t))
		if len(history) <= seconds {
			return false
		}
		spent := history[len(history)-1].since(history[len(history)-1-seconds])
		return !slices.ContainsFunc(all, func(m *meter) bool {
			return m.quietBelow > 0 && spent[m].Seconds() >= m.quietBelow*float64(seconds)
		})
	})
	return history[len(history)-1]
}

// idle waits for a period, and returns the CPU time for each second of it.
func (all meters) idle(t testing.TB, period time.Duration) reading {
	t.Helper()
	before := all.read(t)
	time.Sleep(period)
	spent := all.read(t).since(before)
	for m := range spent {
		spent[m] = time.Duration(float64(spent[m]) / period.Seconds())
	}
	return spent
}

func (s sheet) recordEach(t testing.TB, figure figures.Figure, some meters, spent reading) {
	t.Helper()
	for _, m := range some {
		s.recordTime(t, figure.Of(m.name), spent[m])
	}
}
