package firewall

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"netagent/internal/nettest"
	"netagent/pkg/netutil/conntrack"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

func TestMain(m *testing.M) { nettest.Main(m) }

const l3Chains = "neutron-l3-agent"

func singleAddress(text string) netip.Prefix {
	address := netip.MustParseAddr(text)
	return netip.PrefixFrom(address, address.BitLen())
}

func floatingRules(floating, fixed string) []spec.FirewallRule {
	return []spec.FirewallRule{
		{Table: spec.NAT, Chain: "PREROUTING", Match: spec.Match{Destination: singleAddress(floating)}, Target: spec.DNAT{To: netip.MustParseAddr(fixed)}},
		{Table: spec.NAT, Chain: "OUTPUT", Match: spec.Match{Destination: singleAddress(floating)}, Target: spec.DNAT{To: netip.MustParseAddr(fixed)}},
		{Table: spec.NAT, Chain: "float-snat", Match: spec.Match{Source: singleAddress(fixed)}, Target: spec.SNAT{To: netip.MustParseAddr(floating), RandomFully: true}},
	}
}

func forwardingRule(protocol uint8, floating string, outer spec.Ports, fixed string, inner spec.Ports) []spec.FirewallRule {
	match := spec.Match{Destination: singleAddress(floating), Protocol: protocol, Ports: outer}
	return []spec.FirewallRule{{Table: spec.NAT, Chain: "PREROUTING", Match: match, Target: spec.DNAT{To: netip.MustParseAddr(fixed), Ports: inner}}}
}

var (
	testGateway = netip.MustParseAddr("203.0.113.2")
	floatJump   = []spec.FirewallRule{{Table: spec.NAT, Chain: "snat", Match: spec.Match{}, Target: spec.Jump{Chain: "float-snat"}}}
	gatewaySNAT = []spec.FirewallRule{{Table: spec.NAT, Chain: "snat", Match: spec.Match{Out: "qg-1"}, Target: spec.SNAT{To: testGateway, RandomFully: true}}}
	hairpinSNAT = []spec.FirewallRule{
		{Table: spec.Mangle, Chain: "PREROUTING", Match: spec.Match{In: "qg-1"}, Target: spec.SetMark{Value: 2, Mask: 0xffff}},
		{Table: spec.NAT, Chain: "snat", Match: spec.Match{NotMark: spec.Mark{Value: 2, Mask: 0xffff}, DNATed: true}, Target: spec.SNAT{To: testGateway, RandomFully: true}},
	}
)

func l3Firewall(rules ...[]spec.FirewallRule) spec.Firewall {
	return spec.Firewall{Prefix: l3Chains, IPv4: slices.Concat(rules...)}
}

func firewallOn(t testing.TB, variant string) *Reconciler {
	nettest.NeedRoot(t)
	tools, err := probeIptables(t.Context(), variant)
	if err != nil {
		t.Fatal(err)
	}
	f := New("")
	f.tools = func(context.Context) (iptablesTools, error) { return tools, nil }
	return f
}

func onBothBackEnds(t *testing.T, test func(t *testing.T, f *Reconciler, place nettest.Place, variant string)) {
	for _, variant := range []string{"-nft", "-legacy"} {
		t.Run(variant[1:], func(t *testing.T) { test(t, firewallOn(t, variant), nettest.NewPlace(t), variant) })
	}
}

// reconcile is diff or apply, with no memory of earlier flows.
func (f *Reconciler) reconcile(ctx context.Context, ns spec.Namespace, plan spec.Firewall, write bool) ([]spec.Change, []conntrack.Filter, error) {
	if write {
		return f.Reconcile(ctx, ns, plan, parseJournal(ns, ""))
	}
	return f.Reconcile(ctx, ns, plan, nil)
}

type fataler interface {
	Helper()
	Fatalf(format string, args ...any)
}

func writeFirewall(t fataler, f *Reconciler, place nettest.Place, plan spec.Firewall) ([]spec.Change, []conntrack.Filter) {
	t.Helper()
	changes, flows, err := f.reconcile(context.Background(), spec.Namespace(place), plan, true)
	if err != nil {
		t.Fatalf("reconcile: %v", err)
	}
	return changes, flows
}

// expectFirewall asks iptables-save, and not the snapshot.
func expectFirewall(t fataler, f *Reconciler, place nettest.Place, plan spec.Firewall) {
	t.Helper()
	_ = os.Remove(snapshotPath(spec.Namespace(place)))
	if changes, _, err := f.reconcile(context.Background(), spec.Namespace(place), plan, false); err != nil || len(changes) > 0 {
		t.Fatalf("still differs: %v, error %v", changes, err)
	}
}

func loadRules(t *testing.T, place nettest.Place, variant, rules string) {
	t.Helper()
	place.Sh(t, "iptables%s-restore --noflush <<'END'\n%s\nEND", variant, rules)
}

func drawFirewallRules(t *rapid.T, ipv6 bool) []spec.FirewallRule {
	address := rapid.Custom(func(t *rapid.T) netip.Addr {
		if last := rapid.ByteRange(1, 9).Draw(t, "byte"); ipv6 {
			return netip.AddrFrom16([16]byte{0x20, 1, 0xd, 0xb8, 7: last % 2, 15: last})
		} else {
			return netip.AddrFrom4([4]byte{10, last % 2, 0, last})
		}
	})
	sometimes := func(t *rapid.T) bool { return rapid.IntRange(0, 3).Draw(t, "set") == 3 }
	network := rapid.Custom(func(t *rapid.T) (network netip.Prefix) {
		if a := address.Draw(t, "address"); sometimes(t) {
			return netip.PrefixFrom(a, rapid.IntRange(0, a.BitLen()).Draw(t, "bits"))
		}
		return network
	})
	bits := rapid.OneOf(rapid.SampledFrom([]uint32{0, 0xffff, 0xffff0000, 0xffffffff}), rapid.Uint32())
	mark := rapid.Custom(func(t *rapid.T) (mark spec.Mark) {
		if sometimes(t) {
			return spec.Mark{Value: bits.Draw(t, "value"), Mask: bits.Draw(t, "mask")}
		}
		return mark
	})
	ports := rapid.Custom(func(t *rapid.T) spec.Ports {
		first := rapid.Uint16Min(1).Draw(t, "first")
		return spec.Ports{First: first, Last: rapid.Uint16Min(first).Draw(t, "last")}
	})
	device := rapid.SampledFrom([]string{"", "", "qr-+", "qg-0123456789a"})
	rule := rapid.Custom(func(t *rapid.T) spec.FirewallRule {
		m := spec.Match{
			Source: network.Draw(t, "source"), Destination: network.Draw(t, "destination"),
			Protocol: rapid.SampledFrom([]uint8{0, 1, 2, 6, 6, 17, 33, 47, 112, 132, 200}).Draw(t, "protocol"),
			Mark:     mark.Draw(t, "mark"), NotMark: mark.Draw(t, "not mark"),
			ConnMark: mark.Draw(t, "connmark"), NotConnMark: mark.Draw(t, "not connmark"),
			DNATed: sometimes(t), NotDNATed: sometimes(t), FirstPacket: sometimes(t),
			States: spec.FlowStates(rapid.IntRange(0, 15).Draw(t, "states")),
		}
		if ipv6 && sometimes(t) {
			m.Source = netip.MustParsePrefix(rapid.SampledFrom([]string{"::ffff:0:0/96", "::1.2.3.4/128", "::1/128", "::/96"}).Draw(t, "odd"))
		}
		if sometimes(t) {
			m.NotIn, m.NotOut = device.Draw(t, "in"), device.Draw(t, "out")
		} else {
			m.In, m.Out = device.Draw(t, "in"), device.Draw(t, "out")
		}
		var inner spec.Ports
		if slices.Contains([]uint8{6, 17, 33, 132}, m.Protocol) {
			m.Ports, inner = ports.Draw(t, "ports"), ports.Draw(t, "inner")
			if sometimes(t) {
				m.SourcePorts = ports.Draw(t, "source ports")
			}
		}
		limited, decrypted, encrypted := m, m, m
		limited.Limit = spec.Limit{PerSecond: rapid.Uint32Range(1, 20000).Draw(t, "rate"), Burst: rapid.Uint32Range(1, 200).Draw(t, "burst")}
		decrypted.IPsec, encrypted.IPsec = spec.IPsecIn, spec.IPsecOut
		log := spec.NFLog{
			Group: rapid.Uint16().Draw(t, "group"), Prefix: rapid.SampledFrom([]string{"", "plain-1", "a:b.c/d"}).Draw(t, "prefix"),
			Size: rapid.Uint32Range(0, 256).Draw(t, "size"),
		}
		udp := spec.Match{Protocol: unix.IPPROTO_UDP, Ports: ports.Draw(t, "udp")}
		return rapid.SampledFrom([]spec.FirewallRule{
			{Table: spec.Filter, Chain: "INPUT", Match: m, Target: spec.Accept{}}, {Table: spec.Filter, Chain: "scope", Match: m, Target: spec.Drop{}}, {Table: spec.Filter, Chain: "scope", Match: m, Target: spec.Accept{}},
			{Table: spec.Filter, Chain: "FORWARD", Match: m, Target: spec.Jump{Chain: "scope"}}, {Table: spec.Filter, Chain: "FORWARD", Match: m, Target: spec.Jump{Chain: "a-name-that-is-cut"}},
			{Table: spec.Filter, Chain: "group", Match: m, Target: spec.Goto{Chain: "accepted"}}, {Table: spec.Filter, Chain: "group", Match: m, Target: spec.Return{}},
			{Table: spec.Filter, Chain: "group", Match: m, Target: spec.Reject{}}, {Table: spec.Filter, Chain: "accepted", Match: limited, Target: log},
			{Table: spec.Filter, Chain: "FORWARD", Match: decrypted, Target: spec.Accept{}}, {Table: spec.NAT, Chain: "snat", Match: encrypted, Target: spec.Accept{}},
			{Table: spec.Mangle, Chain: "mark", Match: m, Target: spec.SetMark{Value: bits.Draw(t, "value"), Mask: bits.Draw(t, "mask")}},
			{Table: spec.Mangle, Chain: "mark", Match: m, Target: spec.SaveMark{Mask: bits.Draw(t, "mask")}}, {Table: spec.Mangle, Chain: "mark", Match: m, Target: spec.RestoreMark{Mask: bits.Draw(t, "mask")}},
			{Table: spec.Mangle, Chain: "POSTROUTING", Match: udp, Target: spec.FillChecksum{}},
			{Table: spec.NAT, Chain: "snat", Match: m, Target: spec.SNAT{To: address.Draw(t, "to"), RandomFully: sometimes(t)}},
			{Table: spec.NAT, Chain: "PREROUTING", Match: m, Target: spec.DNAT{To: address.Draw(t, "to"), Ports: inner}}, {Table: spec.NAT, Chain: "PREROUTING", Match: udp, Target: spec.Redirect{Port: 9697}},
			{Table: spec.Raw, Chain: "PREROUTING", Match: udp, Target: spec.Helper{Name: "tftp"}}, {Table: spec.Raw, Chain: "OUTPUT", Match: m, Target: spec.NoTrack{}},
		}).Draw(t, "rule")
	})
	return rapid.SliceOfN(rule, 0, 30).Draw(t, "rules")
}

// TestFirewallFollowsAnyPlan has iptables-save judge both the spelling of rules and the edits between plans.
func TestFirewallFollowsAnyPlan(t *testing.T) {
	onBothBackEnds(t, func(t *testing.T, f *Reconciler, place nettest.Place, variant string) {
		const foreign = "-A FORWARD -s 192.0.2.1/32 -j DROP"
		place.Sh(t, "iptables%s %s", variant, foreign)
		plans := rapid.Custom(func(t *rapid.T) [2]spec.Firewall {
			first := spec.Firewall{Prefix: l3Chains, IPv4: drawFirewallRules(t, false), IPv6: drawFirewallRules(t, true)}
			mixed := slices.Concat(first.IPv4, drawFirewallRules(t, false))
			kept := rapid.Permutation(mixed).Draw(t, "order")[:rapid.IntRange(0, len(mixed)).Draw(t, "kept")]
			return [2]spec.Firewall{first, {Prefix: l3Chains, IPv4: kept}}
		})
		for seed := range 15 {
			for _, plan := range plans.Example(seed) {
				planned, _, _ := f.reconcile(t.Context(), spec.Namespace(place), plan, false)
				if made, _ := writeFirewall(t, f, place, plan); !slices.Equal(planned, made) {
					t.Fatalf("seed %d: diff and apply disagree:\n%s", seed, cmp.Diff(planned, made))
				}
				if again, flows := writeFirewall(t, f, place, plan); len(again)+len(flows) > 0 {
					t.Fatalf("seed %d: a second apply changed %v", seed, again)
				}
				expectFirewall(t, f, place, plan)
			}
		}
		writeFirewall(t, f, place, spec.Firewall{Prefix: l3Chains})
		if left := place.Sh(t, "(iptables%[1]s-save; ip6tables%[1]s-save) | grep -e ^-A -e neutron", variant); left != foreign {
			t.Errorf("an empty plan left:\n%s", left)
		}
	})
}

// stockNAT is the nat table of a router under the stock agent.
const stockNAT = `*nat
:neutron-l3-agent-OUTPUT - [0:0]
:neutron-l3-agent-POSTROUTING - [0:0]
:neutron-l3-agent-PREROUTING - [0:0]
:neutron-l3-agent-float-snat - [0:0]
:neutron-l3-agent-snat - [0:0]
:neutron-postrouting-bottom - [0:0]
-A PREROUTING -j neutron-l3-agent-PREROUTING
-A OUTPUT -j neutron-l3-agent-OUTPUT
-A POSTROUTING -j neutron-l3-agent-POSTROUTING
-A POSTROUTING -j neutron-postrouting-bottom
-A neutron-l3-agent-OUTPUT -d 203.0.113.10/32 -j DNAT --to-destination 10.0.0.10
-A neutron-l3-agent-PREROUTING -d 203.0.113.10/32 -j DNAT --to-destination 10.0.0.10
-A neutron-l3-agent-float-snat -s 10.0.0.10/32 -j SNAT --to-source 203.0.113.10 --random-fully
-A neutron-l3-agent-snat -j neutron-l3-agent-float-snat
-A neutron-l3-agent-snat -o qg-1 -m comment --comment "a \"quoted\" -j word" -j SNAT --to-source 203.0.113.2 --random-fully
-A neutron-postrouting-bottom -m comment --comment "Perform source NAT on outgoing traffic." -j neutron-l3-agent-snat
COMMIT`

func TestFirewallTakesOverInPlace(t *testing.T) {
	onBothBackEnds(t, func(t *testing.T, f *Reconciler, place nettest.Place, variant string) {
		loadRules(t, place, variant, stockNAT)
		plan := l3Firewall(floatJump, gatewaySNAT, floatingRules("203.0.113.10", "10.0.0.10"))
		if changes, _ := writeFirewall(t, f, place, plan); len(changes) > 0 {
			t.Errorf("the takeover changed %v", changes)
		}
		plan.IPv4[1].Target = spec.SNAT{To: testGateway}
		plan.IPv4[2].Match.In = "qg-1"
		if changes, flows := writeFirewall(t, f, place, plan); len(changes) != 4 || len(flows) > 0 {
			t.Errorf("respelling two rules changed %v and ended %v", changes, flows)
		}
	})
}

func TestFirewallLeavesForeignRules(t *testing.T) {
	onBothBackEnds(t, func(t *testing.T, f *Reconciler, place nettest.Place, variant string) {
		loadRules(t, place, variant, `*filter
:neutron-filter-top - [0:0]
:neutron-vpn-local - [0:0]
:neutron-l3-agent-stale - [0:0]
:neutron-l3-agent-pinned - [0:0]
:site - [0:0]
-A FORWARD -j neutron-filter-top
-A FORWARD -j site
-A INPUT -j neutron-l3-agent-stale
-A neutron-filter-top -j neutron-vpn-local
-A neutron-l3-agent-pinned -j DROP
-A site -j neutron-l3-agent-pinned
COMMIT`)
		list := func() string { return place.Sh(t, "iptables%s -S | grep -v ^-P | LC_ALL=C sort -s -k1,2", variant) }
		plan := l3Firewall([]spec.FirewallRule{{Table: spec.Filter, Chain: "FORWARD", Match: spec.Match{Out: "qr-1"}, Target: spec.Drop{}}})
		writeFirewall(t, f, place, plan)
		expectFirewall(t, f, place, plan)
		want := "-A FORWARD -j neutron-filter-top\n-A FORWARD -j neutron-l3-agent-FORWARD\n-A FORWARD -j site\n"
		if got := list(); !strings.HasPrefix(got, want) || strings.Contains(got, "stale") {
			t.Errorf("got:\n%s", got)
		}
		writeFirewall(t, f, place, l3Firewall())
		expectFirewall(t, f, place, l3Firewall())
		got := list()
		for _, line := range []string{"-A FORWARD -j neutron-filter-top", "-j neutron-vpn-local", "-A site -j neutron-l3-agent-pinned"} {
			if !strings.Contains(got, line) || strings.Contains(got, "DROP") {
				t.Errorf("want %q and no DROP in:\n%s", line, got)
			}
		}
	})
}

func TestFirewallNoticesAndRepairsDamage(t *testing.T) {
	onBothBackEnds(t, func(t *testing.T, f *Reconciler, place nettest.Place, variant string) {
		ns, plan := spec.Namespace(place), l3Firewall(floatJump, gatewaySNAT, hairpinSNAT)
		changed := func() bool { return f.Changed(t.Context(), ns) }
		writeFirewall(t, f, place, plan)
		for _, damage := range []string{"-D neutron-l3-agent-snat 2", "-D POSTROUTING 1", "-A POSTROUTING -j neutron-l3-agent-snat", "-F"} {
			if changed() {
				t.Fatalf("changed before %s", damage)
			}
			place.Sh(t, "iptables%s -t nat %s", variant, damage)
			if _, _, err := f.reconcile(t.Context(), ns, plan, false); err != nil || !changed() {
				t.Fatalf("%s went unnoticed (%v)", damage, err)
			}
			if changes, _ := writeFirewall(t, f, place, plan); len(changes) == 0 {
				t.Fatalf("%s was not repaired", damage)
			}
			expectFirewall(t, f, place, plan)
		}
	})
}

func TestFirewallGoesOnPastBadRules(t *testing.T) {
	onBothBackEnds(t, func(t *testing.T, f *Reconciler, place nettest.Place, _ string) {
		helper := func(name string) []spec.FirewallRule {
			return []spec.FirewallRule{{Table: spec.Raw, Chain: "PREROUTING", Match: spec.Match{Protocol: unix.IPPROTO_UDP, Ports: spec.Ports{First: 69, Last: 69}}, Target: spec.Helper{Name: name}}}
		}
		good := slices.Concat(helper("tftp"), floatingRules("203.0.113.10", "10.0.0.10"))
		bad := slices.Concat(helper("nosuch"), helper("x\n-F"), helper("--notrack"),
			forwardingRule(unix.IPPROTO_ICMP, "203.0.113.11", spec.Ports{First: 1, Last: 1}, "10.0.0.11", spec.Ports{First: 1, Last: 1}),
			forwardingRule(unix.IPPROTO_TCP, "203.0.113.11", spec.Ports{First: 1, Last: 1}, "2001:db8::1", spec.Ports{First: 1, Last: 1}),
			[]spec.FirewallRule{{Table: spec.Filter, Chain: "a b", Match: spec.Match{}, Target: spec.Accept{}}, {Table: spec.Filter, Chain: "INPUT", Match: spec.Match{In: "x -j DROP"}, Target: spec.Accept{}}})
		for _, wantChanges := range []bool{true, false} {
			changes, _, err := f.reconcile(t.Context(), spec.Namespace(place), l3Firewall(bad, good), true)
			joined, _ := err.(interface{ Unwrap() []error })
			if joined == nil || len(joined.Unwrap()) != len(bad) || !strings.Contains(err.Error(), "nosuch") || len(changes) > 0 != wantChanges {
				t.Fatalf("changes %v, error %v", changes, err)
			}
			for _, one := range joined.Unwrap() {
				if !errors.As(one, new(*spec.ItemError)) {
					t.Errorf("not an ItemError: %v", one)
				}
			}
			expectFirewall(t, f, place, l3Firewall(good))
		}
	})
}

// countForks puts scripts before the real programs, and returns what reads and clears their log.
func countForks(t *testing.T) func() string {
	dir := t.TempDir()
	log := filepath.Join(dir, "log")
	for _, name := range []string{"iptables-nft-save", "ip6tables-nft-save", "iptables-nft-restore", "ip6tables-nft-restore"} {
		program, err := exec.LookPath(name)
		script := fmt.Sprintf("#!/bin/sh\necho %s >>%s\ntee -a %[2]s | %s \"$@\"\n", name, log, program)
		err = errors.Join(err, os.WriteFile(filepath.Join(dir, name), []byte(script), 0o755))
		if err != nil {
			t.Fatal(err)
		}
	}
	t.Setenv("PATH", dir+":"+os.Getenv("PATH"))
	return func() string {
		text, _ := os.ReadFile(log)
		_ = os.Remove(log)
		return string(text)
	}
}

func TestIptablesInheritsNoSecret(t *testing.T) {
	dir := t.TempDir()
	script := "#!/bin/sh\n[ -z \"$OS_DEFAULT__TRANSPORT_URL\" ] && echo 'iptables v1.6.1'\n"
	if err := os.WriteFile(filepath.Join(dir, "iptables"), []byte(script), 0o755); err != nil {
		t.Fatal(err)
	}
	t.Setenv("PATH", dir)
	t.Setenv("OS_DEFAULT__TRANSPORT_URL", "rabbit://user:secret@broker/")
	if tools, err := probeIptables(t.Context(), ""); err != nil || tools != (iptablesTools{}) {
		t.Errorf("got %+v, %v", tools, err)
	}
}

func TestAWriteThatHasBegunOutlastsItsContext(t *testing.T) {
	f, place := firewallOn(t, "-nft"), nettest.NewPlace(t)
	tools, _ := f.tools(t.Context())
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	cancelOnceStarted := func(start func() error) error {
		defer cancel()
		return namespace.Do(spec.Namespace(place), start)
	}
	script := "*mangle\n" + strings.Repeat("-A FORWARD -s 192.0.2.1/32 -j ACCEPT\n", 2000) + "COMMIT\n*filter\n-A FORWARD -j DROP\nCOMMIT\n"
	if err := tools.restore(ctx, cancelOnceStarted, false, script); err != nil {
		t.Fatal(err)
	}
	place.Sh(t, "iptables-nft -C FORWARD -j DROP")
}

func manyFloatingIPs(count int) spec.Firewall {
	plan := l3Firewall(floatJump, gatewaySNAT)
	for i := range count {
		plan.IPv4 = append(plan.IPv4, floatingRules(fmt.Sprintf("198.18.%d.%d", i/256, i%256), fmt.Sprintf("10.0.%d.%d", i/256, i%256))...)
	}
	return plan
}

func TestFirewallForksNoMoreThanItMust(t *testing.T) {
	f, place, forks := firewallOn(t, "-nft"), nettest.NewPlace(t), countForks(t)
	writeFirewall(t, f, place, manyFloatingIPs(200))
	if log := forks(); strings.Count(log, "tables-nft") != 1 {
		t.Errorf("a new namespace took:\n%.200s", log)
	}
	f = firewallOn(t, "-nft")
	writeFirewall(t, f, place, manyFloatingIPs(200))
	if forks() != "" {
		t.Error("a restart forked")
	}
	writeFirewall(t, f, place, manyFloatingIPs(201))
	if log := forks(); strings.Count(log, "\n") != 6 {
		t.Errorf("one more floating IP took:\n%.900s", log)
	}
	for _, damaged := range []string{"", "nonsense", f.records[spec.Namespace(place)].version.header() + "\x00*nat\n"} {
		if err := os.WriteFile(snapshotPath(spec.Namespace(place)), []byte(damaged), 0o600); err != nil {
			t.Fatal(err)
		}
		writeFirewall(t, f, place, manyFloatingIPs(201))
		if forks() != "iptables-nft-save\n" {
			t.Errorf("the snapshot %q did not lead to just one save", damaged)
		}
	}
	// A namespace of the same name and generation is not the same namespace.
	nettest.Place("").Sh(t, "ip netns delete %[1]s; ip netns add %[1]s", place)
	place.Sh(t, "iptables-nft -N one; iptables-nft -N two")
	writeFirewall(t, f, place, manyFloatingIPs(201))
	expectFirewall(t, f, place, manyFloatingIPs(201))
}

func FuzzParseRuleset(f *testing.F) {
	f.Add(stockNAT)
	f.Add("*nat\n-A neutron-l3-agent-x -p gre -m comment --comment \"\\\n-A x -j DNAT --to-destination [::1]:5-9/1\nCOMMIT")
	f.Add("# Table `nat' is incompatible, use 'nft' tool.")
	f.Fuzz(func(t *testing.T, saved string) {
		found, err := parseRuleset(saved)
		if err != nil {
			return
		}
		if _, err := parseRuleset(found.String()); err != nil {
			t.Fatalf("its own text is refused: %v", err)
		}
		wanted := layOut(l3Chains, false, new(pass{prefix: l3Chains}).render(false, floatJump))
		edit := editRuleset(l3Chains, false, found, wanted)
		if again := editRuleset(l3Chains, false, edit.result, wanted); again.script != "" {
			t.Fatalf("a second edit is not empty:\n%s", again.script)
		}
		for _, filter := range endedFlows(l3Chains, found[spec.NAT], edit.result[spec.NAT]) {
			to := netip.AddrPortFrom(filter.Address, 7)
			filter.Matches(conntrack.Flow{ReplySource: to, ReplyDestination: to})
		}
		scopeMarks(found, l3Chains)
	})
}

func BenchmarkFirewall(b *testing.B) {
	for _, count := range []int{1, 100, 1000} {
		f, place := firewallOn(b, "-nft"), nettest.NewPlace(b)
		plans := []spec.Firewall{manyFloatingIPs(count), manyFloatingIPs(count + 1), {Prefix: l3Chains}}
		middle := 2 + count/2*3
		plans[2].IPv4 = slices.Insert(slices.Clone(plans[0].IPv4), middle, floatingRules("198.19.0.1", "10.1.0.1")...)
		for i, name := range []string{"unchanged", "append", "insert"} {
			b.Run(fmt.Sprintf("%s/%d", name, count), func(b *testing.B) {
				var spent time.Duration
				for b.Loop() {
					b.StopTimer()
					writeFirewall(b, f, place, plans[0])
					b.StartTimer()
					ownBefore, childrenBefore := nettest.SpentCPU()
					writeFirewall(b, f, place, plans[i])
					own, children := nettest.SpentCPU()
					spent += own - ownBefore + children - childrenBefore
				}
				b.ReportMetric(spent.Seconds()*1000/float64(b.N), "cpu-ms/op")
			})
		}
	}
}
