package firewall

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"

	"netagent/pkg/netutil/spec"
)

// ruleset is one family's tables, as iptables-save shows them, less the policies and counters.
type ruleset map[spec.Table]chainSet

// chainSet is one table's rules by chain. A built-in chain may be missing when it is empty.
type chainSet map[string][]savedRule

// savedRule is what follows "-A CHAIN " in a line of iptables-save.
type savedRule string

// tableOrder is the order of writing: what isolates comes before what translates.
var tableOrder = []spec.Table{spec.Raw, spec.Mangle, spec.Filter, spec.NAT}

var builtinChains = []string{"PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"}

func isBuiltinChain(chain string) bool { return slices.Contains(builtinChains, chain) }

func parseRuleset(saved string) (ruleset, error) {
	rules := ruleset{}
	var table chainSet
	for line := range strings.Lines(saved) {
		line = strings.TrimSpace(line)
		switch {
		case strings.HasPrefix(line, "# Table `") && strings.Contains(line, "incompatible"):
			// Taking the table for empty would have us write its rules a second time.
			if name, _, _ := strings.Cut(line[len("# Table `"):], "'"); slices.Contains(tableOrder, spec.Table(name)) {
				return nil, fmt.Errorf("iptables cannot read table %s, which nft has changed", name)
			}
		case line == "" || line[0] == '#':
		case table == nil && line[0] == '*':
			table = chainSet{}
			rules[spec.Table(line[1:])] = table
		case table != nil && line == "COMMIT":
			table = nil
		case table != nil && line[0] == ':':
			if chain, _, _ := strings.Cut(line[1:], " "); !isBuiltinChain(chain) {
				table.declare(chain)
			}
		case table != nil && strings.HasPrefix(line, "-A "):
			chain, rule, _ := strings.Cut(line[len("-A "):], " ")
			rule = strings.Replace(rule, "--nflog-prefix  ", "--nflog-prefix ", 1) // as before iptables 1.8.9
			table[chain] = append(table[chain], savedRule(withPlainProtocol(rule)))
		case table != nil:
			// The rest of a foreign comment that holds a line break.
		default:
			return nil, fmt.Errorf("iptables-save printed %.80q outside a table", line)
		}
	}
	if table != nil {
		return nil, errors.New("the output of iptables-save ends inside a table")
	}
	return rules, nil
}

// String is the inverse of parseRuleset. Rulesets that hold the same give the same text.
func (r ruleset) String() string {
	var text strings.Builder
	for _, name := range tableOrder {
		table := r[name]
		chains := slices.Sorted(maps.Keys(table))
		text.WriteString("*" + string(name) + "\n")
		for _, chain := range chains {
			if !isBuiltinChain(chain) {
				text.WriteString(":" + chain + " - [0:0]\n")
			}
		}
		for _, chain := range chains {
			for _, rule := range table[chain] {
				writeLine(&text, "-A", chain, string(rule))
			}
		}
		text.WriteString("COMMIT\n")
	}
	return text.String()
}

func writeLine(text *strings.Builder, first string, rest ...string) {
	text.WriteString(first)
	for _, word := range rest {
		text.WriteByte(' ')
		text.WriteString(word)
	}
	text.WriteByte('\n')
}

// bare drops the rule's comment, which the stock agents add to some rules and which changes nothing.
func (r savedRule) bare() savedRule {
	before, comment, found := strings.Cut(string(r), "-m comment --comment ")
	if !found {
		return r
	}
	end := 0
	for quoted := false; end < len(comment) && (quoted || comment[end] != ' '); end++ {
		switch comment[end] {
		case '\\':
			end++
		case '"':
			quoted = !quoted
		}
	}
	return savedRule(strings.TrimSpace(before + comment[min(end+1, len(comment)):]))
}

// option returns the word after the first occurrence of a flag.
func (r savedRule) option(flag string) string {
	next := false
	for word := range strings.SplitSeq(string(r.bare()), " ") {
		if next {
			return word
		}
		next = word == flag
	}
	return ""
}

// jump returns the rule's target, or the chain that it goes to.
func (r savedRule) jump() string {
	if target := r.option("-j"); target != "" {
		return target
	}
	return r.option("-g")
}

// protocolNumbers holds the names that iptables may print: before 1.8.10 it takes them from /etc/protocols.
var protocolNumbers = sync.OnceValue(func() map[string]uint8 {
	numbers := map[string]uint8{}
	listed, _ := os.ReadFile("/etc/protocols")
	for line := range strings.Lines(string(listed)) {
		if fields := strings.Fields(line); len(fields) >= 2 && fields[0][0] != '#' {
			if number, err := strconv.ParseUint(fields[1], 10, 8); err == nil {
				numbers[strings.Clone(fields[0])] = uint8(number)
			}
		}
	}
	for number, name := range protocolNames {
		numbers[name] = number
	}
	return numbers
})

func parseProtocol(name string) (uint8, bool) {
	if number, err := strconv.ParseUint(name, 10, 8); err == nil {
		return uint8(number), true
	}
	number, known := protocolNumbers()[name]
	return number, known
}

// withPlainProtocol respells a rule's protocol as protocolName does.
func withPlainProtocol(rule string) string {
	before, after, found := strings.Cut(rule, "-p ")
	if !found || before != "" && !strings.HasSuffix(before, " ") || strings.Contains(before, `"`) {
		return rule
	}
	name, _, _ := strings.Cut(after, " ")
	if number, known := parseProtocol(name); known && protocolName(number) != name {
		return before + "-p " + protocolName(number) + after[len(name):]
	}
	return rule
}
