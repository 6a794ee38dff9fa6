package firewall

import (
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"netagent/pkg/netutil/conntrack"
	"netagent/pkg/netutil/spec"
)

func parsePorts(text, separator string) spec.Ports {
	firstText, lastText, _ := strings.Cut(text, separator)
	first, _ := strconv.ParseUint(firstText, 10, 16)
	last, _ := strconv.ParseUint(lastText, 10, 16)
	return spec.Ports{First: uint16(first), Last: uint16(max(first, last))}
}

func parseMapping(rule savedRule) (m conntrack.Mapping, ok bool) {
	var option string
	var negated bool
	for word := range strings.SplitSeq(string(rule.bare()), " ") {
		if word == "!" || strings.HasPrefix(word, "-") {
			negated = option == "!"
			option = word
			continue
		}
		if negated {
			continue
		}
		switch option {
		case "-s":
			m.Source, _ = netip.ParsePrefix(word)
		case "-d":
			m.Destination, _ = netip.ParsePrefix(word)
		case "-p":
			m.Protocol, _ = parseProtocol(word)
		case "--dport":
			m.Ports = parsePorts(word, ":")
		case "--ctstate":
			m.Hairpin = word == "DNAT"
		case "--to-source", "--to-destination":
			m.SNAT = option == "--to-source"
			parseTarget(&m, word)
		}
	}
	return m, m.To.IsValid()
}

// parseTarget reads "address" or "address:first-last/base", where an IPv6 address with ports is in brackets.
func parseTarget(m *conntrack.Mapping, text string) {
	var err error
	colon := strings.LastIndexByte(text, ':')
	m.To, err = netip.ParseAddr(text)
	if err == nil || colon < 0 {
		return
	}
	m.To, _ = netip.ParseAddr(strings.Trim(text[:colon], "[]"))
	ports, base, _ := strings.Cut(text[colon+1:], "/")
	m.ToPorts = parsePorts(ports, "-")
	if m.ToPorts.Last > m.ToPorts.First {
		m.Base = parsePorts(base, "-").First
	}
}

// mappingsOnlyIn parses the rules of our chains that one state of a nat table has and another lacks.
func mappingsOnlyIn(prefix string, table, other chainSet) map[conntrack.Mapping]bool {
	mappings := map[conntrack.Mapping]bool{}
	for chain, rules := range table {
		if !ownsChain(prefix, chain) || slices.Equal(rules, other[chain]) {
			continue
		}
		common := make(map[savedRule]bool, len(other[chain]))
		for _, rule := range other[chain] {
			common[rule] = true
		}
		for _, rule := range rules {
			if common[rule] {
				continue
			}
			if mapping, translates := parseMapping(rule); translates {
				mappings[mapping] = true
			}
		}
	}
	return mappings
}

// endedFlows compares two states of a nat table.
func endedFlows(prefix string, before, after chainSet) []conntrack.Filter {
	gone, came := mappingsOnlyIn(prefix, before, after), mappingsOnlyIn(prefix, after, before)
	maps.DeleteFunc(came, func(mapping conntrack.Mapping, _ bool) bool { return gone[mapping] })
	// While a jump to our chains was missing, none of their rules counted.
	for _, hook := range []string{"PREROUTING", "POSTROUTING", postroutingBottomChain} {
		if len(after[hook]) > len(before[hook]) {
			came = mappingsOnlyIn(prefix, after, nil)
			break
		}
	}
	filters := conntrack.MissedBy(came)
	// Most changes only add, and then the other rules need no parsing.
	if len(gone) == 0 {
		return filters
	}
	return append(filters, flowsOfGone(gone, translatingRules(prefix, ruleset{spec.NAT: after}))...)
}

// translatingRules lists the SNAT and DNAT rules of our chains, in a fixed order.
func translatingRules(prefix string, families ...ruleset) (rules []savedRule) {
	for _, family := range families {
		for _, chain := range slices.Sorted(maps.Keys(family[spec.NAT])) {
			for _, rule := range family[spec.NAT][chain] {
				if ownsChain(prefix, chain) && strings.Contains(string(rule), "NAT --to-") {
					rules = append(rules, rule)
				}
			}
		}
	}
	return rules
}

func mappingsOf(rules []savedRule) map[conntrack.Mapping]bool {
	mappings := map[conntrack.Mapping]bool{}
	for _, rule := range rules {
		if mapping, translates := parseMapping(rule); translates {
			mappings[mapping] = true
		}
	}
	return mappings
}

// flowsOfGone parses the standing rules only if it must: most changes only add.
func flowsOfGone(gone map[conntrack.Mapping]bool, standing []savedRule) []conntrack.Filter {
	if len(gone) == 0 {
		return nil
	}
	return conntrack.TranslatedBy(gone, mappingsOf(standing))
}
