package firewall

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"netagent/internal/nettest"
	"netagent/pkg/netutil/conntrack"
	"netagent/pkg/netutil/spec"
)

// crowdedAddress draws from few values, some near each other and some far apart.
func crowdedAddress(random *rand.Rand) netip.Prefix {
	first := []byte{10, 10, 10, 11, 203}[random.IntN(5)]
	return netip.PrefixFrom(netip.AddrFrom4([4]byte{first, 0, byte(random.IntN(2)), byte(random.IntN(40))}), 32)
}

// randomRun has rules for addresses, and port forwardings of one address that now and then overlap.
func randomRun(random *rand.Rand) (rules []spec.FirewallRule) {
	add := func(match spec.Match, target spec.Target) {
		rules = append(rules, spec.FirewallRule{Table: spec.NAT, Chain: "PREROUTING", Match: match, Target: target, Reason: fmt.Sprint(len(rules))})
	}
	for range random.IntN(4) {
		bySource := random.IntN(2) == 0
		for range random.IntN(200) {
			if bySource {
				add(spec.Match{Source: crowdedAddress(random)}, spec.SetMark{})
			} else {
				add(spec.Match{Destination: crowdedAddress(random)}, spec.DNAT{})
			}
		}
		if random.IntN(2) == 0 {
			add(spec.Match{Destination: crowdedAddress(random)}, spec.Return{})
		}
	}
	overlap := uint16(random.IntN(4) / 3)
	for _, protocol := range []uint8{unix.IPPROTO_UDP, unix.IPPROTO_SCTP, unix.IPPROTO_TCP} {
		for first, end := uint16(1), uint16(random.IntN(1000)); first < end; {
			last := first + uint16(random.IntN(8)/7*random.IntN(40))
			add(spec.Match{Destination: singleAddress("198.18.0.1"), Protocol: protocol, Ports: spec.Ports{First: first, Last: last + overlap}}, spec.DNAT{})
			first = last + 1 + uint16(random.IntN(3))
		}
	}
	return rules
}

// met lists the plan's rules that a packet matches, as if none gave a verdict.
func met(t *testing.T, chains plannedChains, chain string, packet spec.Match, depth int) (reasons []string, tried int) {
	if depth > 12 {
		t.Fatal("the tree is too deep")
	}
	holds := func(prefix, address netip.Prefix) bool { return !prefix.IsValid() || prefix.Contains(address.Addr()) }
	for _, rule := range chains[spec.NAT.Chain(chain)] {
		tried++
		m, port := rule.Match, packet.Ports.First
		if !holds(m.Source, packet.Source) || !holds(m.Destination, packet.Destination) ||
			m.Protocol != 0 && (m.Protocol != packet.Protocol || port < m.Ports.First || port > m.Ports.Last) {
			continue
		}
		switch target := rule.Target.(type) {
		case spec.Jump:
			inner, more := met(t, chains, target.Chain, packet, depth+1)
			reasons, tried = append(reasons, inner...), tried+more
		case spec.Goto:
			inner, more := met(t, chains, target.Chain, packet, depth+1)
			return append(reasons, inner...), tried + more
		case spec.Return:
			return append(reasons, rule.Reason), tried
		default:
			reasons = append(reasons, rule.Reason)
		}
	}
	return reasons, tried
}

func TestAPacketMeetsTheSameRulesInATree(t *testing.T) {
	for seed := range uint64(100) {
		random := rand.New(rand.NewPCG(seed, 0))
		flat := chainsOf(randomRun(random))
		trees := flat.withTrees()
		for range 300 {
			packet := spec.Match{
				Source: crowdedAddress(random), Destination: crowdedAddress(random), Ports: spec.Ports{First: uint16(random.IntN(1000))},
				Protocol: []uint8{unix.IPPROTO_UDP, unix.IPPROTO_SCTP, unix.IPPROTO_TCP}[random.IntN(3)],
			}
			if random.IntN(2) == 0 {
				packet.Destination = singleAddress("198.18.0.1")
			}
			want, _ := met(t, flat, "PREROUTING", packet, 0)
			if got, _ := met(t, trees, "PREROUTING", packet, 0); !slices.Equal(got, want) {
				t.Fatalf("seed %d: %+v meets the rules %v, want %v", seed, packet, got, want)
			}
		}
	}
}

func TestAPacketTriesFewOfManyRules(t *testing.T) {
	trees := chainsOf(manyFloatingIPs(4000).IPv4).withTrees()
	if reasons, tried := met(t, trees, "PREROUTING", spec.Match{Destination: singleAddress("198.18.15.159")}, 0); len(reasons) != 1 || tried > 3*leafRules {
		t.Errorf("it tried %d rules, and met %d", tried, len(reasons))
	}
}

// The flat rules are a stock agent's, or an older netagent's.
func TestATreeReplacesFlatRulesAndEndsNoFlow(t *testing.T) {
	onBothBackEnds(t, func(t *testing.T, f *Reconciler, place nettest.Place, variant string) {
		plan := manyFloatingIPs(300)
		flat := layOut(l3Chains, false, (&pass{prefix: l3Chains, tools: iptablesTools{randomFully: true}}).renderChains(false, chainsOf(plan.IPv4)))
		loadRules(t, place, variant, editRuleset(l3Chains, false, nil, flat).script)
		if changes, flows := writeFirewall(t, f, place, plan); len(changes) == 0 || len(flows) > 0 {
			t.Errorf("%d changes, and %d filters of flows", len(changes), len(flows))
		}
		expectFirewall(t, f, place, plan)
		writeFirewall(t, f, place, manyFloatingIPs(longestRun))
		if saved := place.Sh(t, "iptables%s-save", variant); strings.Contains(saved, l3Chains+"-"+branchPrefix) {
			t.Errorf("few floating IPs have a tree:\n%s", saved)
		}
	})
}

func TestAPatchDoesWhatAReconcileDoes(t *testing.T) {
	f, patched, reconciled := firewallOn(t, "-nft"), nettest.NewPlace(t), nettest.NewPlace(t)
	ns := spec.Namespace(patched)
	t.Cleanup(func() { f.Forget(ns) })
	random := rand.New(rand.NewPCG(1, 0))
	fixedOf := map[int]int{}
	for n := range 40 {
		fixedOf[n] = n
	}
	planOf := func() spec.Firewall {
		plan := l3Firewall(floatJump, gatewaySNAT)
		var forwardings []spec.FirewallRule
		for n := range 80 {
			if host, present := fixedOf[n]; present {
				fixed := fmt.Sprintf("10.%d.0.%d", host/60, host)
				plan.IPv4 = append(plan.IPv4, floatingRules(fmt.Sprintf("198.%d.0.%d", 18+n/70, n), fixed)...)
				forwardings = append(forwardings, forwardingRule(unix.IPPROTO_TCP, "203.0.113.9", spec.Ports{First: uint16(1 + 5*n)}, fixed, spec.Ports{First: 22})...)
			}
		}
		plan.IPv4 = append(plan.IPv4, forwardings...)
		return plan
	}
	ended := func(filters []conntrack.Filter) (addresses []netip.Addr) {
		for _, filter := range filters {
			addresses = append(addresses, filter.Address)
		}
		return slices.SortedFunc(slices.Values(addresses), netip.Addr.Compare)
	}
	shortcuts := 0
	const steps = 40
	for step := range steps {
		for range 1 + random.IntN(3) {
			if n := random.IntN(80); random.IntN(2) == 0 {
				delete(fixedOf, n)
			} else {
				fixedOf[n] = random.IntN(80)
			}
		}
		foreign := step%10 == 9
		if foreign {
			for _, place := range []nettest.Place{patched, reconciled} {
				place.Sh(t, "iptables-nft -t nat -I %s-PREROUTING -j ACCEPT", l3Chains)
			}
		}
		plan, journal := planOf(), OpenJournal(ns)
		changes, flows, err := f.Patch(t.Context(), ns, plan, journal)
		journal.Settle()
		if last, _ := f.record(ns); last.written != nil {
			shortcuts++
		}
		wantChanges, wantFlows := writeFirewall(t, f, reconciled, plan)
		if err != nil || !slices.Equal(changes, wantChanges) || step > 0 && !slices.Equal(ended(flows), ended(wantFlows)) {
			t.Fatalf("step %d: %v, with the changes %v and the flows of %v\nwant %v and %v", step, err, changes, ended(flows), wantChanges, ended(wantFlows))
		}
		expectFirewall(t, f, patched, plan)
		saved, _ := parseRuleset(patched.Sh(t, "iptables-nft-save"))
		if got, want := OpenJournal(ns).rules, translatingRules(l3Chains, saved); !slices.Equal(slices.Sorted(slices.Values(got)), slices.Sorted(slices.Values(want))) {
			t.Fatalf("step %d: the journal has %d rules, and the kernel %d", step, len(got), len(want))
		}
		if f.Changed(t.Context(), ns) {
			t.Fatalf("step %d: the patch counts as drift", step)
		}
	}
	if shortcuts < steps/2 {
		t.Errorf("only %d of %d steps were patches", shortcuts, steps)
	}
}
