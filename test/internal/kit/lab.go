// Package kit shows end-to-end tests the lab as tenants and operators see it: Neutron's API, hosts with their agents,
// and guests that are network namespaces. What a test makes through it goes with the test, but for the external network,
// and firewall policies and their rules.
package kit

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"
)

// Lab is the cloud that a package of tests needs.
type Lab struct {
	// Suite is the Debian release. Empty leaves the choice to LAB_SUITE.
	Suite string
	// L2 is openvswitch, the default, or linuxbridge.
	L2 string
	// Modes holds each host's agent_mode. Empty means one legacy host.
	Modes []string
	// Brokers counts RabbitMQ's nodes. Zero leaves the choice to LAB_BROKERS.
	Brokers int
	// Queues is classic, durable or quorum. Empty leaves the choice to LAB_QUEUES.
	Queues string
	// Datapath is Open vSwitch's: userspace, the default, or kernel, which runs the tests in a virtual machine.
	Datapath string
	// Extensions, unless empty, replaces the L3 agent's usual extensions.
	Extensions []string
	// Services are turned on in the server and on every host. Empty leaves the choice to LAB_SERVICES.
	Services []Service
	// Race runs the binary that `make build-race` makes, unless NETAGENT_RACE names another.
	Race bool
	// Patience, unless zero, is how long Await waits.
	Patience time.Duration
}

// Service is one of Neutron's optional services. Its L3 extension is added to the lab's others.
type Service string

// All are on sid, and the last two on trixie too.
const (
	FWaaS       Service = "fwaas"
	FirewallLog Service = "log"
	VPNaaS      Service = "vpnaas"
	Metering    Service = "metering"
)

// Main starts the lab and runs the tests inside it. Under `lab run` they use the lab that is up. Call it from TestMain.
func Main(m *testing.M, lab Lab) {
	if sealed() {
		patience = cmp.Or(lab.Patience, patience)
		os.Exit(m.Run())
	}
	top, err := checkout()
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	name := strings.TrimSuffix(filepath.Base(os.Args[0]), ".test")
	script := filepath.Join(top, "test/lab/lab")
	environment := map[string]string{
		"LAB_DIR":      cmp.Or(os.Getenv("LAB_DIR"), "/tmp/netagent-lab-"+name),
		"LAB_SUITE":    cmp.Or(lab.Suite, os.Getenv("LAB_SUITE")),
		"LAB_L2":       lab.L2,
		"LAB_QUEUES":   cmp.Or(lab.Queues, os.Getenv("LAB_QUEUES")),
		"LAB_DATAPATH": lab.Datapath,
		"NETAGENT":     cmp.Or(os.Getenv("NETAGENT"), filepath.Join(top, "bin/netagent")),
	}
	if lab.Race {
		environment["NETAGENT"] = cmp.Or(os.Getenv("NETAGENT_RACE"), filepath.Join(top, "bin/netagent-race"))
	}
	if lab.Brokers > 0 {
		environment["LAB_BROKERS"] = strconv.Itoa(lab.Brokers)
	}
	if len(lab.Extensions) > 0 {
		environment["LAB_L3_EXTENSIONS"] = strings.Join(lab.Extensions, ",")
	}
	if len(lab.Services) > 0 {
		var names []string
		for _, service := range lab.Services {
			names = append(names, string(service))
		}
		environment["LAB_SERVICES"] = strings.Join(names, ",")
	}
	for key, value := range environment {
		err = errors.Join(err, os.Setenv(key, value))
	}
	if err == nil {
		err = syscall.Exec(script, slices.Concat([]string{script, "with"}, lab.Modes, []string{"--"}, os.Args), os.Environ())
	}
	fmt.Fprintln(os.Stderr, "start the lab:", err)
	os.Exit(1)
}

func checkout() (string, error) {
	dir, err := os.Getwd()
	for ; err == nil && dir != "/"; dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil {
			return dir, nil
		}
	}
	return "", errors.Join(errors.New("the working directory is outside the checkout"), err)
}

func sealed() bool {
	_, err := os.Stat("/run/sealed-lab")
	return err == nil
}

// Confined tells whether this process is in a lab, or in the box of `lab exec`, whose only place is Controller.
func Confined() bool {
	_, err := os.Stat("/run/sealed-box")
	return err == nil || sealed()
}

// mustBeSealed guards all that sends a packet or runs a command: the lab's addresses mean something else outside it.
func mustBeSealed() {
	if !Confined() {
		panic("kit: used outside the sealed lab; call kit.Main from TestMain")
	}
}

// Path is the name of a file in the lab's folder.
func Path(elements ...string) string {
	return filepath.Join(os.Getenv("LAB_DIR"), filepath.Join(elements...))
}

// Run calls the lab script.
func Run(t testing.TB, args ...string) string {
	t.Helper()
	mustBeSealed()
	output, err := exec.Command(os.Getenv("LAB"), args...).CombinedOutput()
	if err != nil {
		t.Fatalf("lab %s: %v\n%s", strings.Join(args, " "), err, output)
	}
	return strings.TrimSpace(string(output))
}

// Outage stops services of the lab, such as "broker" or "host1-ovsdb", until end is called or the test ends.
func Outage(t testing.TB, services ...string) (end func()) {
	t.Helper()
	for _, service := range services {
		Run(t, "service", service, "stop")
	}
	end = func() {
		t.Helper()
		stopped := services
		services = nil
		for _, service := range stopped {
			Run(t, "service", service, "start")
		}
	}
	t.Cleanup(end)
	return end
}

// Check fails the test on an error.
func Check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Expect is a probe's verdict: an error that says what was seen, unless it was what is wanted.
func Expect[T comparable](got, want T) error {
	if got != want {
		return fmt.Errorf("got %v, want %v", got, want)
	}
	return nil
}

// awaitTimeout is long because two labs may share two cores. Only a failing test waits it out.
const awaitTimeout = 2 * time.Minute

var patience = awaitTimeout

// Await repeats a probe until it returns nil. When time runs out it fails the test with the probe's last error.
func Await(t testing.TB, what string, probe func() error) {
	t.Helper()
	start := time.Now()
	for pause := 20 * time.Millisecond; ; pause = min(pause*3/2, 500*time.Millisecond) {
		err := probe()
		if err == nil {
			return
		}
		if time.Since(start) > patience {
			t.Fatalf("not within %s: %s: %v", patience, what, err)
		}
		time.Sleep(pause)
	}
}

// Holds fails the test if a probe returns an error at any time in a period.
func Holds(t testing.TB, what string, period time.Duration, probe func() error) {
	t.Helper()
	for end := time.Now().Add(period); time.Now().Before(end); time.Sleep(250 * time.Millisecond) {
		if err := probe(); err != nil {
			t.Fatalf("no longer true: %s: %v", what, err)
		}
	}
}
