package spec

import (
	"net/netip"
	"strconv"
	"strings"
)

// Firewall is the iptables rules under one chain prefix, laid out as Neutron's agents do: each built-in chain jumps
// to its prefixed twin, and the chain "snat" comes last in nat POSTROUTING. Chains under other prefixes stay.
//
// When an apply takes a NAT mapping away, or points it elsewhere, the flows that it translated end. When it
// adds one, so do those that got past untranslated.
type Firewall struct {
	// Prefix is such as "neutron-l3-agent", and at most that long. If it is empty, the firewall is not looked at.
	Prefix string
	// IPv4 and IPv6 keep their order within a chain. A chain exists if a rule is in it or jumps to it.
	IPv4, IPv6 []FirewallRule
	// Guarded devices forward nothing after an apply that could not write the filter table.
	Guarded []GuardedDevice
	// Confines is set where the filter table stops traffic that the routes would carry. Its rules are then kept on file,
	// so that a flush is undone also before a restarted agent has a plan.
	Confines bool
}

// GuardedDevice is a device that must not forward unfiltered.
type GuardedDevice struct {
	Name string
	// Behind are the networks that are reached by it.
	Behind []netip.Prefix
}

// Table is an iptables table.
type Table string

// The tables.
const (
	Raw    Table = "raw"
	Mangle Table = "mangle"
	NAT    Table = "nat"
	Filter Table = "filter"
)

// MaxChainName is where the name of a rule's chain is cut, as by Neutron's agents.
const MaxChainName = 11

// ChainKey tells a namespace's chains apart. Name is without the prefix.
type ChainKey struct {
	Table Table
	Name  string
}

// Chain cuts the name.
func (t Table) Chain(name string) ChainKey {
	return ChainKey{t, name[:min(len(name), MaxChainName)]}
}

// FirewallRule is one rule. Chain is without the prefix: "PREROUTING" or "float-snat".
type FirewallRule struct {
	Table  Table
	Chain  string
	Match  Match
	Target Target
	// Reason tells an operator where the rule comes from. The kernel never sees it.
	Reason string
}

// Match selects the packets that meet every field that is set.
type Match struct {
	Source, Destination netip.Prefix
	// In and Out are device names, in which a last "+" matches any ending. Neither goes with its negation.
	In, Out, NotIn, NotOut string
	// Protocol is an IP protocol number. ICMP and ICMPv6 each have their own.
	Protocol uint8
	// Ports are destination ports. They need a Protocol, and so do SourcePorts.
	Ports, SourcePorts    Ports
	Mark, NotMark         Mark
	ConnMark, NotConnMark Mark
	// DNATed and NotDNATed look at whether the flow's destination was translated.
	DNATed, NotDNATed bool
	// States selects the packets that are in any of them.
	States FlowStates
	// FirstPacket selects the packet that begins a flow. Unlike StateNew, it leaves out the rest of an unanswered one.
	FirstPacket bool
	// IPsec selects the packets that an IPsec policy covers.
	IPsec IPsecDirection
	// Limit counts only the packets that meet the other fields.
	Limit Limit
}

// FlowStates is a set of the states that connection tracking gives to packets.
type FlowStates uint8

// The states, in the order in which iptables prints them.
const (
	StateInvalid FlowStates = 1 << iota
	StateNew
	StateRelated
	StateEstablished
)

// String spells the set as iptables does, such as "RELATED,ESTABLISHED".
func (s FlowStates) String() string {
	var names []string
	for bit, name := range []string{"INVALID", "NEW", "RELATED", "ESTABLISHED"} {
		if s&(1<<bit) != 0 {
			names = append(names, name)
		}
	}
	return strings.Join(names, ",")
}

// IPsecDirection tells a packet that has been decrypted from one that will be encrypted.
type IPsecDirection string

// The directions.
const (
	IPsecIn  IPsecDirection = "in"
	IPsecOut IPsecDirection = "out"
)

// Limit is a token bucket of one rule. It is unset while PerSecond is zero. Either number is at least 1, and counts as
// 10,000 if it is more.
type Limit struct{ PerSecond, Burst uint32 }

// Ports is a range of transport ports, both ends included. A Last of zero stands for First alone.
type Ports struct{ First, Last uint16 }

// Admit reports whether a port is in the range. The zero range admits all, as it does in a Match.
func (p Ports) Admit(port uint16) bool {
	return p == Ports{} || p.First <= port && port <= max(p.First, p.Last)
}

// Text joins the ends of a range, and is one number for a single port.
func (p Ports) Text(separator string) string {
	if p.Last <= p.First {
		return strconv.Itoa(int(p.First))
	}
	return strconv.Itoa(int(p.First)) + separator + strconv.Itoa(int(p.Last))
}

// Mark is a packet's or connection's mark. It is unset while Mask is zero.
type Mark struct{ Value, Mask uint32 }

// Target is what a rule does: [Accept], [Drop], [Reject], [Jump], [Goto], [Return], [NFLog], [SetMark], [SaveMark],
// [RestoreMark], [SNAT], [DNAT], [Redirect], [FillChecksum], [ClampMSS], [Helper] or [NoTrack], as a value.
type Target interface{ target() }

type (
	// Accept ends the packet's way through this table.
	Accept struct{}
	// Drop discards the packet.
	Drop struct{}
	// Reject discards the packet, and tells its sender that the port is unreachable.
	Reject struct{}
	// Jump goes to another chain under the prefix.
	Jump struct{ Chain string }
	// Goto is a Jump that does not come back: the other chain's end is this one's too.
	Goto struct{ Chain string }
	// Return ends the packet's way through this chain.
	Return struct{}
	// NFLog copies the packet to the reader of a netlink group, and lets it go on.
	NFLog struct {
		Group uint16
		// Prefix has at most 63 letters, digits and characters of "_-.:/,=".
		Prefix string
		// Size is how many bytes are copied. Zero stands for all.
		Size uint32
	}
	// SetMark marks the packet.
	SetMark Mark
	// SaveMark copies these bits from the packet's mark to the connection's.
	SaveMark struct{ Mask uint32 }
	// RestoreMark copies these bits from the connection's mark to the packet's.
	RestoreMark struct{ Mask uint32 }
	// SNAT translates the source. RandomFully is dropped where iptables lacks it.
	SNAT struct {
		To          netip.Addr
		RandomFully bool
	}
	// DNAT translates the destination. A range of Ports maps one to one from the range that the rule matches.
	DNAT struct {
		To    netip.Addr
		Ports Ports
	}
	// Redirect hands the packet to a local port.
	Redirect struct{ Port uint16 }
	// FillChecksum finishes an offloaded UDP checksum.
	FillChecksum struct{}
	// ClampMSS lowers the segment size that a TCP connection's first packets announce. It needs the Protocol TCP.
	ClampMSS struct{ To uint16 }
	// Helper attaches a connection tracking helper.
	Helper struct{ Name string }
	// NoTrack exempts the packet from connection tracking.
	NoTrack struct{}
)

func (Accept) target()       {}
func (Drop) target()         {}
func (Reject) target()       {}
func (Jump) target()         {}
func (Goto) target()         {}
func (Return) target()       {}
func (NFLog) target()        {}
func (SetMark) target()      {}
func (SaveMark) target()     {}
func (RestoreMark) target()  {}
func (SNAT) target()         {}
func (DNAT) target()         {}
func (Redirect) target()     {}
func (FillChecksum) target() {}
func (ClampMSS) target()     {}
func (Helper) target()       {}
func (NoTrack) target()      {}
