// Package firewall makes a namespace's iptables rules match a spec.Firewall, and tells which flows must end with a change.
package firewall

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"
	"sync"
	"time"

	"netagent/pkg/netutil/conntrack"
	"netagent/pkg/netutil/spec"
)

// Reconciler makes namespaces' iptables rules match their plans. Only one reconcile may write to a namespace at a time;
// anything else may run concurrently.
type Reconciler struct {
	tools      func(context.Context) (iptablesTools, error)
	usesLegacy chan struct{}
	markLegacy func()

	mu      sync.Mutex
	records map[spec.Namespace]record
}

// record is how the last reconcile left a namespace.
type record struct {
	version rulesVersion
	// Under iptables-legacy, digest stands in for version. compared is the state of the tables that was last compared
	// with it, and differs is the outcome.
	legacy   bool
	digest   [sha256.Size]byte
	compared legacyFingerprint
	differs  bool
	// refusals is never changed once it is recorded.
	refusals refusals
	// good are the rules of the last plan whose filters were written: IPv4, then IPv6. The plan's owner shares them.
	good [2][]spec.FirewallRule
	// filtered is set if the last write left the filter tables as its plan has them.
	filtered bool
	// complete is set if no rule of good was left out, and prefix is what they stand under.
	complete bool
	prefix   string
	// written are the IPv4 chains of good, if a patch has worked them out.
	written plannedChains
}

// New takes a variant of the iptables programs: "-nft", "-legacy", or "" for the host's choice.
func New(variant string) *Reconciler {
	f := &Reconciler{tools: hostIptables, usesLegacy: make(chan struct{}), records: map[spec.Namespace]record{}}
	if variant != "" {
		f.tools = probeOnce(variant)
	}
	f.markLegacy = sync.OnceFunc(func() { close(f.usesLegacy) })
	return f
}

// UsesLegacy is closed once any namespace has been written with iptables-legacy, whose changes send no notice.
func (f *Reconciler) UsesLegacy() <-chan struct{} { return f.usesLegacy }

func (f *Reconciler) record(ns spec.Namespace) (record, bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	record, known := f.records[ns]
	return record, known
}

func (f *Reconciler) setRecord(ns spec.Namespace, last record) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.records[ns] = last
	if last.legacy {
		f.markLegacy()
	}
}

// Reconcile returns how the namespace differs from the plan. Given a journal, which every write needs, it also ends
// the difference; with nil it only compares.
//
// The filters select the flows of the NAT mappings that changed, and count even beside an error. A rule that is
// invalid or refused is left out and reported as a *spec.ItemError, unless isolation depends on it.
func (f *Reconciler) Reconcile(ctx context.Context, ns spec.Namespace, plan spec.Firewall, journal *Journal) ([]spec.Change, []conntrack.Filter, error) {
	p := pass{ns: ns, prefix: plan.Prefix, write: journal != nil, journal: journal}
	err := f.run(ctx, &p, plan)
	if p.write {
		f.noteFiltered(ns, p.filtered)
	}
	return p.changes, p.ended, err
}

func (f *Reconciler) noteFiltered(ns spec.Namespace, filtered bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if last, known := f.records[ns]; known {
		last.filtered = filtered
		f.records[ns] = last
	}
}

// Filters reports whether the last write to a namespace was of this plan, and left its filter tables in force.
func (f *Reconciler) Filters(ns spec.Namespace, plan spec.Firewall) bool {
	last, _ := f.record(ns)
	return last.filtered && slices.Equal(last.good[0], plan.IPv4) && slices.Equal(last.good[1], plan.IPv6)
}

func (f *Reconciler) run(ctx context.Context, p *pass, plan spec.Firewall) (err error) {
	if !isPlainWord(plan.Prefix, maxChainPrefix) {
		return fmt.Errorf("%q is not a prefix for chains", plan.Prefix)
	}
	ctx, cancel := context.WithTimeout(ctx, iptablesTimeout)
	defer cancel()
	p.tools, err = f.tools(ctx)
	if err != nil {
		return err
	}
	// Both families before either is written: a plan that lacks one drop is not worth a part of it.
	planned := [2][]spec.FirewallRule{plan.IPv4, plan.IPv6}
	rendered := [2][]renderedRule{p.render(false, plan.IPv4), p.render(true, plan.IPv6)}
	valid := p.isolationHolds()
	last, known := f.record(p.ns)
	if !valid && (!p.write || !known) {
		return errors.Join(p.errs...)
	}
	p.current, err = p.tools.snapshot(ctx, p.ns)
	if err != nil && (p.write || !errors.Is(err, fs.ErrNotExist)) {
		return fmt.Errorf("read the firewall of %s: %w", p.ns, err)
	}
	p.good = last.good
	p.refusals = refusals{}
	maps.Copy(p.refusals, last.refusals)
	maps.DeleteFunc(p.refusals, func(_ string, r refusal) bool { return p.write && time.Now().After(r.until) })
	if p.write {
		p.found = translatingRules(p.prefix, p.current.families[:]...)
		p.lost = rulesBeyond(p.journal.rules, p.found)
	}

	p.filtered = true
	for family, rules := range rendered {
		if valid && p.reconcileFamily(ctx, family, rules) {
			p.good[family] = planned[family]
		} else {
			p.filtered = false
			p.fallBack(ctx, family)
		}
	}
	if p.filtered {
		p.endHold(ctx)
	}
	if p.filtered && p.write {
		p.keepFilters(plan)
	}
	if p.write {
		f.setRecord(p.ns, p.finish())
	}
	if p.isolationHolds() {
		p.clearOtherBackEnd(ctx)
		p.endOverdueFlows()
	}
	return errors.Join(p.errs...)
}

// Forget drops all that is kept about a namespace, its files too.
func (f *Reconciler) Forget(ns spec.Namespace) {
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.records, ns)
	_ = os.Remove(snapshotPath(ns))
	_ = os.Remove(journalPath(ns))
	DropKeptFilters(ns)
}

// pass is one reconcile.
type pass struct {
	tools  iptablesTools
	ns     spec.Namespace
	prefix string
	write  bool

	// current follows our writes, with the version that they lead to if nobody else commits meanwhile.
	current  snapshot
	wrote    bool
	refusals refusals
	good     [2][]spec.FirewallRule
	filtered bool

	// journal is nil unless the pass writes. found are our translating rules at the start, and lost are those that
	// left by other means than this pass's edit of our chains.
	journal     *Journal
	found, lost []savedRule

	changes []spec.Change
	ended   []conntrack.Filter
	errs    []error
}

// isolationHolds reports whether all that isolation depends on has gone well so far.
func (p *pass) isolationHolds() bool { return spec.OnlyItemErrors(errors.Join(p.errs...)) }

// endOverdueFlows selects the flows that a comparison of our chains before and after cannot find.
func (p *pass) endOverdueFlows() {
	if !p.write {
		return
	}
	standing := p.found
	if p.wrote {
		standing = translatingRules(p.prefix, p.current.families[:]...)
	}
	p.ended = append(p.ended, flowsOfGone(mappingsOf(p.lost), standing)...)
	if p.journal.unsettled {
		p.ended = append(p.ended, conntrack.MissedBy(mappingsOf(standing))...)
	}
	p.journal.setStanding(standing)
}

// fallBack writes the last good rules again. They may have been flushed, or stand beside the marks of a later plan.
func (p *pass) fallBack(ctx context.Context, family int) {
	if good := p.good[family]; len(good) > 0 && ctx.Err() == nil {
		p.reconcileFamily(ctx, family, p.render(family == 1, good))
	}
}

// reconcileFamily returns false if it could not write the filter table.
func (p *pass) reconcileFamily(ctx context.Context, family int, rules []renderedRule) (filtered bool) {
	ipv6 := family == 1
	before := p.current.families[family]
	rules = p.withoutRefused(ipv6, rules)
	edit := editRuleset(p.prefix, ipv6, before, layOut(p.prefix, ipv6, rules))
	if !p.write || edit.commits == 0 {
		p.changes = append(p.changes, edit.changes...)
		return true
	}
	filtered = true
	if err := p.commit(ctx, family, edit); err == nil {
		p.changes = append(p.changes, edit.changes...)
	} else {
		wanted := layOut(p.prefix, ipv6, rules)
		// Either the kernel refuses a rule or someone else wrote meanwhile. Mend both, and try once more.
		if ctx.Err() == nil {
			p.findRefused(ctx, ipv6, rules)
			wanted = layOut(p.prefix, ipv6, p.withoutRefused(ipv6, rules))
			err = p.commit(ctx, family, editRuleset(p.prefix, ipv6, p.current.families[family], wanted))
		}
		if err != nil {
			p.errs = append(p.errs, fmt.Errorf("write the firewall of %s: %w", p.ns, err))
			filtered = !editRuleset(p.prefix, ipv6, p.current.families[family], wanted).editsFilter
		}
		p.changes = append(p.changes, editRuleset(p.prefix, ipv6, before, ownPart(p.prefix, p.current.families[family])).changes...)
	}
	p.ended = append(p.ended, endedFlows(p.prefix, before[spec.NAT], p.current.families[family][spec.NAT])...)
	return filtered
}

// ownPart strips a ruleset of what is foreign, which makes it one that editRuleset can aim for.
func ownPart(prefix string, rules ruleset) ruleset {
	own := ruleset{}
	for name, table := range rules {
		own[name] = chainSet{}
		for chain, all := range table {
			if !ownsChain(prefix, chain) && !isSharedChain(chain) && !isBuiltinChain(chain) {
				continue
			}
			own[name].declare(chain)
			for _, rule := range all {
				if ownsChain(prefix, chain) || ownsChain(prefix, rule.jump()) || isSharedChain(rule.jump()) {
					own[name][chain] = append(own[name][chain], rule.bare())
				}
			}
		}
	}
	return own
}

func (p *pass) commit(ctx context.Context, family int, edit rulesetEdit) error {
	if edit.commits == 0 {
		return nil
	}
	if edit.editsNAT {
		p.journal.noteRules(p.found)
	}
	p.wrote = true
	p.current.stored = false
	p.current.fingerprint = 0
	err := p.tools.restore(ctx, entering(p.ns), family == 1, edit.script)
	if err == nil {
		p.current.families[family] = edit.result
		if p.current.version != (rulesVersion{}) {
			p.current.version.generation += uint32(edit.commits)
		}
		return nil
	}
	// The tables before the one that failed have changed.
	_ = os.Remove(snapshotPath(p.ns))
	if now, readErr := p.tools.snapshot(ctx, p.ns); readErr == nil {
		p.current = now
	} else {
		p.current.version = rulesVersion{}
	}
	return err
}

func (p *pass) finish() record {
	record := record{version: p.current.version, good: p.good, complete: len(p.errs) == 0, prefix: p.prefix}
	if len(p.refusals) > 0 {
		record.refusals = p.refusals
	}
	if !p.tools.nftables {
		record.legacy = true
		record.digest = p.current.digest()
		record.compared = p.current.fingerprint
		return record
	}
	if p.wrote {
		if version, err := readRulesVersion(p.ns); err != nil || version != record.version {
			record.version = rulesVersion{}
			return record
		}
	}
	p.current.store(p.ns)
	return record
}

func (p *pass) render(ipv6 bool, planned []spec.FirewallRule) []renderedRule {
	return p.renderChains(ipv6, chainsOf(planned).withTrees())
}

func (p *pass) renderChains(ipv6 bool, chains plannedChains) (rules []renderedRule) {
	writer := ruleWriter{prefix: p.prefix, ipv6: ipv6, randomFully: p.tools.randomFully}
	for _, key := range chains.sortedKeys() {
		for _, rule := range chains[key] {
			placed := *rule
			placed.Chain = key.Name
			if chain, text, err := writer.render(placed); err != nil {
				p.leaveOut(rule, fmt.Errorf("rule in chain %q of table %q: %w", rule.Chain, rule.Table, err))
			} else {
				rules = append(rules, renderedRule{rule.Table, chain, savedRule(text), rule})
			}
		}
	}
	return rules
}

// isolates reports whether going on without the rule could let traffic through that should be dropped.
func isolates(r *spec.FirewallRule) bool {
	switch r.Target.(type) {
	case spec.Accept, spec.SetMark, spec.SaveMark, spec.RestoreMark, spec.SNAT, spec.DNAT, spec.Redirect, spec.FillChecksum, spec.Helper, spec.NoTrack,
		spec.NFLog:
		return false
	}
	return true // a drop, a jump, or a target of which nothing is known
}

func (p *pass) leaveOut(rule *spec.FirewallRule, err error) {
	if !isolates(rule) {
		item := &spec.ItemError{Kind: spec.KindFirewall, Address: rule.Match.Destination.Addr(), Err: err}
		if snat, translates := rule.Target.(spec.SNAT); translates {
			item.Address = snat.To
		}
		err = item
	}
	p.errs = append(p.errs, err)
}
