package firewall

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"netagent/pkg/netutil/spec"
)

// holdPrefix is that of the copies that Hold makes. No other agent touches them, and the next reconcile removes them.
const holdPrefix = "netagent-hold"

// Held says which chains to copy. Their names are without the prefix.
type Held struct {
	// Starts are the starts of their names.
	Starts []string
	// Sign, a hyphen and more must name some chain, or nothing is copied.
	Sign  string
	Until time.Time
}

// Hold copies some of a prefix's filter chains, with the jumps to them from its FORWARD chain. The copies go on
// filtering for a while after another agent has emptied the prefix, and then match nothing. That agent's own ACCEPT
// outranks them, as it puts its rules first.
func Hold(ctx context.Context, ns spec.Namespace, prefix string, held Held) (changes []spec.Change, err error) {
	tools, err := hostIptables(ctx)
	if err != nil {
		return nil, err
	}
	// A hand-back may have moved the chains.
	changes, err = tools.hold(ctx, ns, prefix, held)
	otherChanges, otherErr := tools.other().hold(ctx, ns, prefix, held)
	return append(changes, otherChanges...), errors.Join(err, otherErr)
}

func (t iptablesTools) hold(ctx context.Context, ns spec.Namespace, prefix string, held Held) (changes []spec.Change, err error) {
	families, err := t.rulesUnder(ctx, ns, prefix+"-"+held.Sign)
	for family, found := range families {
		if found == nil {
			continue
		}
		var edit rulesetEdit
		edit.addTable(holdPrefix, iptablesName(family == 1), spec.Filter, found[spec.Filter], copyToHold(found[spec.Filter], prefix, held))
		if restoreErr := t.restore(ctx, entering(ns), family == 1, edit.script); restoreErr != nil {
			err = errors.Join(err, fmt.Errorf("hold the firewall of %s: %w", ns, restoreErr))
			continue
		}
		detail := fmt.Sprintf("%s chains %s-*, which filter until %s", iptablesName(family == 1), holdPrefix, held.Until.Format(time.TimeOnly))
		changes = append(changes, spec.Added(spec.KindFirewall, detail))
	}
	return changes, err
}

func copyToHold(filter chainSet, prefix string, held Held) chainSet {
	isHeld := func(chain string) bool {
		return slices.ContainsFunc(held.Starts, func(start string) bool { return strings.HasPrefix(chain, prefix+"-"+start) })
	}
	rename := strings.NewReplacer(prefix+"-", holdPrefix+"-").Replace
	jump := fmt.Sprintf("-m time --datestop %s -j %s-FORWARD", held.Until.UTC().Format("2006-01-02T15:04:05"), holdPrefix)
	copies := chainSet{"FORWARD": {savedRule(jump)}}
	for chain, rules := range filter {
		if !isHeld(chain) && chain != prefix+"-FORWARD" {
			continue
		}
		copies.declare(rename(chain))
		for _, rule := range rules {
			if isHeld(rule.jump()) || isHeld(chain) && rule.jump() != "NFLOG" {
				copies[rename(chain)] = append(copies[rename(chain)], savedRule(rename(string(rule))))
			}
		}
	}
	return copies
}

// endHold comes once our own filters stand. A failure stops nothing else, since the copies run out by themselves.
func (p *pass) endHold(ctx context.Context) {
	for family, found := range p.current.families {
		if _, held := found[spec.Filter][holdPrefix+"-FORWARD"]; !held {
			continue
		}
		edit := editRuleset(holdPrefix, family == 1, found, nil)
		if p.write {
			if err := p.commit(ctx, family, edit); err != nil {
				p.errs = append(p.errs, &spec.ItemError{Kind: spec.KindFirewall, Err: fmt.Errorf("end the hold in %s: %w", p.ns, err)})
				continue
			}
		}
		p.changes = append(p.changes, edit.changes...)
	}
}
