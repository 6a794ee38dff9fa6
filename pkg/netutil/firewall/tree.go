package firewall

import (
	"cmp"
	"crypto/sha256"
	"encoding/base32"
	"encoding/binary"
	"maps"
	"math/bits"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"netagent/pkg/netutil/spec"
)

// The kernel tries a chain's rules one by one. So a long run of rules that are each for one IPv4 address becomes a tree of
// chains, of which a packet enters only those that hold its address. The rules of one address keep their order, and no
// packet meets those of two, so the tree does what the run did.
const (
	// longestRun stays as it is.
	longestRun = 32
	// Each level of a tree tells digitBits of an address or port apart. That makes at most 8 levels for the address and 4
	// for the port, of the 16 that the kernel allows.
	digitBits = 4
	leafRules = 1 << digitBits

	branchPrefix = "t-"
)

var branchEncoding = base32.NewEncoding("0123456789abcdefghijklmnopqrstuv")

// plannedChains are a plan's rules by the chain that they stand in, which in a tree is not the one that they name.
type plannedChains map[spec.ChainKey][]*spec.FirewallRule

// chainsOf also lists the chains that are only jumped to.
func chainsOf(rules []spec.FirewallRule) plannedChains {
	chains := plannedChains{}
	declare := func(key spec.ChainKey) {
		if _, exists := chains[key]; !exists {
			chains[key] = nil
		}
	}
	for i := range rules {
		rule := &rules[i]
		key := rule.Table.Chain(rule.Chain)
		chains[key] = append(chains[key], rule)
		switch target := rule.Target.(type) {
		case spec.Jump:
			declare(rule.Table.Chain(target.Chain))
		case spec.Goto:
			declare(rule.Table.Chain(target.Chain))
		}
	}
	return chains
}

func (c plannedChains) sortedKeys() []spec.ChainKey {
	return slices.SortedFunc(maps.Keys(c), func(a, b spec.ChainKey) int {
		return cmp.Or(cmp.Compare(a.Table, b.Table), cmp.Compare(a.Name, b.Name))
	})
}

// withTrees returns the chains as they are written.
func (c plannedChains) withTrees() plannedChains {
	written := make(plannedChains, len(c))
	for key, rules := range c {
		if len(rules) <= longestRun || !mayHaveTrees(key.Table) {
			written[key] = rules
			continue
		}
		for trees := 0; len(rules) > 0; {
			by, length := sideOf(rules[0]), 1
			for length < len(rules) && sideOf(rules[length]) == by {
				length++
			}
			run := rules[:length]
			if by != noSide && length > longestRun {
				run = tree{root: key, number: trees, by: by, chains: written}.grow(run)
				trees++
			}
			written[key] = append(written[key], run...)
			rules = rules[length:]
		}
	}
	return written
}

// mayHaveTrees leaves out the filters, which are read by their chains' names.
func mayHaveTrees(table spec.Table) bool { return table == spec.NAT || table == spec.Mangle }

// side is the address of a packet by which a rule can be filed.
type side int

const (
	noSide side = iota
	destinationSide
	sourceSide
)

// sideOf is noSide for a target that would act differently in another chain, as RETURN does.
func sideOf(rule *spec.FirewallRule) side {
	isOneIPv4 := func(prefix netip.Prefix) bool { return prefix.IsSingleIP() && prefix.Addr().Is4() }
	switch rule.Target.(type) {
	case spec.DNAT, spec.SNAT, spec.SetMark, spec.Jump:
		if isOneIPv4(rule.Match.Destination) {
			return destinationSide
		} else if isOneIPv4(rule.Match.Source) {
			return sourceSide
		}
	}
	return noSide
}

// tree is one run's. number tells it from the others of its chain.
type tree struct {
	root   spec.ChainKey
	number int
	by     side
	chains plannedChains
}

// filedRule is a rule with the number that it is filed by: its address, or its protocol and first port.
type filedRule struct {
	key uint32
	// place is the rule's in its run.
	place int
	rule  *spec.FirewallRule
}

func compareKeys(a, b filedRule) int {
	if a.key == b.key {
		return a.place - b.place
	}
	return cmp.Compare(a.key, b.key)
}

func rulesOf(filed []filedRule) []*spec.FirewallRule {
	rules := make([]*spec.FirewallRule, len(filed))
	for i := range filed {
		rules[i] = filed[i].rule
	}
	return rules
}

// grow adds the tree's chains, and returns what stands in the place of the run.
func (t tree) grow(run []*spec.FirewallRule) []*spec.FirewallRule {
	filed := make([]filedRule, len(run))
	for i, rule := range run {
		address := t.address(&rule.Match).Addr().As4()
		filed[i] = filedRule{binary.BigEndian.Uint32(address[:]), i, rule}
	}
	slices.SortFunc(filed, compareKeys)
	top := t.byAddress(filed)
	// The rest of the root chain must follow.
	for i, rule := range top {
		if branch, leaves := rule.Target.(spec.Goto); leaves {
			top[i].Target = spec.Jump(branch)
		}
	}
	return top
}

func (t tree) address(match *spec.Match) *netip.Prefix {
	if t.by == sourceSide {
		return &match.Source
	}
	return &match.Destination
}

func (t tree) byAddress(filed []filedRule) (rules []*spec.FirewallRule) {
	if len(filed) <= leafRules {
		return rulesOf(filed)
	}
	if filed[0].key == filed[len(filed)-1].key {
		return t.byProtocol(filed)
	}
	shift := firstDifference(filed)
	for _, group := range groups(filed, shift) {
		if len(group) == 1 {
			rules = append(rules, group[0].rule)
			continue
		}
		var match spec.Match
		*t.address(&match) = netip.PrefixFrom(t.address(&group[0].rule.Match).Addr(), 32-shift).Masked()
		rules = append(rules, t.branch(match, t.byAddress(group)))
	}
	return rules
}

// byProtocol takes the rules of one address. It sorts them by port only if no packet can meet two.
func (t tree) byProtocol(filed []filedRule) (rules []*spec.FirewallRule) {
	const portBits = 16
	byPort := make([]filedRule, len(filed))
	for i, each := range filed {
		byPort[i] = filedRule{uint32(each.rule.Match.Protocol)<<portBits | uint32(each.rule.Match.Ports.First), i, each.rule}
	}
	slices.SortFunc(byPort, compareKeys)
	for i, each := range byPort {
		if each.rule.Match.Ports.First == 0 || i > 0 && each.key <= lastKey(byPort[i-1]) {
			return rulesOf(filed)
		}
	}
	for _, group := range groups(byPort, portBits) {
		// A kernel that refuses the ports of a rarer protocol must not refuse the tree.
		if protocol := group[0].rule.Match.Protocol; protocol == unix.IPPROTO_TCP || protocol == unix.IPPROTO_UDP {
			rules = append(rules, t.byPort(group)...)
		} else {
			rules = append(rules, rulesOf(group)...)
		}
	}
	return rules
}

// lastKey is the key of a rule's last port.
func lastKey(filed filedRule) uint32 {
	ports := filed.rule.Match.Ports
	return filed.key + uint32(max(ports.First, ports.Last)-ports.First)
}

func (t tree) byPort(filed []filedRule) (rules []*spec.FirewallRule) {
	if len(filed) <= leafRules {
		return rulesOf(filed)
	}
	shift := firstDifference(filed)
	var branches []*spec.FirewallRule
	for _, group := range groups(filed, shift) {
		// A range that reaches into the next group stays here, before any branch can take its packets.
		if last := group[len(group)-1]; lastKey(last)>>shift != last.key>>shift {
			rules = append(rules, last.rule)
			group = group[:len(group)-1]
		}
		if len(group) <= 1 {
			rules = append(rules, rulesOf(group)...)
			continue
		}
		first := uint16(group[0].key >> shift << shift)
		match := spec.Match{Protocol: group[0].rule.Match.Protocol, Ports: spec.Ports{First: max(first, 1), Last: first | (1<<shift - 1)}}
		*t.address(&match) = *t.address(&group[0].rule.Match)
		branches = append(branches, t.branch(match, t.byPort(group)))
	}
	return append(rules, branches...)
}

// firstDifference returns how many bits follow the first digit in which sorted keys differ.
func firstDifference(filed []filedRule) (shift int) {
	return (bits.Len32(filed[0].key^filed[len(filed)-1].key) - 1) / digitBits * digitBits
}

// groups cuts sorted rules where their keys differ in more than the last bits.
func groups(filed []filedRule, shift int) (all [][]filedRule) {
	start := 0
	for end := 1; end <= len(filed); end++ {
		if end == len(filed) || filed[end].key>>shift != filed[start].key>>shift {
			all = append(all, filed[start:end])
			start = end
		}
	}
	return all
}

// branch adds a chain, and returns the rule that leads there. The name depends only on the packets that it is for, so
// that a change elsewhere in the tree leaves it alone.
func (t tree) branch(match spec.Match, rules []*spec.FirewallRule) *spec.FirewallRule {
	identity := append(make([]byte, 0, 64), t.root.Name...)
	for _, number := range []uint16{0, uint16(t.number), uint16(t.by), uint16(match.Protocol), match.Ports.First, match.Ports.Last} {
		identity = binary.BigEndian.AppendUint16(identity, number)
	}
	sum := sha256.Sum256(t.address(&match).AppendTo(identity))
	name := (branchPrefix + branchEncoding.EncodeToString(sum[:6]))[:spec.MaxChainName]
	t.chains[t.root.Table.Chain(name)] = rules
	return &spec.FirewallRule{Table: t.root.Table, Chain: t.root.Name, Match: match, Target: spec.Goto{Chain: name}}
}
