package top

import (
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"netagent/internal/nettest"
	"netagent/pkg/inspect"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/shaping"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

func TestMain(m *testing.M) { nettest.Main(m) }

var (
	guestMAC         = neutron.MAC{0xfa, 0x16, 0x3e, 0, 0, 5}
	guest4, guest6   = netip.MustParseAddr("10.0.0.5"), netip.MustParseAddr("2001:db8::5")
	subnets          = []netip.Prefix{netip.MustParsePrefix("10.0.0.0/16"), netip.MustParsePrefix("2001:db8::/64")}
	guestPort        = inspect.Target{ID: "port", NetworkID: "private", MAC: guestMAC, Addresses: []netip.Addr{guest4, guest6}}
	comparingAddress = cmpopts.EquateComparable(netip.Addr{})
)

// newRouter has a guest behind qr, and drops what reaches it, so that a test knows every frame.
func newRouter(t *testing.T) (router, guest nettest.Place, layouts []inspect.Layout) {
	router, guest = nettest.NewPlace(t), nettest.NewPlace(t)
	nettest.Join(t, router, "qr", guest, "eth0")
	router.Sh(t, "ip link set qr address 02:00:00:00:00:01; iptables -t raw -A PREROUTING -j DROP; ip6tables -t raw -A PREROUTING -j DROP")
	guest.Sh(t, `ip link set eth0 address %s; ip address add 10.0.0.5/16 dev eth0; ip address add 2001:db8::5/64 dev eth0 nodad
		for to in 10.0.0.1 2001:db8::1; do ip neighbour add $to lladdr 02:00:00:00:00:01 dev eth0; ip route add default via $to; done`, guestMAC)
	return router, guest, []inspect.Layout{{Kind: inspect.KindRouter, ID: "router", Devices: []inspect.Device{
		{Namespace: string(router), Name: "qr", Side: inspect.Inside, NetworkID: "private", Subnets: subnets},
	}}}
}

func send(t *testing.T, from nettest.Place, source, to string, count int) {
	t.Helper()
	err := namespace.Do(spec.Namespace(from), func() error {
		conn, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(netip.MustParseAddr(source), 0)))
		if err != nil {
			return err
		}
		defer conn.Close()
		for ; count > 0 && err == nil; count-- {
			_, err = conn.WriteToUDPAddrPort(make([]byte, 100), netip.MustParseAddrPort(to))
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
}

func startMeter(t *testing.T, layouts []inspect.Layout) (read func() map[sender]counts) {
	m, err := newMeter(layouts)
	if err != nil {
		t.Fatalf("%+v", err)
	}
	t.Cleanup(m.close)
	return func() map[sender]counts {
		reading, err := m.read()
		if err != nil {
			t.Fatal(err)
		}
		bySender := map[sender]counts{}
		for entry, counted := range reading.counts {
			bySender[entry.guest] = counted
		}
		return bySender
	}
}

func TestTheKernelCountsEachFrameExactly(t *testing.T) {
	router, guest, layouts := newRouter(t)
	router.Sh(t, "ip address add 10.0.0.1/16 dev qr; ip neighbour add 10.0.0.5 lladdr %s dev qr", guestMAC)
	guest.Sh(t, "iptables -A INPUT -j DROP; ip address add 192.0.2.9/32 dev eth0")
	read := startMeter(t, layouts)
	send(t, guest, "10.0.0.5", "10.0.0.1:9", 1)
	send(t, guest, "10.0.0.5", "10.0.0.1:53", 2)
	send(t, guest, "10.0.0.5", "10.0.0.1:67", 3)
	send(t, guest, "2001:db8::5", "[2001:db8::1]:53", 4)
	send(t, guest, "2001:db8::5", "[2001:db8::1]:547", 5)
	send(t, guest, "192.0.2.9", "10.0.0.1:53", 6)
	send(t, router, "10.0.0.1", "10.0.0.5:53", 7)
	const frame4, frame6 = 14 + 20 + 8 + 100, 14 + 40 + 8 + 100
	nettest.Eventually(t, "all frames have arrived", func() bool { return read()[sender{}].DNS == 6 && read()[sender{address: guest4}].ReceivedPackets == 7 })
	got := read()
	for who, want := range map[sender]counts{
		{address: guest4}: {SentBytes: 3 * frame4, SentPackets: 3, ReceivedBytes: 7 * frame4, ReceivedPackets: 7, DNS: 2},
		{address: guest6}: {SentBytes: 4 * frame6, SentPackets: 4, DNS: 4},
		{address: netip.MustParseAddr("192.0.2.9")}: {},
	} {
		if got[who] != want {
			t.Errorf("%v has %+v, want %+v", who, got[who], want)
		}
	}
	if dhcp := got[sender{mac: guestMAC}].DHCP; dhcp != 8 {
		t.Errorf("the MAC has %d DHCP requests, want 8", dhcp)
	}
}

func TestMadeUpAddressesFillOnlyTheirOwnDevicesShare(t *testing.T) {
	_, guest, layouts := newRouter(t)
	guest.Sh(t, "ip route add local 10.0.128.0/17 dev lo")
	read := startMeter(t, layouts)
	source := netip.MustParseAddr("10.0.128.1")
	for range maxGuests + 100 {
		send(t, guest, source.String(), "10.0.0.1:53", 1)
		source = source.Next()
	}
	if got := read(); len(got) > maxGuests+1 || got[sender{}].DNS < 100 {
		t.Errorf("there are %d entries, and the device itself has %+v", len(got), got[sender{}])
	}
}

func TestDropsAreCountedByCauseAndALimitsByGuest(t *testing.T) {
	router, guest, layouts := newRouter(t)
	floating := netip.MustParseAddr("203.0.113.5")
	nettest.Join(t, router, "qg", nettest.NewPlace(t), "eth0")
	router.Sh(t, "ip address add %s/24 dev qg; ip neighbour add 203.0.113.1 lladdr 02:00:00:00:00:02 dev qg", floating)
	kernel, err := namespace.Netlink(spec.Namespace(router))
	if err != nil {
		t.Fatal(err)
	}
	defer kernel.Close()
	limited := []spec.Link{{Name: "qg", Limits: []spec.RateLimit{{Address: floating, Kbps: 8}}}}
	if _, err := shaping.Reconcile(spec.Namespace(router), kernel, limited, true); err != nil {
		t.Fatal(err)
	}
	layouts[0].FloatingIPs = []inspect.FloatingIP{{Address: floating, FixedAddress: guest4}}
	session := Begin(layouts)
	defer session.Close()
	send(t, guest, "10.0.0.5", "10.0.0.1:9", 50)
	for range 20 { // one socket could not overfill the queue
		send(t, router, floating.String(), "203.0.113.1:9", 50)
	}
	result, err := session.Next(t.Context(), 0, []inspect.Target{guestPort})
	if err != nil || len(result.Guests) == 0 {
		t.Fatal(result, err)
	}
	result.Sort("drops")
	by := result.Routers[0].DropsBy
	if by.Firewall == 0 || by.RateLimit == 0 || result.Guests[0].PortID != "port" || result.Guests[0].Drops != by.RateLimit {
		t.Errorf("%+v", result)
	}
}

// The central part of a distributed router sees again what the guest sends, and alone what it sends back.
func TestAFrameThatSeveralNamespacesSeeCountsOnce(t *testing.T) {
	layouts := []inspect.Layout{
		{Kind: inspect.KindRouter, ID: "router", Devices: []inspect.Device{
			{Namespace: "qrouter", Side: inspect.Inside, NetworkID: "private"}, {Namespace: "snat", Side: inspect.Inside, NetworkID: "private"},
		}},
		{Kind: inspect.KindNetwork, ID: "private", Devices: []inspect.Device{{Namespace: "qdhcp", Side: inspect.Inside, NetworkID: "private"}}},
	}
	on := func(layout, device int, who sender) metered {
		return metered{meteredDevice{&layouts[layout], &layouts[layout].Devices[device]}, who}
	}
	began := time.Unix(0, 0)
	before := reading{[]routerCounters{{at: began, firewallDrops: 9}, {}}, meterReading{began, map[metered]counts{on(0, 0, sender{address: guest4}): {SentBytes: 100}}}}
	after := reading{[]routerCounters{{at: began.Add(2 * time.Second), firewallDrops: 2}, {}}, meterReading{began.Add(2 * time.Second), map[metered]counts{
		on(0, 0, sender{address: guest4}): {SentBytes: 1100, SentPackets: 10, ReceivedBytes: 100, ReceivedPackets: 2, DNS: 50},
		on(0, 0, sender{address: guest6}): {SentBytes: 500, SentPackets: 4},
		on(0, 1, sender{address: guest4}): {SentBytes: 800, SentPackets: 8, ReceivedBytes: 300, ReceivedPackets: 4},
		on(0, 0, sender{mac: guestMAC}):   {DHCP: 2},
		on(1, 0, sender{mac: guestMAC}):   {DHCP: 2},
		on(1, 0, sender{address: guest4}): {SentBytes: 999, SentPackets: 6, DNS: 6},
	}}}
	tracked := connections{"private": nil, "router": {{"private", guest4}: 3, {"private", guest6}: 4}}
	result := compare(layouts, before, after, tracked, []inspect.Target{guestPort})
	requests := Requests{DHCP: 1, DNS: 3}
	want := []Guest{{PortID: "port", Address: guest4, MAC: guestMAC, NetworkID: "private", RouterID: "router",
		Load: Load{InBits: 1600, OutBits: 6000, Packets: 10, Connections: new(7), Requests: requests}}}
	if diff := cmp.Diff(want, result.Guests, comparingAddress); diff != "" {
		t.Error(diff)
	}
	if router := result.Routers[0]; router.Requests != requests || router.Drops != 0 || len(result.Notes) > 0 {
		t.Errorf("the router has %+v, with the notes %q", router, result.Notes)
	}
}
