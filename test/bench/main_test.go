//go:build e2e

// Package bench measures netagent from outside, beside the stock agents, Kea, dnsmasq and OVN. Its program gives each
// test a lab or a sealed box of its own, one after the other, and the tests add their figures to one file.
package bench

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/procfs"

	"netagent/test/bench/figures"
	"netagent/test/internal/kit"
)

// choice is a flag that takes some of a list of names. Left out, it means all.
type choice struct{ known, chosen []string }

func newChoice(name, usage string, known ...string) *choice {
	made := &choice{known: known}
	flag.Var(made, name, usage+": `some` of "+strings.Join(known, ",")+" (default all)")
	return made
}

func (c *choice) String() string { return strings.Join(c.chosen, ",") }

func (c *choice) Set(text string) error {
	for name := range strings.SplitSeq(text, ",") {
		if !slices.Contains(c.known, name) {
			return fmt.Errorf("%q is none of %s", name, strings.Join(c.known, ","))
		}
		c.chosen = append(c.chosen, name)
	}
	return nil
}

// has tells whether any of the names was chosen.
func (c *choice) has(names ...string) bool {
	return len(c.chosen) == 0 || slices.ContainsFunc(names, func(name string) bool { return slices.Contains(c.chosen, name) })
}

// The big network is a /16, and a topology file has a limit too.
const largestSize = 20_000

var (
	resultsFile = flag.String("json", "", "the `file` for the figures, which is rewritten after each")
	quick       = flag.Bool("quick", false, "take shorter and fewer samples")

	sides       = newChoice("sides", "bench: whom to measure", "stock", "native", "dnsmasq", "kea", "ovs", "ovn")
	rows        = newChoice("rows", "bench: what to measure", "cold", "rest", "warm", "change", "dhcp", "wiring")
	tenantCount = flag.Int("tenants", 50, "bench: how many tenants")
	portCount   = flag.Int("ports", 1000, "bench: how many ports the big network has")
	suite       = flag.String("suite", "trixie", "bench: the lab's root; sid has Neutron 29, and neither Kea nor OVN")

	growth = flag.Bool("growth", false, "be bench-growth")
	tables = newChoice("tables", "bench-growth: what to measure", "tenants", "live", "ports", "floating", "dns")
	sizes  []int
)

func addSizes(text string) error {
	for field := range strings.SplitSeq(text, ",") {
		size, err := strconv.Atoi(field)
		if err != nil || size < 1 || size > largestSize {
			return fmt.Errorf("sizes go from 1 to %d", largestSize)
		}
		sizes = append(sizes, size)
	}
	return nil
}

func usage() {
	flag.VisitAll(func(option *flag.Flag) {
		if value, text := flag.UnquoteUsage(option); !strings.HasPrefix(option.Name, "test.") {
			if value != "" && option.DefValue != "" {
				text += " (default " + option.DefValue + ")"
			}
			fmt.Fprintf(os.Stderr, "  %-15s %s\n", "-"+option.Name+" "+value, text)
		}
	})
}

func TestMain(m *testing.M) {
	flag.Func("sizes", "bench-growth: `numbers`, with commas, in the place of each table's own", addSizes)
	flag.Usage = usage
	flag.Parse()
	if kit.Confined() {
		os.Exit(m.Run())
	}
	if err := runParts(); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

// part is a test, and where it runs: in a lab with that LAB_L2, or without one in a box.
type part struct{ test, l2 string }

func chosenParts() (parts []part) {
	if *growth {
		return []part{{test: "TestGrowth"}}
	}
	commonRows := rows.has("cold", "rest", "warm", "change", "dhcp")
	if sides.has("stock", "native", "dnsmasq") && commonRows {
		parts = append(parts, part{"TestAgents", "openvswitch"})
	}
	if sides.has("kea") && rows.has("dhcp") && *suite == "trixie" {
		parts = append(parts, part{test: "TestKea"})
	}
	if sides.has("ovs") {
		parts = append(parts, part{"TestOVS", "openvswitch"})
	}
	if sides.has("ovn") && commonRows && *suite == "trixie" {
		parts = append(parts, part{"TestOVN", "ovn"})
	}
	return parts
}

func (p part) run() error {
	args := []string{"with", "--"}
	if p.l2 == "" {
		args = []string{"exec"}
	}
	args = append(args, os.Args[0], "-test.v", "-test.run=^"+p.test+"$")
	command := exec.Command(os.Getenv("LAB"), append(args, os.Args[1:]...)...)
	folder := cmp.Or(os.Getenv("LAB_DIR"), "/tmp/netagent-lab-bench") + "-" + strings.ToLower(strings.TrimPrefix(p.test, "Test"))
	command.Env = append(os.Environ(), "LAB_SUITE="+*suite, "LAB_L2="+p.l2, "LAB_DIR="+folder)
	command.Stdout, command.Stderr = os.Stderr, os.Stderr
	return command.Run()
}

func runParts() error {
	parts := chosenParts()
	switch {
	case *resultsFile == "" || os.Getenv("LAB") == "" || os.Getenv("NETAGENT") == "":
		return errors.New("run this by make bench or make bench-growth")
	case flag.NArg() > 0:
		return fmt.Errorf("%q is no option: join a list with commas", flag.Arg(0))
	case min(*tenantCount, *portCount) < 1 || max(*tenantCount, *portCount) > largestSize:
		return fmt.Errorf("tenants and ports go from 1 to %d", largestSize)
	case len(parts) == 0:
		return errors.New("those sides have none of those rows")
	}
	run, err := newRun()
	if err != nil {
		return err
	}
	if err := run.Save(*resultsFile); err != nil {
		return err
	}
	for _, part := range parts {
		failure := part.run()
		if run, err = figures.Load(*resultsFile); err != nil {
			return err
		}
		if failure != nil {
			run.Failures = append(run.Failures, part.test+": "+failure.Error())
		}
		if err := run.Save(*resultsFile); err != nil {
			return err
		}
	}
	fmt.Print(run.Markdown(true))
	if len(run.Failures) > 0 {
		return errors.New("some figures are missing")
	}
	return nil
}

// newRun describes the machine, and watches it for a moment to see whether it is quiet.
func newRun() (*figures.Run, error) {
	const watched, busyCores = 2 * time.Second, 0.25
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return nil, err
	}
	cpus, cpuErr := proc.CPUInfo()
	kernel, kernelErr := proc.SysctlStrings("kernel.osrelease")
	before, beforeErr := proc.Stat()
	time.Sleep(watched)
	after, afterErr := proc.Stat()
	if err := errors.Join(cpuErr, kernelErr, beforeErr, afterErr); err != nil {
		return nil, err
	}
	worked := func(stat procfs.Stat) float64 { return stat.CPUTotal.User + stat.CPUTotal.Nice + stat.CPUTotal.System }
	run := &figures.Run{
		Machine: fmt.Sprintf("%d cores of %s, Linux %s", runtime.NumCPU(), cmp.Or(cpus[0].ModelName, runtime.GOARCH), kernel[0]),
		Busy:    worked(after)-worked(before) > busyCores*watched.Seconds(),
		Quick:   *quick,
	}
	if !*growth {
		run.Tenants, run.Ports = *tenantCount, *portCount
	}
	return run, nil
}
