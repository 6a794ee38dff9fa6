package plan

import (
	"fmt"
	"net/netip"
	"testing"

	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

var (
	ip     = netip.MustParseAddr
	prefix = netip.MustParsePrefix
)

// A takeover keeps the stock agent's rules only if these numbers are the same as its own.
func TestTablesAreNumberedAsTheStockAgentDoes(t *testing.T) {
	for address, want := range map[string]uint32{"10.0.0.1/24": 167772161, "169.254.64.1/31": 2852012033, "2001:db8::1/64": 200624052} {
		if got := tableOf(prefix(address)); got != want {
			t.Errorf("%s has table %d, want %d", address, got, want)
		}
	}
}

func TestThePrimaryVIPAvoidsTheHANetwork(t *testing.T) {
	for subnet, want := range map[string]string{"169.254.192.0/18": "169.254.0.9/24", "169.254.0.0/18": "169.254.128.9/24"} {
		router := &neutron.Router{VRID: 9, HAInterface: &neutron.RouterPort{Subnets: []neutron.Subnet{{CIDR: prefix(subnet)}}}}
		if got := PrimaryVIP(router); got != prefix(want) {
			t.Errorf("with %s the primary VIP is %s, want %s", subnet, got, want)
		}
	}
}

func TestExtraRoutes(t *testing.T) {
	links := []spec.Link{
		{Name: "a", Addresses: []netip.Prefix{prefix("10.0.0.1/24")}}, {Name: "b", Addresses: []netip.Prefix{prefix("10.0.1.1/24")}},
	}
	const byGateway = "{0.0.0.0/0 [10.0.1.254] b 0}"
	for name, test := range map[string]struct {
		routes [][2]string
		want   string
	}{
		"none":               {nil, "[" + byGateway + "]"},
		"default":            {[][2]string{{"0.0.0.0/0", "10.0.0.5"}}, "[{0.0.0.0/0 [10.0.0.5] a 0}]"},
		"out of reach":       {[][2]string{{"0.0.0.0/0", "10.9.9.9"}}, "[" + byGateway + "]"},
		"ECMP over two":      {[][2]string{{"8.0.0.0/8", "10.0.1.5"}, {"8.0.0.0/8", "10.0.0.5"}}, "[" + byGateway + " {8.0.0.0/8 [10.0.0.5 10.0.1.5]  0}]"},
		"a connected subnet": {[][2]string{{"10.0.1.0/24", "10.0.0.5"}}, "[" + byGateway + " {10.0.1.0/25 [10.0.0.5] a 0} {10.0.1.128/25 [10.0.0.5] a 0}]"},
	} {
		var extra []neutron.Route
		for _, route := range test.routes {
			extra = append(extra, neutron.Route{Destination: prefix(route[0]), NextHop: ip(route[1])})
		}
		own := []spec.Route{{Destination: prefix("0.0.0.0/0"), Via: []netip.Addr{ip("10.0.1.254")}, Device: "b"}}
		if got := fmt.Sprint(withExtraRoutes(own, links, extra)); got != test.want {
			t.Errorf("%s: got %s, want %s", name, got, test.want)
		}
	}
}

func BenchmarkBuild(b *testing.B) {
	for _, count := range []int{100, 1000} {
		router := &neutron.Router{ID: "r", EnableSNAT: true, GatewayPort: &neutron.RouterPort{
			Port: neutron.Port{ID: "g", FixedIPs: []neutron.FixedIP{{Address: ip("198.18.0.2"), PrefixLen: 16}}},
		}}
		for outer, inner := ip("198.18.1.0"), ip("10.0.1.0"); len(router.FloatingIPs) < count; outer, inner = outer.Next(), inner.Next() {
			router.FloatingIPs = append(router.FloatingIPs, neutron.FloatingIP{Address: outer, FixedAddress: inner})
		}
		b.Run(fmt.Sprint(count, " floating IPs"), func(b *testing.B) {
			for b.Loop() {
				Build(router, Settings{}, Resolved{})
			}
		})
	}
}
