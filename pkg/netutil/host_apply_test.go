package netutil_test

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"

	"netagent/internal/addr"
	"netagent/internal/nettest"
	. "netagent/pkg/netutil"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

func TestApplyBuildsARouter(t *testing.T) {
	h := startHost(t, Options{Driver: LinuxBridge})
	inner, outer := newPort("qr-", "a", "10.0.0.1/24", "2001:db8::1/64"), newPort("qg-", "b", "203.0.113.5/24", "203.0.113.9/32")
	outer.Sysctls = []spec.Sysctl{{Path: "ipv6/conf/" + outer.Name + "/accept_ra", Value: 2}, {Path: "ipv4/neigh/" + outer.Name + "/proxy_delay", Value: 1}}
	beyondInt32 := via("0.0.0.0/0", "203.0.113.1")
	beyondInt32.Table = 2852012033
	plan := spec.Plan{
		Namespace: h.namespace(), Links: []spec.Link{inner, outer},
		Sysctls: []spec.Sysctl{{Path: "ipv4/ip_forward", Value: 1}, {Path: "netfilter/not_loaded_yet", Value: 1}},
		Routes: []spec.Route{
			via("0.0.0.0/0", "198.51.100.1"), {Destination: cidr("198.51.100.1/32"), Device: outer.Name},
			via("10.9.0.0/16", "10.0.0.8", "10.0.0.7"), via("2001:db8:9::/48", "2001:db8::8", "2001:db8::7"), beyondInt32,
		},
		Rules: []spec.Rule{
			{Priority: 2852012033, InputDevice: inner.Name, Table: 2852012033},
			{Priority: 167772161, Source: cidr("10.0.0.1/24"), Table: 167772161},
		},
		Neighbours: []spec.Neighbour{
			{Device: inner.Name, Address: ip("10.0.0.7"), MAC: [6]byte{2, 0, 0, 0, 0, 7}},
			{Device: outer.Name, Address: ip("2001:db8::7"), Proxy: true},
		},
	}
	foreseen, err := h.Diff(t.Context(), plan)
	if _, statErr := os.Stat("/run/netns/" + string(plan.Namespace)); err != nil || statErr == nil {
		t.Fatalf("Diff gave %v, or made the namespace", err)
	}
	made := h.apply(plan)
	for _, change := range foreseen {
		if !slices.Contains(made, change) {
			t.Errorf("Diff foresaw %q, and Apply made %v", change, made)
		}
	}
	wantText(t, fmt.Sprint(foreseen), "add namespace", "add port "+inner.Name, "add address 10.0.0.1/24", "add route 10.9.0.0/16", "add rule")
	wantText(t, describe(t, plan.Namespace),
		"lo UP", inner.Name+" UP mtu 1450 link/ether "+macText(inner), "!tentative",
		"10.0.0.1/24 brd 10.0.0.255", "203.0.113.9/32 brd 203.0.113.9", addr.LinkLocal(inner.MAC).String()+"/64 scope link nodad",
		"default via 198.51.100.1 dev "+outer.Name+" proto static", "nexthop via 10.0.0.7", "nexthop via 10.0.0.8",
		"nexthop via 2001:db8::7", "nexthop via 2001:db8::8", "via 203.0.113.1 dev "+outer.Name+" table 2852012033",
		"iif "+inner.Name+" lookup 2852012033", "from 10.0.0.1/24 lookup 167772161",
		"lladdr 02:00:00:00:00:07 PERMANENT", "2001:db8::7 dev "+outer.Name+" proxy")
	if got := in(plan.Namespace).Sh(t, "cd /proc/sys/net; cat ipv4/ip_forward %s", outer.Sysctls[0].Path); got != "1\n2" {
		t.Errorf("sysctls are %q", got)
	}
	wantText(t, box.Sh(t, "ip address show %s", outerEnd(inner)), ",UP", "mtu 1450", "!inet6")

	observed, err := Observe(plan.Namespace)
	beyondInt32.Device = outer.Name
	if err != nil || len(observed.Links) != 2 || !slices.Contains(observed.Rules, plan.Rules[0]) || len(observed.Rules) != 2 ||
		!slices.Equal(observed.Neighbours, plan.Neighbours) ||
		!slices.ContainsFunc(observed.Routes, func(r spec.Route) bool { return reflect.DeepEqual(r, beyondInt32) }) ||
		!slices.ContainsFunc(observed.Links, func(l spec.ObservedLink) bool {
			return l.MAC == inner.MAC && l.Up && slices.Contains(l.Addresses, inner.Addresses[1])
		}) {
		t.Errorf("observed %+v, %v", observed, err)
	}

	for _, want := range []int{3, 0} {
		if changes, err := h.Remove(t.Context(), plan.Namespace); err != nil || len(changes) != want {
			t.Errorf("Remove made %v, %v; want %d changes", changes, err, want)
		}
	}
	wantText(t, box.Sh(t, "ip link; ip netns"), "!"+outerEnd(inner), "!"+string(plan.Namespace))
	if _, err := Observe(plan.Namespace); !errors.Is(err, fs.ErrNotExist) || h.Remembers() != 0 {
		t.Errorf("after Remove: %v, and %d entries remembered", err, h.Remembers())
	}
}

func TestOneBadItemStopsNothingElse(t *testing.T) {
	h := startHost(t, Options{Driver: LinuxBridge})
	link := newPort("qg-", "a", "ff02::5/64", "10.0.0.1/24")
	plan := spec.Plan{Namespace: h.namespace(), Links: []spec.Link{link}, Routes: []spec.Route{
		via("10.7.0.0/16", "192.0.2.1"), via("10.0.0.0/24", "10.0.0.9"), via("10.8.0.0/16", "192.0.2.1", "10.0.0.9"),
	}}
	_, err := h.Apply(t.Context(), plan)
	var failed []string
	for _, err := range err.(interface{ Unwrap() []error }).Unwrap() {
		if item, ok := errors.AsType[*spec.ItemError](err); ok {
			failed = append(failed, string(item.Kind)+" "+item.Address.String())
		}
	}
	slices.Sort(failed)
	if fmt.Sprint(failed) != "[address ff02::5 route 10.0.0.0 route 10.7.0.0 route 10.8.0.0]" {
		t.Errorf("items %v in %v", failed, err)
	}
	wantText(t, describe(t, plan.Namespace), "10.0.0.0/24 dev "+link.Name+" proto kernel", "10.8.0.0/16 via 10.0.0.9")
}

func TestNonsenseIsRefusedBeforeAnyWrite(t *testing.T) {
	h := startHost(t, Options{Driver: LinuxBridge})
	ns, port := h.namespace(), newPort("qr-", "a")
	for want, plan := range map[string]spec.Plan{
		"not a namespace's name": {Namespace: "../x"},
		"not a device's name":    {Namespace: ns, Links: []spec.Link{{Name: "qr-a/../b"}}},
		"listed twice":           {Namespace: ns, Links: []spec.Link{port, port}},
		"needs an id":            {Namespace: ns, Links: []spec.Link{{Name: "eth0", MAC: port.MAC, Port: port.Port}}},
		"not a path below":       {Namespace: ns, Sysctls: []spec.Sysctl{{Path: "../no/such", Value: 1}}},
	} {
		if changes, err := h.Apply(t.Context(), plan); len(changes) > 0 || err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("want %q, got %v, %v", want, changes, err)
		}
	}
}

func TestAFailedFirewallLetsNothingForward(t *testing.T) {
	h := startHost(t, Options{Driver: LinuxBridge})
	link := newPort("qr-", "a", "10.0.0.1/24")
	plan := spec.Plan{Namespace: h.namespace(), Links: []spec.Link{link}, Firewall: spec.Firewall{Prefix: "neutron-l3-agent", IPv4: []spec.FirewallRule{
		{Table: spec.Filter, Chain: "FORWARD", Match: spec.Match{In: "no such name"}, Target: spec.Drop{}},
	}}}
	if _, err := h.Apply(t.Context(), plan); err == nil {
		t.Fatal("the rule was accepted")
	}
	wantText(t, describe(t, plan.Namespace), "!10.0.0.1")
}

func TestWhatIsNotOursStays(t *testing.T) {
	h := startHost(t, Options{Driver: LinuxBridge})
	link := newPort("qr-", "a", "10.0.0.1/24")
	link.KeptAddresses = cidrs("10.0.0.2/24")
	plan := spec.Plan{Namespace: h.namespace(), Links: []spec.Link{link}}
	h.apply(plan)
	in(plan.Namespace).Sh(t, `ip link add vpn0 up type veth peer name vpn1; ip address add 192.0.2.1/24 dev vpn0
		ip route add 172.16.0.0/12 via 192.0.2.2; ip address add 10.0.0.2/24 dev %[1]s
		ip address add 2001:db8::5/64 dev %[1]s valid_lft 600 preferred_lft 600
		ip route add default via fe80::1 dev %[1]s proto ra; ip neigh add 10.0.0.9 lladdr 2:0:0:0:0:9 dev %[1]s nud stale`, link.Name)
	if changes := h.apply(plan); len(changes) > 0 {
		t.Errorf("made %v", changes)
	}
	in(plan.Namespace).Sh(t, "ip route add 10.5.0.0/16 via 10.0.0.9; ip route add 10.6.0.0/16 via 10.0.0.9 table 16")
	plan.ForeignRoutes = true
	h.apply(plan)
	wantText(t, describe(t, plan.Namespace), "10.5.0.0/16", "!10.6.0.0/16")
}

func TestALeftoverNamespaceFileIsReplacedOrRemoved(t *testing.T) {
	h := startHost(t, Options{Driver: LinuxBridge})
	first, second := h.namespace(), h.namespace()
	box.Sh(t, "mkdir -p /run/netns; touch /run/netns/%s /run/netns/%s", first, second)
	h.apply(spec.Plan{Namespace: first})
	wantText(t, describe(t, first), "lo UP")
	if _, err := h.Remove(t.Context(), second); err != nil {
		t.Fatal(err)
	}
	wantText(t, box.Sh(t, "ls /run/netns; findmnt -no PROPAGATION /run/netns"), "!"+string(second), "shared")
}

func TestARouteChangesWithoutAGap(t *testing.T) {
	h := startHost(t, Options{Driver: LinuxBridge})
	plan := spec.Plan{Namespace: h.namespace(), Links: []spec.Link{newPort("qg-", "a", "10.0.0.1/24", "2001:db8::1/64")}}
	for i, hops := range [][]string{{"2"}, {"3"}, {"3", "4"}, {"4", "5"}, {"5"}} {
		plan.Routes = nil
		for _, hop := range hops {
			plan.Routes = append(plan.Routes, via("0.0.0.0/0", "10.0.0."+hop), via("::/0", "2001:db8::"+hop))
		}
		if changes := h.apply(plan); i > 0 && (len(changes) != 2 || changes[0].Action != "change" || changes[1].Action != "change") {
			t.Errorf("to %v by %v", hops, changes)
		}
		if got := in(plan.Namespace).Sh(t, "ip route; ip -6 route"); strings.Count(got, "via") != 2*len(hops) {
			t.Errorf("want hops %v in:\n%s", hops, got)
		}
	}
}

func TestRouterLinks(t *testing.T) {
	h := startHost(t, Options{Driver: LinuxBridge})
	far := spec.Plan{Namespace: h.namespace(), Links: []spec.Link{{Name: "fpr-1", MTU: 1400, Addresses: cidrs("169.254.64.1/31")}}}
	near := spec.Plan{Namespace: h.namespace(), Links: []spec.Link{
		{Name: "rfp-1", MTU: 1400, Addresses: cidrs("169.254.64.0/31"), Peer: &spec.Peer{Namespace: far.Namespace, Name: "fpr-1"}},
	}}
	if _, err := h.Apply(t.Context(), far); err == nil {
		t.Error("a far end without its veth is no error")
	}
	join := func() {
		t.Helper()
		h.apply(near)
		h.apply(far)
		mustPing(t, near.Namespace, "169.254.64.1")
	}
	join()
	// Either namespace loses its name, and lives on with its end of the veth.
	for _, plan := range []spec.Plan{far, near} {
		held, err := os.Open("/run/netns/" + string(plan.Namespace))
		if err != nil {
			t.Fatal(err)
		}
		defer held.Close()
		box.Sh(t, "ip netns delete %s", plan.Namespace)
		h.apply(spec.Plan{Namespace: plan.Namespace})
		join()
	}
	h.apply(spec.Plan{Namespace: far.Namespace})
	wantText(t, in(near.Namespace).Sh(t, "ip link"), "!rfp-1")
}

func TestOwnBridges(t *testing.T) {
	h := startHost(t, Options{Driver: OwnBridges})
	box.Sh(t, "ip link add brqoperators type bridge")
	t.Cleanup(func() { box.Sh(t, "ip link delete brqoperators") })
	const network = "0123456789abcdef"
	a := spec.Plan{Namespace: h.namespace(), Links: []spec.Link{newPort("qr-", network, "10.0.0.1/24"), newPort("qg-", "operators")}}
	b := spec.Plan{Namespace: h.namespace(), Links: []spec.Link{newPort("ns-", network, "10.0.0.2/24")}}
	h.wantState(a.Namespace, a.Links[0].Name, PortMissing)
	h.apply(a)
	h.apply(b)
	h.wantState(a.Namespace, a.Links[0].Name, PortWired)
	mustPing(t, a.Namespace, "10.0.0.2")
	_, await := h.watch(b.Namespace)
	box.Sh(t, "ip link delete brq0123456789a")
	await("a deleted bridge")
	h.wantState(a.Namespace, a.Links[0].Name, PortUnwired)
	h.apply(a)
	h.apply(b)
	mustPing(t, a.Namespace, "10.0.0.2")

	h.apply(spec.Plan{Namespace: a.Namespace})
	wantText(t, box.Sh(t, "ip link"), "brq0123456789a", "brqoperators")
	held, err := os.Open("/run/netns/" + string(b.Namespace))
	if err != nil {
		t.Fatal(err)
	}
	defer held.Close()
	box.Sh(t, "ip netns delete %s", b.Namespace)
	if _, err := h.Remove(t.Context(), b.Namespace); err != nil {
		t.Fatal(err)
	}
	wantText(t, box.Sh(t, "ip link"), "!brq0123456789a", "!"+outerEnd(b.Links[0]))
}

func TestNewAddressesAreAnnouncedAndFlowsEndWithOldOnes(t *testing.T) {
	h := startHost(t, Options{Driver: OwnBridges})
	gateway, neighbour := newPort("qg-", "announced", "10.0.0.1/24"), newPort("ns-", "announced", "10.0.0.2/24")
	gateway.Announce, gateway.Proxied = true, []netip.Addr{ip("10.0.0.8")}
	router := spec.Plan{Namespace: h.namespace(), Links: []spec.Link{gateway, newPort("qr-", "inner", "10.1.0.1/24")}}
	router.Firewall = spec.Firewall{Prefix: "neutron-l3-agent", IPv4: []spec.FirewallRule{
		{Table: spec.Filter, Chain: "INPUT", Match: spec.Match{DNATed: true}, Target: spec.Accept{}}, // turns tracking on
	}}
	outside := spec.Plan{Namespace: h.namespace(), Links: []spec.Link{neighbour}}
	h.apply(router)
	h.apply(outside)
	mustPing(t, outside.Namespace, "10.0.0.1")
	in(outside.Namespace).Sh(t, "for host in 8 9; do ip neigh add 10.0.0.$host lladdr 2:0:0:0:0:1 dev %s nud stale; done", neighbour.Name)

	grown := router
	grown.Links = slices.Clone(router.Links)
	grown.Links[0].Addresses = cidrs("10.0.0.1/24", "10.0.0.9/32")
	grown.Routes = []spec.Route{via("10.0.0.8/32", "10.1.0.2")}
	h.apply(grown)
	nettest.Eventually(t, "the neighbour has learned both", func() bool {
		return !strings.Contains(in(outside.Namespace).Sh(t, "ip neigh"), "02:00:00:00:00:01")
	})
	mustPing(t, outside.Namespace, "10.0.0.9")
	flows := func() string {
		var all []*netlink.ConntrackFlow
		if err := namespace.Do(router.Namespace, func() (err error) {
			all, err = netlink.ConntrackTableList(netlink.ConntrackTable, netlink.FAMILY_V4)
			return err
		}); err != nil {
			t.Fatal(err)
		}
		return fmt.Sprint(all)
	}
	for _, to := range []string{"10.0.0.1:9", "10.0.0.9:9"} {
		conn, err := namespace.Dial(t.Context(), outside.Namespace, "udp", netip.MustParseAddrPort(to))
		if err != nil {
			t.Fatal(err)
		}
		_, _ = conn.Write(nil)
		_ = conn.Close()
	}
	nettest.Eventually(t, "both flows are tracked", func() bool { return strings.Count(flows(), "udp") == 2 })
	h.apply(router)
	wantText(t, flows(), "!dst=10.0.0.9", "dst=10.0.0.1")
}

func TestABackupsLinksAreSilent(t *testing.T) {
	ovs := startSwitch(t, "")
	for name, options := range map[string]Options{"veth": {Driver: LinuxBridge}, "internal": ovs.options()} {
		t.Run(name, func(t *testing.T) {
			h := startHost(t, options)
			inner, outer, talker := newPort("qr-", "a"), newPort("qg-", "a"), newPort("ha-", "a")
			inner.KeptAddresses = []netip.Prefix{cidr("10.0.0.1/24"), netip.PrefixFrom(addr.LinkLocal(inner.MAC), 64)}
			talker.Sysctls = []spec.Sysctl{{Path: "ipv6/conf/" + talker.Name + "/addr_gen_mode", Value: 0}}
			plan := spec.Plan{
				Namespace: h.namespace(), Links: []spec.Link{inner, outer, talker}, ForeignRoutes: true,
				Sysctls: []spec.Sysctl{{Path: "ipv4/ip_forward", Value: 1}, {Path: "ipv6/conf/all/forwarding", Value: 0}, {Path: "ipv6/conf/all/addr_gen_mode", Value: 1}},
			}
			h.apply(plan)
			sent := func(link spec.Link) string {
				return in(plan.Namespace).Sh(t,
					"awk '/Icmp6OutMsgs/ {print $2}' /proc/net/dev_snmp6/%[1]s", link.Name)
			}
			// The ordinary link, raised last, is the clock.
			nettest.Eventually(t, "an ordinary link has spoken", func() bool { n := sent(talker); return n != "0" && n != "1" })
			observed, err := Observe(plan.Namespace)
			for _, link := range observed.Links {
				if link.Name != talker.Name && (link.TxPackets > 0 || len(link.Addresses) > 0 || sent(spec.Link{Name: link.Name}) != "0") || !link.Up {
					t.Errorf("%+v", link)
				}
			}
			if err != nil || len(observed.Links) != 3 {
				t.Fatal(observed, err)
			}
			in(plan.Namespace).Sh(t, "ip address add %s dev %s; ip address add %s dev %[2]s", inner.KeptAddresses[0], inner.Name, inner.KeptAddresses[1])
			if changes := h.apply(plan); len(changes) > 0 {
				t.Errorf("on becoming primary: %v", changes)
			}
		})
	}
}

func routerPlan(ns spec.Namespace, floatingIPs int) spec.Plan {
	gateway := newPort("qg-", "a", "100.64.0.2/10")
	for address := ip("100.64.1.0"); len(gateway.Addresses) <= floatingIPs; address = address.Next() {
		gateway.Addresses = append(gateway.Addresses, netip.PrefixFrom(address, 32))
	}
	return spec.Plan{
		Namespace: ns, Links: []spec.Link{newPort("qr-", "b", "10.0.0.1/24"), gateway}, Routes: []spec.Route{via("0.0.0.0/0", "100.64.0.1")},
		Sysctls: []spec.Sysctl{{Path: "ipv4/ip_forward", Value: 1}, {Path: "ipv4/conf/all/arp_ignore", Value: 1}, {Path: "ipv6/conf/all/forwarding", Value: 1}},
	}
}

func BenchmarkApply(b *testing.B) {
	for _, size := range []int{1, 100, 1000} {
		b.Run(fmt.Sprint("unchanged/", size), func(b *testing.B) {
			h := startHost(b, Options{Driver: LinuxBridge})
			plan := routerPlan(h.namespace(), size)
			h.apply(plan)
			b.ReportAllocs()
			for b.Loop() {
				if _, err := h.Apply(b.Context(), plan); err != nil {
					b.Fatal(err)
				}
			}
		})
		b.Run(fmt.Sprint("new/", size), func(b *testing.B) {
			h := startHost(b, Options{Driver: LinuxBridge})
			b.ReportAllocs()
			for b.Loop() {
				if _, err := h.Apply(b.Context(), routerPlan(h.namespace(), size)); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
