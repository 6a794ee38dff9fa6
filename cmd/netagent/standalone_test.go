package main

import (
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"netagent/internal/nettest"
	"netagent/pkg/l3/ext/all"
)

// These are fixed in the sample topology.
const (
	samplePath    = "../../etc/topology.yaml"
	publicBridge  = "brq00000001-00"
	privateBridge = "brq00000002-00"
	privateID     = "00000002-0000-4000-8000-000000000000"
	serverAddress = "10.0.0.254"
	webMAC        = "fa:16:3e:00:00:10"
	webAddress    = "10.0.0.10"
	webFloating   = "203.0.113.10"
)

const box = nettest.Place("")

// cloud is a daemon on the sample topology, with a machine outside and a guest that has not yet asked for a lease.
type cloud struct {
	process
	flags, topology, statePath string
	environment                []string
	outside, web               nettest.Place
}

func newCloud(t *testing.T, environment ...string) cloud {
	t.Helper()
	nettest.NeedRoot(t)
	c := cloud{topology: write(t, filepath.Join(t.TempDir(), "cloud.yaml"), read(t, samplePath)), statePath: t.TempDir()}
	c.flags = "--topology " + c.topology + " --state-path " + c.statePath
	c.environment = environment
	t.Cleanup(func() { expect(t, c.flags+" cleanup", 0) })
	c.process = start(t, c.flags, environment...)
	await(t, "status", 0)
	c.outside, c.web = plug(t, publicBridge, "02:00:00:00:00:01"), plug(t, privateBridge, webMAC)
	c.outside.Sh(t, "ip address add 203.0.113.1/24 dev eth0")
	return c
}

func plug(t testing.TB, bridge, mac string) nettest.Place {
	t.Helper()
	machine := nettest.NewPlace(t)
	box.Sh(t, "ip link add %[1]s up master %[2]s type veth peer name eth0 address %[3]s netns %[1]s", machine, bridge, mac)
	machine.Sh(t, "ethtool -K eth0 tx off; ip link set eth0 up")
	return machine
}

// lease asks once, configures the machine, and returns its address, or nothing.
func lease(t *testing.T, machine nettest.Place, flags ...string) string {
	t.Helper()
	script := write(t, filepath.Join(t.TempDir(), "script"), `#!/bin/sh
[ "$1" = bound ] || exit 0
ip address replace $ip/$mask dev eth0 && ip route replace default via $router && echo "leased=$ip"
`)
	output, _ := machine.Try("busybox udhcpc -i eth0 -f -n -q -t 1 -T 1 -s %s %s", script, strings.Join(flags, " "))
	_, address, _ := strings.Cut(output, "leased=")
	address, _, _ = strings.Cut(address, "\n")
	return address
}

func (c cloud) boot(t *testing.T) {
	t.Helper()
	nettest.Eventually(t, "the guest has its lease", func() bool { return lease(t, c.web) == webAddress })
	c.awaitPing(t, webFloating)
}

func (c cloud) pings(address string) bool {
	_, err := c.outside.Try("ping -n -c1 -W1 %s", address)
	return err == nil
}

func (c cloud) awaitPing(t *testing.T, address string) {
	t.Helper()
	nettest.Eventually(t, address+" answers", func() bool { return c.pings(address) })
}

// edit changes the topology file, and has the daemon read it again.
func (c cloud) edit(t *testing.T, from, to string) {
	t.Helper()
	text := read(t, c.topology)
	if !strings.Contains(text, from) {
		t.Fatalf("the topology has no %q", from)
	}
	write(t, c.topology, strings.ReplaceAll(text, from, to))
	c.signal(t, unix.SIGHUP)
}

type status struct {
	GuestServices struct{ PID, Restarts int } `json:"guest_services"`
	Problems      []string
	Roles         []struct {
		Role      string
		Resources []struct{ Kind, ID, State string }
	}
}

func routerID(t *testing.T) string {
	t.Helper()
	return decode[status](t, expect(t, "status --json", 0)).Roles[0].Resources[0].ID
}

func TestEveryExtensionMayBeNamedBesideATopologyFile(t *testing.T) {
	newCloud(t, "OS_AGENT__EXTENSIONS="+strings.Join(all.Names(), ",")).boot(t)
}

func TestAGuestIsServedAndTheCommandsShowIt(t *testing.T) {
	c := newCloud(t, "OS_DEFAULT__METRICS_ADDRESS="+metricsAddress)
	c.boot(t)
	router := routerID(t)

	expect(t, "status", 0, "topology", c.topology, "router", router, "network")
	expect(t, "show router "+router[:8], 0, "qrouter-"+router, "qg-", "10.0.0.1/24", webFloating, "ACTIVE", "RECENT CHANGE")
	expect(t, "show network 00000002 --json", 0, `"namespace": "qdhcp-00000002`)
	expect(t, "show router ffff", 4, "not on this host")
	expect(t, "diff", 0, "No differences")
	expect(t, "diff --json", 0, "[]")
	expect(t, "explain "+strings.ToUpper(webMAC), 0, webAddress)
	expect(t, "explain "+webFloating, 0, webAddress)
	expect(t, "resync", 0, "full sync")
	expect(t, "drain", 0, "drained")
	expect(t, "undrain --json", 0, `"done": "undrain"`)
	expect(t, "pprof heap", 0, "\x1f\x8b")
	expect(t, "__complete show router 0", 0, router)
	expect(t, "check "+c.flags, 0, privateBridge, webMAC)

	expectPage(t, "/readyz", http.StatusOK, "ok")
	page := expectPage(t, "/metrics", http.StatusOK,
		`netagent_sync_ready{role="dhcp"} 1`, `netagent_resources{role="l3",state="ok"} 1`,
		`netagent_router_conntrack_entries{namespace="qrouter",router="`+router+`"}`, "process_resident_memory_bytes")
	for _, counted := range []string{`requests_total\{[^}]*service="dhcp4"\} [1-9]`, `receive_bytes_total\{device="qg-[^}]*\} [1-9]`} {
		if !regexp.MustCompile(counted).MatchString(page) {
			t.Errorf("no metric fits %s", counted)
		}
	}
	tool(t, page, "promtool", "check", "metrics")
}

func TestReload(t *testing.T) {
	c := newCloud(t)
	c.boot(t)

	c.edit(t, webFloating, "203.0.113.77")
	c.awaitPing(t, "203.0.113.77")

	c.edit(t, "203.0.113.77", "198.51.100.77")
	await(t, "status", 1, "the topology file was refused", "cloud.yaml:", "198.51.100.77")
	if !c.pings("203.0.113.77") || lease(t, c.web) != webAddress {
		t.Error("a bad file has changed what runs")
	}
	expect(t, "check "+c.flags, 1, "FAILED", "cloud.yaml:", "198.51.100.77")

	c.edit(t, "198.51.100.77", webFloating)
	c.awaitPing(t, webFloating)
	await(t, "status", 0)

	c.stop(t)
	write(t, c.topology, "networks: [{title: a}]")
	expect(t, c.flags+" cleanup", 0) // with that the last good copy goes
	expect(t, c.flags, 2, "cloud.yaml:1", "title")
}

func TestAStopLeavesForwardingUpAndCleanupRemovesOnlyOurs(t *testing.T) {
	c := newCloud(t)
	c.boot(t)
	router := "qrouter-" + routerID(t)
	c.stop(t)
	c.awaitPing(t, webFloating)
	expect(t, "status", 3)

	again := start(t, c.flags)
	c.boot(t)
	again.stop(t)

	before := box.Sh(t, "ip netns")
	expect(t, c.flags+" cleanup --dry-run", 0, "WOULD REMOVE", router, "qdhcp-")
	if after := box.Sh(t, "ip netns"); after != before || !c.pings(webFloating) {
		t.Errorf("a dry run has changed the host:\n%s", after)
	}
	box.Sh(t, "mkdir %s/netagent/distributed-dhcp", c.statePath)
	expect(t, c.flags+" --role=l3 cleanup", 0, "REMOVED", router, "distributed-dhcp")
	expect(t, c.flags+" cleanup", 0, "REMOVED", "qdhcp-")
	if left := box.Sh(t, "ip netns"); strings.Count(left, "\n") != 1 || !containsAll(left, string(c.web), string(c.outside)) {
		t.Errorf("left after cleanup:\n%s", left)
	}
	expect(t, c.flags+" cleanup", 0, "Nothing to remove")
}

func TestADeletedRuleIsNamedAndRepaired(t *testing.T) {
	// The daemon would mend the rule before anyone could ask, so its iptables-restore fails while a file exists.
	nettest.NeedRoot(t)
	restore, err := exec.LookPath("iptables-restore")
	if err != nil {
		t.Fatal(err)
	}
	tools := t.TempDir()
	broken := filepath.Join(tools, "broken")
	write(t, filepath.Join(tools, "iptables-restore"), "#!/bin/sh\n[ ! -e "+broken+" ] && exec "+restore+" \"$@\"\n")
	c := newCloud(t, "PATH="+tools+":"+os.Getenv("PATH"))
	c.boot(t)
	router := routerID(t)

	write(t, broken, "")
	nettest.Place("qrouter-"+router).Sh(t, "iptables -t nat -D neutron-l3-agent-PREROUTING -d %s -j DNAT --to-destination %s", webFloating, webAddress)
	expect(t, "diff", 1, router, "DNAT", webFloating)
	expect(t, "explain "+webFloating, 1, "PROBLEM", "DNAT")
	if err := os.Remove(broken); err != nil {
		t.Fatal(err)
	}
	await(t, "diff", 0)
	await(t, "show router "+router, 0, "DNAT")
}

func TestExplainNamesWhyAGuestGetsNoLease(t *testing.T) {
	c := newCloud(t)
	c.boot(t)

	const strangerMAC = "02:00:00:00:00:99"
	expect(t, "explain "+strangerMAC, 4, "is unknown here")
	if address := lease(t, plug(t, privateBridge, strangerMAC)); address != "" {
		t.Errorf("an unknown MAC has leased %s", address)
	}
	expect(t, "explain "+strangerMAC, 1, "PROBLEM", "no port")

	c.edit(t, "cidr: 10.0.0.0/24", "cidr: 10.0.0.0/24\n    enable_dhcp: false")
	await(t, "explain "+webMAC, 1, "PROBLEM", "DHCP")
}

func TestATrialOrACleanupNeverRemovesACloudsNamespaces(t *testing.T) {
	neutron, _ := unreachableCloud(t, "")
	trial := "--topology " + samplePath + " --state-path " + t.TempDir()
	const theirs = "qrouter-11111111-1111-4111-8111-111111111111"
	box.Sh(t, "rm -f /run/netagent/*.source; ip netns add %s", theirs)
	defer box.Sh(t, "ip netns delete %s", theirs)
	for _, line := range []string{trial, trial + " cleanup", neutron + " cleanup"} {
		expect(t, line, 1, "would remove the namespace "+theirs)
	}

	// Neither a trial that did not start nor one that was cleaned up has a claim on what comes later.
	for _, earlier := range []func(){
		func() {
			expect(t, "--topology "+write(t, filepath.Join(t.TempDir(), "bad.yaml"), "title: a")+" --state-path "+t.TempDir(), 2)
		},
		func() { start(t, trial).stop(t); expect(t, trial+" cleanup", 0) },
	} {
		box.Sh(t, "ip netns delete %s", theirs)
		earlier()
		box.Sh(t, "ip netns add %s", theirs)
		expect(t, trial, 1, "would remove the namespace "+theirs)
	}

	start(t, neutron).stop(t)
	expect(t, trial, 1, "would remove the namespace "+theirs)

	// After a hand-back, what netagent had adopted is the stock agent's again.
	pretendStockAgent(t, "l3", "")
	await(t, neutron+" cleanup --dry-run", 1, "neutron-l3-agent runs on this host")
}
