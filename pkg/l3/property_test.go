package l3

import (
	"context"
	"flag"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"netagent/internal/nettest"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// generate draws one router from a small world, so that two draws share much and differ in many ways.
func generate(t *rapid.T, distributed bool) *cloud {
	often := func(label string) bool { return rapid.IntRange(0, 3).Draw(t, label) < 3 }
	maybe := func(label string) bool { return rapid.Bool().Draw(t, label) }
	pick := func(label string, count int) int { return rapid.IntRange(0, count-1).Draw(t, label) }
	scope := func() neutron.ID { return []neutron.ID{"", id(700)}[pick("scope", 2)] }
	policy := func() neutron.ID { return []neutron.ID{"", id(1), id(2)}[pick("policy", 3)] }
	dress := func(n, network int, ipv4, ipv6 string) neutron.RouterPort {
		made := port(n, network, [][]string{{ipv4, ipv6}, {ipv4}, {ipv6}}[pick("families", 3)]...)
		made.MTU, made.AddressScopes = 1400+100*pick("mtu", 2), neutron.AddressScopes{IPv4: scope(), IPv6: scope()}
		return made
	}

	c := newCloud()
	router := neutron.Router{ID: id(1), Distributed: distributed, EnableSNAT: maybe("snat"), EnableNDPProxy: maybe("ndp")}
	for n := range 2 {
		if !often("interface") {
			continue
		}
		inner := dress(201+n, innerNetwork+n, fmt.Sprintf("10.0.%d.1/24", n), fmt.Sprintf("2001:db8:%d::1/64", n))
		inner.AdminStateUp = often("up")
		router.Interfaces = append(router.Interfaces, inner)
		central := port(301+n, innerNetwork+n, fmt.Sprintf("10.0.%d.2/24", n), fmt.Sprintf("2001:db8:%d::2/64", n))
		central.AddressScopes = inner.AddressScopes
		router.SNATInterfaces = append(router.SNATInterfaces, central)
		if maybe("machine") {
			c.ports = append(c.ports, port(401+n, innerNetwork+n, fmt.Sprintf("10.0.%d.9/24", n)).Port)
		}
	}
	for range pick("routes", 4) {
		destination := prefix([]string{"0.0.0.0/0", "172.16.0.0/24", "10.0.1.0/24"}[pick("destination", 3)])
		hop := ip([]string{"10.0.0.7", "10.0.0.8", "10.0.1.7", "203.0.113.7"}[pick("hop", 4)])
		router.Routes = append(router.Routes, neutron.Route{Destination: destination, NextHop: hop})
	}
	if maybe("helper") {
		c.helpers = []neutron.ConntrackHelper{{ID: id(601), RouterID: router.ID, Protocol: unix.IPPROTO_UDP, Port: uint16(69 + pick("port", 2)), Helper: "tftp"}}
	}
	if maybe("proxy") {
		c.proxies = []neutron.NDPProxy{{ID: id(602), RouterID: router.ID, Address: ip("2001:db8::9")}}
	}
	if often("gateway") {
		outer := dress(101+pick("gateway port", 2), outerNetwork, fmt.Sprintf("203.0.113.%d/25", 101+pick("gateway address", 2)), "2001:db8:ffff::2/64")
		outer.Subnets[0].GatewayIP = []netip.Addr{outer.Subnets[0].GatewayIP, {}}[pick("no gateway", 2)]
		if outer.Subnets[0].CIDR.Addr().Is4() && maybe("gateway outside the subnet") {
			outer.Subnets[0].GatewayIP = ip("192.0.2.1")
		}
		if maybe("second subnet") {
			outer.ExtraSubnets = []neutron.Subnet{{ID: id(801), CIDR: prefix("203.0.113.128/25")}}
		}
		router.GatewayPort, router.GatewayQoSPolicyID = &outer, policy()
		router.GatewayPortHost = []string{thisHost, "there"}[pick("snat host", 2)]
		for n := range pick("floating IPs", 4) {
			each := floating(10+n, fmt.Sprintf("10.0.%d.%d", pick("subnet", 2), 20+n))
			each.FixedScope, each.QoSPolicyID, each.SNATBound = scope(), policy(), distributed && maybe("central")
			router.FloatingIPs = append(router.FloatingIPs, each)
		}
		if maybe("forwarding") {
			forwarded := neutron.FloatingIP{ID: id(550), Address: ip("203.0.113.50"), QoSPolicyID: policy()}
			router.PortForwardingIPs = []neutron.FloatingIP{forwarded}
			width := uint16(pick("width", 3))
			c.forwardings = []neutron.PortForwarding{{
				ID: id(603), FloatingIPID: forwarded.ID, Protocol: unix.IPPROTO_TCP, InternalAddress: ip("10.0.0.9"),
				ExternalPorts: neutron.PortRange{First: 80, Last: 80 + width}, InternalPorts: neutron.PortRange{First: 90, Last: 90 + width},
			}}
		}
	}
	c.routers[router.ID] = router
	return c
}

// incidental matches what may differ between equal states: indexes, counters, allocated numbers and timing.
var incidental = regexp.MustCompile(`(?m)^\d+: +|@\S+|link-netns\S* \S+|\[\d+:\d+\]|^#.*|^\*.*|^COMMIT|^:[A-Z]+ ACCEPT|^3\d{4}:|` +
	`refcnt \d+|direct_packets_stat \d+|ifb-\S+|index \d+|ref \d+|state \S+|,LOWER_UP|NO-CARRIER,|linkdown|tentative|secondary`)

// kernelState is what the system's own tools say of every namespace.
func kernelState(t *testing.T) map[spec.Namespace][]string {
	namespaces, err := namespace.List()
	if err != nil {
		t.Fatal(err)
	}
	state := map[spec.Namespace][]string{}
	for _, ns := range namespaces {
		text := nettest.Place(ns).Sh(t, `ip -o link | grep -v ifb-; ip -o address | grep -v ifb-
			ip route show table all | grep -v -e ifb- -e 'table local' || true; ip rule; ip -6 rule
			ip neighbour show nud permanent; ip -6 neighbour show proxy
			tc qdisc | grep -v noqueue | cut -d' ' -f1,2,4,5; for d in $(ls /sys/class/net); do tc class show dev $d | grep -o 'rate [^ ]*' || true; done
			cd /proc/sys/net; grep -r . ipv4/conf/*/send_redirects ipv4/conf/*/proxy_arp ipv6/conf/*/accept_ra ipv6/conf/*/proxy_ndp | grep -v ifb-`)
		var lines []string
		for line := range strings.Lines(incidental.ReplaceAllString(text, "")) {
			lines = append(lines, strings.Join(strings.Fields(line), " "))
		}
		slices.Sort(lines)
		// Rules keep their order. The frame that leads to our chains may stay when they are empty.
		rules := nettest.Place(ns).Sh(t, `for save in iptables-save ip6tables-save; do
			$save | grep -e '^-A %[1]s' | grep -v -e '-j neutron-postrouting-bottom' | sort -s -k2,2; done`, plan.ChainPrefix)
		state[ns] = append(lines, strings.Split(rules, "\n")...)
	}
	return state
}

// settle takes one router through fetch and apply, and lets the shared namespace follow.
func settle(t *rapid.T, agent *Agent, next *cloud) (changes []spec.Change) {
	ctx := context.Background()
	server := agent.node.Server.(*cloud)
	server.routers, server.ports = next.routers, next.ports
	server.forwardings, server.helpers, server.proxies = next.forwardings, next.helpers, next.proxies
	r, err := fetchNow(ctx, agent, id(1))
	if err != nil {
		t.Fatal(err)
	}
	done := r.apply(ctx, r.fetched.Load())
	for _, network := range agent.node.dvr.Networks() {
		done.add(agent.node.dvr.Apply(ctx, network, false))
	}
	if done.err != nil {
		t.Fatal(done.err)
	}
	return done.changes
}

func TestWhereARouterEndsDoesNotDependOnWhereItWas(t *testing.T) {
	options := newOptions(t, newCloud())
	for name, value := range map[string]string{"rapid.checks": "20", "rapid.seed": "1"} {
		if setting := flag.Lookup(name); setting.Value.String() == setting.DefValue {
			_ = flag.Set(name, value)
		}
	}
	wipe := func(stopMonitor func()) {
		stopMonitor()
		options.release(t)
		if _, err := Cleanup(context.Background(), options.Options, false); err != nil {
			t.Fatal(err)
		}
	}
	rapid.Check(t, func(draw *rapid.T) {
		distributed := rapid.Bool().Draw(draw, "distributed")
		a, b := generate(draw, distributed), generate(draw, distributed)

		agent, stopMonitor := newAgent(t, options)
		defer func() { wipe(stopMonitor) }()
		settle(draw, agent, b)
		alone := kernelState(t)
		wipe(stopMonitor)

		agent, stopMonitor = newAgent(t, options)
		settle(draw, agent, a)
		if rapid.Bool().Draw(draw, "restart") {
			stopMonitor()
			agent, stopMonitor = newAgent(t, options)
			agent.node.dvr.Adopt([]neutron.ID{id(outerNetwork)})
		}
		settle(draw, agent, b)
		if difference := cmp.Diff(alone, kernelState(t)); difference != "" {
			draw.Fatalf("B alone (-) and B after A (+) differ:\n%s", difference)
		}
		if again := settle(draw, agent, b); len(again) > 0 {
			draw.Fatalf("a second apply wrote %v", again)
		}
	})
}
