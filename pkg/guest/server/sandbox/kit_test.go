//go:build amd64 || arm64

package sandbox

import (
	"bytes"
	"flag"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"netagent/internal/nettest"
)

const (
	testUser  = 64001
	testGroup = 64002
	// The descriptor of the first file that a child is given.
	firstPassed = 3
	// For setpriv: all that Enter needs.
	neededCapabilities = "-all,+setuid,+setgid,+setpcap"
)

var isChild = flag.Bool("child", false, "run the confined half of a test")

func TestMain(m *testing.M) {
	flag.Parse()
	if *isChild {
		os.Exit(m.Run())
	}
	nettest.Main(m)
}

// A child runs the calling test again, in a process that may be confined.
type child struct {
	*exec.Cmd
	output bytes.Buffer
}

// newChild prepares a process as the agent does, but with every kind of privilege that it could inherit.
func newChild(t *testing.T, capabilities string, files ...*os.File) *child {
	t.Helper()
	nettest.NeedRoot(t)
	c := &child{Cmd: exec.CommandContext(t.Context(), "setpriv", "--groups=4,5", "--bounding-set="+capabilities,
		"--inh-caps=+setuid", "--ambient-caps=+setuid", "--securebits=+no_setuid_fixup",
		must(os.Executable()), "-child", "-test.v", "-test.timeout=5m", "-test.run=^"+t.Name()+"$")}
	c.Env = []string{}
	c.ExtraFiles = files
	c.Stdout, c.Stderr = &c.output, &c.output
	c.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Cloneflags: unix.CLONE_NEWNET}
	return c
}

// start gives the files away, so that their peers notice if the child dies.
func (c *child) start(t *testing.T) {
	t.Helper()
	check(c.Start())
	for _, file := range c.ExtraFiles {
		check(file.Close())
	}
	t.Cleanup(func() {
		_ = c.Wait()
		if t.Failed() {
			t.Logf("the child said:\n%s", &c.output)
		}
	})
}

func (c *child) mustPass(t *testing.T) {
	t.Helper()
	err := c.Wait()
	if err != nil || !strings.Contains(c.output.String(), "--- PASS: "+t.Name()) {
		t.Fatalf("the child did not pass: %v", err)
	}
}

func (c *child) run(t *testing.T) {
	t.Helper()
	c.start(t)
	c.mustPass(t)
}

func enter(t *testing.T) {
	t.Helper()
	landlocked, err := Enter(testUser, testGroup)
	if err != nil {
		t.Fatal(err)
	}
	if landlocked != (kernelLandlock > 0) {
		t.Fatalf("landlocked is %t with Landlock version %d", landlocked, kernelLandlock)
	}
}

// kernelLandlock is the version of the kernel's Landlock, or -1.
var kernelLandlock = func() int {
	version, _, _ := unix.Syscall(unix.SYS_LANDLOCK_CREATE_RULESET, 0, 0, unix.LANDLOCK_CREATE_RULESET_VERSION)
	return int(version)
}()

// threads are goroutines that each hold a thread of their own.
type threads struct {
	count int
	work  chan func()
}

// holdThreads keeps the threads until the test ends. They then exit, as their goroutines never unlock them.
func holdThreads(t *testing.T, count int) threads {
	held := threads{count: count, work: make(chan func())}
	for range count {
		go func() {
			runtime.LockOSThread()
			for work := range held.work {
				work()
			}
		}()
	}
	t.Cleanup(func() { close(held.work) })
	held.each(func() {})
	return held
}

func (h threads) each(work func()) {
	var done sync.WaitGroup
	done.Add(h.count)
	for range h.count {
		h.work <- func() {
			work()
			done.Done()
			// No thread may take a second turn.
			done.Wait()
		}
	}
	done.Wait()
}

func socketPair() (ours, theirs *os.File) {
	pair := must(unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0))
	return os.NewFile(uintptr(pair[0]), "ours"), os.NewFile(uintptr(pair[1]), "theirs")
}

func passed(index int) *os.File { return os.NewFile(uintptr(firstPassed+index), "passed") }

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}
