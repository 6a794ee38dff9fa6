package firewall

import (
	"context"
	"net/netip"
	"os"
	"slices"
	"strings"

	"netagent/pkg/netutil/conntrack"
	"netagent/pkg/netutil/spec"
)

// fewRules are reconciled in full, which costs little and keeps their snapshot for the next start.
const fewRules = 100

// Patch is a Reconcile that writes, for a plan that differs little from the last. If nobody else has committed since,
// and only IPv4 rules of the nat and mangle tables differ, it reads no rule and renders only the chains that change.
func (f *Reconciler) Patch(ctx context.Context, ns spec.Namespace, plan spec.Firewall, journal *Journal) ([]spec.Change, []conntrack.Filter, error) {
	p := pass{ns: ns, prefix: plan.Prefix, write: true, journal: journal}
	if f.patch(ctx, &p, plan) {
		return p.changes, p.ended, nil
	}
	return f.Reconcile(ctx, ns, plan, journal)
}

func (f *Reconciler) patch(ctx context.Context, p *pass, plan spec.Firewall) (done bool) {
	last, _ := f.record(p.ns)
	known := last.filtered && last.complete && !last.legacy && last.prefix == plan.Prefix && !p.journal.unsettled
	if !known || len(plan.IPv4) <= fewRules || !slices.Equal(last.good[1], plan.IPv6) {
		return false
	}
	if last.written == nil {
		last.written = chainsOf(last.good[0]).withTrees()
	}
	written := chainsOf(plan.IPv4).withTrees()
	old, wanted, patchable := differingChains(last.written, written)
	if !patchable {
		return false
	}
	var err error
	p.tools, err = f.tools(ctx)
	if err != nil {
		return false
	}
	before, after := p.spell(old), p.spell(wanted)
	if version, err := readRulesVersion(p.ns); err != nil || version != last.version || len(p.errs) > 0 {
		return false
	}

	edit := editRuleset(p.prefix, false, before, after)
	left, came := translatingRules(p.prefix, before), translatingRules(p.prefix, after)
	if edit.commits > 0 {
		p.journal.noteRules(left)
		_ = os.Remove(snapshotPath(p.ns))
		if err := p.tools.restore(ctx, entering(p.ns), false, edit.script); err != nil {
			p.journal.unsettled = true
			return false
		}
	}
	last.good = [2][]spec.FirewallRule{plan.IPv4, plan.IPv6}
	last.written = written
	last.version.generation += uint32(edit.commits) // if anyone else has committed meanwhile, Changed tells
	f.setRecord(p.ns, last)
	p.changes = edit.changes
	p.ended = p.flowsBetween(mappingsOf(left), mappingsOf(came), plan.IPv4)
	p.journal.replaceStanding(left, came)
	return true
}

// differingChains returns those that differ between two plans, as they are in each.
func differingChains(old, wanted plannedChains) (before, after plannedChains, patchable bool) {
	before, after = plannedChains{}, plannedChains{}
	for key, rules := range old {
		others, stays := wanted[key]
		if !stays || !slices.EqualFunc(rules, others, func(a, b *spec.FirewallRule) bool { return *a == *b }) {
			before[key] = rules
		}
	}
	for key, rules := range wanted {
		_, was := old[key]
		if _, differs := before[key]; differs || !was {
			after[key] = rules
		}
	}
	for _, key := range slices.Concat(before.sortedKeys(), after.sortedKeys()) {
		// Any other chain that comes, goes or empties may take a hook with it.
		isBranch := strings.HasPrefix(key.Name, branchPrefix) && len(before[key])+len(after[key]) > 0
		if !mayHaveTrees(key.Table) || !isBranch && (len(before[key]) == 0 || len(after[key]) == 0) {
			return nil, nil, false
		}
	}
	return before, after, true
}

// spell renders some IPv4 chains, without hooks.
func (p *pass) spell(chains plannedChains) ruleset {
	spelled := ruleset{spec.NAT: {}, spec.Mangle: {}}
	for key := range chains {
		spelled[key.Table].declare(p.prefix + "-" + key.Name)
	}
	for _, rule := range p.renderChains(false, chains) {
		spelled[rule.table][rule.chain] = append(spelled[rule.table][rule.chain], rule.text)
	}
	return spelled
}

// flowsBetween is endedFlows for the mappings of some chains, before and after. It changes both sets.
func (p *pass) flowsBetween(gone, came map[conntrack.Mapping]bool, planned []spec.FirewallRule) []conntrack.Filter {
	for mapping := range gone {
		if came[mapping] {
			delete(gone, mapping)
			delete(came, mapping)
		}
	}
	return append(conntrack.MissedBy(came), flowsOfGone(gone, p.rulesTranslatingLike(gone, planned))...)
}

// rulesTranslatingLike renders the rules that translate to the same address as one of the mappings.
func (p *pass) rulesTranslatingLike(mappings map[conntrack.Mapping]bool, planned []spec.FirewallRule) (rules []savedRule) {
	targets := map[netip.Addr]bool{}
	for mapping := range mappings {
		targets[mapping.To] = true
	}
	writer := ruleWriter{prefix: p.prefix}
	for i := range planned {
		var to netip.Addr
		switch target := planned[i].Target.(type) {
		case spec.SNAT:
			to = target.To
		case spec.DNAT:
			to = target.To
		}
		if targets[to] {
			_, text, _ := writer.render(planned[i]) // it stands in the kernel
			rules = append(rules, savedRule(text))
		}
	}
	return rules
}
