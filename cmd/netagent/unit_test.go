package main

import (
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"netagent/internal/nettest"
)

// startAsUnit runs the daemon with the capabilities and the limit on core dumps that the systemd unit gives it.
func startAsUnit(t *testing.T, line string) process {
	t.Helper()
	allowed := "--bounding-set=-all"
	for _, name := range regexp.MustCompile(`[= ]CAP_(\w+)`).FindAllStringSubmatch(read(t, "../../etc/netagent.service"), -1) {
		allowed += ",+" + strings.ToLower(name[1])
	}
	daemon := program(t, strings.Fields(line)...)
	bounded := exec.Command("prlimit", append([]string{"--core=0", "setpriv", allowed}, daemon.Args...)...)
	bounded.Env = daemon.Env
	return startAs(t, bounded, line)
}

func TestTheUnitsCapabilitiesAreEnoughToBuildAndRepair(t *testing.T) {
	flags := "--topology ../../etc/topology.yaml --state-path " + t.TempDir()
	t.Cleanup(func() { run(t, strings.Fields("cleanup "+flags)...) })
	daemon := startAsUnit(t, flags)
	await(t, "status", 0, "router")
	box := nettest.Place("")
	router := nettest.Place(box.Sh(t, "ls /run/netns | grep ^qrouter-"))
	router.Sh(t, "ip route delete default")
	nettest.Eventually(t, "the route is back", func() bool { return router.Sh(t, "ip route show default") != "" })
	daemon.stop(t)
}

// The unit restarts the daemon after anything but exit code 2.
func TestACrashIsNotTakenForABadSetting(t *testing.T) {
	flags, _ := unreachableCloud(t, "")
	daemon := startAsUnit(t, flags)
	daemon.signal(t, unix.SIGABRT)
	if err := daemon.Wait(); err == nil || daemon.ProcessState.ExitCode() == 2 {
		t.Errorf("after the watchdog's signal: %v", err)
	}
}
