package fwaas

import (
	"context"
	"flag"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net/netip"
	"runtime"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"netagent/internal/nettest"
	"netagent/pkg/l3/ext"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

var seed = flag.Uint64("seed", 1, "for the random rules and packets")

// kernelRouter is a real namespace, with a wire on each port.
type kernelRouter struct {
	*neutron.Router
	host *netutil.Host
}

func newKernelRouter(t testing.TB) kernelRouter {
	nettest.NeedRoot(t)
	r := kernelRouter{newRouter(), netutil.NewHost(netutil.Options{Driver: netutil.OwnBridges, Logger: slog.New(slog.DiscardHandler)})}
	t.Cleanup(func() {
		_, err := r.host.Remove(context.Background(), plan.RouterNamespace(r.ID))
		check(t, err)
	})
	return r
}

// machines are those on the outside, in the east and in the west, each with IPv4 addresses first.
var machines = [3][2][]string{
	{{"203.0.113.1", "198.51.100.7"}, {"2001:db8:ffff::1", "2001:db8:aaaa::7"}},
	{{"10.0.1.5", "10.0.1.6"}, {"2001:db8:1::5", "2001:db8:1::6"}},
	{{"10.0.2.5", "10.9.0.7"}, {"2001:db8:2::5"}},
}

// enforce does what the extension does for a change.
func (r kernelRouter) enforce(t testing.TB, groups ...*neutron.FirewallGroup) {
	t.Helper()
	planned := planWith(r.Router, plan.Resolved{}, groups...)
	for side, device := range []string{planned.GatewayDevice, id(eastPort).Device("qr-"), id(westPort).Device("qr-")} {
		for _, address := range slices.Concat(machines[side][:]...) {
			planned.RouterNS.Neighbours = append(planned.RouterNS.Neighbours, spec.Neighbour{Device: device, Address: ip(address), MAC: [6]byte{2, 5: 1}})
		}
	}
	_, err := r.host.Apply(t.Context(), *planned.RouterNS)
	check(t, err)
	_, err = endForbiddenFlows(ext.Router{Router: r.Router, Plan: planned})
	check(t, err)
}

// sentinelPort is let past the groups. Once such a datagram has arrived, a packet that was sent before it never will.
const sentinelPort = 9

type flow struct {
	near, far int
	// first is as the filter sees it. sent and answer are as they are on the wires.
	first, sent, answer packet
}

type simulation struct {
	*testing.T
	*rand.Rand
	wires [3]*wire
	// groups are by side. The outside has none.
	groups [3]*neutron.FirewallGroup
	used   map[packet]bool
	counts map[string]int
}

func pick[T any](s *simulation, among ...T) T { return among[s.IntN(len(among))] }

var edgePorts = []uint16{1, 21, 22, 23, 80, 1023, 1024, 40000, 65535}

func (s *simulation) drawRules() (rules []neutron.FirewallRule) {
	for range s.IntN(12) {
		family := s.IntN(2)
		rule := neutron.FirewallRule{Action: pick[neutron.FirewallAction](s, "allow", "allow", "allow", "deny", "reject"), IPv6: family == 1}
		rule.Protocol = pick(s, 0, 0, unix.IPPROTO_TCP, unix.IPPROTO_UDP, [...]uint8{unix.IPPROTO_ICMP, unix.IPPROTO_ICMPV6}[family])
		for _, network := range []*netip.Prefix{&rule.Source, &rule.Destination} {
			if address := ip(pick(s, machines[s.IntN(3)][family]...)); s.IntN(3) == 0 {
				*network, _ = address.Prefix(pick(s, address.BitLen(), s.IntN(address.BitLen())))
			}
		}
		for _, ports := range []*neutron.PortRange{&rule.SourcePorts, &rule.DestinationPorts} {
			if a, b := pick(s, edgePorts...), pick(s, edgePorts...); rule.Protocol != 0 && !isICMP(rule.Protocol) && s.IntN(2) == 0 {
				*ports = neutron.PortRange{First: min(a, b), Last: max(a, b)}
			}
		}
		rules = append(rules, rule)
	}
	return rules
}

func (s *simulation) drawGroups() (all []*neutron.FirewallGroup) {
	for side := 1; side <= 2; side++ {
		drawn := group(eastGroup+side-1, eastPort+side-1, s.drawRules()...)
		drawn.Egress, drawn.AdminStateUp = s.drawRules(), s.IntN(15) > 0
		switch choice := s.IntN(8); {
		case choice == 0:
			s.groups[side] = nil
		case choice == 1 && side == 2 && s.groups[1] != nil:
			s.groups[2] = s.groups[1]
			s.groups[2].Ports = append(s.groups[2].Ports, id(westPort))
		default:
			s.groups[side] = drawn
			all = append(all, drawn)
		}
	}
	return all
}

// drawFlow never uses a tuple twice, in either direction.
func (s *simulation) drawFlow() flow {
	for {
		near, family := s.IntN(3), s.IntN(2)
		f := flow{near: near, far: (near + 1 + s.IntN(2)) % 3}
		protocol := pick(s, unix.IPPROTO_TCP, unix.IPPROTO_UDP, [...]uint8{unix.IPPROTO_ICMP, unix.IPPROTO_ICMPV6}[family])
		fromPort, toPort := pick(s, edgePorts...), pick(s, edgePorts...)
		if isICMP(protocol) {
			fromPort = uint16(100 + s.IntN(60000))
			toPort = fromPort
		}
		from := netip.AddrPortFrom(ip(pick(s, machines[f.near][family]...)), fromPort)
		to := netip.AddrPortFrom(ip(pick(s, machines[f.far][family]...)), toPort)
		f.first = packet{protocol: protocol, from: from, to: to}
		if s.used[f.first] {
			continue
		}
		s.used[f.first], s.used[packet{protocol: protocol, from: to, to: from}] = true, true
		f.sent = f.first
		f.sent.kind = map[uint8]uint8{unix.IPPROTO_TCP: syn, unix.IPPROTO_ICMP: 8, unix.IPPROTO_ICMPV6: 128}[protocol]
		if f.near == 0 && to.Addr() == ip("10.0.1.5") {
			f.sent.to = netip.AddrPortFrom(ip("203.0.113.50"), toPort)
		}
		return f
	}
}

// verdict is the API's meaning of the groups, written without the code under test.
func (s *simulation) verdict(f flow) neutron.FirewallAction {
	ask := func(group *neutron.FirewallGroup, rules func() []neutron.FirewallRule) neutron.FirewallAction {
		if group == nil {
			return "allow"
		}
		for _, rule := range rules() {
			misses := func(network netip.Prefix, ports neutron.PortRange, end netip.AddrPort) bool {
				return network.IsValid() && !network.Contains(end.Addr()) || ports.First > 0 && (end.Port() < ports.First || end.Port() > ports.Last)
			}
			switch {
			case !group.AdminStateUp, rule.IPv6 == f.first.from.Addr().Is4(), rule.Protocol != 0 && rule.Protocol != f.first.protocol:
			case misses(rule.Source, rule.SourcePorts, f.first.from), misses(rule.Destination, rule.DestinationPorts, f.first.to):
			default:
				return rule.Action
			}
		}
		return "deny"
	}
	if leaving := ask(s.groups[f.near], func() []neutron.FirewallRule { return s.groups[f.near].Egress }); leaving != "allow" {
		return leaving
	}
	return ask(s.groups[f.far], func() []neutron.FirewallRule { return s.groups[f.far].Ingress })
}

// try sends a packet from one side to another, and returns its fate and how it arrived.
func (s *simulation) try(near, far int, p packet) (fate neutron.FirewallAction, arrived packet) {
	s.Helper()
	s.wires[near].send(s.T, p)
	s.wires[near].send(s.T, packet{
		protocol: unix.IPPROTO_UDP, from: netip.AddrPortFrom(p.from.Addr(), sentinelPort), to: netip.AddrPortFrom(p.to.Addr(), sentinelPort),
	})
	fate = "deny"
	for {
		got, _ := s.wires[far].receive(s.T, 0)
		if got.protocol == unix.IPPROTO_UDP && got.to.Port() == sentinelPort {
			break
		}
		if got.protocol == p.protocol && got.to.Port() == p.to.Port() {
			fate, arrived = "allow", got
		}
	}
	for got, more := s.wires[near].receive(s.T, unix.MSG_DONTWAIT); more; got, more = s.wires[near].receive(s.T, unix.MSG_DONTWAIT) {
		if got.protocol == unix.IPPROTO_ICMP && got.kind == 3 || got.protocol == unix.IPPROTO_ICMPV6 && got.kind == 1 {
			fate = "reject"
		}
	}
	return fate, arrived
}

func (s *simulation) expect(what string, f flow, near, far int, p packet, want ...neutron.FirewallAction) packet {
	s.Helper()
	fate, arrived := s.try(near, far, p)
	if !slices.Contains(want, fate) {
		s.Fatalf("seed %d: %s of %v: got %s, want %s\neast: %+v\nwest: %+v", *seed, what, fmt.Sprint(f.first.protocol, f.first.from, f.first.to), fate, want, s.groups[1], s.groups[2])
	}
	s.counts[what+": "+string(fate)]++
	return arrived
}

// begin reports whether the flow is allowed, and so established.
func (s *simulation) begin(f *flow) bool {
	want := s.verdict(*f)
	arrived := s.expect("the first packet", *f, f.near, f.far, f.sent, want)
	if want != "allow" {
		return false
	}
	f.answer = packet{f.sent.protocol, arrived.to, arrived.from, map[uint8]uint8{syn: syn | ack, 128: 129}[f.sent.kind]}
	s.expect("the answer", *f, f.far, f.near, f.answer, "allow")
	if f.sent.protocol == unix.IPPROTO_TCP {
		f.sent.kind, f.answer.kind = ack, ack
		s.expect("the handshake's end", *f, f.near, f.far, f.sent, "allow")
	}
	return true
}

// goOn reports whether the flow is still tracked.
func (s *simulation) goOn(f flow) bool {
	if s.verdict(f) == "allow" {
		// The answer first: were the flow forgotten, the other direction's rules would judge it.
		s.expect("a later answer", f, f.far, f.near, f.answer, "allow")
		s.expect("a later packet", f, f.near, f.far, f.sent, "allow")
		return true
	}
	if f.sent.protocol == unix.IPPROTO_TCP {
		s.expect("a later answer", f, f.far, f.near, f.answer, "deny")
	}
	s.expect("a later packet", f, f.near, f.far, f.sent, "deny", "reject")
	return f.sent.protocol == unix.IPPROTO_TCP
}

// stayOnOneCPU keeps the packets of the calling goroutine in order, since each CPU has its own queue of them.
func stayOnOneCPU(t *testing.T) {
	runtime.LockOSThread()
	t.Cleanup(runtime.UnlockOSThread)
	var all, one unix.CPUSet
	check(t, unix.SchedGetaffinity(0, &all))
	for cpu := 0; one.Count() == 0; cpu++ {
		if all.IsSet(cpu) {
			one.Set(cpu)
		}
	}
	check(t, unix.SchedSetaffinity(0, &one))
	t.Cleanup(func() { check(t, unix.SchedSetaffinity(0, &all)) })
}

// TestTheKernelDoesWhatTheGroupsSay changes two groups at random, and sends new flows and those of earlier rounds.
func TestTheKernelDoesWhatTheGroupsSay(t *testing.T) {
	r := newKernelRouter(t)
	r.enforce(t)
	inside := nettest.Place(plan.RouterNamespace(r.ID))
	inside.Sh(t, `iptables -I FORWARD -p udp --dport %[1]d -j ACCEPT; ip6tables -I FORWARD -p udp --dport %[1]d -j ACCEPT
		cd /proc/sys/net; echo 0 >ipv4/icmp_ratemask; echo 200 >ipv6/icmp/ratemask
		for timeout in udp_timeout udp_timeout_stream icmp_timeout icmpv6_timeout; do echo 3600 >netfilter/nf_conntrack_$timeout; done`, sentinelPort)
	nettest.Eventually(t, "the addresses are in use", func() bool { return inside.Sh(t, "ip -6 address show tentative") == "" })
	s := &simulation{
		T: t, Rand: rand.New(rand.NewPCG(*seed, 0)), used: map[packet]bool{}, counts: map[string]int{},
		wires: [3]*wire{openWire(t, r.GatewayPort), openWire(t, &r.Interfaces[0]), openWire(t, &r.Interfaces[1])},
	}
	stayOnOneCPU(t)

	var flows []flow
	for range 20 {
		r.enforce(t, s.drawGroups()...)
		flows = slices.DeleteFunc(flows, func(f flow) bool { return !s.goOn(f) })
		for range 60 {
			if f := s.drawFlow(); s.begin(&f) {
				flows = append(flows, f)
			}
		}
	}
	t.Log(s.counts)
	for _, outcome := range []string{
		"the first packet: allow", "the first packet: deny", "the first packet: reject", "a later answer: allow", "a later answer: deny", "a later packet: deny",
	} {
		if s.counts[outcome] < 20 {
			t.Errorf("too few cases of %s", outcome)
		}
	}
}

// BenchmarkThousandRules replaces every rule of a group, and judges 1,000 tracked flows that only its last rule allows.
func BenchmarkThousandRules(b *testing.B) {
	r := newKernelRouter(b)
	var groups []*neutron.FirewallGroup
	for _, first := range []uint16{1000, 2000} {
		made := group(eastGroup, eastPort)
		for port := range uint16(999) {
			made.Ingress = append(made.Ingress, tcpRule("allow", first+port))
		}
		made.Ingress = append(made.Ingress, neutron.FirewallRule{Action: "allow", Protocol: unix.IPPROTO_UDP})
		groups = append(groups, made)
	}
	r.enforce(b, groups[1])
	nettest.Place(plan.RouterNamespace(r.ID)).Sh(b,
		"seq 1000 | sed 's/^/-I -p udp -t 3600 -s 203.0.113.1 -d 10.0.1.6 --dport 53 --sport /' | conntrack --load-file -")
	for n := 0; b.Loop(); n++ {
		r.enforce(b, groups[n%2])
	}
}
