package firewall

import (
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"netagent/pkg/netutil/spec"
)

// The kinds of line in a journal.
const (
	ruleEntry    = "rule "
	addressEntry = "address "
	// unsettledEntry says that the nat table may have changed since flows were last ended.
	unsettledEntry = "unsettled"
)

// Journal keeps a duty to end flows from being lost with the process. Once a NAT rule or an address has gone, the
// kernel no longer tells that it was there. So a file names every rule and address that tracked flows may still
// follow: it grows before a change, and is cut back to the standing rules once the flows have ended.
//
// A file that cannot be read or written stops nothing. It then only fails to cover a kill.
type Journal struct {
	ns spec.Namespace
	// rules, addresses and unsettled are what earlier applies left.
	rules     []savedRule
	addresses []netip.Addr
	unsettled bool
	// noted are the lines that this apply has added to the file.
	noted map[string]bool
	// standing are the rules after this apply. They count only if complete is set.
	standing []savedRule
	complete bool
}

func journalPath(ns spec.Namespace) string {
	return filepath.Join(snapshotDir, filepath.Base(string(ns))+".flows")
}

// OpenJournal reads what earlier applies left. Each apply opens its own.
func OpenJournal(ns spec.Namespace) *Journal {
	text, _ := os.ReadFile(journalPath(ns))
	return parseJournal(ns, string(text))
}

func parseJournal(ns spec.Namespace, text string) *Journal {
	j := &Journal{ns: ns, noted: map[string]bool{}, rules: make([]savedRule, 0, strings.Count(text, "\n"))}
	for line := range strings.Lines(text) {
		entry, whole := strings.CutSuffix(line, "\n")
		if !whole || entry == "" {
			continue
		}
		j.unsettled = j.unsettled || entry == unsettledEntry
		if rule, found := strings.CutPrefix(entry, ruleEntry); found {
			j.rules = append(j.rules, savedRule(rule))
		} else if address, err := netip.ParseAddr(strings.TrimPrefix(entry, addressEntry)); err == nil {
			j.addresses = append(j.addresses, address)
		}
	}
	return j
}

// noteRules comes before a change to a nat table that has these rules.
func (j *Journal) noteRules(rules []savedRule) {
	var entries []string
	for _, rule := range rulesBeyond(rules, j.rules) {
		entries = append(entries, ruleEntry+string(rule))
	}
	if !j.unsettled {
		entries = append(entries, unsettledEntry)
	}
	j.add(entries)
}

// NoteAddress comes before the removal of an address.
func (j *Journal) NoteAddress(address netip.Addr) {
	if !slices.Contains(j.addresses, address) {
		j.add([]string{addressEntry + address.String()})
	}
}

// Addresses are those that earlier applies removed, and whose flows may be left.
func (j *Journal) Addresses() []netip.Addr { return j.addresses }

// KeepRules stands in for Reconcile when a plan leaves the firewall alone.
func (j *Journal) KeepRules() { j.setStanding(j.rules) }

func (j *Journal) setStanding(rules []savedRule) {
	j.standing = rules
	j.complete = true
}

// replaceStanding is setStanding for an apply that knows only some chains' rules, before and after.
func (j *Journal) replaceStanding(before, after []savedRule) {
	surplus := make(map[savedRule]int, len(before))
	for _, rule := range before {
		surplus[rule]++
	}
	standing := make([]savedRule, 0, len(j.rules)+len(after))
	for _, rule := range j.rules {
		if surplus[rule] > 0 {
			surplus[rule]--
		} else {
			standing = append(standing, rule)
		}
	}
	j.setStanding(append(standing, after...))
}

func (j *Journal) add(entries []string) {
	var text strings.Builder
	for _, entry := range entries {
		if !j.noted[entry] {
			j.noted[entry] = true
			writeLine(&text, entry)
		}
	}
	if text.Len() == 0 || os.MkdirAll(snapshotDir, 0o700) != nil {
		return
	}
	if file, err := os.OpenFile(journalPath(j.ns), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600); err == nil {
		_, _ = file.WriteString(text.String())
		_ = file.Close()
	}
}

// rulesBeyond returns the rules that are not among the others.
func rulesBeyond(rules, others []savedRule) []savedRule {
	if slices.Equal(rules, others) {
		return nil
	}
	beyond := make(map[savedRule]bool, len(rules))
	for _, rule := range rules {
		beyond[rule] = true
	}
	for _, rule := range others {
		delete(beyond, rule)
	}
	return slices.DeleteFunc(slices.Clone(rules), func(rule savedRule) bool { return !beyond[rule] })
}

// Settle comes after the flows have ended. An apply that did not get through the firewall leaves the file as it is.
func (j *Journal) Settle() {
	unchanged := len(j.noted) == 0 && !j.unsettled && len(j.addresses) == 0 && slices.Equal(j.rules, j.standing)
	switch {
	case !j.complete || unchanged:
	case len(j.standing) == 0:
		_ = os.Remove(journalPath(j.ns))
	case os.MkdirAll(snapshotDir, 0o700) == nil:
		_ = os.WriteFile(journalPath(j.ns), ruleLines(j.standing), 0o600)
	}
}

func ruleLines(rules []savedRule) []byte {
	const usualLength = 80
	text := make([]byte, 0, usualLength*len(rules))
	for _, rule := range rules {
		text = append(text, ruleEntry...)
		text = append(text, rule...)
		text = append(text, '\n')
	}
	return text
}
