package guest

import (
	"net/netip"
	"strings"
	"time"

	"netagent/pkg/neutron"
)

// LogGroup is the NFLOG group of firewall logs. A group has one reader, and the stock agent's can outlive that agent.
// With another group than its 0, neither agent is in the other's way.
const LogGroup = 4242

// The kernel sends logged packets in datagrams, each of which costs a call to the agent.
const (
	// LogDatagramBytes is the size that it is asked for. It may fill up to the next power of two.
	LogDatagramBytes = 15 << 10
	// MaxLoggedPackets is more than it puts in one.
	MaxLoggedPackets = 128
)

// LogTag is what an NFLOG rule says of its packets. It means the same to every run of the agent.
type LogTag struct {
	// Event is neutron.LogAccept or neutron.LogDrop.
	Event neutron.LogEvent
	Port  neutron.ID
}

// Prefix is the tag as the rule's --nflog-prefix.
func (t LogTag) Prefix() string { return string(t.Event) + ":" + string(t.Port) }

// ParseLogTag is the reverse of Prefix. Another program's prefix gives the zero tag.
func ParseLogTag(prefix string) LogTag {
	event, port, _ := strings.Cut(prefix, ":")
	id, err := neutron.ParseID(port)
	if event := neutron.LogEvent(event); err == nil && (event == neutron.LogAccept || event == neutron.LogDrop) {
		return LogTag{event, id}
	}
	return LogTag{}
}

// LoggedPacket is a packet's headers, as numbers and addresses. A header that the packet lacks, or has only in part, is nil.
type LoggedPacket struct {
	LogTag
	// Sequence counts the packets that the kernel has logged to this socket, also those that found no room there.
	Sequence uint32
	// Time is zero if the kernel did not tell.
	Time time.Time `json:",omitzero"`

	Ethernet *EthernetHeader `json:",omitzero"`
	IPv4     *IPv4Header     `json:",omitzero"`
	IPv6     *IPv6Header     `json:",omitzero"`
	TCP      *TCPHeader      `json:",omitzero"`
	UDP      *UDPHeader      `json:",omitzero"`
	ICMP     *ICMPHeader     `json:",omitzero"`
}

// EthernetHeader is that with which the packet came in.
type EthernetHeader struct {
	Destination, Source neutron.MAC
	EtherType           uint16
}

// IPv4Header is that of RFC 791, without options.
type IPv4Header struct {
	Source, Destination                                   netip.Addr
	HeaderWords, TOS, Flags, TTL, Protocol                uint8
	TotalLength, Identification, FragmentOffset, Checksum uint16
}

// IPv6Header is that of RFC 8200.
type IPv6Header struct {
	Source, Destination                netip.Addr
	TrafficClass, NextHeader, HopLimit uint8
	FlowLabel                          uint32
	PayloadLength                      uint16
}

// TCPHeader is that of RFC 9293, without options.
type TCPHeader struct {
	SourcePort, DestinationPort, Window, Checksum, Urgent uint16
	Sequence, Acknowledgment                              uint32
	HeaderWords, Flags                                    uint8
}

// UDPHeader is that of RFC 768.
type UDPHeader struct{ SourcePort, DestinationPort, Length, Checksum uint16 }

// ICMPHeader is that of ICMP, or of ICMPv6 in an IPv6 packet. Identifier and Sequence mean something in an echo.
type ICMPHeader struct {
	Type, Code                     uint8
	Checksum, Identifier, Sequence uint16
}
