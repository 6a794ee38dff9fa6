package kit

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"netagent/internal/containertest"
)

// Container is netagent under one stock agent's name and flags, as the user neutron, on the host's state_path.
type Container struct {
	containertest.Container
	Host Host
	// Program is the name under which it runs.
	Program string

	flags   []string
	started *exec.Cmd
}

// Containers ends the host's agents and removes what they made. It then starts a container for each role, of which the
// metadata agent's has no capability, and waits for them.
func (h Host) Containers(t testing.TB, like containertest.Container) (l3, dhcp, metadata *Container) {
	t.Helper()
	h.Stop(t)
	Check(t, os.WriteFile(Path(h.Name, "extra.ini"), nil, 0o644))
	h.Order(t, append(h.ConfigFlags(), "cleanup")...)
	h.Sh(t, "%s", containertest.Build(os.Getenv("NETAGENT")))
	like.User = "neutron"
	like.Volumes = append(like.Volumes, Path(h.Name, "state"))
	since := time.Now()
	start := func(role string) *Container {
		c := &Container{Container: like, Host: h, Program: "neutron-" + role + "-agent", flags: []string{
			"--config-file", Path(h.Name, "neutron.conf"), "--config-file", Path(h.Name, role+"_agent.ini"),
		}}
		c.Unprivileged = role == "metadata"
		c.Start(t)
		t.Cleanup(func() { c.Stop(t) })
		return c
	}
	l3, dhcp, metadata = start("l3"), start("dhcp"), start("metadata")
	h.AwaitAgents(t, Stock, since)
	for _, c := range []*Container{l3, dhcp, metadata} {
		c.Await(t, "status")
	}
	return l3, dhcp, metadata
}

// Start writes to the log of the host's netagent.
func (c *Container) Start(t testing.TB) {
	t.Helper()
	log, err := os.OpenFile(Path("log", c.Host.Name+"-netagent.log"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	Check(t, err)
	defer log.Close()
	c.started = c.Host.Command(context.Background(), c.Run(append([]string{c.Program}, c.flags...)...)...)
	c.started.Stdout, c.started.Stderr = log, log
	Check(t, c.started.Start())
}

// Stop sends SIGTERM to the first process, and expects the exit code 0.
func (c *Container) Stop(t testing.TB) {
	t.Helper()
	if c.started.ProcessState != nil {
		return
	}
	first := c.First(c.started.Process.Pid)
	mounts, _ := os.Readlink(fmt.Sprintf("/proc/%d/ns/mnt", first))
	if first != 0 {
		Check(t, syscall.Kill(first, syscall.SIGTERM))
	}
	if err := c.started.Wait(); err != nil {
		t.Errorf("%s on %s: %v", c.Program, c.Host.Name, err)
	}
	if c.HostPIDs && mounts != "" {
		killAllWith(t, mounts)
	}
}

// killAllWith ends the processes of a container's mount namespace, as a runtime ends those of its cgroup.
func killAllWith(t testing.TB, mounts string) {
	t.Helper()
	Await(t, "the container is empty", func() error {
		left := 0
		links, _ := filepath.Glob("/proc/[0-9]*/ns/mnt")
		for _, link := range links {
			if target, _ := os.Readlink(link); target == mounts {
				pid, _ := strconv.Atoi(strings.Split(link, "/")[2])
				_ = syscall.Kill(pid, syscall.SIGKILL)
				left++
			}
		}
		return Expect(left, 0)
	})
}

// Try runs a program in the container, as its user. An error holds all that it printed.
func (c *Container) Try(argv ...string) error {
	argv = c.Exec(c.First(c.started.Process.Pid), argv...)
	if output, err := exec.Command(argv[0], argv[1:]...).CombinedOutput(); err != nil {
		return fmt.Errorf("%w\n%s", err, output)
	}
	return nil
}

// Await repeats a subcommand of netagent in the container until it succeeds.
func (c *Container) Await(t testing.TB, subcommand string) {
	t.Helper()
	Await(t, strings.Join([]string{c.Program, subcommand, "on", c.Host.Name}, " "), func() error {
		return c.Try(append([]string{c.Program, subcommand}, c.flags...)...)
	})
}
