package netutil

import (
	"net/netip"
	"slices"
	"strconv"
	"strings"
)

// trackedFlow is a conntrack entry: its first packet, and the reply that it expects.
type trackedFlow struct {
	protocol                      uint8
	source, destination           netip.AddrPort
	replySource, replyDestination netip.AddrPort
}

// flowFilter selects flows to end: all those of an address, or those that only a NAT mapping that has gone explains.
type flowFilter struct {
	// address is the removed address, or what gone translated to.
	address netip.Addr
	gone    *natMapping
	// kept are the mappings to the same address that remain.
	kept []natMapping
}

// flowsOfAddress selects the flows whose packets, in either direction, are sent to the address.
func flowsOfAddress(address netip.Addr) []flowFilter { return []flowFilter{{address: address}} }

func (f flowFilter) matches(flow trackedFlow) bool {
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
	ports               Ports
	// hairpin limits SNAT to flows whose destination was translated too.
	hairpin bool
	to      netip.Addr
	toPorts Ports
	// base is the port that maps to the first of toPorts, if they map one to one.
	base uint16
}

func (p Ports) admits(port uint16) bool { return p == Ports{} || p.First <= port && port <= p.Last }

func (m natMapping) explains(flow trackedFlow) bool {
	// SNAT rules see a packet after DNAT.
	destination := flow.destination
	if m.snat {
		destination = flow.replySource
	}
	if m.source.IsValid() && !m.source.Contains(flow.source.Addr()) ||
		m.destination.IsValid() && !m.destination.Contains(destination.Addr()) ||
		m.protocol != 0 && m.protocol != flow.protocol || !m.ports.admits(destination.Port()) {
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
	case m.toPorts == Ports{}:
		return port == destination.Port()
	case m.base != 0:
		return int(port-m.toPorts.First) == int(destination.Port()-m.base)%(int(m.toPorts.Last-m.toPorts.First)+1)
	default:
		return m.toPorts.admits(port)
	}
}

func parsePorts(text, separator string) Ports {
	firstText, lastText, _ := strings.Cut(text, separator)
	first, _ := strconv.ParseUint(firstText, 10, 16)
	last, _ := strconv.ParseUint(lastText, 10, 16)
	return Ports{uint16(first), uint16(max(first, last))}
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

// endedFlows compares two states of a nat table.
func endedFlows(prefix string, before, after chainSet) []flowFilter {
	// Most changes only add, and then no rule needs parsing.
	var gone []natMapping
	for chain, rules := range before {
		if !ownsChain(prefix, chain) || slices.Equal(rules, after[chain]) {
			continue
		}
		remains := make(map[savedRule]bool, len(after[chain]))
		for _, rule := range after[chain] {
			remains[rule] = true
		}
		for _, rule := range rules {
			if !remains[rule] {
				if mapping, translates := parseMapping(rule); translates {
					gone = append(gone, mapping)
				}
			}
		}
	}
	if len(gone) == 0 {
		return nil
	}
	kept := map[netip.Addr][]natMapping{}
	for chain, rules := range after {
		for _, rule := range rules {
			if mapping, translates := parseMapping(rule); translates && ownsChain(prefix, chain) {
				kept[mapping.to] = append(kept[mapping.to], mapping)
			}
		}
	}
	var filters []flowFilter
	seen := map[natMapping]bool{}
	for _, mapping := range gone {
		if !seen[mapping] && !slices.Contains(kept[mapping.to], mapping) {
			filters = append(filters, flowFilter{address: mapping.to, gone: &mapping, kept: kept[mapping.to]})
		}
		seen[mapping] = true
	}
	return filters
}
