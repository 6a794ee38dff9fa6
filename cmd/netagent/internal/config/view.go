package config

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// Limits on $name substitution.
const (
	maxValueBytes = 64 << 10
	maxNesting    = 16
)

const builtIn = "the default"

// view is what one role sees of the files, the environment and the flags.
type view struct {
	// entries holds the assignment that counts for each name, defaults included.
	entries map[name]entry
	// displaced holds the assignment that counted before it, and inRoleFile whether it is from a file of one role.
	displaced  map[name]entry
	inRoleFile map[name]bool
	// expanded holds failures too, so that each value is read once however many refer to it.
	expanded map[name]expansion
}

type expansion struct {
	value string
	// confidential is set if a secret, or a key that may be one, went into the value.
	confidential bool
	err          error
}

// assign overrides earlier assignments. A key's former spelling counts as the key.
func (v *view) assign(entries ...entry) { v.assignFrom(false, entries...) }

func (v *view) assignFrom(roleFile bool, entries ...entry) {
	for _, e := range entries {
		if current, renamed := deprecatedNames[e.name]; renamed {
			e.name = current
		}
		v.displaced[e.name] = v.entries[e.name]
		v.entries[e.name] = e
		v.inRoleFile[e.name] = roleFile
	}
}

func environmentVariable(n name) string {
	return "OS_" + strings.ToUpper(n.section) + "__" + strings.ToUpper(n.key)
}

// environmentEntries reads the variables of the form OS_SECTION__KEY.
func environmentEntries(environment []string) []entry {
	var entries []entry
	for _, assignment := range environment {
		variable, value, _ := strings.Cut(assignment, "=")
		section, key, _ := strings.Cut(strings.TrimPrefix(variable, "OS_"), "__")
		if n := (name{sectionName(section), strings.ToLower(key)}); environmentVariable(n) == variable {
			entries = append(entries, entry{n, value, variable})
		}
	}
	return entries
}

var reference = regexp.MustCompile(`\\\$|\$\$|\$[A-Za-z_][\w.]*|\$\{[A-Za-z_][\w.]*\}`)

// expand returns an option's value after substitution.
func (v *view) expand(n name) (string, error) {
	result := v.expandWithin(n, nil)
	return result.value, result.err
}

// expandWithin takes the options that are waiting for this one.
func (v *view) expandWithin(n name, within []name) expansion {
	if result, done := v.expanded[n]; done {
		return result
	}
	if slices.Contains(within, n) {
		return expansion{err: fmt.Errorf("the value of %s refers to itself", n)}
	}
	if len(within) > maxNesting {
		return expansion{err: fmt.Errorf("$names nest more than %d deep", maxNesting)}
	}
	v.expanded[n] = v.substitute(v.entries[n], within)
	return v.expanded[n]
}

func (v *view) substitute(e entry, within []name) expansion {
	var result strings.Builder
	confidential := !catalog()[e.name].quotable
	rest, size := e.value, len(e.value)
	for {
		at := reference.FindStringIndex(rest)
		if at == nil {
			return expansion{value: result.String() + rest, confidential: confidential}
		}
		part := v.dereference(rest[at[0]:at[1]], e.name, within)
		if part.err != nil {
			return part
		}
		size += len(part.value)
		if size > maxValueBytes {
			return expansion{err: errors.New("the value grows past 64 KiB")}
		}
		result.WriteString(rest[:at[0]] + part.value)
		confidential = confidential || part.confidential
		rest = rest[at[1]:]
	}
}

// dereference returns what $key, ${section.key} or an escaped dollar sign stands for in the value of an option.
func (v *view) dereference(written string, in name, within []name) expansion {
	if written == "$$" || written == `\$` {
		return expansion{value: "$"}
	}
	target := name{in.section, strings.Trim(written, "${}")}
	if section, key, dotted := strings.Cut(target.key, "."); dotted {
		target = name{sectionName(section), key}
	}
	for _, n := range []name{target, {defaultSection, target.key}} {
		if _, known := v.entries[n]; known {
			return v.expandWithin(n, append(within, in))
		}
	}
	if !catalog()[in].quotable {
		written = "a $word in " + in.key // it may be a part of a secret
	}
	return expansion{err: fmt.Errorf("%.200s names no option; write $$ for a dollar sign", written)}
}
