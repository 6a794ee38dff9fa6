package netutil

import (
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"netagent/pkg/netutil/spec"
)

// trackedFlow is a conntrack entry: its first packet, and the reply that it expects.
type trackedFlow struct {
	protocol                      uint8
	source, destination           netip.AddrPort
	replySource, replyDestination netip.AddrPort
	answered                      bool
}

// flowFilter selects flows to end: all those of an address, those that only a NAT mapping that has gone explains, or
// those that a new mapping came too late for.
type flowFilter struct {
	// address is the removed address, what gone translated to, or what came translates. It is invalid if that is
	// more than one address.
	address    netip.Addr
	gone, came *natMapping
	// kept are the mappings to the same address that remain.
	kept []natMapping
}

// flowsOfAddress selects the flows whose packets, in either direction, are sent to the address.
func flowsOfAddress(address netip.Addr) []flowFilter { return []flowFilter{{address: address}} }

func (f flowFilter) matches(flow trackedFlow) bool {
	if f.came != nil {
		return f.came.missed(flow)
	}
	if f.gone == nil {
		return flow.destination.Addr() == f.address || flow.replyDestination.Addr() == f.address
	}
	return f.gone.explains(flow) && !slices.ContainsFunc(f.kept, func(m natMapping) bool { return m.explains(flow) })
}

// natMapping is what a DNAT or SNAT rule means for a flow. Chains, devices, marks and comments are left out, so that
// another agent's spelling of the same mapping is equal to ours.
type natMapping struct {
	snat                bool
	source, destination netip.Prefix
	protocol            uint8
	ports               spec.Ports
	// hairpin limits SNAT to flows whose destination was translated too.
	hairpin bool
	to      netip.Addr
	toPorts spec.Ports
	// base is the port that maps to the first of toPorts, if they map one to one.
	base uint16
}

func portsAdmit(p spec.Ports, port uint16) bool {
	return p == spec.Ports{} || p.First <= port && port <= p.Last
}

// selects reports whether the mapping's rule is for the flow, as far as addresses and ports tell.
func (m natMapping) selects(flow trackedFlow) bool {
	// SNAT rules see a packet after DNAT.
	destination := flow.destination
	if m.snat {
		destination = flow.replySource
	}
	return (!m.source.IsValid() || m.source.Contains(flow.source.Addr())) &&
		(!m.destination.IsValid() || m.destination.Contains(destination.Addr())) &&
		(m.protocol == 0 || m.protocol == flow.protocol) && portsAdmit(m.ports, destination.Port())
}

// missed reports whether a flow goes untranslated because it is older than the mapping. Only a flow's first packet
// meets the nat table, so a tunnel or a ping that keeps sending would never be translated.
func (m natMapping) missed(flow trackedFlow) bool {
	untranslated := flow.replySource == flow.destination && flow.replyDestination == flow.source
	if flow.protocol == unix.IPPROTO_ICMP || flow.protocol == unix.IPPROTO_ICMPV6 {
		// A ping loses nothing with its entry, and on a distributed router a floating IP gives it another way out.
		flow.answered = flow.answered && !m.source.IsValid()
	}
	// An entry does not tell by which device its flow leaves. One that gets answers needs no SNAT.
	return untranslated && flow.source.Addr().Is4() == m.to.Is4() && m.selects(flow) && (!m.snat || !flow.answered)
}

func (m natMapping) explains(flow trackedFlow) bool {
	if !m.selects(flow) {
		return false
	}
	dnated := flow.replySource != flow.destination
	if m.snat {
		return flow.replyDestination.Addr() == m.to && flow.source.Addr() != m.to && (dnated || !m.hairpin)
	}
	if !dnated || flow.replySource.Addr() != m.to {
		return false
	}
	switch port := flow.replySource.Port(); {
	case m.toPorts == spec.Ports{}:
		return port == flow.destination.Port()
	case m.base != 0:
		return int(port-m.toPorts.First) == int(flow.destination.Port()-m.base)%(int(m.toPorts.Last-m.toPorts.First)+1)
	default:
		return portsAdmit(m.toPorts, port)
	}
}

func parsePorts(text, separator string) spec.Ports {
	firstText, lastText, _ := strings.Cut(text, separator)
	first, _ := strconv.ParseUint(firstText, 10, 16)
	last, _ := strconv.ParseUint(lastText, 10, 16)
	return spec.Ports{First: uint16(first), Last: uint16(max(first, last))}
}

func parseMapping(rule savedRule) (m natMapping, ok bool) {
	var option string
	var negated bool
	for word := range strings.SplitSeq(string(rule.bare()), " ") {
		if word == "!" || strings.HasPrefix(word, "-") {
			option, negated = word, option == "!"
			continue
		}
		if negated {
			continue
		}
		switch option {
		case "-s":
			m.source, _ = netip.ParsePrefix(word)
		case "-d":
			m.destination, _ = netip.ParsePrefix(word)
		case "-p":
			m.protocol, _ = parseProtocol(word)
		case "--dport":
			m.ports = parsePorts(word, ":")
		case "--ctstate":
			m.hairpin = word == "DNAT"
		case "--to-source", "--to-destination":
			m.snat = option == "--to-source"
			m.parseTarget(word)
		}
	}
	return m, m.to.IsValid()
}

// parseTarget reads "address" or "address:first-last/base", where an IPv6 address with ports is in brackets.
func (m *natMapping) parseTarget(text string) {
	var err error
	colon := strings.LastIndexByte(text, ':')
	if m.to, err = netip.ParseAddr(text); err == nil || colon < 0 {
		return
	}
	m.to, _ = netip.ParseAddr(strings.Trim(text[:colon], "[]"))
	ports, base, _ := strings.Cut(text[colon+1:], "/")
	if m.toPorts = parsePorts(ports, "-"); m.toPorts.Last > m.toPorts.First {
		m.base = parsePorts(base, "-").First
	}
}

// mappingsOnlyIn parses the rules of our chains that one state of a nat table has and another lacks.
func mappingsOnlyIn(prefix string, table, other chainSet) map[natMapping]bool {
	mappings := map[natMapping]bool{}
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
func endedFlows(prefix string, before, after chainSet) []flowFilter {
	gone, came := mappingsOnlyIn(prefix, before, after), mappingsOnlyIn(prefix, after, before)
	maps.DeleteFunc(came, func(mapping natMapping, _ bool) bool { return gone[mapping] })
	// While a jump to our chains was missing, none of their rules counted.
	for _, hook := range []string{"PREROUTING", "POSTROUTING", postroutingBottomChain} {
		if len(after[hook]) > len(before[hook]) {
			came = mappingsOnlyIn(prefix, after, nil)
			break
		}
	}
	filters := flowsMissedBy(came)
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

func mappingsOf(rules []savedRule) map[natMapping]bool {
	mappings := map[natMapping]bool{}
	for _, rule := range rules {
		if mapping, translates := parseMapping(rule); translates {
			mappings[mapping] = true
		}
	}
	return mappings
}

// flowsMissedBy selects the flows that the mappings came too late for.
func flowsMissedBy(came map[natMapping]bool) (filters []flowFilter) {
	for mapping := range came {
		filter, translated := flowFilter{came: &mapping}, mapping.destination
		if mapping.snat {
			translated = mapping.source
		}
		if translated.IsSingleIP() {
			filter.address = translated.Addr()
		}
		if !mapping.hairpin {
			filters = append(filters, filter)
		}
	}
	return filters
}

// flowsOfGone selects the flows that these mappings explain, and no standing rule does.
func flowsOfGone(gone map[natMapping]bool, standing []savedRule) (filters []flowFilter) {
	if len(gone) == 0 {
		return nil
	}
	kept := map[netip.Addr][]natMapping{}
	for mapping := range mappingsOf(standing) {
		kept[mapping.to] = append(kept[mapping.to], mapping)
	}
	for mapping := range gone {
		if !slices.Contains(kept[mapping.to], mapping) {
			filters = append(filters, flowFilter{address: mapping.to, gone: &mapping, kept: kept[mapping.to]})
		}
	}
	return filters
}
