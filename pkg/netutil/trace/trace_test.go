package trace

import (
	"fmt"
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

	"netagent/pkg/netutil/spec"
)

var (
	ip     = netip.MustParseAddr
	prefix = netip.MustParsePrefix
)

func sample() Namespace {
	rule := func(table spec.Table, chain string, match spec.Match, target spec.Target) spec.FirewallRule {
		return spec.FirewallRule{Table: table, Chain: chain, Match: match, Target: target}
	}
	port := func(first, last uint16) spec.Match {
		return spec.Match{Protocol: unix.IPPROTO_TCP, Ports: spec.Ports{First: first, Last: last}}
	}
	red := spec.Mark{Value: 1, Mask: 0xf}
	return Namespace{
		Tunnelled: func(_, peer netip.Addr) bool { return prefix("172.16.0.0/12").Contains(peer) },
		Plan: &spec.Plan{
			Links: []spec.Link{
				{Name: "qr-1", Addresses: []netip.Prefix{prefix("10.0.0.1/24")}},
				{Name: "qg-1", Addresses: []netip.Prefix{prefix("203.0.113.2/24"), prefix("203.0.113.9/32")}},
			},
			Routes: []spec.Route{
				{Destination: prefix("0.0.0.0/0"), Via: []netip.Addr{ip("203.0.113.1")}, Device: "qg-1", Table: 16},
				{Destination: prefix("198.51.100.0/24"), Via: []netip.Addr{ip("10.0.0.7")}},
			},
			Rules: []spec.Rule{{Priority: 40000, Source: prefix("10.0.0.0/25"), Table: 16}},
			Firewall: spec.Firewall{IPv4: []spec.FirewallRule{
				rule(spec.Mangle, "PREROUTING", spec.Match{In: "qr-+"}, spec.SetMark(red)),
				rule(spec.NAT, "PREROUTING", port(2200, 2209), spec.DNAT{To: ip("10.0.0.5"), Ports: spec.Ports{First: 20, Last: 29}}),
				rule(spec.NAT, "PREROUTING", port(80, 0), spec.Redirect{Port: 9697}),
				rule(spec.Filter, "FORWARD", spec.Match{Mark: red}, spec.Jump{Chain: "a-long-chain-name"}),
				rule(spec.Filter, "a-long-chai", spec.Match{States: spec.StateEstablished}, spec.Return{}),
				rule(spec.Filter, "a-long-chai", port(443, 0), spec.Goto{Chain: "allowed"}),
				rule(spec.Filter, "a-long-chai", port(25, 0), spec.Reject{}),
				rule(spec.Filter, "a-long-chai", spec.Match{}, spec.Drop{}),
				rule(spec.NAT, "POSTROUTING", spec.Match{IPsec: spec.IPsecOut}, spec.Accept{}),
				rule(spec.NAT, "snat", spec.Match{Out: "qg-1"}, spec.SNAT{To: ip("203.0.113.2")}),
			}},
		},
	}
}

func TestWalks(t *testing.T) {
	for _, c := range []struct {
		in, from, to string
		fate         Fate
		left         string
	}{
		{"qr-1", "10.0.0.5", "192.0.2.1:443", Forwarded, "203.0.113.2 192.0.2.1:443 qg-1"},
		{"qr-1", "10.0.0.5", "172.16.0.1:443", Forwarded, "10.0.0.5 172.16.0.1:443 qg-1"},
		{"qr-1", "10.0.0.5", "198.51.100.1:443", Forwarded, "10.0.0.5 198.51.100.1:443 qr-1"},
		{"qr-1", "10.0.0.200", "192.0.2.1:443", NoRoute, "10.0.0.200 192.0.2.1:443 "},
		{"qr-1", "10.0.0.5", "192.0.2.1:25", Rejected, "10.0.0.5 192.0.2.1:25 qg-1"},
		{"qr-1", "10.0.0.5", "192.0.2.1:26", Dropped, "10.0.0.5 192.0.2.1:26 qg-1"},
		{"qr-1", "10.0.0.5", "192.0.2.1:80", Delivered, "10.0.0.5 10.0.0.1:9697 "},
		{"qg-1", "192.0.2.1", "203.0.113.9:2202", Forwarded, "192.0.2.1 10.0.0.5:22 qr-1"},
		{"qg-1", "192.0.2.1", "203.0.113.9:2210", Delivered, "192.0.2.1 203.0.113.9:2210 "},
	} {
		packet := Packet{In: c.in, Source: netip.AddrPortFrom(ip(c.from), 50000), Destination: netip.MustParseAddrPort(c.to), Protocol: unix.IPPROTO_TCP}
		walk := sample().Receive(packet)
		if left := fmt.Sprint(walk.Left.Source.Addr(), " ", walk.Left.Destination, " ", walk.Left.Out); walk.Fate != c.fate || left != c.left {
			t.Errorf("%s to %s: fate %d as %q, want %d as %q", c.from, c.to, walk.Fate, left, c.fate, c.left)
		}
		if walk.Fate != Forwarded {
			continue
		}
		answer := sample().Answer(walk)
		if back := answer.Left; answer.Fate != Forwarded || back.Source != packet.Destination || back.Destination != packet.Source || back.Out != c.in {
			t.Errorf("%s to %s: the answer has fate %d as %+v", c.from, c.to, answer.Fate, back)
		}
	}
}
