package firewall

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"

	"github.com/google/renameio/v2"

	"netagent/pkg/netutil/spec"
)

// keptFilters are a namespace's filter rules as they were last written. With them, a process that has no plan yet can
// undo a flush.
type keptFilters struct {
	Prefix   string               `json:"prefix"`
	NFTables bool                 `json:"nftables"`
	Families [2]chainSet          `json:"families"`
	Guarded  []spec.GuardedDevice `json:"guarded"`
}

func keptPath(ns spec.Namespace) string {
	return filepath.Join(snapshotDir, filepath.Base(string(ns))+".filters")
}

// DropKeptFilters is for a namespace whose rules another agent will write.
func DropKeptFilters(ns spec.Namespace) { _ = os.Remove(keptPath(ns)) }

func ownFilters(prefix string, rules ruleset) chainSet {
	return ownPart(prefix, ruleset{spec.Filter: rules[spec.Filter]})[spec.Filter]
}

// keepFilters ignores failures, which only leave a flush to wait for the next plan.
func (p *pass) keepFilters(plan spec.Firewall) {
	if !plan.Confines {
		DropKeptFilters(p.ns)
		return
	}
	kept := keptFilters{Prefix: p.prefix, NFTables: p.tools.nftables, Guarded: plan.Guarded}
	for family, rules := range p.current.families {
		kept.Families[family] = ownFilters(p.prefix, rules)
	}
	text, err := json.Marshal(kept)
	if before, _ := os.ReadFile(keptPath(p.ns)); err != nil || bytes.Equal(text, before) || os.MkdirAll(snapshotDir, 0o700) != nil {
		return
	}
	_ = renameio.WriteFile(keptPath(p.ns), text, 0o600, renameio.WithTempDir(snapshotDir))
}

// HasKeptFilters reports whether RestoreFilters has anything to go by.
func HasKeptFilters(ns spec.Namespace) bool {
	_, err := os.Stat(keptPath(ns))
	return err == nil
}

// RestoreFilters puts back the filter rules that have gone since any process wrote a plan that Confines, and
// returns that plan's guarded devices if any had. A rule that is new under the prefix is a sign of another agent, whose
// rules then stay as they are. It counts as a reconcile.
func (f *Reconciler) RestoreFilters(ctx context.Context, ns spec.Namespace) (changes []spec.Change, exposed []spec.GuardedDevice, err error) {
	var kept keptFilters
	text, err := os.ReadFile(keptPath(ns))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil, nil
	}
	if err := errors.Join(err, json.Unmarshal(text, &kept)); err != nil {
		return nil, nil, fmt.Errorf("read %s: %w", keptPath(ns), err)
	}
	ctx, cancel := context.WithTimeout(ctx, iptablesTimeout)
	defer cancel()
	last, _ := f.record(ns)
	p := pass{ns: ns, prefix: kept.Prefix, good: last.good, refusals: last.refusals}
	p.tools, err = f.tools(ctx)
	if err != nil || p.tools.nftables != kept.NFTables {
		return nil, nil, err // the rules are in force in the other back end
	}
	p.current, err = p.tools.snapshot(ctx, ns)
	if err != nil {
		return nil, nil, fmt.Errorf("read the firewall of %s: %w", ns, err)
	}
	defer func() { f.setRecord(ns, p.finish()) }()
	for family, rules := range p.current.families {
		if !kept.Families[family].holds(ownFilters(p.prefix, rules)) {
			return nil, nil, nil
		}
	}
	for family, wanted := range kept.Families {
		found := p.current.families[family]
		edit := rulesetEdit{result: maps.Clone(found)}
		edit.addTable(p.prefix, iptablesName(family == 1), spec.Filter, found[spec.Filter], wanted)
		if edit.commits == 0 {
			continue
		}
		exposed = kept.Guarded
		if commitErr := p.commit(ctx, family, edit); commitErr != nil {
			err = errors.Join(err, fmt.Errorf("write the firewall of %s: %w", ns, commitErr))
			continue
		}
		changes = append(changes, edit.changes...)
	}
	return changes, exposed, err
}

// holds reports whether each rule of the other set is in the same chain of this one.
func (c chainSet) holds(other chainSet) bool {
	for chain, rules := range other {
		known := make(map[savedRule]bool, len(c[chain]))
		for _, rule := range c[chain] {
			known[rule] = true
		}
		for _, rule := range rules {
			if !known[rule] {
				return false
			}
		}
	}
	return true
}
