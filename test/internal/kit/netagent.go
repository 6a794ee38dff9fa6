package kit

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"netagent/pkg/control"
	"netagent/pkg/inspect"
)

// Process returns the path of a file of the host's netagent under /proc.
func (h Host) Process(file string) string {
	return fmt.Sprintf("/proc/%d/%s", PID(h.Name+"-netagent"), file)
}

// GuestServices lists the host's guest-services processes, which outlive netagent.
func (h Host) GuestServices(t testing.TB) (pids []int) {
	t.Helper()
	// Each has a network namespace of its own, so its UTS namespace tells the host.
	listed := Controller.Sh(t, "pgrep --ns %d --nslist uts -fx 'netagent guest-services' || [ $? = 1 ]", h.pid)
	for field := range strings.FieldsSeq(listed) {
		pid, err := strconv.Atoi(field)
		Check(t, err)
		pids = append(pids, pid)
	}
	return pids
}

// AwaitGuestServices waits until the host has so many guest-services processes, and returns them.
func (h Host) AwaitGuestServices(t testing.TB, count int) (pids []int) {
	t.Helper()
	Await(t, "the number of guest-services processes on "+h.Name, func() error {
		pids = h.GuestServices(t)
		return Expect(len(pids), count)
	})
	return pids
}

// Processes returns the folders under /proc of the agent and of its guest-services process, once that is the only one.
func (h Host) Processes(t testing.TB) map[string]string {
	t.Helper()
	return map[string]string{"agent": h.Process(""), "guest-services": fmt.Sprint("/proc/", h.AwaitGuestServices(t, 1)[0])}
}

func (h Host) netagentRuns() bool {
	_, err := os.Stat(h.Process("stat"))
	return err == nil
}

// Control is the control socket of the host's netagent.
func (h Host) Control() control.Client {
	return control.Client(filepath.Join(fmt.Sprintf("/proc/%d/root", h.pid), control.SocketFor(Path(h.Name, "state"))))
}

// Ask runs a subcommand of netagent as an operator would, and returns all that it printed and its exit code.
func (h Host) Ask(t testing.TB, args ...string) (string, int) {
	t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), awaitTimeout)
	defer cancel()
	command := h.Command(ctx, append([]string{os.Getenv("NETAGENT")}, args...)...)
	output, err := command.CombinedOutput()
	if exit := (*exec.ExitError)(nil); !errors.As(err, &exit) {
		Check(t, err)
	}
	return string(output), command.ProcessState.ExitCode()
}

// ConfigFlags names the host's config files, for the subcommands that need no daemon.
func (h Host) ConfigFlags() []string {
	return []string{
		"--role=l3,dhcp,metadata", "--config-file", Path(h.Name, "neutron.conf"),
		"--l3-config-file", Path(h.Name, "l3_agent.ini"), "--dhcp-config-file", Path(h.Name, "dhcp_agent.ini"),
		"--metadata-config-file", Path(h.Name, "metadata_agent.ini"), "--config-file", Path(h.Name, "extra.ini"),
	}
}

// Order runs a subcommand of netagent that must succeed.
func (h Host) Order(t testing.TB, args ...string) {
	t.Helper()
	if output, code := h.Ask(t, args...); code != 0 {
		t.Fatalf("netagent %s on %s: exit code %d\n%s", strings.Join(args, " "), h.Name, code, output)
	}
}

// AwaitIdle waits until netagent has synced, has nothing queued and has every resource in order.
func (h Host) AwaitIdle(t testing.TB) {
	t.Helper()
	Await(t, "netagent on "+h.Name+" is idle", func() error {
		status, err := h.Control().Status(t.Context())
		if err != nil {
			return err
		}
		for _, role := range status.Roles {
			if !role.Sync.Ready || role.Sync.Running || role.QueueDepth > 0 {
				return fmt.Errorf("%s has %d queued; sync: %+v", role.Role, role.QueueDepth, role.Sync)
			}
			for _, resource := range role.Resources {
				if resource.State != inspect.OK {
					return fmt.Errorf("%+v", resource)
				}
			}
		}
		return nil
	})
}

// AwaitNoDiff waits until `netagent diff` finds the host as Neutron wants it.
func (h Host) AwaitNoDiff(t testing.TB) {
	t.Helper()
	Await(t, "netagent diff on "+h.Name+" is empty", func() error {
		if output, code := h.Ask(t, "diff"); code != 0 {
			return errors.New(output)
		}
		return nil
	})
}

// Memory returns a figure of /proc/PID/status, such as VmRSS, in MiB, for netagent's processes together.
func (h Host) Memory(t testing.TB, name string) (total float64) {
	t.Helper()
	for _, folder := range h.Processes(t) {
		status, err := os.ReadFile(folder + "/status")
		Check(t, err)
		_, rest, _ := strings.Cut(string(status), "\n"+name+":")
		kibibytes, err := strconv.ParseFloat(strings.Fields(rest)[0], 64)
		Check(t, err)
		total += kibibytes / 1024
	}
	return total
}
