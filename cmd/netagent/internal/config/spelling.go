package config

import (
	"iter"
	"slices"
	"strings"
	"sync"
)

// maxSpelling is above the length of every name that netagent knows.
const maxSpelling = 80

// editDistance counts the characters to add, drop, replace or swap. Neither text may be longer than maxSpelling.
func editDistance(a, b string) int {
	var beforeLast, last, row [maxSpelling + 1]int
	for j := range len(b) + 1 {
		row[j] = j
	}
	for i := 1; i <= len(a); i++ {
		beforeLast, last = last, row
		row[0] = i
		for j := 1; j <= len(b); j++ {
			replaced := last[j-1]
			if a[i-1] != b[j-1] {
				replaced++
			}
			row[j] = min(replaced, last[j]+1, row[j-1]+1)
			if i > 1 && j > 1 && a[i-1] == b[j-2] && a[i-2] == b[j-1] {
				row[j] = min(row[j], beforeLast[j-2]+1)
			}
		}
	}
	return row[len(b)]
}

// nearest returns the first of the candidates that need the fewest edits, unless that is more than most.
func nearest(written string, candidates iter.Seq[string], most int) (best string, found bool) {
	if len(written) > maxSpelling {
		return "", false
	}
	for candidate := range candidates {
		if max(len(candidate)-len(written), len(written)-len(candidate)) > most {
			continue
		}
		if distance := editDistance(written, candidate); distance <= most {
			best, found = candidate, true
			most = distance - 1
		}
	}
	return best, found
}

// slips is how many edits still make a name a slip of the hand, and no other program's name.
func slips(written string) int {
	if len(written) < 10 {
		return 1
	}
	return 2
}

// farSlips is slips for a name that is known to be wrong.
func farSlips(written string) int { return max(slips(written), len(written)/3) }

// spelling is the names that netagent reads.
type spelling struct {
	sections []string
	keys     map[string][]string
}

var rightSpelling = sync.OnceValue(func() spelling {
	right := spelling{keys: map[string][]string{}}
	for _, o := range allOptions() {
		section := strings.ToLower(o.section)
		if right.keys[section] == nil {
			right.sections = append(right.sections, section)
		}
		right.keys[section] = append(right.keys[section], o.key)
	}
	return right
})

func nameIn(section, key string) name {
	if strings.EqualFold(section, defaultSection) {
		section = defaultSection
	}
	return name{section, key}
}

// meantBy finds the option that an unknown name was meant for. A name that is surely wrong may be further from it.
func meantBy(written name, surelyWrong bool) (meant name, found bool) {
	right, allowed := rightSpelling(), slips
	if surelyWrong {
		allowed = farSlips
	}
	section := strings.ToLower(strings.TrimSpace(written.section))
	key := strings.ReplaceAll(strings.ToLower(written.key), "-", "_")
	near, ours := nearest(section, slices.Values(right.sections), allowed(section))
	if !ours && !surelyWrong {
		return name{}, false
	}
	if catalog()[nameIn(near, key)].read {
		return nameIn(near, key), true
	}
	// Another program's section may be a letter away from ours, as [ovn] is.
	if near != section && !surelyWrong {
		return name{}, false
	}
	for _, most := range []int{0, allowed(key)} {
		for _, candidate := range append([]string{near}, right.sections...) {
			// The server has many keys, and some are near one of ours from another section.
			if candidate != near && most > 0 && !surelyWrong {
				break
			}
			if best, found := nearest(key, slices.Values(right.keys[candidate]), most); found {
				return nameIn(candidate, best), true
			}
		}
	}
	return name{}, false
}

// misspellings finds assignments that oslo.config would pass over in silence, though they were surely meant to count.
// In a file of one role every unknown key is such a case, while neutron.conf is full of the server's.
func misspellings(entries []entry, roleFile bool) (diagnostics []Diagnostic) {
	for _, e := range entries {
		if _, known := catalog()[e.name]; !known {
			if meant, found := meantBy(e.name, roleFile); found {
				diagnostics = append(diagnostics, e.diagnostic(Warning, ignoredFor(meant.String())))
			} else if roleFile {
				diagnostics = append(diagnostics, e.diagnostic(Warning, "is no option that netagent knows, and is ignored"))
			}
		}
		for _, key := range swallowedKeys(e) {
			diagnostics = append(diagnostics, e.diagnostic(Warning, key+" below it is indented, and so only a part of this value"))
		}
	}
	return diagnostics
}

func ignoredFor(meant string) string {
	return "is ignored, as by the stock agents; did you mean " + meant + "?"
}

// misspeltVariables passes over the variables of OpenStack's clients, such as OS_AUTH_URL.
func misspeltVariables(environment []string) (diagnostics []Diagnostic) {
	for _, assignment := range environment {
		variable, _, _ := strings.Cut(assignment, "=")
		if !strings.HasPrefix(strings.ToUpper(variable), "OS_") {
			continue
		}
		if meant, found := variableMeantBy(variable); found {
			diagnostics = append(diagnostics, Diagnostic{Severity: Warning, Setting: variable, Text: ignoredFor(environmentVariable(meant))})
		}
	}
	return diagnostics
}

func variableMeantBy(variable string) (meant name, found bool) {
	words := strings.ToLower(variable[len("OS_"):])
	if section, key, parted := strings.Cut(words, "__"); parted {
		written := nameIn(section, key)
		if _, known := catalog()[written]; known {
			return written, environmentVariable(written) != variable
		}
		return meantBy(written, false)
	}
	for _, section := range rightSpelling().sections {
		if key, inSection := strings.CutPrefix(words, section+"_"); inSection {
			return meantBy(name{section, key}, false)
		}
	}
	// Without a section, only a key of several words is surely not a client's, as OS_DEBUG and OS_HOST are.
	meant = name{defaultSection, words}
	return meant, catalog()[meant].read && strings.Contains(words, "_")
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
