//go:build e2e

package bench

import (
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"netagent/test/bench/figures"
	"netagent/test/internal/kit"
)

// patience bounds a wait. The stock agents take minutes to start.
const patience = 30 * time.Minute

func amend(t testing.TB, change func(*figures.Run)) {
	t.Helper()
	run, err := figures.Load(*resultsFile)
	kit.Check(t, err)
	change(run)
	kit.Check(t, run.Save(*resultsFile))
}

// sheet is the column that a measurement writes to.
type sheet struct {
	table  figures.Table
	column figures.Column
}

func (s sheet) record(t testing.TB, figure figures.Figure, value float64) {
	t.Helper()
	t.Logf("%s: %.5g %s", figure.Title, value, figure.Unit)
	amend(t, func(run *figures.Run) {
		run.Results = append(run.Results, figures.Result{Table: s.table, Column: s.column, Figure: figure, Value: value})
	})
}

func (s sheet) recordTime(t testing.TB, figure figures.Figure, took time.Duration) {
	t.Helper()
	unit := map[string]time.Duration{"s": time.Second, "ms": time.Millisecond}[figure.Unit]
	s.record(t, figure, float64(took)/float64(unit))
}

// step runs a subtest, and names it in the report if it fails.
func step(t *testing.T, name string, measure func(*testing.T)) bool {
	passed := t.Run(name, measure)
	if !passed {
		amend(t, func(run *figures.Run) { run.Failures = append(run.Failures, t.Name()+"/"+name) })
	}
	return passed
}

// row is a step that the option -rows can leave out.
func row(t *testing.T, name string, measure func(*testing.T)) {
	if rows.has(name) {
		step(t, name, measure)
	}
}

func noteVersion(t testing.TB, name, version string) {
	amend(t, func(run *figures.Run) {
		if text := name + " " + version; !slices.Contains(run.Versions, text) {
			run.Versions = append(run.Versions, text)
		}
	})
}

// noteVersions notes netagent's version, and those of the named programs of the lab's root.
func noteVersions(t testing.TB, names ...string) {
	packages := map[string]string{
		"Neutron": "python3-neutron", "dnsmasq": "dnsmasq-base", "Kea": "kea-dhcp4-server",
		"Open vSwitch": "openvswitch-switch", "RabbitMQ": "rabbitmq-server",
	}
	own := strings.Fields(kit.Controller.Sh(t, `"$NETAGENT" --version`))
	noteVersion(t, "netagent", own[len(own)-1])
	for _, name := range names {
		noteVersion(t, name, kit.Controller.Sh(t, `dpkg-query --admindir=/var/cache/netagent-lab/%s/var/lib/dpkg \
			-Wf '${source:Upstream-Version}' %s`, os.Getenv("LAB_SUITE"), packages[name]))
	}
}

// poll is kit.Await at a steady pace, which bounds the error of a time, and with more patience.
func poll(t testing.TB, what string, every time.Duration, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !done(); time.Sleep(every) {
		if time.Now().After(deadline) {
			t.Fatalf("not within %s: %s", patience, what)
		}
	}
}

// sample is the length of a sample, or a number of rounds, which -quick cuts to a third.
func sample[Size int | time.Duration](full Size) Size {
	if *quick {
		return full / 3
	}
	return full
}

func median(times []time.Duration) time.Duration {
	return slices.Sorted(slices.Values(times))[(len(times)-1)/2]
}
