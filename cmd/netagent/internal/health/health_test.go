package health

import (
	"log/slog"
	"net/netip"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"netagent/internal/nettest"
	"netagent/pkg/inspect"
	"netagent/pkg/metadata"
	"netagent/pkg/neutron"
)

func TestMain(m *testing.M) { nettest.Main(m) }

func monitorOf(dns DNS, layouts ...inspect.Layout) *Monitor {
	return New(Options{
		Layouts: func() []inspect.Layout { return layouts }, Metadata: metadata.New(metadata.Options{Logger: slog.Default()}), DNS: dns,
	})
}

// linked returns a namespace whose device eth0 has an address, and the place at its other end.
func linked(t *testing.T, address, farAddress string) (near, far nettest.Place) {
	near, far = nettest.NewPlace(t), nettest.NewPlace(t)
	nettest.Join(t, near, "eth0", far, "eth0")
	for place, address := range map[nettest.Place]string{near: address, far: farAddress} {
		if address != "" {
			place.Sh(t, "ip address add %s dev eth0", address)
		}
	}
	return near, far
}

// needy returns a router that has had a packet for its gateway.
func needy(t *testing.T, project string, network neutron.ID, gateway string, alive bool) (inspect.Layout, nettest.Place) {
	to := netip.MustParseAddr(gateway)
	own, far := netip.PrefixFrom(to.Next(), to.BitLen()-8).String(), ""
	if alive {
		far = netip.PrefixFrom(to, to.BitLen()-8).String()
	}
	router, _ := linked(t, own, far)
	router.Sh(t, "bash -c 'echo >/dev/udp/%s/9'", gateway)
	return inspect.Layout{Kind: inspect.KindRouter, Label: inspect.Label{ProjectID: project}, Devices: []inspect.Device{
		{Namespace: string(router), Name: "eth0", Side: inspect.Outside, NetworkID: network, Gateways: []netip.Addr{to}},
	}}, router
}

func TestAGatewayIsDeadOnlyIfNoRouterHearsIt(t *testing.T) {
	wired, _ := needy(t, "a", "public", "203.0.113.1", true)
	unwired, _ := needy(t, "b", "public", "203.0.113.1", false)
	ipv6, _ := needy(t, "a", "public", "2001:db8::1", true)
	own, _ := needy(t, "c", "tenants", "192.0.2.1", false)
	// The plan may still call a router active that keepalived has just made a standby.
	standby, place := needy(t, "c", "via-standby", "198.51.100.1", true)
	place.Sh(t, "ip address flush dev eth0; ip neighbour replace 198.51.100.1 lladdr 02:00:00:00:00:01 nud stale dev eth0")
	want := []inspect.Check{
		{Subject: "203.0.113.1", NetworkID: "public", OK: true},
		{Subject: "2001:db8::1", NetworkID: "public", OK: true},
		{Subject: "192.0.2.1", NetworkID: "tenants", ProjectID: "c"},
	}
	got := monitorOf(DNS{}, unwired, wired, ipv6, own, standby).Checks()
	for i := range got {
		got[i].Kind, got[i].Text, got[i].At = "", "", time.Time{}
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
}

func TestAStandbyHearsTheActiveHostWhateverItsAgent(t *testing.T) {
	var layouts []inspect.Layout
	for id, addresses := range map[neutron.ID][2]string{
		"standby": {"169.254.192.1/18", "169.254.0.7/24"}, "drained": {"", "169.254.0.7/24"}, "orphan": {"169.254.192.1/18", "169.254.0.8/24"},
	} {
		router, peer := linked(t, addresses[0], addresses[1])
		peer.Sh(t, "ip address add 169.254.192.2/18 dev eth0; sysctl net.ipv4.conf.all.arp_ignore=1 net.ipv4.conf.all.rp_filter=1")
		layouts = append(layouts, inspect.Layout{ID: id, Devices: []inspect.Device{
			{Namespace: string(router), Name: "eth0", Side: inspect.Peers, PrimaryVIP: netip.MustParseAddr("169.254.0.7")},
		}})
	}
	// The second time, the kernel knows the MAC.
	for range 2 {
		got := monitorOf(DNS{}, layouts...).ActivePeers([]neutron.ID{"standby", "drained", "orphan", "unplanned"})
		if diff := cmp.Diff(map[neutron.ID]bool{"standby": true, "drained": true, "orphan": false}, got); diff != "" {
			t.Error(diff)
		}
	}
}

func TestWithoutRoutersItTakesTwoProjectsToCallAnUpstreamDead(t *testing.T) {
	network := func(project string) inspect.Layout {
		place, _ := linked(t, "10.0.0.2/24", "10.0.0.1/24")
		place.Sh(t, "ip route add default via 10.0.0.1; bash -c 'echo >/dev/udp/192.0.2.53/53'")
		return inspect.Layout{Kind: inspect.KindNetwork, Label: inspect.Label{ProjectID: project}, Devices: []inspect.Device{{Namespace: string(place)}}}
	}
	dns := DNS{Servers: func() []netip.AddrPort { return []netip.AddrPort{netip.MustParseAddrPort("192.0.2.53:53")} }}
	first := network("a")
	if got := monitorOf(dns, first, network("a")).Checks(); len(got) > 0 {
		t.Errorf("one project's networks give %+v", got)
	}
	if got := monitorOf(dns, first, network("b")).Checks(); len(got) != 1 || got[0].OK {
		t.Errorf("two projects' networks give %+v", got)
	}
}
