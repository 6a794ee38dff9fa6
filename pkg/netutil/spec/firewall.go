package spec

import "net/netip"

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

// FirewallRule is one rule. Chain is without the prefix: "PREROUTING" or "float-snat". As by Neutron's agents, it
// is cut to 11 characters.
type FirewallRule struct {
	Table  Table
	Chain  string
	Match  Match
	Target Target
}

// Match selects the packets that meet every field that is set.
type Match struct {
	Source, Destination netip.Prefix
	// In and Out are device names, in which a last "+" matches any ending. Neither goes with its negation.
	In, Out, NotIn, NotOut string
	// Protocol is an IP protocol number.
	Protocol uint8
	// Ports are destination ports, and need a Protocol.
	Ports                 Ports
	Mark, NotMark         Mark
	ConnMark, NotConnMark Mark
	// DNATed and NotDNATed look at whether the flow's destination was translated.
	DNATed, NotDNATed bool
}

// Ports is a range of transport ports, both ends included. A Last of zero stands for First alone.
type Ports struct{ First, Last uint16 }

// Mark is a packet's or connection's mark. It is unset while Mask is zero.
type Mark struct{ Value, Mask uint32 }

// Target is what a rule does: [Accept], [Drop], [Jump], [SetMark], [SaveMark], [RestoreMark], [SNAT], [DNAT],
// [Redirect], [FillChecksum], [Helper] or [NoTrack], as a value.
type Target interface{ target() }

type (
	// Accept ends the packet's way through this table.
	Accept struct{}
	// Drop discards the packet.
	Drop struct{}
	// Jump goes to another chain under the prefix.
	Jump struct{ Chain string }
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
	// Helper attaches a connection tracking helper.
	Helper struct{ Name string }
	// NoTrack exempts the packet from connection tracking.
	NoTrack struct{}
)

func (Accept) target()       {}
func (Drop) target()         {}
func (Jump) target()         {}
func (SetMark) target()      {}
func (SaveMark) target()     {}
func (RestoreMark) target()  {}
func (SNAT) target()         {}
func (DNAT) target()         {}
func (Redirect) target()     {}
func (FillChecksum) target() {}
func (Helper) target()       {}
func (NoTrack) target()      {}
