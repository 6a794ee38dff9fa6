package main

import (
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"netagent/internal/nettest"
)

func TestPlanNamesWhatKeepsItFromAsking(t *testing.T) {
	flags, directory := unreachableCloud(t, "log_file = $state_path/log")
	t.Setenv("OS_DEFAULT__STATE_PATH", filepath.Join(directory, "state"))
	if output := expect(t, "plan --timeout 1s "+flags, 1, "127.0.0.1:5999", "connection refused"); strings.Contains(output, "hunter2") {
		t.Errorf("a secret is shown: %s", output)
	}
	if _, err := os.Stat(filepath.Join(directory, "state")); err == nil {
		t.Error("it has made state_path")
	}
	expect(t, "plan --topology ../../etc/topology.yaml", 2, "--topology")
	t.Setenv("OS_DEFAULT__AGENT_MODE", "dvr-snat")
	expect(t, "plan "+flags, 2, "agent_mode")
}

func TestADrainShowsWhatStays(t *testing.T) {
	newCloud(t, "OS_DEFAULT__METRICS_ADDRESS="+metricsAddress)
	router := routerID(t)
	expectPage(t, "/metrics", http.StatusOK, "netagent_drained 0", "netagent_drain_staying_routers 0")
	expect(t, "drain", 0, "This host is drained", router, "no HA router")
	expect(t, "drain --json", 0, `"done": "drain"`, `"id": "`+router)
	expect(t, "status", 0, "1 router(s) stay", "no HA router")
	expectPage(t, "/metrics", http.StatusOK, "netagent_drained 1", "netagent_drain_staying_routers 1")
	expect(t, "undrain", 0)
	if output := expect(t, "status --json", 0); strings.Contains(output, `"drain"`) {
		t.Errorf("after undrain: %s", output)
	}
}

func TestReleaseMovesOnlyTheRulesOfAStoppedRole(t *testing.T) {
	c := newCloud(t)
	router, network := nettest.Place("qrouter-"+routerID(t)), nettest.Place("qdhcp-"+privateID)
	own, other := "nft", "legacy"
	if strings.Contains(box.Sh(t, "iptables --version"), "legacy") {
		own, other = other, own
	}
	holds := func(place nettest.Place, backEnd, otherBackEnd string) {
		t.Helper()
		place.Sh(t, "iptables-%s-save | grep -q neutron- && ! iptables-%s-save | grep neutron-", backEnd, otherBackEnd)
	}
	// Only neutron-server's routers can go to a stock agent.
	const claim = "ln -sfn %[1]s /run/netagent/l3.source; ln -sfn %[1]s /run/netagent/dhcp.source"
	c.boot(t)
	expect(t, "release --iptables="+other, 1, "netagent is running")
	c.stop(t)
	expect(t, "release --iptables="+other, 0)
	holds(router, own, other)
	box.Sh(t, claim, "neutron")
	defer box.Sh(t, claim, "topology")

	expect(t, "release --iptables=nftables", 2, "legacy or nft")
	expect(t, "release --role=l3 --iptables="+other, 0, string(router), "to iptables-"+other)
	holds(router, other, own)
	holds(network, own, other)
	c.awaitPing(t, webFloating)

	stopStock := pretendStockAgent(t, "l3", "")
	expect(t, "release", 0)
	holds(router, other, own)
	stopStock()
	expect(t, "release", 0, "to iptables-"+own)
	holds(router, own, other)
	c.awaitPing(t, webFloating)
}

func TestReleaseWorksFromAContainerThatHasNothingInRun(t *testing.T) {
	c := newCloud(t)
	router := nettest.Place("qrouter-" + routerID(t))
	inNewContainer := func(arguments string, code int, words string) {
		t.Helper()
		release := program(t, strings.Fields("release "+arguments)...)
		container := exec.Command("unshare", append([]string{"--mount", "sh", "-c", `mount -t tmpfs tmpfs /run/netagent && exec "$@"`, "sh"}, release.Args...)...)
		container.Env = release.Env
		output, _ := container.CombinedOutput()
		if got := container.ProcessState.ExitCode(); got != code || !strings.Contains(string(output), words) {
			t.Errorf("release %s: exit code %d, want %d and %q in:\n%s", arguments, got, code, words, output)
		}
	}
	inNewContainer("--state-path "+c.statePath, 1, "another netagent")
	c.stop(t)
	router.Sh(t, "ip link add ifb-0 type ifb; tc qdisc add dev ifb-0 root handle 4e41: htb; ip rule add priority 1 to 192.0.2.0/24 blackhole")
	const leftovers = "ip -br link show type ifb; ip rule show priority 1"

	inNewContainer("", 0, "give --state-path")
	inNewContainer("--state-path "+c.statePath+"/misspelt", 2, "no such file")
	if left := router.Sh(t, leftovers); !containsAll(left, "ifb-0", "blackhole") {
		t.Errorf("without state_path it has left only: %s", left)
	}
	inNewContainer("--state-path "+c.statePath, 0, "remove limit device ifb-0")
	if left := router.Sh(t, leftovers); left != "" {
		t.Errorf("it has left: %s", left)
	}
}
