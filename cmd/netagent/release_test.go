package main

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"netagent/internal/nettest"
)

// ports returns a function that lists those in use in the router's and the network's namespace, even after their removal.
func ports(t *testing.T) (inUse func() string) {
	t.Helper()
	var kept []nettest.Place
	for _, name := range []string{"qrouter-" + routerID(t), "qdhcp-" + privateID} {
		place := nettest.NewPlace(t)
		box.Sh(t, "umount /run/netns/%[2]s; mount --bind /run/netns/%[1]s /run/netns/%[2]s", name, place)
		kept = append(kept, place)
	}
	return func() string {
		var numbers []string
		for _, place := range kept {
			numbers = append(numbers, strings.Fields(place.Sh(t, `ss -Hlntu | awk '{sub(/.*:/, "", $5); print $5}'`))...)
		}
		slices.Sort(numbers)
		return strings.Join(slices.Compact(numbers), " ")
	}
}

func expectServing(t *testing.T, inUse func() string) {
	t.Helper()
	if pids, numbers := guestServices(t), inUse(); len(pids) != 1 || numbers != "53 67 9697" {
		t.Fatalf("the guest-services processes are %v, and the ports in use %q", pids, numbers)
	}
}

func expectGone(t *testing.T, inUse func() string) {
	t.Helper()
	if pids, numbers := guestServices(t), inUse(); len(pids) > 0 || numbers != "" {
		t.Fatalf("the guest-services processes %v are left, and the ports %q", pids, numbers)
	}
}

func TestReleaseAndCleanupFreeThePorts(t *testing.T) {
	c := newCloud(t)
	c.boot(t)
	inUse, pid := ports(t), awaitOwnProcess(t)
	expect(t, "release", 1, "netagent is running")
	expect(t, "status", 0, fmt.Sprintf("served by process %d, replaced 0 time(s)", pid))
	expectServing(t, inUse)

	for _, end := range []func(process, *testing.T){process.stop, process.kill} {
		end(c.process, t)
		expectServing(t, inUse)
		expect(t, "release", 0, "the ports are free")
		expectGone(t, inUse)
		expect(t, "release", 0, "No process")
		c.awaitPing(t, webFloating)
		c.restart(t)
		c.boot(t)
	}

	c.stop(t)
	expect(t, c.flags+" cleanup --dry-run", 0)
	expectServing(t, inUse)
	expect(t, c.flags+" cleanup", 0)
	expectGone(t, inUse)
}

func TestEachSignOfASuccessorFreesThePorts(t *testing.T) {
	c := newCloud(t)
	c.boot(t)
	inUse := ports(t)
	// The stock agents replace a file by a rename.
	const replace = "echo >%[1]s.new; mv %[1]s.new %[1]s"
	for _, sign := range []string{
		"touch keepalived-state-change",
		fmt.Sprintf(replace, "ns-metadata-proxy/"+routerID(t)+".conf"),
		fmt.Sprintf(replace, "dhcp/"+privateID+"/host"),
		"rm dhcp/" + privateID + "/interface",
		"rm /run/netagent/l3.source; ln -s topology /run/netagent/l3.source",
		"rm /run/netagent/dhcp.source; ln -s topology /run/netagent/dhcp.source",
	} {
		c.stop(t)
		c.awaitAgentMissed(t)
		box.Sh(t, "cd %s; touch other ns-metadata-proxy/other dhcp/%s/other", c.statePath, privateID)
		expectServing(t, inUse)

		box.Sh(t, "cd %s; %s", c.statePath, sign)
		nettest.Eventually(t, "the process ends and frees the ports after: "+sign, func() bool { return len(guestServices(t)) == 0 && inUse() == "" })
		c.restart(t)
		c.boot(t)
	}
}
