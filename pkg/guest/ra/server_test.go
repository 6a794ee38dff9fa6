package ra

import (
	"log/slog"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/mdlayher/ndp"
	"golang.org/x/sys/unix"

	"netagent/internal/nettest"
	"netagent/pkg/guest"
	"netagent/pkg/guest/monitor/listen/listentest"
	"netagent/pkg/guest/socket"
)

func TestMain(m *testing.M) { nettest.Main(m) }

var routerMAC = [6]byte{2, 0, 0, 0, 0, 1}

var usual = Options{MinInterval: 30 * time.Second, MaxInterval: 100 * time.Second}

const (
	routerAddress = "fe80::ff:fe00:1"
	routerID      = "cccccccc-0000-4000-8000-000000000000"
)

type link struct {
	router, guest nettest.Place
	server        *Server
}

func newLink(t *testing.T, options Options) link {
	options.Logger = slog.Default()
	l := link{router: nettest.NewPlace(t), guest: nettest.NewPlace(t), server: New(options)}
	t.Cleanup(l.server.Close)
	l.router.Sh(t, "cd /proc/sys/net/ipv6/conf; echo 1 >all/forwarding; echo 1 >default/addr_gen_mode")
	l.guest.Sh(t, "echo 0 >/proc/sys/net/ipv6/conf/default/router_solicitations")
	nettest.Join(t, l.router, "qr-1", l.guest, "eth0")
	l.router.Sh(t, "ip link set qr-1 address 02:00:00:00:00:01; ip address add %s/64 dev qr-1 nodad", routerAddress)
	l.await(t, "ip -6 address show dev eth0 -tentative", "fe80::", true)
	return l
}

func (l link) start(t *testing.T, wanted guest.Adverts) *Advertiser {
	t.Helper()
	a, err := l.server.Start(wanted, listentest.Open(t, guest.Advertising, l.router, "qr-1"))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(a.Close)
	return a
}

func (l link) dropAddress(t *testing.T) { l.router.Sh(t, "ip -6 address flush dev qr-1") }

func (l link) raiseAddress(t *testing.T) {
	l.router.Sh(t, "ip address add %s/64 dev qr-1 nodad", routerAddress)
}

func (l link) count(of result) uint64 {
	for _, outcome := range l.server.Outcomes() {
		if outcome.Result == string(of) {
			return outcome.Count
		}
	}
	return 0
}

func (l link) await(t *testing.T, command, text string, present bool) {
	t.Helper()
	nettest.Eventually(t, command+": "+text, func() bool { return strings.Contains(l.guest.Sh(t, "%s", command), text) == present })
}

func (l link) expect(t *testing.T, lines ...string) {
	t.Helper()
	heard := strings.ReplaceAll(strings.Join(strings.Fields(l.guest.Sh(t, "rdisc6 -1 -n -w 5000 eth0")), " "), " :", ":")
	for _, line := range lines {
		if !strings.Contains(heard, line) {
			t.Errorf("no %q in %s", line, heard)
		}
	}
}

func (l link) sent(t *testing.T) string {
	return l.router.Sh(t, "awk '/Icmp6OutRouterAdvertisements/ { print $2 }' /proc/net/snmp6")
}

func TestLifetimesOutlastTheLongestInterval(t *testing.T) {
	for interval, want := range map[time.Duration]string{10000 * time.Second: "30000", 65535 * time.Second: "65535"} {
		l := newLink(t, Options{MinInterval: interval * 3 / 4, MaxInterval: interval})
		l.start(t, slaac("2001:db8:1::/64"))
		l.expect(t, "Router lifetime: "+want, "Pref. time: "+want, "Route lifetime: "+want)
		if longest := l.server.options.MaxInterval; longest > maxRouterLifetime/3 {
			t.Errorf("adverts come only every %s", longest)
		}
	}
}

func slaac(prefixes ...string) guest.Adverts {
	i := guest.Adverts{Router: routerID, Advert: guest.Advert{Device: "qr-1", MAC: routerMAC, MTU: 1400}}
	for _, prefix := range prefixes {
		i.Prefixes = append(i.Prefixes, guest.AdvertPrefix{Prefix: netip.MustParsePrefix(prefix), Autonomous: true})
	}
	return i
}

func TestAdvertsFollowTheInterface(t *testing.T) {
	l := newLink(t, usual)
	first := slaac("2001:db8:1::/64", "::/64")
	first.Other, first.Resolvers = true, []netip.Addr{netip.MustParseAddr("192.0.2.53"), netip.MustParseAddr("2001:db8::53")}
	a := l.start(t, first)
	l.await(t, "ip -6 address", "2001:db8:1:", true)
	l.await(t, "ip -6 route", "default via "+routerAddress, true)
	l.expect(t, "Stateful address conf.: No", "Stateful other conf.: Yes", "Router lifetime: 300 ", "MTU: 1400 ",
		"Prefix: 2001:db8:1::/64 On-link: Yes Autonomous address conf.: Yes Valid time: 86400 ", "Route: fe80::a9fe:a9fe/128",
		"Recursive DNS server: 2001:db8::53 DNS server lifetime: 300 ", "02:00:00:00:00:01 from "+routerAddress)

	second := slaac("2001:db8:2::/64")
	second.MTU, second.Managed, second.Prefixes[0].Autonomous = 1350, true, false
	a.Update(second)
	l.await(t, "cat /proc/sys/net/ipv6/conf/eth0/mtu", "1350", true)
	l.await(t, "ip -6 address show deprecated", "2001:db8:1:", true)
	l.await(t, "ip -6 route", "2001:db8:1::/64", false)
	l.expect(t, "Stateful address conf.: Yes", "Prefix: 2001:db8:2::/64 On-link: Yes Autonomous address conf.: No",
		"2001:db8::53 DNS server lifetime: 0 ")
}

func TestOnlyARemovalSaysFarewell(t *testing.T) {
	l := newLink(t, usual)
	a := l.start(t, slaac("2001:db8:1::/64"))
	l.await(t, "ip -6 route", "default", true)
	a.Withdraw()
	l.await(t, "ip -6 route", "default", false)
	l.await(t, "ip -6 address show deprecated", "2001:db8:1:", true)

	a = l.start(t, slaac("2001:db8:1::/64"))
	l.await(t, "ip -6 route", "default", true)
	a.Close()
	if heard, err := l.guest.Try("rdisc6 -1 -r 1 -w 200 eth0"); err == nil {
		t.Errorf("a stopped server answers: %s", heard)
	}
	if routes := l.guest.Sh(t, "ip -6 route"); !strings.Contains(routes, "default") {
		t.Errorf("the guest lost its route: %s", routes)
	}
	if sockets := l.router.Sh(t, "ss -Hwan"); sockets != "" {
		t.Errorf("left open: %s", sockets)
	}
}

func TestAdvertsArePeriodic(t *testing.T) {
	l := newLink(t, Options{MinInterval: time.Minute, MaxInterval: 400 * time.Millisecond})
	l.start(t, slaac())
	nettest.Eventually(t, "ten adverts", func() bool { return len(l.sent(t)) > 1 })
}

func TestServerWaitsForItsAddress(t *testing.T) {
	l := newLink(t, usual)
	l.dropAddress(t)
	l.start(t, slaac("2001:db8:1::/64"))
	if sent := l.sent(t); sent != "0" {
		t.Errorf("%s adverts without an address", sent)
	}
	l.raiseAddress(t)
	l.await(t, "ip -6 route", "default", true)
}

func standby() guest.Adverts {
	wanted := slaac("2001:db8:1::/64")
	wanted.Standby = true
	return wanted
}

// freeze keeps the timer from sending what a test expects of something else.
func freeze(a *Advertiser) {
	a.use(func(int) {
		a.timer.Stop()
		a.timer = time.NewTimer(time.Hour)
	})
}

func TestAStandbyFollowsEachFailoverByItself(t *testing.T) {
	l := newLink(t, Options{MinInterval: time.Hour, MaxInterval: 2 * time.Hour})
	l.dropAddress(t)
	a := l.start(t, standby())
	for _, sent := range []string{"3", "6"} {
		nettest.Eventually(t, "it is dormant, which is no failure", func() (dormant bool) {
			a.use(func(int) { dormant = a.dormant && a.failures == 0 })
			return dormant
		})
		l.raiseAddress(t)
		nettest.Eventually(t, "the initial adverts", func() bool { return l.sent(t) == sent })
		l.await(t, "ip -6 route", "default", true)
		l.dropAddress(t)
	}
}

func TestALookSendsNothing(t *testing.T) {
	l := newLink(t, usual)
	a := l.start(t, slaac())
	freeze(a)
	const packets = "awk '/Icmp6OutType0|Icmp6OutRouterAdvertisements/' /proc/net/snmp6"
	before := l.router.Sh(t, packets)
	a.use(func(fd int) {
		if !a.canSend(fd) {
			t.Error("the address is not found")
		}
	})
	if after := l.router.Sh(t, packets); after != before {
		t.Errorf("before: %s\nafter: %s", before, after)
	}
}

func TestASolicitationWakesAStandby(t *testing.T) {
	l := newLink(t, usual)
	l.dropAddress(t)
	freeze(l.start(t, standby()))
	if heard, err := l.guest.Try("rdisc6 -1 -r 1 -w 200 eth0"); err == nil || l.count(deferred)+l.count(answered) > 0 {
		t.Errorf("a standby counts %v, and answers: %s", l.server.Outcomes(), heard)
	}
	l.raiseAddress(t)
	l.expect(t, "2001:db8:1::/64")
	nettest.Eventually(t, "an advert to all, and one to the guest", func() bool { return l.sent(t) == "2" })
}

func TestOnlyNewsIsSentOnAnUpdate(t *testing.T) {
	l := newLink(t, usual)
	l.dropAddress(t)
	a := l.start(t, standby())
	freeze(a)
	a.use(func(int) { a.due = time.Now().Add(time.Hour) })
	l.raiseAddress(t)
	for _, step := range []struct {
		name   string
		wanted guest.Adverts
		sent   string
	}{
		{"promoted", slaac("2001:db8:1::/64"), "1"},
		{"changed", slaac("2001:db8:2::/64", "2001:db8:1::/64"), "2"},
		{"unchanged", slaac("2001:db8:2::/64", "2001:db8:1::/64", "::/64"), "2"},
	} {
		a.Update(step.wanted)
		a.use(func(int) { a.due = time.Now().Add(time.Hour) })
		if sent := l.sent(t); sent != step.sent {
			t.Errorf("%s: %s adverts", step.name, sent)
		}
	}
}

func TestStartNeedsASocket(t *testing.T) {
	if _, err := New(usual).Start(slaac(), nil); err == nil {
		t.Error("started without one")
	}
}

func TestManyPrefixesReachTheGuest(t *testing.T) {
	l := newLink(t, usual)
	many := slaac()
	for n := range byte(100) {
		many.Prefixes = append(many.Prefixes, guest.AdvertPrefix{Prefix: netip.PrefixFrom(netip.AddrFrom16([16]byte{0x20, 1, 0xd, 0xb8, 5: n}), 64)})
	}
	l.start(t, many)
	l.await(t, "ip -6 route | grep -c ^2001 || :", "100", true)
}

func TestSolicitationsAreCheckedAndLimited(t *testing.T) {
	l := newLink(t, usual)
	l.start(t, slaac())
	bound := listentest.Open(t, guest.Advertising, l.guest, "eth0")[0]
	defer socket.Close(bound)
	client := bound.FD
	routers := socket.Sockaddr(netip.AddrPortFrom(netip.IPv6LinkLocalAllRouters(), 0), bound.DeviceIndex)
	solicit := func() {
		if err := unix.Sendto(client, []byte{133, 7: 0}, 0, routers); err != nil {
			t.Fatal(err)
		}
	}
	nettest.Eventually(t, "a flood is deferred to one multicast", func() bool {
		for range 50 {
			solicit()
		}
		return l.count(deferred) > 0
	})
	if got := l.server.Overloads(); len(got) != 1 || got[0].Kind != "router" || got[0].ID != routerID || !got[0].Guest.IsLinkLocalUnicast() {
		t.Errorf("overloads: %v", got)
	}
	_ = unix.SetsockoptInt(client, unix.IPPROTO_IPV6, unix.IPV6_MULTICAST_HOPS, 254)
	nettest.Eventually(t, "a routed solicitation is refused", func() bool { solicit(); return l.count(malformed) > 0 })
	l.expect(t, "MTU: 1400 ")
}

func FuzzSolicitation(f *testing.F) {
	f.Add([]byte{133, 7: 0})
	f.Add([]byte{133, 8: 1, 1, 15: 1})
	f.Add([]byte{133, 8: 1, 0, 15: 1})
	f.Fuzz(func(t *testing.T, packet []byte) {
		source, valid := netip.MustParseAddr(routerAddress), false
		if allocations := testing.AllocsPerRun(100, func() { valid = isSolicitation(packet, source, ndp.HopLimit) }); allocations > 0 {
			t.Errorf("%v allocations", allocations)
		}
		message, err := ndp.ParseMessage(packet[:min(len(packet), maxSolicitation)])
		if _, parsed := message.(*ndp.RouterSolicitation); err == nil && parsed && len(packet) <= maxSolicitation && packet[1] == 0 && !valid {
			t.Error("refused what package ndp accepts")
		}
		if valid && (len(packet)%8 != 0 || packet[0] != 133) {
			t.Error("accepted what is no solicitation")
		}
	})
}
