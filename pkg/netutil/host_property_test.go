package netutil_test

import (
	"flag"
	"fmt"
	"net/netip"
	"testing"

	"github.com/google/go-cmp/cmp"
	"pgregory.net/rapid"

	. "netagent/pkg/netutil"
	"netagent/pkg/netutil/spec"
)

// drawPlan picks from small sets, so that two plans often want the same thing in different places.
func drawPlan(t *rapid.T, ports []spec.Link) (plan spec.Plan) {
	pick := func(n int) int { return rapid.IntRange(0, n-1).Draw(t, "pick") }
	for _, link := range ports {
		link.MTU, link.MAC[3] = 1400+50*pick(2), byte(pick(2))
		if pick(6) != 5 {
			plan.Links = append(plan.Links, link)
		}
	}
	if len(plan.Links) == 0 {
		return plan
	}
	gateways := map[bool][]netip.Addr{}
	for subnet := range 6 {
		link, ipv6 := &plan.Links[pick(len(plan.Links))], subnet%2 == 1
		host := func(n int) netip.Addr {
			if ipv6 {
				return ip(fmt.Sprintf("2001:db8:%d::%d", subnet, n))
			}
			return ip(fmt.Sprintf("10.0.%d.%d", subnet, n))
		}
		hosts, hostBits := pick(3), 7+pick(2)
		for n := range hosts {
			link.Addresses = append(link.Addresses, netip.PrefixFrom(host(1+2*n+pick(2)), host(0).BitLen()-hostBits))
		}
		if hosts == 0 {
			plan.Routes = append(plan.Routes, spec.Route{Destination: netip.PrefixFrom(host(0), host(0).BitLen()-hostBits), Device: link.Name})
		}
		gateways[ipv6] = append(gateways[ipv6], host(20), host(21))
		if pick(2) == 1 {
			plan.Neighbours = append(plan.Neighbours, spec.Neighbour{Device: link.Name, Address: host(30), MAC: [6]byte{2, 5: byte(pick(2))}, Proxy: pick(2) == 1})
		}
	}
	tables := []uint32{0, 16, 2852012033}
	for range pick(8) {
		destination := cidrs("0.0.0.0/0", "172.16.0.0/16", "::/0", "2001:db8:ff::/48")[pick(4)]
		if hops := gateways[destination.Addr().Is6()]; len(hops) > 0 {
			plan.Routes = append(plan.Routes, spec.Route{Destination: destination, Via: []netip.Addr{hops[pick(len(hops))]}, Table: tables[pick(3)]})
		}
	}
	for range pick(4) {
		rule := spec.Rule{Priority: []uint32{32768, 2852012033}[pick(2)], Table: tables[1+pick(2)], IPv6: pick(2) == 1}
		if kind := pick(4); kind < 3 {
			rule.Source = cidrs("10.0.0.1/24", "10.0.0.5/32", "2001:db8::1/64")[kind]
		} else {
			rule.InputDevice = plan.Links[0].Name
		}
		plan.Rules = append(plan.Rules, rule)
	}
	return plan
}

// A plan's outcome must not depend on what was there before. -rapid.checks and -rapid.seed search further.
func TestAnyPlanAfterAnotherEqualsThatPlanAlone(t *testing.T) {
	for name, value := range map[string]string{"rapid.checks": "25", "rapid.seed": "1"} {
		if setting := flag.Lookup(name); setting.Value.String() == setting.DefValue {
			_ = setting.Value.Set(value)
			defer func() { _ = setting.Value.Set(setting.DefValue) }()
		}
	}
	h := startHost(t, Options{Driver: LinuxBridge})
	ns, ports := h.namespace(), []spec.Link{newPort("qr-", "a"), newPort("qr-", "b"), newPort("qg-", "c")}
	rapid.Check(t, func(rt *rapid.T) {
		a, b := drawPlan(rt, ports), drawPlan(rt, ports)
		a.Namespace, b.Namespace = ns, ns
		outcome := func(plans ...spec.Plan) string {
			defer func() { _, _ = h.Remove(t.Context(), ns) }()
			for _, plan := range plans {
				if changes, err := h.Apply(t.Context(), plan); err != nil {
					rt.Fatalf("%v after %v", err, changes)
				}
				if again, err := h.Apply(t.Context(), plan); err != nil || len(again) > 0 {
					rt.Fatalf("a second Apply made %v, %v", again, err)
				}
				if left, err := h.Diff(t.Context(), plan); err != nil || len(left) > 0 {
					rt.Fatalf("Diff still finds %v, %v", left, err)
				}
			}
			return describe(t, ns)
		}
		if diff := cmp.Diff(outcome(b), outcome(a, b)); diff != "" {
			rt.Fatalf("-alone +after another:\n%s", diff)
		}
	})
}
