package main

import (
	"cmp"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/mdlayher/ndp"
	"golang.org/x/sys/unix"

	"netagent/internal/nettest"
)

// newForwardingCloud has a booted guest, whose resolver forwards through the router to a mock upstream.
func newForwardingCloud(t *testing.T, environment ...string) cloud {
	t.Helper()
	const upstream = "203.0.113.1"
	c := newCloud(t, append(environment, "OS_DEFAULT__DNSMASQ_DNS_SERVERS="+upstream)...)
	mockUpstream(t, c.outside, upstream)
	c.boot(t)
	return c
}

// adverts counts those that the guest web hears.
type adverts struct{ usable, farewells atomic.Int64 }

// advertise gives the private network an IPv6 subnet.
func (c cloud) advertise(t *testing.T) *adverts {
	t.Helper()
	heard := new(adverts)
	go receive(listen(t, c.web, "ip6:ipv6-icmp", "::"), func(packet []byte, _ net.Addr) {
		message, _ := ndp.ParseMessage(packet)
		if advert, ok := message.(*ndp.RouterAdvertisement); ok && advert.RouterLifetime > 0 {
			heard.usable.Add(1)
		} else if ok {
			heard.farewells.Add(1)
		}
	})
	const subnet = "  - {name: private-v6, network: private, cidr: '2001:db8::/64', ipv6_ra_mode: slaac, ipv6_address_mode: slaac}\n"
	write(t, c.topology, strings.Replace(read(t, c.topology), "\nports:", subnet+"\nports:", 1))
	c.edit(t, "- subnet: private-v4", "- subnet: private-v4\n      - subnet: private-v6")
	heard.awaitMore(t, 0)
	await(t, "diff", 0)
	return heard
}

func (a *adverts) awaitMore(t *testing.T, than int64) {
	t.Helper()
	nettest.Eventually(t, "the router advertises", func() bool { return a.usable.Load() > than })
}

func TestNoRequestIsLostWhileTheAgentIsAway(t *testing.T) {
	const maxAdvertInterval = 4 * time.Second
	longStop, err := time.ParseDuration(cmp.Or(os.Getenv("NETAGENT_TEST_STOP"), "3s"))
	if err != nil {
		t.Fatal("NETAGENT_TEST_STOP:", err)
	}
	c := newForwardingCloud(t, "OS_DEFAULT__MIN_RTR_ADV_INTERVAL=3", fmt.Sprint("OS_DEFAULT__MAX_RTR_ADV_INTERVAL=", maxAdvertInterval.Seconds()))
	heard := c.advertise(t)
	guest := c.keepAsking(t)

	c.stop(t)
	c.restart(t)
	guest.expectLoss(t, "SIGTERM", 0)

	c.kill(t)
	c.restart(t)
	guest.expectLoss(t, "SIGKILL", 0)

	c.stop(t)
	before := heard.usable.Load()
	time.Sleep(longStop)
	// Packets would also wait in the kernel, so all must be answered before the daemon is back.
	guest.expectLoss(t, "a stop of "+longStop.String(), 0)
	heard.awaitMore(t, before+int64(longStop/maxAdvertInterval))
	c.restart(t)
	guest.expectLoss(t, "the start after it", 0)

	upgrade := program(t, strings.Fields(c.flags)...)
	upgrade.Path = write(t, filepath.Join(t.TempDir(), "netagent"), read(t, upgrade.Path))
	c.stop(t)
	startAs(t, upgrade, c.flags, c.environment...)
	if running, err := os.Readlink(procPath(awaitOwnProcess(t), "exe")); running != upgrade.Path {
		t.Errorf("after the upgrade, guests are served by %q: %v", running, err)
	}
	heard.awaitMore(t, heard.usable.Load())
	guest.expectLoss(t, "an upgrade", 0)
	if count := heard.farewells.Load(); count > 0 {
		t.Errorf("%d adverts have told the guest to drop its router", count)
	}
}

func TestAKillOfTheGuestsProcessLosesOnlyThePacketsInHand(t *testing.T) {
	c := newForwardingCloud(t, "OS_DEFAULT__METRICS_ADDRESS="+metricsAddress)
	guest := c.keepAsking(t)
	pid := awaitOwnProcess(t)
	expect(t, "status", 0, fmt.Sprintf("served by process %d, replaced 0 time(s)", pid))
	signal := func(signal unix.Signal) {
		t.Helper()
		if err := unix.Kill(pid, signal); err != nil {
			t.Fatal(err)
		}
	}
	awaitReplacement := func() {
		t.Helper()
		killed := pid
		nettest.Eventually(t, "the process is replaced", func() bool {
			pid = awaitOwnProcess(t)
			return pid != killed
		})
	}

	// The pause leaves it one round to have in hand, however slow the machine is.
	resume := guest.pause(t)
	guest.ask()
	signal(unix.SIGKILL)
	inHand, _ := guest.state()
	resume()
	awaitReplacement()
	guest.expectLoss(t, "a kill at work", inHand)

	resume = guest.pause(t)
	signal(unix.SIGSTOP)
	nettest.Eventually(t, "every thread has stopped", func() bool { return box.Sh(t, "ps -Lo state= -p %d | sort -u", pid) == "T" })
	resume()
	guest.awaitRounds(t, 20)
	signal(unix.SIGKILL)
	awaitReplacement()
	guest.expectLoss(t, "a kill with unread packets", 0)

	expect(t, "status", 0, fmt.Sprintf("served by process %d, replaced 2 time(s)", pid))
	expect(t, "status --json", 0, `"restarts": 2`)
	expectPage(t, "/metrics", http.StatusOK, "netagent_guest_services_up 1\n", "netagent_guest_services_restarts_total 2\n")
}

// The port may have got that very address meanwhile.
func TestNoNAKWhileTheAgentIsAway(t *testing.T) {
	c := newCloud(t)
	c.boot(t)
	for _, end := range []func(process, *testing.T){process.stop, process.kill} {
		if !c.refusesAnotherAddress(t) {
			t.Fatal("there is no NAK while the daemon runs")
		}
		end(c.process, t)
		c.awaitAgentMissed(t)
		for range 20 {
			if c.refusesAnotherAddress(t) {
				t.Fatal("the NAKs are back without the daemon")
			}
		}
		c.restart(t)
	}
}
