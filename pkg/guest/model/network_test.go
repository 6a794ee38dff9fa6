package model

import (
	"fmt"
	"net/netip"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"netagent/pkg/neutron"
)

var (
	ip       = netip.MustParseAddr
	prefix   = netip.MustParsePrefix
	settings = Settings{Domain: "Lab.Test.", IsolatedMetadata: true}
)

func baseNetwork(ports ...neutron.Port) neutron.Network {
	return neutron.Network{ID: "net", MTU: 1450, Ports: ports, Subnets: []neutron.Subnet{
		{ID: "v4", CIDR: prefix("10.0.0.0/16"), EnableDHCP: true, GatewayIP: ip("10.0.0.1")},
		{ID: "v6", CIDR: prefix("2001:db8::/64"), EnableDHCP: true, IPv6AddressMode: neutron.DHCPv6Stateful},
	}}
}

// port makes port number n, whose MAC and IPv4 address end in n.
func port(n int, owner string) neutron.Port {
	return neutron.Port{
		ID: neutron.ID(fmt.Sprintf("%036d", n)), MAC: neutron.MAC{0xfa, 0x16, 0x3e, 0, byte(n >> 8), byte(n)}, DeviceOwner: owner,
		FixedIPs: []neutron.FixedIP{{SubnetID: "v4", Address: netip.AddrFrom4([4]byte{10, 0, byte(n >> 8), byte(n)})}},
	}
}

func named(p neutron.Port, hostname, fqdn string) neutron.Port {
	for _, fixed := range p.FixedIPs {
		p.DNSAssignments = append(p.DNSAssignments, neutron.DNSAssignment{Address: fixed.Address, Hostname: hostname, FQDN: fqdn})
	}
	return p
}

func withClientID(p neutron.Port, id string) neutron.Port {
	p.ExtraDHCPOptions = append(p.ExtraDHCPOptions, neutron.DHCPOption{Name: "client-id", Value: id, IPVersion: 4})
	return p
}

var own = port(2, neutron.OwnerDHCP)

func lines(options []Option) (all []string) {
	for _, option := range options {
		line, _ := option.Dnsmasq()
		// Option 249 repeats 121.
		if option.Code != CodeRoutesMicrosoft {
			all = append(all, line)
		}
	}
	return all
}

func TestSubnetOptions(t *testing.T) {
	router, ovn := port(1, neutron.OwnerRouterInterface), port(4, neutron.OwnerDistributed)
	ovn.DeviceID = "ovnmeta-net"
	const viaSelf, viaRouter = "121,169.254.169.254/32,10.0.0.2,0.0.0.0/0,10.0.0.1", "121,169.254.169.254/32,10.0.0.1,0.0.0.0/0,10.0.0.1"
	for name, c := range map[string]struct {
		change   func(*neutron.Network, *neutron.Port, *Settings)
		want     string
		metadata bool
	}{
		"isolated":                  {func(*neutron.Network, *neutron.Port, *Settings) {}, viaSelf + " 3,10.0.0.1", true},
		"isolated without metadata": {func(_ *neutron.Network, _ *neutron.Port, s *Settings) { s.IsolatedMetadata = false }, "3,10.0.0.1", false},
		"routed":                    {func(n *neutron.Network, _ *neutron.Port, _ *Settings) { n.Ports = append(n.Ports, router) }, viaRouter + " 3,10.0.0.1", false},
		"forced": {func(n *neutron.Network, _ *neutron.Port, s *Settings) {
			n.Ports, s.ForceMetadata = append(n.Ports, router), true
		}, viaSelf + " 3,10.0.0.1", true},
		"OVN's metadata port": {func(n *neutron.Network, _ *neutron.Port, _ *Settings) { n.Ports = append(n.Ports, ovn) },
			"121,169.254.169.254/32,10.0.0.4,0.0.0.0/0,10.0.0.1 3,10.0.0.1", false},
		"two DHCP ports": {func(n *neutron.Network, _ *neutron.Port, _ *Settings) {
			n.Ports = append(n.Ports, port(3, neutron.OwnerDHCP))
		},
			"6,10.0.0.2,10.0.0.3 " + viaSelf + " 3,10.0.0.1", true},
		"distributed": {func(n *neutron.Network, p *neutron.Port, _ *Settings) {
			n.Ports, *p = append(n.Ports, router, own), neutron.Port{}
		}, "6,10.0.0.2 " + viaRouter + " 3,10.0.0.1", false},
		"no resolver and no gateway": {func(n *neutron.Network, _ *neutron.Port, _ *Settings) {
			n.Subnets[0].DNSNameservers, n.Subnets[0].GatewayIP = []netip.Addr{ip("0.0.0.0")}, netip.Addr{}
		}, "6 121,169.254.169.254/32,10.0.0.2 3", true},
		"gateway from a host route": {func(n *neutron.Network, _ *neutron.Port, s *Settings) {
			n.Subnets[0].GatewayIP, s.IsolatedMetadata = netip.Addr{}, false
			n.Subnets[0].HostRoutes = []neutron.Route{
				{Destination: prefix("0.0.0.0/0"), NextHop: ip("10.0.0.9")},
				{Destination: prefix("::/0"), NextHop: ip("2001:db8::1")},
				{Destination: prefix("192.0.2.0/24"), NextHop: ip("10.0.0.8")},
			}
		}, "121,192.0.2.0/24,10.0.0.8,0.0.0.0/0,10.0.0.9 3,10.0.0.9", false},
		"only the segment's subnets are on-link": {func(n *neutron.Network, _ *neutron.Port, s *Settings) {
			s.IsolatedMetadata = false
			n.Subnets = append(n.Subnets, neutron.Subnet{ID: "near", CIDR: prefix("10.1.0.0/24")})
			n.NonLocalSubnets = []neutron.Subnet{{ID: "far", CIDR: prefix("10.2.0.0/24"), SegmentID: "other"}}
		}, "121,10.1.0.0/24,0.0.0.0,0.0.0.0/0,10.0.0.1 3,10.0.0.1", false},
	} {
		network, own, settings := baseNetwork(), own, settings
		network.Subnets = network.Subnets[:1]
		c.change(&network, &own, &settings)
		n := New(network, own, settings)
		if got := strings.Join(lines(n.Subnets[0].Options), " "); got != c.want || n.ServesMetadata() != c.metadata {
			t.Errorf("%s: got %q and metadata %t, want %q and %t", name, got, n.ServesMetadata(), c.want, c.metadata)
		}
	}
}

func TestIPv6Modes(t *testing.T) {
	for _, c := range []struct {
		cidr           string
		address, ra    neutron.IPv6Mode
		served, leases bool
	}{
		{"2001:db8::/64", neutron.DHCPv6Stateful, "", true, true},
		{"2001:db8::/112", "", "", true, true},
		{"2001:db8::/64", neutron.DHCPv6Stateless, "", true, false},
		{"2001:db8::/64", neutron.SLAAC, "", false, false},
		{"2001:db8::/64", "", neutron.SLAAC, false, false},
		{"2001:db8::/56", neutron.DHCPv6Stateful, "", false, false},
		{"::/64", neutron.DHCPv6Stateless, "", false, false},
	} {
		subnet := Subnet{Subnet: neutron.Subnet{CIDR: prefix(c.cidr), EnableDHCP: true, IPv6AddressMode: c.address, IPv6RAMode: c.ra}}
		if subnet.Served() != c.served || subnet.Leases() != c.leases {
			t.Errorf("%+v: served %t, leases %t", c, subnet.Served(), subnet.Leases())
		}
	}
}

func TestNames(t *testing.T) {
	web, plain := port(10, ""), port(11, "")
	web.FixedIPs = append(web.FixedIPs, neutron.FixedIP{SubnetID: "v6", Address: ip("2001:db8::10")})
	plain.FixedIPs = append(plain.FixedIPs, neutron.FixedIP{SubnetID: "v6", Address: ip("2001:db8::11")})
	n := New(baseNetwork(named(web, "Web", "web.other.test."), plain, named(port(12, ""), "a,b", "a,b\nc"),
		named(port(13, ""), "ignore", "ignore"), named(port(14, ""), "12h", "12h.")), own, settings)
	for name, want := range map[string]string{
		"WEB.": "[10.0.0.10 2001:db8::10]", "web.Other.test": "[10.0.0.10 2001:db8::10]", "web.lab.test": "[]",
		"host-10-0-0-11": "[10.0.0.11]", "host-2001-db8--11.lab.test.": "[2001:db8::11]", "host-10-0-0-2": "[]",
		"host-10-0-0-10": "[]", "host-10-0-0-11.other.test": "[]", "host-2001-db8-0--11": "[]", "host-10-0-0-99": "[]",
		"host-10-0-0-12": "[10.0.0.12]", "ignore": "[]", "12h": "[]", "": "[]",
	} {
		if got := fmt.Sprint(n.LookupName(name)); got != want {
			t.Errorf("%q is %s, want %s", name, got, want)
		}
	}
	if name, _ := n.LookupAddress(ip("10.0.0.11")); name != (Name{"host-10-0-0-11", "host-10-0-0-11.lab.test"}) {
		t.Errorf("the generated name is %+v", name)
	}
	if problems := n.Problems(); len(problems) != 3 {
		t.Errorf("want the three bad names, got %v", problems)
	}
}

func TestNoPortTakesAnothersClientID(t *testing.T) {
	const infiniBand = "ff:00:00:00:00:00:02:00:00:02:c9:00:fa:16:3e:03:00:00:00:0a"
	for name, c := range map[string]struct {
		firstID, secondID       string
		firstKeeps, secondKeeps bool
	}{
		"distinct":                  {"one", "02:03", true, true},
		"equal":                     {"same", "same", false, false},
		"equal but for the type":    {"ab", "00:61:62", false, false},
		"the neighbour's MAC":       {"one", "01:FA:16:3E:00:00:0A", true, false},
		"both, with the first MAC":  {"01:fa:16:3e:00:00:0a", "01:fa:16:3e:00:00:0a", true, false},
		"both, with the first GUID": {infiniBand, infiniBand, true, false},
		"a comma":                   {"one", "x,10.0.0.10", true, false},
		"a comma after hex":         {"one", "01:02,10.0.0.10", true, false},
		"the wildcard":              {"one", "*", true, false},
	} {
		first, second := withClientID(port(10, ""), c.firstID), withClientID(port(11, ""), c.secondID)
		n := New(baseNetwork(first, second), own, settings)
		for id, keeps := range map[neutron.ID]bool{first.ID: c.firstKeeps, second.ID: c.secondKeeps} {
			host := n.Host(id)
			if got := n.ClientID(host); (got != "") != keeps || (len(n.PortProblems(id)) == 0) != keeps || keeps && n.ByClientID(got) != host {
				t.Errorf("%s: port %s has id %q and problems %v", name, host.MAC, got, n.PortProblems(id))
			}
			if n.ByMAC(host.MAC) != host {
				t.Errorf("%s: %s is not found by MAC", name, host.MAC)
			}
		}
	}
}

// view is all that can be asked of a network about the ports that drawPort makes.
func view(n *Network, ports int) string {
	var out strings.Builder
	id := func(h *Host) neutron.ID {
		if h == nil {
			return ""
		}
		return h.PortID
	}
	fmt.Fprintln(&out, n.Len(), n.ServesMetadata(), n.Problems(), n.LookupName("a"), n.LookupName("b.lab.test"), id(n.ByClientID("aa")))
	for _, subnet := range n.Subnets {
		fmt.Fprintln(&out, subnet.Self, subnet.Isolated, lines(subnet.Options))
	}
	for _, host := range n.Hosts() {
		fmt.Fprintln(&out, host.PortID, n.ClientID(host), n.NameOf(host.Addresses[0]))
	}
	for i := range ports {
		p := port(i, "")
		fmt.Fprintln(&out, id(n.Host(p.ID)), id(n.ByMAC(p.MAC)), id(n.ByAddress(p.FixedIPs[0].Address)))
	}
	return out.String()
}

func drawPort(t *rapid.T, ports int) neutron.Port {
	number := rapid.IntRange(1, ports-1)
	p := port(number.Draw(t, "port"), rapid.SampledFrom([]string{"", "", neutron.OwnerDHCP, neutron.OwnerRouterInterface}).Draw(t, "owner"))
	p.FixedIPs = port(number.Draw(t, "address"), "").FixedIPs
	if name := rapid.SampledFrom([]string{"", "a", "b", "b,"}).Draw(t, "name"); name != "" {
		p = named(p, name, name+".lab.test")
	}
	if id := rapid.SampledFrom([]string{"", "", "aa", "01:fa:16:3e:00:00:05"}).Draw(t, "id"); id != "" {
		p = withClientID(p, id)
	}
	return p
}

func TestChangesEqualARebuildAndLeaveOldSnapshotsAlone(t *testing.T) {
	const ports = 120
	rapid.Check(t, func(t *rapid.T) {
		current := map[neutron.ID]neutron.Port{}
		for i := range rapid.IntRange(0, ports-10).Draw(t, "initial") {
			current[port(i+10, "").ID] = port(i+10, "")
		}
		rebuild := func() *Network {
			network := baseNetwork()
			for _, p := range current {
				network.Ports = append(network.Ports, p)
			}
			return New(network, own, settings)
		}
		first := rebuild()
		n, firstView := first, view(first, ports)
		for range rapid.IntRange(1, 60).Draw(t, "changes") {
			if p := drawPort(t, ports); p.ID == own.ID {
				continue
			} else if rapid.Bool().Draw(t, "remove") {
				n = n.WithoutPort(p.ID)
				delete(current, p.ID)
			} else {
				n, current[p.ID] = n.WithPort(p), p
			}
		}
		if got, want := view(n, ports), view(rebuild(), ports); got != want {
			t.Fatalf("after changes:\n%s\nrebuilt:\n%s", got, want)
		}
		if view(first, ports) != firstView {
			t.Fatal("a change reached an older snapshot")
		}
	})
}

func TestManyPortsShareAName(t *testing.T) {
	n := New(baseNetwork(), own, settings)
	var want []netip.Addr
	for i := 10; i < 10+3*leafSize; i++ {
		n, want = n.WithPort(named(port(i, ""), "web", "web.lab.test")), append(want, port(i, "").FixedIPs[0].Address)
	}
	if got := n.LookupName("web"); !slices.Equal(got, want) {
		t.Errorf("got %v", got)
	}
	for i := 10; i < 10+3*leafSize; i++ {
		n = n.WithoutPort(port(i, "").ID)
	}
	if hosts := n.Hosts(); !reflect.DeepEqual(hosts, []*Host{n.Own()}) || n.LookupName("web") != nil {
		t.Errorf("left over: %v", hosts)
	}
}

func largeNetwork(ports int) neutron.Network {
	network := baseNetwork()
	for i := range ports {
		network.Ports = append(network.Ports, port(i+10, ""))
	}
	return network
}

func BenchmarkChangeOnePort(b *testing.B) {
	for _, ports := range []int{10, 1_000, 10_000} {
		b.Run(fmt.Sprint(ports), func(b *testing.B) {
			n, added := New(largeNetwork(ports), own, settings), port(20_000, "")
			b.ReportAllocs()
			for b.Loop() {
				n.WithPort(added)
			}
		})
	}
}

func BenchmarkNew(b *testing.B) {
	for _, ports := range []int{1_000, 10_000} {
		b.Run(fmt.Sprint(ports), func(b *testing.B) {
			network := largeNetwork(ports)
			for b.Loop() {
				New(network, own, settings)
			}
			var before, after runtime.MemStats
			runtime.GC()
			runtime.ReadMemStats(&before)
			n := New(network, own, settings)
			runtime.GC()
			runtime.ReadMemStats(&after)
			b.ReportMetric(float64(after.HeapAlloc-before.HeapAlloc)/float64(n.Len()), "kept-B/port")
			runtime.KeepAlive(network)
		})
	}
}
