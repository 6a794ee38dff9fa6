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
	// entries are the file's lines now.
	entries map[string]bool
	grown   bool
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
	j := &Journal{ns: ns, entries: map[string]bool{}}
	for line := range strings.Lines(text) {
		entry, whole := strings.CutSuffix(line, "\n")
		if !whole || entry == "" {
			continue
		}
		j.entries[entry] = true
		if rule, found := strings.CutPrefix(entry, ruleEntry); found {
			j.rules = append(j.rules, savedRule(rule))
		} else if address, err := netip.ParseAddr(strings.TrimPrefix(entry, addressEntry)); err == nil {
			j.addresses = append(j.addresses, address)
		}
	}
	j.unsettled = j.entries[unsettledEntry]
	return j
}

// noteRules comes before a change to a nat table that has these rules.
func (j *Journal) noteRules(rules []savedRule) {
	j.add(append(ruleEntries(rules), unsettledEntry))
}

// NoteAddress comes before the removal of an address.
func (j *Journal) NoteAddress(address netip.Addr) {
	j.add([]string{addressEntry + address.String()})
}

// Addresses are those that earlier applies removed, and whose flows may be left.
func (j *Journal) Addresses() []netip.Addr { return j.addresses }

// KeepRules stands in for Reconcile when a plan leaves the firewall alone.
func (j *Journal) KeepRules() { j.setStanding(j.rules) }

func (j *Journal) setStanding(rules []savedRule) {
	j.standing = rules
	j.complete = true
}

func ruleEntries(rules []savedRule) []string {
	entries := make([]string, len(rules))
	for i, rule := range rules {
		entries[i] = ruleEntry + string(rule)
	}
	return entries
}

func (j *Journal) add(entries []string) {
	var text strings.Builder
	for _, entry := range entries {
		if !j.entries[entry] {
			j.entries[entry] = true
			j.grown = true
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

// rulesBeyond returns the rules that earlier applies left, and that are not among these.
func (j *Journal) rulesBeyond(found []savedRule) []savedRule {
	if slices.Equal(j.rules, found) {
		return nil
	}
	present := make(map[savedRule]bool, len(found))
	for _, rule := range found {
		present[rule] = true
	}
	return slices.DeleteFunc(slices.Clone(j.rules), func(rule savedRule) bool { return present[rule] })
}

// Settle comes after the flows have ended. An apply that did not get through the firewall leaves the file as it is.
func (j *Journal) Settle() {
	unchanged := !j.grown && !j.unsettled && len(j.addresses) == 0 && slices.Equal(j.rules, j.standing)
	switch {
	case !j.complete || unchanged:
	case len(j.standing) == 0:
		_ = os.Remove(journalPath(j.ns))
	case os.MkdirAll(snapshotDir, 0o700) == nil:
		_ = os.WriteFile(journalPath(j.ns), []byte(strings.Join(ruleEntries(j.standing), "\n")+"\n"), 0o600)
	}
}
