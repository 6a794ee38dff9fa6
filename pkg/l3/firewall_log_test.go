package l3

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"netagent/internal/nettest"
	"netagent/pkg/inspect"
	"netagent/pkg/l3/ext"
	"netagent/pkg/l3/ext/fwaas"
	"netagent/pkg/l3/ext/fwaaslog"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

func (*cloud) FirewallLogs(context.Context) ([]neutron.FirewallLog, error) { return nil, nil }

const allowedPort, deniedPort, rejectedPort = 5000, 6000, 6001

// loggingCloud has one group, on the interface of router 1. Both ways, it allows one port and rejects another.
type loggingCloud struct {
	*cloud
	*testing.T
	file string
	logs []neutron.FirewallLog
	// listLogs, if set, runs before the logs are listed, and can hold that up or fail it.
	listLogs func(context.Context) error
}

var (
	loggedGroup, loggedPort = id(800), id(201)
	logOfAll                = neutron.FirewallLog{ID: id(810), ProjectID: "tenant", Event: neutron.LogAll}
)

func (*loggingCloud) FirewallGroups(context.Context) ([]*neutron.FirewallGroup, error) {
	var rules []neutron.FirewallRule
	for _, ipv6 := range []bool{false, true} {
		rule := func(action neutron.FirewallAction, port uint16) neutron.FirewallRule {
			return neutron.FirewallRule{ID: id(801), Action: action, IPv6: ipv6, Protocol: 17, DestinationPorts: neutron.PortRange{First: port, Last: port}}
		}
		rules = append(rules, rule(neutron.FirewallAllow, allowedPort), rule(neutron.FirewallReject, rejectedPort))
	}
	return []*neutron.FirewallGroup{{
		ID: loggedGroup, ProjectID: "tenant", AdminStateUp: true, Status: neutron.FirewallActive, Ports: []neutron.ID{loggedPort}, Ingress: rules, Egress: rules,
	}}, nil
}

func (*loggingCloud) SetFirewallGroupStatus(context.Context, neutron.ID, neutron.FirewallStatus) error {
	return nil
}

func (*loggingCloud) FirewallGroupDeleted(context.Context, neutron.ID) error { return nil }

func (c *loggingCloud) FirewallLogs(ctx context.Context) ([]neutron.FirewallLog, error) {
	if before := locked(c.cloud, func() func(context.Context) error { return c.listLogs }); before != nil {
		if err := before(ctx); err != nil {
			return nil, err
		}
	}
	return locked(c.cloud, func() []neutron.FirewallLog { return c.logs }), nil
}

func newLoggingCloud(t *testing.T, router neutron.Router, logs ...neutron.FirewallLog) *loggingCloud {
	return &loggingCloud{cloud: newCloud(router), T: t, file: filepath.Join(t.TempDir(), "packets.log"), logs: logs}
}

func (c *loggingCloud) start(options hostOptions) (*Agent, func()) {
	// iptables gives this rate back rounded.
	settings := fwaaslog.Settings{RateLimit: 300, BurstLimit: 25, File: c.file}
	list := ext.List{ext.Named("fwaas_v2", fwaas.Settings{Enabled: true}.New), ext.Named(fwaaslog.Name, settings.New)}
	options.Extensions = enable(c.T, list, list.Names(), c)
	return start(c.T, options)
}

func (c *loggingCloud) setLogs(agent *Agent, logs ...neutron.FirewallLog) {
	c.change(func() { c.logs = logs })
	agent.Notify(neutron.FirewallLogsChanged{})
}

func (c *loggingCloud) knock(from nettest.Place, to string, port uint16) {
	conn, err := namespace.Dial(c.Context(), spec.Namespace(from), "udp", netip.AddrPortFrom(ip(to), port))
	if err != nil {
		c.Fatal(err)
	}
	defer conn.Close()
	_, _ = conn.Write([]byte("."))
}

// lines are those that have all the parts.
func (c *loggingCloud) lines(parts ...string) []string {
	text, _ := os.ReadFile(c.file)
	return slices.DeleteFunc(slices.Collect(strings.Lines(string(text))), func(line string) bool {
		return slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(line, part) })
	})
}

// awaitVerdicts knocks at each port until its line is there.
func (c *loggingCloud) awaitVerdicts(from nettest.Place, to, loggedAs string) {
	c.Helper()
	actions := map[uint16]string{allowedPort: "ACCEPT", deniedPort: "DROP", rejectedPort: "DROP"}
	nettest.Eventually(c, "each verdict is logged with "+loggedAs, func() bool {
		missing := false
		for port, action := range actions {
			head := fmt.Sprintf("action=%s, project_id=tenant, log_resource_ids=['%s'], port=%s, pkt=", action, logOfAll.ID, loggedPort)
			if len(c.lines(head, loggedAs, fmt.Sprintf("dst_port=%d,", port))) == 0 {
				missing = true
				c.knock(from, to, port)
			}
		}
		return !missing
	})
}

func logsOf(agent *Agent) []inspect.Service {
	return slices.DeleteFunc(agent.Status().Services, func(s inspect.Service) bool { return s.Kind != "log" })
}

func TestEachKindOfRouterLogs(t *testing.T) {
	legacy, ha := plainRouter(1), plainRouter(1)
	legacy.GatewayPort = new(port(101, outerNetwork, "203.0.113.101/24", "2001:db8:ffff::101/64"))
	legacy.FloatingIPs = []neutron.FloatingIP{floating(11, "10.0.0.10")}
	ha.FloatingIPs = legacy.FloatingIPs
	ha.HA, ha.VRID, ha.HAInterface = true, 7, new(port(50, 950, "169.254.192.5/18"))
	for name, router := range map[string]neutron.Router{"legacy": legacy, "HA": ha, "distributed": distributedRouter(1)} {
		t.Run(name, func(t *testing.T) {
			c := newLoggingCloud(t, router, logOfAll)
			options := haOptions(t, c.cloud)
			outside := newGuest(t, outerNetwork, "203.0.113.7/24")
			machine := newGuest(t, innerNetwork, "10.0.0.10/24")
			agent, _ := c.start(options)
			c.awaitVerdicts(outside, "203.0.113.11", "dst='10.0.0.10'")
			c.awaitVerdicts(newGuest(t, innerNetwork, "10.0.0.11/24"), "203.0.113.7", "src='10.0.0.11'")
			if name == "legacy" {
				machine.Sh(t, "ip address add 2001:db8:1::10/64 dev eth0 nodad; ip route add 2001:db8:ffff::/64 via 2001:db8:1::1 src 2001:db8:1::10")
				c.awaitVerdicts(machine, "2001:db8:ffff::7", "src='2001:db8:1::10'")
			}
			nettest.Eventually(t, "all is as planned", func() bool { return len(agent.Diff(t.Context())) == 0 })
		})
	}
}

func TestALogCoversWhatItNamesAndOutlastsARestart(t *testing.T) {
	c := newLoggingCloud(t, plainRouter(1))
	options := newOptions(t, c.cloud)
	machine, inside := newGuest(t, innerNetwork, "10.0.0.10/24"), nettest.Place(plan.RouterNamespace(id(1)))
	agent, stop := c.start(options)
	logging := succeeds(inside, "iptables-save | grep -q NFLOG || grep -q . /proc/net/netfilter/nfnetlink_log")
	if logging() {
		t.Error("a router without logs has a rule or a reader")
	}

	c.setLogs(agent,
		neutron.FirewallLog{ID: id(811), ProjectID: "tenant", Event: neutron.LogDrop, GroupID: loggedGroup},
		neutron.FirewallLog{ID: id(812), ProjectID: "tenant", Event: neutron.LogAll, PortID: loggedPort},
		neutron.FirewallLog{ID: id(813), ProjectID: "tenant", Event: neutron.LogAccept},
		neutron.FirewallLog{ID: id(814), ProjectID: "admin", Event: neutron.LogDrop, GroupID: loggedGroup},
		neutron.FirewallLog{ID: id(815), ProjectID: "other", Event: neutron.LogAll},
		neutron.FirewallLog{ID: id(816), ProjectID: "tenant", Event: neutron.LogAll, GroupID: id(899)},
		neutron.FirewallLog{ID: id(817), ProjectID: "tenant", Event: neutron.LogAll, GroupID: loggedGroup, PortID: id(299)})
	nettest.Eventually(t, "four logs are served", func() bool { return len(logsOf(agent)) == 4 })
	if shown := logsOf(agent)[0]; shown.Status != "ACTIVE" || shown.Summary != "logs DROP at port "+string(loggedPort) {
		t.Errorf("the first log is shown as %+v", shown)
	}
	drops := fmt.Sprintf("action=DROP, project_id=tenant, log_resource_ids=['%s', '%s'],", id(811), id(812))
	awaitEach := func(want int) {
		t.Helper()
		nettest.Eventually(t, "the lines are written", func() bool { return len(c.lines()) >= 3*want })
		for _, head := range []string{
			drops, fmt.Sprintf("action=DROP, project_id=admin, log_resource_ids=['%s'],", id(814)),
			fmt.Sprintf("action=ACCEPT, project_id=tenant, log_resource_ids=['%s', '%s'],", id(812), id(813)),
		} {
			if len(c.lines(head)) != want {
				t.Fatalf("want %d lines with %s in:\n%s", want, head, c.lines())
			}
		}
	}
	knock := func() {
		c.knock(machine, "203.0.113.7", deniedPort)
		c.knock(machine, "203.0.113.7", allowedPort)
	}
	knock()
	awaitEach(1)
	nettest.Eventually(t, "the lines are off the socket", succeeds(inside, `awk '$2 == 12 && $5 > 0 { exit 1 }' /proc/net/netlink`))

	stop()
	knock()
	agent, _ = c.start(options)
	awaitEach(2)
	if detail, _ := agent.Show(t.Context(), id(1)); len(detail.Changes) > 0 {
		t.Errorf("the restart has changed %v", detail.Changes)
	}
	nettest.Eventually(t, "the lines are counted", func() bool {
		return slices.Contains(agent.Status().Outcomes, inspect.Outcome{Service: "firewall_log", Result: "written", Count: 3})
	})

	c.setLogs(agent)
	nettest.Eventually(t, "the rules and the reader go", func() bool { return !logging() && len(logsOf(agent)) == 0 })
}

func TestNoFaultOfALogReachesTheFirewall(t *testing.T) {
	c := newLoggingCloud(t, plainRouter(1), logOfAll)
	c.file = filepath.Join(c.file, "in no folder")
	answer := make(chan struct{})
	c.listLogs = func(ctx context.Context) error {
		select {
		case <-answer:
		case <-ctx.Done():
		}
		return errors.New("no answer")
	}
	nettest.NeedRoot(t)
	programs := t.TempDir()
	script := fmt.Sprintf(`#!/bin/sh
		rules=$(cat)
		if [ -e %s/refuse ] && echo "$rules" | grep -q NFLOG; then exit 1; fi
		echo "$rules" | %s "$@"`, programs, box.Sh(t, "command -v iptables-restore"))
	if err := os.WriteFile(filepath.Join(programs, "iptables-restore"), []byte(script), 0o755); err != nil {
		t.Fatal(err)
	}
	t.Setenv("PATH", programs+":"+os.Getenv("PATH"))
	options := newOptions(t, c.cloud)
	machine, inside := newGuest(t, innerNetwork, "10.0.0.10/24"), nettest.Place(plan.RouterNamespace(id(1)))
	newGuest(t, outerNetwork, "203.0.113.7/24")
	agent, _ := c.start(options)
	filters := func(when string) {
		t.Helper()
		groupIsActive := func(s inspect.Service) bool { return s.ID == loggedGroup && s.Status == "ACTIVE" && s.Fault == "" }
		if !pings(machine, "10.0.0.1")() || pings(machine, "203.0.113.7")() || !slices.ContainsFunc(agent.Status().Services, groupIsActive) {
			t.Fatalf("%s, the firewall does not work: %+v", when, agent.Status().Services)
		}
	}
	awaitFault := func(text string) {
		t.Helper()
		nettest.Eventually(t, "the log has the fault: "+text, func() bool {
			c.knock(machine, "203.0.113.7", deniedPort)
			return slices.ContainsFunc(logsOf(agent), func(s inspect.Service) bool { return s.Status == "ERROR" && strings.Contains(s.Fault, text) })
		})
		filters("with the fault " + text)
	}
	filters("while the server does not list the logs")

	squatter := inside.Start(t, "exec tcpdump -Z root -i nflog:4242 -w /dev/null")
	nettest.Eventually(t, "tcpdump has the group", succeeds(inside, "grep -q 4242 /proc/net/netfilter/nfnetlink_log"))
	c.change(func() { c.listLogs = nil })
	close(answer)
	awaitFault("another program reads NFLOG group 4242")
	if differences := agent.Diff(t.Context()); !strings.Contains(fmt.Sprint(differences), "add process the reader of the firewall's log") {
		t.Errorf("the differences are %v", differences)
	}
	_ = squatter.Process.Kill()
	awaitFault("no such file")

	// As on a kernel without the module.
	c.setLogs(agent)
	nettest.Eventually(t, "the rules go", not(succeeds(inside, "iptables-save | grep -q NFLOG")))
	box.Sh(t, "touch %s/refuse", programs)
	c.setLogs(agent, logOfAll)
	awaitFault("the kernel refuses its rules")
}
