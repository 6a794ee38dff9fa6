// Package conntrack ends tracked connections, by address or by what a NAT mapping means for them. It reads no rules.
package conntrack

import (
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"netagent/pkg/netutil/spec"
)

// Flow is a conntrack entry: its first packet, and the reply that it expects.
type Flow struct {
	Protocol                      uint8
	Source, Destination           netip.AddrPort
	ReplySource, ReplyDestination netip.AddrPort
	Answered                      bool
}

// Filter selects flows to end: all those of an address, those that only a NAT mapping that has gone explains, or
// those that a new mapping came too late for.
type Filter struct {
	// Address is the removed address, what gone translated to, or what came translates. It is invalid if that is
	// more than one address.
	Address    netip.Addr
	gone, came *Mapping
	// kept are the mappings to the same address that remain.
	kept []Mapping
	// selected, if it is set, decides alone.
	selected func(Flow) bool
}

// OfAddress selects the flows whose packets, in either direction, are sent to the address.
func OfAddress(address netip.Addr) Filter { return Filter{Address: address} }

// Matches reports whether the flow is to end.
func (f Filter) Matches(flow Flow) bool {
	if f.selected != nil {
		return f.selected(flow)
	}
	if f.came != nil {
		return f.came.missed(flow)
	}
	if f.gone == nil {
		return flow.Destination.Addr() == f.Address || flow.ReplyDestination.Addr() == f.Address
	}
	return f.gone.explains(flow) && !slices.ContainsFunc(f.kept, func(m Mapping) bool { return m.explains(flow) })
}

// Mapping is what a DNAT or SNAT rule means for a flow. Chains, devices, marks and comments are left out, so that
// another agent's spelling of the same mapping is equal to ours.
type Mapping struct {
	SNAT                bool
	Source, Destination netip.Prefix
	Protocol            uint8
	Ports               spec.Ports
	// Hairpin limits SNAT to flows whose destination was translated too.
	Hairpin bool
	To      netip.Addr
	ToPorts spec.Ports
	// Base is the port that maps to the first of ToPorts, if they map one to one.
	Base uint16
}

// selects reports whether the mapping's rule is for the flow, as far as addresses and ports tell.
func (m Mapping) selects(flow Flow) bool {
	// SNAT rules see a packet after DNAT.
	destination := flow.Destination
	if m.SNAT {
		destination = flow.ReplySource
	}
	return (!m.Source.IsValid() || m.Source.Contains(flow.Source.Addr())) &&
		(!m.Destination.IsValid() || m.Destination.Contains(destination.Addr())) &&
		(m.Protocol == 0 || m.Protocol == flow.Protocol) && m.Ports.Admit(destination.Port())
}

// missed reports whether a flow goes untranslated because it is older than the mapping. Only a flow's first packet
// meets the nat table, so a tunnel or a ping that keeps sending would never be translated.
func (m Mapping) missed(flow Flow) bool {
	untranslated := flow.ReplySource == flow.Destination && flow.ReplyDestination == flow.Source
	if flow.Protocol == unix.IPPROTO_ICMP || flow.Protocol == unix.IPPROTO_ICMPV6 {
		// A ping loses nothing with its entry, and on a distributed router a floating IP gives it another way out.
		flow.Answered = flow.Answered && !m.Source.IsValid()
	}
	// An entry does not tell by which device its flow leaves. One that gets answers needs no SNAT.
	return untranslated && flow.Source.Addr().Is4() == m.To.Is4() && m.selects(flow) && (!m.SNAT || !flow.Answered)
}

func (m Mapping) explains(flow Flow) bool {
	if !m.selects(flow) {
		return false
	}
	dnated := flow.ReplySource != flow.Destination
	if m.SNAT {
		return flow.ReplyDestination.Addr() == m.To && flow.Source.Addr() != m.To && (dnated || !m.Hairpin)
	}
	if !dnated || flow.ReplySource.Addr() != m.To {
		return false
	}
	switch port := flow.ReplySource.Port(); {
	case m.ToPorts == spec.Ports{}:
		return port == flow.Destination.Port()
	case m.Base != 0:
		return int(port-m.ToPorts.First) == int(flow.Destination.Port()-m.Base)%(int(m.ToPorts.Last-m.ToPorts.First)+1)
	default:
		return m.ToPorts.Admit(port)
	}
}

// MissedBy selects the flows that the mappings came too late for.
func MissedBy(came map[Mapping]bool) (filters []Filter) {
	for mapping := range came {
		filter := Filter{came: &mapping}
		translated := mapping.Destination
		if mapping.SNAT {
			translated = mapping.Source
		}
		if translated.IsSingleIP() {
			filter.Address = translated.Addr()
		}
		if !mapping.Hairpin {
			filters = append(filters, filter)
		}
	}
	return filters
}

// TranslatedBy selects the flows that the gone mappings explain, and no standing one does.
func TranslatedBy(gone, standing map[Mapping]bool) (filters []Filter) {
	kept := map[netip.Addr][]Mapping{}
	for mapping := range standing {
		kept[mapping.To] = append(kept[mapping.To], mapping)
	}
	for mapping := range gone {
		if !slices.Contains(kept[mapping.To], mapping) {
			filters = append(filters, Filter{Address: mapping.To, gone: &mapping, kept: kept[mapping.To]})
		}
	}
	return filters
}
