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
	return fmt.Sprintf("%.80q", withoutPassword(firstLine))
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

// foldNotes gives the harmless settings one diagnostic between them.
func foldNotes(notes []Diagnostic) []Diagnostic {
	if len(notes) == 0 {
		return nil
	}
	var settings []string
	for _, note := range notes {
		setting, _, _ := strings.Cut(note.Setting, " = ")
		if !slices.Contains(settings, setting) {
			settings = append(settings, setting)
		}
	}
	return []Diagnostic{{Severity: Note, Text: "nothing is lost without " + strings.Join(settings, ", ") + "; `netagent config` says why"}}
}
