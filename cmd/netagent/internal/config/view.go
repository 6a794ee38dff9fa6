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
	entries  map[name]entry
	expanded map[name]string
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

// unknownReference does not quote what may be a part of a secret.
func unknownReference(written string, in name) error {
	if !catalog()[in].quotable {
		written = "a $word in " + in.key
	}
	return fmt.Errorf("%s names no option; write $$ for a dollar sign", written)
}

// expand returns an option's value after substitution. within lists the options that are waiting for it.
func (v *view) expand(n name, within ...name) (string, error) {
	if value, done := v.expanded[n]; done {
		return value, nil
	}
	if slices.Contains(within, n) {
		return "", fmt.Errorf("the value of %s refers to itself", n)
	}
	if len(within) > maxNesting {
		return "", fmt.Errorf("$names nest more than %d deep", maxNesting)
	}
	value, err := v.substitute(v.entries[n], within)
	if err != nil {
		return "", err
	}
	v.expanded[n] = value
	return value, nil
}

func (v *view) substitute(e entry, within []name) (string, error) {
	var err error
	n, size := e.name, len(e.value)
	value := reference.ReplaceAllStringFunc(e.value, func(written string) (value string) {
		switch target, known := v.resolve(strings.Trim(written, "${}"), n.section); {
		case err != nil:
		case written == "$$" || written == `\$`:
			value = "$"
		case !known:
			err = unknownReference(written, n)
		default:
			value, err = v.expand(target, append(within, n)...)
		}
		size += len(value)
		if size > maxValueBytes && err == nil {
			err = errors.New("the value grows past 64 KiB")
		}
		return value
	})
	return value, err
}

// resolve finds the option that $key or ${section.key} means in a value of the given section.
func (v *view) resolve(written, section string) (name, bool) {
	key := written
	if named, rest, dotted := strings.Cut(written, "."); dotted {
		section = sectionName(named)
		key = rest
	}
	for _, n := range []name{{section, key}, {defaultSection, key}} {
		if _, known := v.entries[n]; known {
			return n, true
		}
	}
	return name{}, false
}
