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
	// expanded holds failures too, so that each value is read once however many refer to it.
	expanded map[name]expansion
}

type expansion struct {
	value string
	err   error
}

// assign overrides earlier assignments. A key's former spelling counts as the key.
func (v *view) assign(entries ...entry) {
	for _, e := range entries {
		if current, renamed := deprecatedNames[e.name]; renamed {
			e.name = current
		}
		v.entries[e.name] = e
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

// expand returns an option's value after substitution. within lists the options that are waiting for it.
func (v *view) expand(n name, within ...name) (string, error) {
	if result, done := v.expanded[n]; done {
		return result.value, result.err
	}
	if slices.Contains(within, n) {
		return "", fmt.Errorf("the value of %s refers to itself", n)
	}
	if len(within) > maxNesting {
		return "", fmt.Errorf("$names nest more than %d deep", maxNesting)
	}
	value, err := v.substitute(v.entries[n], within)
	v.expanded[n] = expansion{value, err}
	return value, err
}

func (v *view) substitute(e entry, within []name) (string, error) {
	var result strings.Builder
	rest, size := e.value, len(e.value)
	for {
		at := reference.FindStringIndex(rest)
		if at == nil {
			return result.String() + rest, nil
		}
		value, err := v.dereference(rest[at[0]:at[1]], e.name, within)
		if err != nil {
			return "", err
		}
		size += len(value)
		if size > maxValueBytes {
			return "", errors.New("the value grows past 64 KiB")
		}
		result.WriteString(rest[:at[0]] + value)
		rest = rest[at[1]:]
	}
}

// dereference returns what $key, ${section.key} or an escaped dollar sign stands for in the value of an option.
func (v *view) dereference(written string, in name, within []name) (string, error) {
	if written == "$$" || written == `\$` {
		return "$", nil
	}
	target := name{in.section, strings.Trim(written, "${}")}
	if section, key, dotted := strings.Cut(target.key, "."); dotted {
		target = name{sectionName(section), key}
	}
	for _, n := range []name{target, {defaultSection, target.key}} {
		if _, known := v.entries[n]; known {
			return v.expand(n, append(within, in)...)
		}
	}
	if !catalog()[in].quotable {
		written = "a $word in " + in.key // it may be a part of a secret
	}
	return "", fmt.Errorf("%.200s names no option; write $$ for a dollar sign", written)
}
