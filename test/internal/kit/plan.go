package kit

import (
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/agents"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/ports"

	"netagent/pkg/inspect"
)

// Plan is what `netagent plan` said.
type Plan struct {
	Resources []inspect.Forecast
	ExitCode  int
	// log begins before the takeover.
	log Log
}

// Plan runs `netagent plan` with these lines of [DEFAULT].
func (h Host) Plan(t testing.TB, settings ...string) Plan {
	t.Helper()
	file := h.WriteSettings(t, "plan.ini", settings...)
	output, code := h.Ask(t, append(h.ConfigFlags(), "--config-file", file, "plan", "--json")...)
	plan := Plan{ExitCode: code, log: Follow(h.Name + "-netagent")}
	if err := json.Unmarshal([]byte(output), &plan); err != nil {
		t.Fatalf("netagent plan on %s: exit code %d\n%s", h.Name, code, output)
	}
	return plan
}

// Of returns the fate of a router or network and its changes, a line each.
func (p Plan) Of(id string) (fate inspect.Fate, changes []string) {
	for _, resource := range p.Resources {
		if string(resource.ID) == id {
			fate = resource.Fate
			for _, change := range resource.Changes {
				changes = append(changes, change.Change)
			}
		}
	}
	return fate, changes
}

var loggedPass = regexp.MustCompile(`(?:router|network|namespace) (changed|removed|repaired)".* (?:router|network|namespace)=(\S+) .*changes=(\d+) first="((?:[^"\\]|\\.)*)"`)

// CameTrue compares the plan with what netagent has logged of its takeover: for each resource the number of changes,
// and the words of the first few. The log leaves out the writes to dnsmasq's files, and the devices' forwarding, which
// the kernel turns on along with the namespace's.
func (p Plan) CameTrue(t testing.TB) {
	t.Helper()
	planned, made := map[string]int{}, map[string]int{}
	// The log counts the changes to a fip- namespace as those of a router.
	var shared []string
	group := func(id string) string { return id }
	if at := slices.IndexFunc(p.Resources, func(r inspect.Forecast) bool { return r.Kind == "external network" }); at >= 0 {
		_, shared = p.Of(string(p.Resources[at].ID))
		group = func(id string) string {
			if slices.ContainsFunc(p.Resources, func(r inspect.Forecast) bool { return r.Kind == "network" && string(r.ID) == id }) {
				return id
			}
			return "the routers"
		}
	}
	for _, resource := range p.Resources {
		for _, change := range resource.Changes {
			allForwards := inspect.ForecastChange{Namespace: change.Namespace, Change: "change sysctl ipv6/conf/all/forwarding from 0 to 1"}
			follows := change != allForwards && strings.HasSuffix(change.Change, "/forwarding from 0 to 1") && slices.Contains(resource.Changes, allForwards)
			if !follows && !strings.HasPrefix(change.Change, "change file ") {
				planned[group(string(resource.ID))]++
			}
		}
	}
	for _, line := range p.log.Lines("changes=") {
		pass := loggedPass.FindStringSubmatch(line)
		if pass == nil {
			continue
		}
		count, _ := strconv.Atoi(pass[3])
		made[group(pass[2])] += count
		fate, foreseen := p.Of(pass[2])
		if (fate == inspect.Remove) != (pass[1] == "removed") {
			t.Errorf("the fate was to be %q: %s", fate, line)
		}
		for change := range strings.SplitSeq(pass[4], "; ") {
			if !slices.Contains(slices.Concat(foreseen, shared), strings.ReplaceAll(change, `\"`, `"`)) {
				t.Errorf("%s: %q is not among the planned %q", pass[2], change, foreseen)
			}
		}
	}
	if diff := cmp.Diff(planned, made); diff != "" || len(made) == 0 {
		t.Errorf("the numbers of changes, planned and made:\n%s\nthe plan: %+v", diff, p.Resources)
	}
	t.Logf("changes planned and made: %v", made)
}

// PauseStock holds the host's stock agents still until resume is called or the test ends.
func (h Host) PauseStock(t testing.TB) (resume func()) {
	t.Helper()
	pids := []int{PID(h.Name + "-l3"), PID(h.Name + "-dhcp"), PID(h.Name + "-metadata")}
	// From Neutron 29 on, a child of each agent does its work.
	for field := range strings.FieldsSeq(Controller.Sh(t, "pgrep -P %d,%d,%d -f '^neutron-.*-agent' || [ $? = 1 ]", pids[0], pids[1], pids[2])) {
		worker, err := strconv.Atoi(field)
		Check(t, err)
		pids = append(pids, worker)
	}
	send := func(signal syscall.Signal) {
		for _, pid := range pids {
			// A child that was only about to run another program may have ended.
			if err := syscall.Kill(pid, signal); !errors.Is(err, syscall.ESRCH) {
				Check(t, err)
			}
		}
	}
	send(syscall.SIGSTOP)
	resume = func() {
		send(syscall.SIGCONT)
		pids = nil
	}
	t.Cleanup(resume)
	return resume
}

// Everything describes all that an agent could change on the host, the server or the broker, a line for each thing.
func (h Host) Everything(t testing.TB) []string {
	t.Helper()
	text := h.Sh(t, `find /run %s ! -name leases ! -path '/run/openvswitch/*' -printf '%%p %%s %%T@\n'
		ovs-vsctl --columns=name,external_ids list interface`, Path(h.Name, "state"))
	for _, namespace := range h.Namespaces(t) {
		text += "\n" + h.Namespace(namespace).Sh(t, `ip -br address; ip route; ip -6 route; ip rule; tc qdisc; sysctl net.ipv4.conf
			(iptables-save; ip6tables-save) | sed '/^#/d; s/\[[0-9:]*\]//'; ps -o pid=,comm= -p 1 $(ip netns pids %s) | grep -E "dnsmasq|haproxy|radvd|keepalived" || :`, namespace)
	}
	lines := strings.Split(text, "\n")
	for _, port := range All(t, ports.List(API, ports.ListOpts{}), ports.ExtractPorts) {
		lines = append(lines, fmt.Sprint("port ", port.ID, " revision ", port.RevisionNumber))
	}
	known := h.agents(t)
	for _, kind := range []string{"L3 agent", "DHCP agent", "Metadata agent"} {
		lines = append(lines, fmt.Sprint(kind, known[kind].HeartbeatTimestamp, known[kind].Configurations))
	}
	routers, err := agents.ListL3Routers(t.Context(), API, known["L3 agent"].ID).Extract()
	Check(t, err)
	networks, err := agents.ListDHCPNetworks(t.Context(), API, known["DHCP agent"].ID).Extract()
	Check(t, err)
	lines = append(lines, fmt.Sprint(len(routers), " routers and ", len(networks), " networks are scheduled here"))
	for queue := range strings.Lines(Run(t, "rabbitmqctl", "-s", "list_queues", "name", "consumers")) {
		// The L2 agent and the server go on talking.
		if fields := strings.Fields(queue); !strings.Contains(fields[0], "_agent") {
			queue = fields[0]
		}
		lines = append(lines, "queue "+strings.TrimSpace(queue))
	}
	slices.Sort(lines)
	return lines
}

// WaitingMessages counts those in the queues of the host's L3 and DHCP agents. A quorum queue tells of new ones seconds late.
func (h Host) WaitingMessages(t testing.TB) (waiting int) {
	t.Helper()
	for queue := range strings.Lines(Run(t, "rabbitmqctl", "-s", "list_queues", "name", "messages")) {
		if fields := strings.Fields(queue); strings.HasSuffix(fields[0], "_agent."+h.Name) {
			count, err := strconv.Atoi(fields[1])
			Check(t, err)
			waiting += count
		}
	}
	return waiting
}

// ReportedVersions returns netagent's version as each of the host's L3, DHCP and metadata agents last reported it.
func (h Host) ReportedVersions(t testing.TB) (versions [3]string) {
	t.Helper()
	known := h.agents(t)
	for i, kind := range []string{"L3 agent", "DHCP agent", "Metadata agent"} {
		versions[i], _ = known[kind].Configurations["netagent_version"].(string)
	}
	return versions
}
