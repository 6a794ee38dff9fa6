package kit

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/agents"
)

// Agents is what serves a host's routers, DHCP and metadata.
type Agents string

// The two kinds of agents.
const (
	Netagent Agents = "netagent"
	Stock    Agents = "stock"
)

// Settings that choose a DHCP back end. The stock agents have dnsmasq only, and are given no settings.
const (
	Native  = "dhcp_driver = native"
	Dnsmasq = "dhcp_driver = dnsmasq"
)

// UnderTest is netagent, unless LAB_AGENTS=stock asks how the stock agents do in the same tests.
func UnderTest() Agents {
	if Agents(os.Getenv("LAB_AGENTS")) == Stock {
		return Stock
	}
	return Netagent
}

// BeyondStock skips a test that the stock agents cannot pass, when they are under test.
func BeyondStock(t testing.TB) {
	t.Helper()
	if UnderTest() == Stock {
		t.Skip("the stock agents lack this")
	}
}

// Host is a machine of the cloud.
type Host struct {
	Place
	Name string
}

// Hosts returns the lab's hosts in order.
func Hosts() (hosts []Host) {
	files, _ := filepath.Glob(Path("pid", "host?"))
	for _, file := range files {
		name := filepath.Base(file)
		hosts = append(hosts, Host{Place{pid: PID(name)}, name})
	}
	return hosts
}

// PID returns the process of a daemon of the lab, such as "host1-l2", or 0 if it was stopped.
func PID(daemon string) int {
	text, _ := os.ReadFile(Path("pid", daemon))
	pid, _ := strconv.Atoi(strings.TrimSpace(string(text)))
	return pid
}

// Begin starts a test: every host gets fresh agents with these lines of [DEFAULT], and logs are shown on failure.
// It returns the first host.
func Begin(t testing.TB, kind Agents, settings ...string) Host {
	t.Helper()
	showLogsOnFailure(t)
	failOnDataRace(t)
	hosts := Hosts()
	for _, host := range hosts {
		host.Stop(t)
	}
	since := time.Now()
	for _, host := range hosts {
		host.Start(t, kind, settings...)
	}
	for _, host := range hosts {
		host.AwaitAgents(t, kind, since)
	}
	return hosts[0]
}

// Start starts agents, and does not wait for them.
func (h Host) Start(t testing.TB, kind Agents, settings ...string) {
	t.Helper()
	if kind == Stock {
		settings = nil
	}
	h.WriteSettings(t, "extra.ini", settings...)
	Run(t, "agents", h.Name, string(kind))
}

// WriteSettings puts a file with these lines of [DEFAULT] in the host's folder.
func (h Host) WriteSettings(t testing.TB, name string, settings ...string) (path string) {
	t.Helper()
	path = Path(h.Name, name)
	Check(t, os.WriteFile(path, []byte("[DEFAULT]\n"+strings.Join(settings, "\n")+"\n"), 0o644))
	return path
}

// Stop ends the host's agents by SIGTERM. Here and after Kill, netagent's guest-services process goes on.
func (h Host) Stop(t testing.TB) {
	t.Helper()
	Run(t, "agents", h.Name, "stop")
}

// Kill ends the host's agents by SIGKILL.
func (h Host) Kill(t testing.TB) {
	t.Helper()
	Run(t, "agents", h.Name, "kill")
}

// Switch stops the host's agents, starts others, and waits for them.
func (h Host) Switch(t testing.TB, kind Agents, settings ...string) {
	t.Helper()
	h.Stop(t)
	since := time.Now()
	h.Start(t, kind, settings...)
	h.AwaitAgents(t, kind, since)
}

// AwaitAgents waits for a fresh report of each agent, as the API calls a stopped one alive for 75 s.
// With netagent it also waits for the first sync.
func (h Host) AwaitAgents(t testing.TB, kind Agents, since time.Time) {
	t.Helper()
	Await(t, "the agents of "+h.Name+" report in", func() error {
		if kind == Netagent && !h.netagentRuns() {
			t.Fatalf("netagent on %s has exited", h.Name)
		}
		all := h.agents(t)
		for _, kind := range []string{"L3 agent", "DHCP agent", "Metadata agent"} {
			if agent := all[kind]; !agent.Alive || agent.HeartbeatTimestamp.Before(since.Truncate(time.Second)) {
				return errors.New("no word from the " + kind)
			}
		}
		return nil
	})
	if kind == Netagent {
		h.AwaitIdle(t)
	}
}

func (h Host) agents(t testing.TB) map[string]agents.Agent {
	t.Helper()
	byType := map[string]agents.Agent{}
	for _, agent := range All(t, agents.List(API, agents.ListOpts{Host: h.Name}), agents.ExtractAgents) {
		byType[agent.AgentType] = agent
	}
	return byType
}

// AgentID returns the ID of the host's agent of a type, such as "DHCP agent".
func (h Host) AgentID(t testing.TB, agentType string) string {
	t.Helper()
	return h.agents(t)[agentType].ID
}

// Namespaces returns the sorted names of the host's namespaces, less those of guests.
func (h Host) Namespaces(t testing.TB) []string {
	t.Helper()
	entries, err := os.ReadDir(fmt.Sprintf("/proc/%d/root/run/netns", h.pid))
	Check(t, err)
	var names []string
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), guestPrefix) {
			names = append(names, entry.Name())
		}
	}
	return names
}

// Programs returns the sorted names of the processes in those of the host's namespaces whose names have a prefix.
func (h Host) Programs(t testing.TB, prefix string) []string {
	t.Helper()
	var names []string
	for _, namespace := range h.Namespaces(t) {
		if !strings.HasPrefix(namespace, prefix) {
			continue
		}
		names = append(names, strings.Fields(h.Sh(t, "for p in $(ip netns pids %s); do cat /proc/$p/comm || :; done", namespace))...)
	}
	slices.Sort(names)
	return names
}

// PauseL2 holds the hosts' L2 agents still until resume is called or the test ends.
func PauseL2(t testing.TB, hosts ...Host) (resume func()) {
	t.Helper()
	send := func(signal syscall.Signal) {
		for _, host := range hosts {
			Check(t, syscall.Kill(PID(host.Name+"-l2"), signal))
		}
	}
	send(syscall.SIGSTOP)
	resume = func() { send(syscall.SIGCONT) }
	t.Cleanup(resume)
	return resume
}

// Cut pulls the hosts' uplinks, for tenant and external networks alike, until mend is called or the test ends.
// Their management network stays.
func Cut(t testing.TB, hosts ...Host) (mend func()) {
	t.Helper()
	set := func(state string) {
		for _, host := range hosts {
			Controller.Sh(t, "ip link set phys%s %s", strings.TrimPrefix(host.Name, "host"), state)
		}
	}
	set("down")
	mend = func() { set("up") }
	t.Cleanup(mend)
	return mend
}
