package netutil

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"
)

const (
	// legacyCheckInterval, plus up to as much again, passes between two looks at an iptables-legacy ruleset.
	legacyCheckInterval = 8 * time.Second
	// refusalLifetime is how long a refused rule is not offered again: its module may have been installed since.
	refusalLifetime = 10 * time.Minute
)

// firewall makes namespaces' iptables rules match their plans. Only one reconcile may write to a namespace at a time;
// anything else may run concurrently.
type firewall struct {
	tools func(context.Context) (iptablesTools, error)

	mu      sync.Mutex
	records map[Namespace]firewallRecord
}

// firewallRecord is how the last reconcile left a namespace.
type firewallRecord struct {
	version rulesVersion
	// Under iptables-legacy, digest stands in for version, and is compared at nextCheck.
	digest    [sha256.Size]byte
	nextCheck time.Time
	// refusals is never changed once it is recorded.
	refusals refusals
}

// refusals are the rules that the kernel would not take, by family and text.
type refusals map[string]refusal

type refusal struct {
	cause error
	until time.Time
}

func newFirewall() *firewall {
	return &firewall{tools: hostIptables, records: map[Namespace]firewallRecord{}}
}

func (f *firewall) record(ns Namespace) (firewallRecord, bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	record, known := f.records[ns]
	return record, known
}

// reconcile returns how the namespace differs from the plan and, with write, ends the difference. The filters select
// the flows of the NAT mappings that changed, and count even beside an error. A rule that is invalid or refused is left
// out, and reported as an *ItemError unless isolation depends on it.
func (f *firewall) reconcile(ctx context.Context, ns Namespace, plan Firewall, write bool) ([]Change, []flowFilter, error) {
	if plan.Prefix == "" {
		return nil, nil, nil
	}
	if !isPlainWord(plan.Prefix, maxChainPrefix) {
		return nil, nil, fmt.Errorf("%q is not a prefix for chains", plan.Prefix)
	}
	ctx, cancel := context.WithTimeout(ctx, iptablesTimeout)
	defer cancel()
	tools, err := f.tools(ctx)
	if err != nil {
		return nil, nil, err
	}
	pass := firewallPass{tools: tools, ns: ns, prefix: plan.Prefix, write: write, refusals: refusals{}}
	if pass.current, err = tools.snapshot(ctx, ns); err != nil && (write || !errors.Is(err, fs.ErrNotExist)) {
		return nil, nil, fmt.Errorf("read the firewall of %s: %w", ns, err)
	}
	last, _ := f.record(ns)
	maps.Copy(pass.refusals, last.refusals)
	maps.DeleteFunc(pass.refusals, func(_ string, r refusal) bool { return write && time.Now().After(r.until) })

	pass.reconcileFamily(ctx, 0, plan.IPv4)
	pass.reconcileFamily(ctx, 1, plan.IPv6)
	if write {
		record := pass.finish()
		f.mu.Lock()
		f.records[ns] = record
		f.mu.Unlock()
	}
	return pass.changes, pass.ended, errors.Join(pass.errs...)
}

// changed reports whether anyone has touched the namespace's rules since its last reconcile.
func (f *firewall) changed(ns Namespace) bool {
	record, known := f.record(ns)
	switch {
	case !known:
		return false
	case record.nextCheck.IsZero():
		version, err := readRulesVersion(ns)
		return err != nil || version != record.version
	case time.Now().Before(record.nextCheck):
		return false
	}
	f.mu.Lock()
	if latest, known := f.records[ns]; known {
		latest.nextCheck = nextLegacyCheck()
		f.records[ns] = latest
	}
	f.mu.Unlock()
	tools, err := f.tools(context.Background())
	if err != nil {
		return true
	}
	snapshot, err := tools.snapshot(context.Background(), ns)
	return err != nil || sha256.Sum256([]byte(snapshot.text())) != record.digest
}

func nextLegacyCheck() time.Time {
	return time.Now().Add(legacyCheckInterval + rand.N(legacyCheckInterval))
}

func (f *firewall) forget(ns Namespace) {
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.records, ns)
	_ = os.Remove(snapshotPath(ns))
}

// firewallPass is one reconcile.
type firewallPass struct {
	tools  iptablesTools
	ns     Namespace
	prefix string
	write  bool

	// current follows our writes, with the version that they lead to if nobody else commits meanwhile.
	current  firewallSnapshot
	wrote    bool
	refusals refusals

	changes []Change
	ended   []flowFilter
	errs    []error
}

func (p *firewallPass) reconcileFamily(ctx context.Context, family int, planned []FirewallRule) {
	ipv6, before := family == 1, p.current.families[family]
	rules := p.withoutRefused(ipv6, p.render(ipv6, planned))
	edit := editRuleset(p.prefix, ipv6, before, layOut(p.prefix, ipv6, rules))
	if !p.write || edit.commits == 0 {
		p.changes = append(p.changes, edit.changes...)
		return
	}
	if err := p.commit(ctx, family, edit); err == nil {
		p.changes = append(p.changes, edit.changes...)
	} else {
		// Either the kernel refuses a rule or someone else wrote meanwhile. Mend both, and try once more.
		if ctx.Err() == nil {
			p.findRefused(ctx, ipv6, rules)
			wanted := layOut(p.prefix, ipv6, p.withoutRefused(ipv6, rules))
			err = p.commit(ctx, family, editRuleset(p.prefix, ipv6, p.current.families[family], wanted))
		}
		if err != nil {
			p.errs = append(p.errs, fmt.Errorf("write the firewall of %s: %w", p.ns, err))
		}
		p.changes = append(p.changes, editRuleset(p.prefix, ipv6, before, ownPart(p.prefix, p.current.families[family])).changes...)
	}
	p.ended = append(p.ended, endedFlows(p.prefix, before[NAT], p.current.families[family][NAT])...)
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

func (p *firewallPass) commit(ctx context.Context, family int, edit rulesetEdit) error {
	if edit.commits == 0 {
		return nil
	}
	p.wrote, p.current.stored = true, false
	err := p.tools.restore(ctx, p.ns.Do, family == 1, edit.script)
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

func (p *firewallPass) finish() firewallRecord {
	record := firewallRecord{version: p.current.version}
	if len(p.refusals) > 0 {
		record.refusals = p.refusals
	}
	if !p.tools.nftables {
		record.digest, record.nextCheck = sha256.Sum256([]byte(p.current.text())), nextLegacyCheck()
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

func (p *firewallPass) render(ipv6 bool, planned []FirewallRule) []renderedRule {
	writer := ruleWriter{prefix: p.prefix, ipv6: ipv6, randomFully: p.tools.randomFully}
	rules := make([]renderedRule, 0, len(planned))
	for i := range planned {
		rule := &planned[i]
		if chain, text, err := writer.render(*rule); err != nil {
			p.leaveOut(rule, fmt.Errorf("rule in chain %q of table %q: %w", rule.Chain, rule.Table, err))
		} else {
			rules = append(rules, renderedRule{rule.Table, chain, savedRule(text), rule})
		}
	}
	return rules
}

// isolates reports whether going on without the rule could let traffic through that should be dropped.
func (r *FirewallRule) isolates() bool {
	switch r.Target.(type) {
	case Drop, Jump:
		return true
	}
	return false
}

func (p *firewallPass) leaveOut(rule *FirewallRule, err error) {
	if !rule.isolates() {
		item := &ItemError{Kind: "firewall", Address: rule.Match.Destination.Addr(), Err: err}
		if snat, translates := rule.Target.(SNAT); translates {
			item.Address = snat.To
		}
		err = item
	}
	p.errs = append(p.errs, err)
}

func refusalKey(ipv6 bool, rule renderedRule) string { return iptablesName(ipv6) + " " + rule.String() }

func (p *firewallPass) withoutRefused(ipv6 bool, rules []renderedRule) []renderedRule {
	if len(p.refusals) == 0 {
		return rules
	}
	return slices.DeleteFunc(rules, func(rule renderedRule) bool {
		refused, found := p.refusals[refusalKey(ipv6, rule)]
		if found {
			p.leaveOut(rule.planned, fmt.Errorf("%s is refused: %w", refusalKey(ipv6, rule), refused.cause))
		}
		return found
	})
}

// findRefused bisects the rules in scratch namespaces, since iptables-legacy does not tell which line it disliked.
func (p *firewallPass) findRefused(ctx context.Context, ipv6 bool, rules []renderedRule) {
	var frame, suspects []renderedRule
	for _, rule := range rules {
		if rule.planned.isolates() {
			frame = append(frame, rule)
		} else {
			suspects = append(suspects, rule)
		}
	}
	try := func(some []renderedRule) error {
		edit := editRuleset(p.prefix, ipv6, nil, layOut(p.prefix, ipv6, slices.Concat(frame, some)))
		return p.tools.restore(ctx, inScratchNamespace, ipv6, edit.script)
	}
	var bisect func(some []renderedRule)
	bisect = func(some []renderedRule) {
		switch err := try(some); {
		case err == nil || ctx.Err() != nil:
		case len(some) > 1:
			bisect(some[:len(some)/2])
			bisect(some[len(some)/2:])
		case try(nil) == nil && try(some) != nil: // A passing fault must not be blamed on the rule.
			p.refusals[refusalKey(ipv6, some[0])] = refusal{err, time.Now().Add(refusalLifetime)}
		}
	}
	if len(suspects) > 0 && try(nil) == nil {
		bisect(suspects)
	}
}

// ScopeMarks returns the mark that the mangle chain "scope" under a prefix gives to each device's packets. Live
// connections carry these marks, so a plan that takes a namespace over must keep them. A missing namespace has none.
func (n Namespace) ScopeMarks(prefix string) (ipv4, ipv6 map[string]uint32, err error) {
	tools, err := hostIptables(context.Background())
	if err != nil {
		return nil, nil, err
	}
	snapshot, err := tools.snapshot(context.Background(), n)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil, nil
	} else if err != nil {
		return nil, nil, fmt.Errorf("read the firewall of %s: %w", n, err)
	}
	snapshot.store(n)
	return scopeMarks(snapshot.families[0], prefix), scopeMarks(snapshot.families[1], prefix), nil
}

func scopeMarks(rules ruleset, prefix string) map[string]uint32 {
	marks := map[string]uint32{}
	for _, rule := range rules[Mangle][prefix+"-scope"] {
		value, _, _ := strings.Cut(rule.option("--set-xmark"), "/")
		// A rule that also names a destination is an exception to the device's own mark.
		if mark, err := strconv.ParseUint(value, 0, 32); err == nil && strings.HasPrefix(string(rule), "-i ") {
			marks[strings.Clone(rule.option("-i"))] = uint32(mark)
		}
	}
	return marks
}
