//go:build e2e

package systemd

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"netagent/test/internal/kit"
)

const (
	l3       = "neutron-l3-agent"
	dhcp     = "neutron-dhcp-agent"
	metadata = "neutron-metadata-agent"
	stock    = l3 + " " + dhcp + " " + metadata
)

// machine is a host of the lab with systemd as its process 1.
type machine struct {
	kit.Host
	init   int
	script *exec.Cmd
}

func (m *machine) boot(t *testing.T) {
	t.Helper()
	m.script = m.Command(context.Background(), filepath.Join(filepath.Dir(os.Getenv("LAB")), "systemd"))
	m.script.Stderr = os.Stderr
	kit.Check(t, m.script.Start())
	kit.Await(t, "systemd runs", func() error {
		pid, err := m.Try("test -S /run/systemd/private; pgrep -of '^/usr/lib/systemd/systemd --unit'")
		m.init, _ = strconv.Atoi(pid)
		return err
	})
	kit.Await(t, "the boot is over", func() error {
		state, _ := m.try("systemctl is-system-running --wait")
		if state != "running" && state != "degraded" {
			return errors.New(state)
		}
		return nil
	})
}

func (m *machine) powerOff(t *testing.T) {
	t.Helper()
	kit.Check(t, syscall.Kill(m.init, syscall.SIGKILL))
	kit.Check(t, m.script.Wait())
}

// try runs a shell script on the machine, and returns all that it printed.
func (m *machine) try(script string) (string, error) {
	command := exec.Command("nsenter", "--all", "--target", strconv.Itoa(m.init), "sh", "-ec", script)
	command.Env = []string{"PATH=/usr/sbin:/usr/bin", "SYSTEMCTL_SKIP_SYSV=1"}
	output, err := command.CombinedOutput()
	if err != nil {
		err = fmt.Errorf("%s: %w\n%s", script, err, output)
	}
	return strings.TrimSpace(string(output)), err
}

func (m *machine) run(t *testing.T, script string) string {
	t.Helper()
	output, err := m.try(script)
	kit.Check(t, err)
	return output
}

// property returns the units' values, with a space between them.
func (m *machine) property(t *testing.T, name, units string) string {
	t.Helper()
	return strings.Join(strings.Fields(m.run(t, "systemctl show --value --property="+name+" "+units)), " ")
}

// awaitAgents waits until systemd has nothing left to do, and exactly these of the four units run.
func (m *machine) awaitAgents(t *testing.T, want string) {
	t.Helper()
	kit.Await(t, "the units that run", func() error {
		got := m.run(t, `systemctl list-jobs --no-legend; systemctl list-units --plain --no-legend netagent.service 'neutron-*' |
			awk '$3 != "failed" && $3 != "inactive" {sub(".service", "", $1); print $1 ($3 == "active" ? "" : ":" $3)}'`)
		return kit.Expect(sorted(got), sorted(want))
	})
}

// setDefaults writes the unit's environment file.
func (m *machine) setDefaults(t *testing.T, lines ...string) {
	t.Helper()
	// An emulated switch answers late.
	text := "OS_OVS__OVSDB_TIMEOUT=120\n" + strings.Join(lines, "\n") + "\n"
	kit.Check(t, os.WriteFile(fmt.Sprintf("/proc/%d/root/etc/default/netagent", m.init), []byte(text), 0o644))
}

// install installs a package of a folder that the Makefile has filled.
func (m *machine) install(t *testing.T, folder string) string {
	t.Helper()
	return m.run(t, "dpkg --install --force-confold --no-triggers "+filepath.Join(os.Getenv("NETAGENT_PACKAGES"), folder, "netagent_*_amd64.deb"))
}

// journal returns the last lines of netagent's unit.
func (m *machine) journal(t *testing.T) string {
	t.Helper()
	return m.run(t, "journalctl --sync; journalctl --output=cat --lines=20 --unit=netagent")
}
