package config

import (
	"fmt"
	"slices"
	"strings"
	"sync"
)

// Severity is what follows from a Diagnostic.
type Severity int

// The severities.
const (
	// Note is a setting for machinery that netagent does not have. Nothing is lost with it.
	Note Severity = iota
	// Warning is a setting whose effect the operator loses.
	Warning
	// Fatal stops the start.
	Fatal
)

// Diagnostic is a fault in the configuration, or a setting that is not honoured. It holds no secret.
type Diagnostic struct {
	Severity Severity
	// Origin is "file:line", or the name of an environment variable. Origin and Setting may be empty.
	Origin, Setting, Text string
}

func (r Diagnostic) String() string {
	return strings.Join(slices.DeleteFunc([]string{r.Origin, r.Setting, r.Text}, func(s string) bool { return s == "" }), ": ")
}

// diagnostic quotes the first line of the value as it was written, since substitution or a stray indent could bring a
// secret into it. It quotes nothing of a secret, or of an option that we do not know to be none.
func (e entry) diagnostic(severity Severity, text string) Diagnostic {
	setting := e.String()
	if catalog()[e.name].quotable {
		setting += " = " + e.quoted()
	}
	return Diagnostic{Severity: severity, Origin: e.origin, Setting: setting, Text: text}
}

func (e entry) quoted() string {
	firstLine, _, _ := strings.Cut(e.value, "\n")
	return fmt.Sprintf("%.80q", firstLine)
}

type catalogEntry struct{ read, quotable bool }

// catalog holds every name that means something to a stock agent or to netagent.
var catalog = sync.OnceValue(func() map[name]catalogEntry {
	known := map[name]catalogEntry{}
	for _, group := range unhonoured {
		for _, n := range group.names() {
			known[n] = catalogEntry{}
		}
	}
	for _, o := range allOptions() {
		known[o.name] = catalogEntry{read: true, quotable: !o.secret}
	}
	for former := range deprecatedNames {
		known[former] = catalogEntry{read: true}
	}
	return known
})

// misspellings finds assignments that oslo.config would pass over in silence, though they were surely meant to count.
// In a file of one role every unknown key is such a case, while neutron.conf is full of the server's.
func misspellings(entries []entry, roleFile bool) (diagnostics []Diagnostic) {
	for _, e := range entries {
		meant := name{strings.ToLower(strings.TrimSpace(e.section)), strings.ReplaceAll(strings.ToLower(e.key), "-", "_")}
		if meant.section == strings.ToLower(defaultSection) {
			meant.section = defaultSection
		}
		_, known := catalog()[e.name]
		switch {
		case known:
		case catalog()[meant].read:
			diagnostics = append(diagnostics, e.diagnostic(Warning, "is ignored, as by the stock agents: write "+meant.String()))
		case roleFile:
			diagnostics = append(diagnostics, e.diagnostic(Warning, "is no option that netagent knows, and is ignored"+sectionHint(meant.key)))
		}
		for _, key := range swallowedKeys(e) {
			diagnostics = append(diagnostics, e.diagnostic(Warning, key+" below it is indented, and so only a part of this value"))
		}
	}
	return diagnostics
}

// swallowedKeys returns, once each, the options that continuation lines seem to set.
func swallowedKeys(e entry) (keys []string) {
	for _, line := range strings.Split(e.value, "\n")[1:] {
		key, _, _ := strings.Cut(line, "=")
		key = strings.TrimSpace(key)
		if catalog()[name{e.section, key}].read && !slices.Contains(keys, key) {
			keys = append(keys, key)
		}
	}
	return keys
}

func sectionHint(key string) string {
	for _, o := range allOptions() {
		if o.key == key {
			return "; it belongs in [" + o.section + "]"
		}
	}
	return ""
}
