package main

import (
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"netagent/internal/nettest"
)

// pretendStockAgent starts a process that has a stock agent's command line.
func pretendStockAgent(t *testing.T, role, arguments string) (stop func()) {
	t.Helper()
	agent := exec.Command("sh", append([]string{"-c", "read line"}, strings.Fields(arguments)...)...)
	agent.Args[0] = "/usr/bin/neutron-" + role + "-agent"
	input, err := agent.StdinPipe()
	if err == nil {
		err = agent.Start()
	}
	if err != nil {
		t.Fatal(err)
	}
	stop = func() {
		_ = input.Close()
		_ = agent.Wait()
	}
	t.Cleanup(stop)
	return stop
}

func TestBesideAStockAgentTheBrokerIsNotEvenTried(t *testing.T) {
	flags, _ := unreachableCloud(t, "metrics_address = "+metricsAddress)
	stop := pretendStockAgent(t, "dhcp", "")
	daemon := start(t, flags)
	await(t, "status", 1, "another agent", "neutron-dhcp-agent")
	expectPage(t, "/readyz", http.StatusServiceUnavailable, "neutron-dhcp-agent")
	expect(t, "drain", 1, "another agent")
	if log := read(t, daemon.logPath); strings.Contains(log, "5999") {
		t.Errorf("it has tried to connect:\n%s", log)
	}
	stop()
	await(t, "status", 1, "connection refused")
}

func TestCheckFailsWhereAStockAgentHasAnotherHost(t *testing.T) {
	flags, directory := unreachableCloud(t, "host = ours")
	site := t.TempDir()
	write(t, filepath.Join(site, "site.conf"), "[DEFAULT]\nhost = theirs\n")
	pretendStockAgent(t, "l3", "--config-file "+directory+"/neutron.conf --config-dir="+site)
	verdict := func(flags string) (lines []string) {
		for _, r := range decode[[]struct{ Verdict, Kind, Detail string }](t, expect(t, "check --json "+flags, 1, `host = \"`, "agent_mode", "neutron.conf")) {
			if r.Kind == "stock" {
				lines = append(lines, r.Verdict+" "+r.Detail)
			}
		}
		return lines
	}
	if got := verdict(flags); len(got) != 1 || !containsAll(got[0], "FAILED", `"theirs", from `+site+"/site.conf:2", `"ours"`) {
		t.Errorf("without the directory: %q", got)
	}
	if got := verdict(flags + " --config-dir " + site); len(got) != 1 || !strings.HasPrefix(got[0], "ok") {
		t.Errorf("with it: %q", got)
	}
}

func TestCheckTakesTheUnitsFlagsAndEnvironment(t *testing.T) {
	flags, directory := unreachableCloud(t, "")
	const unit = "/run/systemd/system/netagent.service" // /run is the sealed box's own
	if err := os.MkdirAll(filepath.Dir(unit), 0o755); err != nil {
		t.Fatal(err)
	}
	defer os.Remove(unit)
	write(t, unit, "[Service]\nEnvironment=OS_DEFAULT__HOST=by-unit\nExecStart=/usr/bin/netagent "+flags+"\n")
	expect(t, "check", 1, unit, `"by-unit"`, directory+"/neutron.conf", "metadata")
	if output := expect(t, "check --role=dhcp", 1, `"by-unit"`, directory+"/neutron.conf"); strings.Contains(output, "agent_mode") {
		t.Errorf("the unit's roles beat those that were given:\n%s", output)
	}
	write(t, unit, "[Service]\nExecStart=/usr/bin/netagent --misspelt\n")
	expect(t, "check "+flags, 2, unit, "--misspelt")
	write(t, unit, "[Service]\nExecStart=/usr/bin/podman run --rm image\n")
	expect(t, "check "+flags, 1, "podman", directory+"/neutron.conf")
}

func TestADiskThatTakesNoWritesStopsNothingAndShows(t *testing.T) {
	nettest.NeedRoot(t)
	for cause, spoil := range map[string]string{"read-only": "mount -o remount,ro %s", "no space": "! cat /dev/zero >%s/filler"} {
		disk, box := t.TempDir(), nettest.Place("")
		box.Sh(t, "mount -t tmpfs -o size=1m tmpfs %s", disk)
		box.Sh(t, spoil, disk)
		flags := "--topology ../../etc/topology.yaml --state-path " + disk
		logs := write(t, filepath.Join(t.TempDir(), "log.conf"), "[DEFAULT]\nlog_dir = "+disk)
		daemon := start(t, flags+" --config-file "+logs)
		await(t, "diff", 0)
		expect(t, "status", 1, "state cannot be saved", cause, "router")
		box.Sh(t, "mount -o remount,rw,size=9m %s", disk)
		await(t, "status", 0)
		daemon.stop(t)
		expect(t, "cleanup "+flags, 0)
		box.Sh(t, "umount %s", disk)
	}
}

func TestACrashLeavesNoCoreFile(t *testing.T) {
	flags, directory := unreachableCloud(t, "")
	daemon := program(t, strings.Fields(flags)...)
	unlimited := exec.Command("prlimit", append([]string{"--core=unlimited"}, daemon.Args...)...)
	unlimited.Env, unlimited.Dir = daemon.Env, directory
	crashing := startAs(t, unlimited, flags)
	crashing.signal(t, unix.SIGABRT)
	_ = crashing.Wait()
	if status := crashing.ProcessState.Sys().(syscall.WaitStatus); !status.Signaled() || status.CoreDump() {
		t.Errorf("it ended with %v", crashing.ProcessState)
	}
}
