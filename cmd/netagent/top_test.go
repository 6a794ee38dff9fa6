package main

import (
	"strings"
	"testing"

	"netagent/internal/nettest"
)

type load struct {
	Name, Address string
	In            float64 `json:"in_bits_per_second"`
	Out           float64 `json:"out_bits_per_second"`
	Connections   int
	Drops         float64 `json:"drops_per_second"`
	DHCP          float64 `json:"dhcp_per_second"`
	DNS           float64 `json:"dns_per_second"`
	Metadata      float64 `json:"metadata_per_second"`
}

type reading struct {
	Routers, Networks, Guests []load
	Notes                     []string
}

func topOnce(t *testing.T, arguments string) reading {
	t.Helper()
	return decode[reading](t, expect(t, "top --json --interval 300ms "+arguments, 0))
}

// awaitTop waits for a reading in which the busiest guest, the router and the network are as wanted.
func awaitTop(t *testing.T, arguments string, wanted func(guest, router, network load) bool) {
	t.Helper()
	var last reading
	defer func() {
		if t.Failed() {
			t.Logf("the last reading: %+v", last)
		}
	}()
	nettest.Eventually(t, "netagent top "+arguments, func() bool {
		last = topOnce(t, arguments)
		return len(last.Notes) == 0 && len(last.Guests) > 0 && wanted(last.Guests[0], last.Routers[0], last.Networks[0])
	})
}

// repeat runs a command in a guest for at most some minutes.
func repeat(t *testing.T, guest nettest.Place, command string) {
	t.Helper()
	guest.Start(t, "for i in $(seq 2000); do %s || :; sleep 0.1; done", command)
}

func TestTopFindsTheBusyGuest(t *testing.T) {
	mockNova(t, "")
	c := newFullCloud(t, withDriver(t, "dnsmasq"))
	router := nettest.Place("qrouter-" + routerID(t))
	db := plug(t, privateBridge, "fa:16:3e:00:00:20")
	nettest.Eventually(t, "db has its lease", func() bool { return lease(t, db) == "10.0.0.20" })
	const look = "cat /proc/net/packet; iptables-save | grep -v '^[#:]'; sysctl net.netfilter.nf_conntrack_acct"
	before := router.Sh(t, look)

	t.Run("bandwidth", func(t *testing.T) {
		c.web.Start(t, "ping -q -c 2000 -i 0.1 %s", gatewayAddress)
		db.Start(t, "ping -q -c 20000 -i 0.01 -s 1400 %s", gatewayAddress)
		awaitTop(t, "", func(guest, router, _ load) bool {
			return guest.Name == "db" && guest.In > 0 && guest.Out > 0 && guest.Connections > 0 && router.In > 0 && router.Out > 0 && router.Drops == 0
		})
		awaitTop(t, "web", func(guest, _, _ load) bool { return guest.Address == webAddress })
		expect(t, "top --interval 300ms router", 0, "ROUTER", "CONNS", "10.0.0.20", "db")
		if guests := topOnce(t, "--rows 1").Guests; len(guests) != 1 {
			t.Errorf("--rows 1 lists %v", guests)
		}
	})
	t.Run("requests", func(t *testing.T) {
		repeat(t, db, "dig +tries=1 +time=1 @"+serverAddress+" web")
		repeat(t, c.web, "curl -s -m 5 http://169.254.169.254/")
		awaitTop(t, "--sort dns", func(guest, router, network load) bool {
			return guest.Name == "db" && guest.DNS > 0 && guest.Metadata == 0 && router.DNS == guest.DNS && network.DNS == guest.DNS
		})
		awaitTop(t, "--sort metadata", func(guest, router, _ load) bool {
			return guest.Name == "web" && guest.Metadata > 0 && guest.DNS == 0 && router.Metadata == guest.Metadata
		})
		// The router hears the broadcast too, and must not double it.
		repeat(t, db, "busybox udhcpc -i eth0 -f -n -q -t 1 -T 1 -s /bin/true")
		awaitTop(t, "--sort dhcp", func(guest, router, _ load) bool {
			return guest.Name == "db" && guest.DHCP > 0 && router.DHCP == guest.DHCP
		})
	})
	if after := router.Sh(t, look); after != before {
		t.Errorf("top has changed the router from\n%s\nto\n%s", before, after)
	}
	t.Run("drops", func(t *testing.T) {
		router.Sh(t, "iptables -t raw -N theirs; iptables -t raw -A theirs -p icmp -j DROP; iptables -t raw -A PREROUTING -j theirs")
		c.web.Start(t, "ping -q -c 20000 -i 0.01 %s", gatewayAddress)
		awaitTop(t, "", func(guest, router, _ load) bool { return guest.Out > 0 && guest.In == 0 && router.Drops > 0 })
	})
	t.Run("on a terminal", func(t *testing.T) {
		screen := t.TempDir() + "/screen"
		self := program(t).Path
		box.Start(t, "%s exec script -qfec '%s top --interval 100ms' %s </dev/zero", asProgram, self, screen)
		nettest.Eventually(t, "the screen is drawn again", func() bool {
			drawn, _ := box.Try("cat %s", screen)
			return strings.Count(drawn, "\x1b[H") > 2 && strings.Contains(drawn, "ROUTER")
		})
	})
	expect(t, "top nobody", 4, "nobody")
}

func TestMistakesInTheCommandsThatWatch(t *testing.T) {
	for line, complaint := range map[string]string{
		"top --sort size": "none of", "top --interval 0s": "at least", "top a b": "at most 1",
		"capture": "1 arg", "capture web --duration 0": "positive", "capture web -s 0": "from 1 to", "capture 10.0.0.300": "no IP address",
	} {
		expect(t, line, 2, complaint)
	}
	for _, line := range []string{"top", "capture web", "bugreport web"} {
		expect(t, line+" --socket "+t.TempDir()+"/s", 3, "no netagent is running")
	}
}
