package firewall

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"netagent/pkg/netutil/spec"
)

// The chains that Neutron's agents share, whatever their prefix.
const (
	filterTopChain         = "neutron-filter-top"
	postroutingBottomChain = "neutron-postrouting-bottom"
)

// maxChainEdits is where rewriting a chain gets cheaper than editing it: iptables walks the chain for each edit.
const maxChainEdits = 64

// stockHooks are the built-in chains that get a prefixed twin in a table that is in use.
var stockHooks = map[spec.Table][]string{
	spec.Raw:    {"PREROUTING", "OUTPUT"},
	spec.Mangle: builtinChains,
	spec.Filter: {"INPUT", "FORWARD", "OUTPUT"},
	spec.NAT:    {"PREROUTING", "OUTPUT", "POSTROUTING"},
}

// renderedRule is a rule of a plan, in iptables' words.
type renderedRule struct {
	table   spec.Table
	chain   string
	text    savedRule
	planned *spec.FirewallRule
}

func (r renderedRule) String() string {
	return fmt.Sprintf("-t %s -A %s %s", r.table, r.chain, r.text)
}

// layOut puts rules into their chains, and hooks those in as the stock agents do.
func layOut(prefix string, ipv6 bool, rules []renderedRule) ruleset {
	wanted := ruleset{}
	for _, rule := range rules {
		if wanted[rule.table] == nil {
			wanted[rule.table] = chainSet{}
		}
		table := wanted[rule.table]
		table[rule.chain] = append(table[rule.chain], rule.text)
		switch rule.planned.Target.(type) {
		case spec.Jump, spec.Goto:
			table.declare(rule.text.jump())
		}
	}
	for name, table := range wanted {
		if name == spec.Filter {
			table.addJump("FORWARD", filterTopChain)
			table.addJump("OUTPUT", filterTopChain)
			table.addJump(filterTopChain, prefix+"-local")
		}
		// For IPv6 the stock agents hook nat PREROUTING alone.
		sparse := name == spec.NAT && ipv6
		for _, hook := range builtinChains {
			_, used := table[prefix+"-"+hook]
			if slices.Contains(stockHooks[name], hook) && (used || !sparse) || used && name == spec.NAT && hook == "INPUT" {
				table.addJump(hook, prefix+"-"+hook)
			}
		}
		if _, used := table[prefix+"-snat"]; name == spec.NAT && (used || !sparse) {
			table.addJump("POSTROUTING", postroutingBottomChain)
			table.addJump(postroutingBottomChain, prefix+"-snat")
		}
	}
	return wanted
}

func (c chainSet) declare(chain string) {
	if _, exists := c[chain]; !exists {
		c[chain] = nil
	}
}

func (c chainSet) addJump(from, to string) {
	c[from] = append(c[from], savedRule("-j "+to))
	c.declare(to)
}

func isSharedChain(chain string) bool {
	return chain == filterTopChain || chain == postroutingBottomChain
}

func ownsChain(prefix, chain string) bool {
	rest, found := strings.CutPrefix(chain, prefix)
	return found && strings.HasPrefix(rest, "-") && !isSharedChain(chain)
}

// rulesetEdit is the way from one ruleset to another.
type rulesetEdit struct {
	// script is for iptables-restore --noflush, which commits it table by table.
	script                string
	commits               int
	editsFilter, editsNAT bool
	changes               []spec.Change
	result                ruleset
}

func editRuleset(prefix string, ipv6 bool, found, wanted ruleset) rulesetEdit {
	var edit rulesetEdit
	for _, name := range tableOrder {
		edit.addTable(prefix, iptablesName(ipv6), name, found[name], wanted[name])
	}
	return edit
}

// addTable appends the edit of one table. The program is what its changes are told under.
func (e *rulesetEdit) addTable(prefix, program string, name spec.Table, found, wanted chainSet) {
	table := tableEdit{prefix: prefix, label: program + " -t " + string(name), result: chainSet{}}
	maps.Copy(table.result, found)
	table.editTo(wanted)
	if e.result == nil {
		e.result = ruleset{}
	}
	e.result[name] = table.result
	if len(table.changes) > 0 {
		e.script += "*" + string(name) + "\n" + table.declarations.String() + table.commands.String() + "COMMIT\n"
		e.commits++
		e.editsFilter = e.editsFilter || name == spec.Filter
		e.editsNAT = e.editsNAT || name == spec.NAT
		e.changes = append(e.changes, table.changes...)
	}
}

// ChangesFilter reports whether a change is one to a filter table.
func ChangesFilter(change spec.Change) bool {
	return change.Kind == spec.KindFirewall && strings.Contains(change.Detail, " -t "+string(spec.Filter)+" ")
}

func iptablesName(ipv6 bool) string {
	if ipv6 {
		return "ip6tables"
	}
	return "iptables"
}

// tableEdit changes result step by step, and notes the commands that do the same to the kernel.
type tableEdit struct {
	prefix, label          string
	result                 chainSet
	declarations, commands strings.Builder
	changes                []spec.Change
}

func (e *tableEdit) note(action spec.Action, words ...string) {
	e.changes = append(e.changes, spec.Change{Kind: spec.KindFirewall, Action: action, Detail: e.label + " " + strings.Join(words, " ")})
}

func (e *tableEdit) editTo(wanted chainSet) {
	for _, chain := range slices.Sorted(maps.Keys(wanted)) {
		if _, exists := e.result[chain]; !exists && !isBuiltinChain(chain) {
			writeLine(&e.declarations, ":"+chain, "- [0:0]")
			e.note(spec.ActionAdd, "-N", chain)
			e.result[chain] = nil
		}
	}
	chains := slices.Sorted(maps.Keys(e.result))
	for _, chain := range chains {
		if ownsChain(e.prefix, chain) {
			e.editOwnChain(chain, wanted[chain])
		} else if isSharedChain(chain) {
			e.editJumps(chain, wanted[chain])
		}
	}
	for _, hook := range builtinChains {
		e.editJumps(hook, wanted[hook])
	}
	for _, chain := range chains {
		_, needed := wanted[chain]
		ours := ownsChain(e.prefix, chain) || isSharedChain(chain)
		// The kernel keeps a chain that a foreign rule jumps to, so that one is only emptied.
		if ours && !needed && len(e.result[chain]) == 0 && !e.isJumpedTo(chain) {
			writeLine(&e.commands, "-X", chain)
			e.note(spec.ActionRemove, "-N", chain)
			delete(e.result, chain)
		}
	}
}

func (e *tableEdit) isJumpedTo(target string) bool {
	for chain, rules := range e.result {
		if !ownsChain(e.prefix, chain) && slices.ContainsFunc(rules, func(r savedRule) bool { return r.jump() == target }) {
			return true
		}
	}
	return false
}

// editJumps sets our jumps in a built-in or shared chain, around the foreign rules.
func (e *tableEdit) editJumps(chain string, wanted []savedRule) {
	var ours, foreign []savedRule
	for _, rule := range e.result[chain] {
		target := rule.jump()
		// A jump to a shared chain stays while another prefix has rules there.
		shared := isSharedChain(target) && (len(e.result[target]) == 0 || slices.Contains(wanted, rule.bare()))
		if shared || ownsChain(e.prefix, target) || chain == "FORWARD" && rule.acceptsTunnel() {
			ours = append(ours, rule)
		} else {
			foreign = append(foreign, rule)
		}
	}
	if sameRules(ours, wanted) {
		return
	}
	for _, rule := range ours {
		writeLine(&e.commands, "-D", chain, string(rule))
	}
	for i, rule := range wanted {
		if rule.jump() == postroutingBottomChain {
			i = len(foreign)
		}
		e.insert(chain, i, len(foreign), rule)
		foreign = slices.Insert(foreign, i, rule)
	}
	e.noteDifference(chain, ours, wanted)
	e.result[chain] = foreign
}

// acceptsTunnel tells the rules that strongSwan adds for a stock agent's tunnels. They would pass by every filter.
func (r savedRule) acceptsTunnel() bool {
	return r.jump() == "ACCEPT" && strings.Contains(string(r), " --pol ipsec --reqid ")
}

// insert appends where it can, since iptables then need not read the chain.
func (e *tableEdit) insert(chain string, index, length int, rule savedRule) {
	if index == length {
		writeLine(&e.commands, "-A", chain, string(rule))
	} else {
		writeLine(&e.commands, "-I", chain, strconv.Itoa(index+1), string(rule))
	}
}

func sameRules(found, wanted []savedRule) bool {
	return slices.EqualFunc(found, wanted, func(a, b savedRule) bool { return a == b || a.bare() == b })
}

func (e *tableEdit) editOwnChain(chain string, wanted []savedRule) {
	found := e.result[chain]
	if sameRules(found, wanted) {
		return
	}
	e.noteDifference(chain, found, wanted)
	e.result[chain] = wanted

	// Keep the rules that already stand in the wanted order.
	place := make(map[savedRule]int, len(wanted))
	for i, rule := range slices.Backward(wanted) {
		place[rule] = i
	}
	kept := make([]bool, len(wanted))
	var stale []int
	last := -1
	for i, rule := range found {
		if at, isWanted := place[rule.bare()]; isWanted && at > last {
			kept[at] = true
			last = at
		} else {
			stale = append(stale, i)
		}
	}
	length := len(found) - len(stale)
	if len(found) > 0 && (length == 0 || len(stale)+len(wanted)-length > maxChainEdits) {
		writeLine(&e.commands, "-F", chain)
		stale = nil
		length = 0
		clear(kept)
	}
	for _, i := range slices.Backward(stale) {
		writeLine(&e.commands, "-D", chain, strconv.Itoa(i+1))
	}
	for i, rule := range wanted {
		if !kept[i] {
			e.insert(chain, i, length, rule)
			length++
		}
	}
}

// noteDifference describes two lists of rules that differ.
func (e *tableEdit) noteDifference(chain string, found, wanted []savedRule) {
	noted := len(e.changes)
	surplus := make(map[savedRule]int, len(found))
	for _, rule := range found {
		surplus[rule.bare()]++
	}
	for _, rule := range wanted {
		surplus[rule]--
		if surplus[rule] < 0 {
			e.note(spec.ActionAdd, "-A", chain, string(rule))
		}
	}
	for _, rule := range found {
		rule = rule.bare()
		if surplus[rule] > 0 {
			surplus[rule]--
			e.note(spec.ActionRemove, "-A", chain, string(rule))
		}
	}
	if len(e.changes) == noted {
		e.note(spec.ActionChange, "order of", chain)
	}
}
