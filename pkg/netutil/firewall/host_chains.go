package firewall

import (
	"context"
	"maps"
	"slices"
	"strings"
	"sync/atomic"

	"netagent/pkg/netutil/spec"
)

// HostRule is a rule outside all named namespaces, spelled as iptables-save does.
type HostRule struct {
	IPv6  bool
	Table spec.Table
	// Chain is without the prefix. The built-in chain of that name, if there is one, jumps to it.
	Chain string
	Text  string
}

// HostChains keeps the chains under one prefix in the host's own firewall. That belongs to the operator and to other
// programs, so nothing else in it is touched but for one jump to each chain. Only Doubt may be called concurrently.
type HostChains struct {
	Prefix string
	// AgainstPolicy makes the filter table's chains overrule a policy of DROP and nothing else: they come after the
	// host's own rules, and exist only under that policy.
	AgainstPolicy bool

	// written are the rules that stood after the last reconcile, if known is set.
	written []HostRule
	known   bool
	doubted atomic.Bool
}

// Doubt tells that someone has committed to nftables.
func (c *HostChains) Doubt() { c.doubted.Store(true) }

// Reconcile returns the chains that differ from the rules and, with write, ends the difference.
func (c *HostChains) Reconcile(ctx context.Context, rules []HostRule, write bool) (changes []spec.Change, err error) {
	tools, err := hostIptables(ctx)
	if err != nil {
		return nil, err
	}
	var had [2]bool
	for _, rule := range slices.Concat(c.written, rules) {
		had[familyIndex(rule.IPv6)] = true
	}
	doubted := c.doubted.Swap(false) || !tools.nftables
	known := c.known
	if known && !doubted && slices.Equal(rules, c.written) {
		return nil, nil
	}
	c.known = false
	for _, ipv6 := range []bool{false, true} {
		if known && !had[familyIndex(ipv6)] {
			continue
		}
		made, err := c.reconcileFamily(ctx, tools, ipv6, rules, write)
		changes = append(changes, made...)
		if err != nil {
			return changes, err
		}
	}
	c.written = rules
	c.known = write
	return changes, nil
}

func familyIndex(ipv6 bool) int {
	if ipv6 {
		return 1
	}
	return 0
}

func (c *HostChains) reconcileFamily(ctx context.Context, tools iptablesTools, ipv6 bool, rules []HostRule, write bool) (changes []spec.Change, err error) {
	here := func(start func() error) error { return start() }
	saved, err := runIptables(ctx, here, "", iptablesName(ipv6)+"-save")
	if err != nil {
		return nil, err
	}
	wanted := map[spec.Table]map[string][]string{}
	for _, rule := range rules {
		if rule.IPv6 != ipv6 {
			continue
		}
		if wanted[rule.Table] == nil {
			wanted[rule.Table] = map[string][]string{}
		}
		chain := c.Prefix + "-" + rule.Chain
		wanted[rule.Table][chain] = append(wanted[rule.Table][chain], rule.Text)
	}
	var script strings.Builder
	for _, table := range tableOrder {
		commands, edits := c.editTable(table, c.ownPart(saved, table), wanted[table])
		for _, edit := range edits {
			edit.Detail = iptablesName(ipv6) + " -t " + string(table) + " " + edit.Detail
			changes = append(changes, edit)
		}
		if len(edits) > 0 {
			script.WriteString("*" + string(table) + "\n" + commands + "COMMIT\n")
		}
	}
	if write && len(changes) > 0 {
		if err := tools.restore(ctx, here, ipv6, script.String()); err != nil {
			return nil, err
		}
	}
	return changes, nil
}

// hostTable is our part of a table.
type hostTable struct {
	chains map[string][]string
	// jumps counts the jumps to each chain from its built-in one.
	jumps map[string]int
	// drops holds the built-in chains whose policy is DROP.
	drops map[string]bool
}

// ownPart reads no foreign rule: a host may have tens of thousands.
func (c *HostChains) ownPart(saved string, table spec.Table) hostTable {
	own := hostTable{map[string][]string{}, map[string]int{}, map[string]bool{}}
	_, saved, _ = strings.Cut("\n"+saved, "\n*"+string(table)+"\n")
	saved, _, _ = strings.Cut(saved, "\nCOMMIT\n")
	for line := range strings.SplitSeq(saved, "\n") {
		if strings.HasPrefix(line, ":"+c.Prefix+"-") {
			chain, _, _ := strings.Cut(line[1:], " ")
			own.chains[chain] = nil
		} else if chain, _, drops := strings.Cut(line, " DROP ["); drops {
			own.drops[strings.TrimPrefix(chain, ":")] = true
		} else if rule, found := strings.CutPrefix(line, "-A "); found {
			chain, text, _ := strings.Cut(strings.TrimSpace(rule), " ")
			if _, ours := own.chains[chain]; ours {
				own.chains[chain] = append(own.chains[chain], withPlainProtocol(text))
			} else if target := c.Prefix + "-" + chain; text == "-j "+target {
				own.jumps[target]++
			}
		}
	}
	return own
}

// editTable rewrites each chain that differs. The table is committed as one, so no packet meets half a chain.
func (c *HostChains) editTable(table spec.Table, found hostTable, wanted map[string][]string) (commands string, changes []spec.Change) {
	var flushes, additions, removals strings.Builder
	all := slices.AppendSeq(slices.Collect(maps.Keys(found.chains)), maps.Keys(wanted))
	slices.Sort(all)
	for _, chain := range slices.Compact(all) {
		hook := strings.TrimPrefix(chain, c.Prefix+"-")
		standing, exists := found.chains[chain]
		rules, needed := wanted[chain]
		if c.AgainstPolicy && table == spec.Filter && !found.drops[hook] {
			rules, needed = nil, false
		}
		jumps := 0
		if needed && isBuiltinChain(hook) {
			jumps = 1
		}
		switch {
		case !exists && !needed:
			continue
		case !exists:
			changes = append(changes, spec.Added(spec.KindFirewall, chain))
		case !needed:
			changes = append(changes, spec.Removed(spec.KindFirewall, chain))
			writeLine(&removals, "-X", chain)
		case !slices.Equal(standing, rules) || found.jumps[chain] != jumps:
			changes = append(changes, spec.Changed(spec.KindFirewall, chain))
		default:
			continue
		}
		writeLine(&flushes, ":"+chain, "- [0:0]")
		for _, rule := range rules {
			writeLine(&additions, "-A", chain, rule)
		}
		for range found.jumps[chain] - jumps {
			writeLine(&additions, "-D", hook, "-j", chain)
		}
		if found.jumps[chain] < jumps && c.AgainstPolicy && table == spec.Filter {
			writeLine(&additions, "-A", hook, "-j", chain)
		} else if found.jumps[chain] < jumps {
			writeLine(&additions, "-I", hook, "-j", chain)
		}
	}
	return flushes.String() + additions.String() + removals.String(), changes
}

// ProtocolName spells an IP protocol as a HostRule must.
func ProtocolName(number uint8) string { return protocolName(number) }
