package nflog

import (
	"encoding/binary"
	"net/netip"

	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"

	"netagent/pkg/guest"
)

const tcpHeader, udpHeader, icmpHeader, shortestExtension = 20, 8, 8, 8

var uint16At, uint32At = binary.BigEndian.Uint16, binary.BigEndian.Uint32

// parseIP reads what a guest, or anyone outside, has sent. It takes the headers that are whole.
func parseIP(data []byte, into *guest.LoggedPacket) {
	switch {
	case len(data) >= ipv4.HeaderLen && data[0]>>4 == ipv4.Version:
		parseIPv4(data, into)
	case len(data) >= ipv6.HeaderLen && data[0]>>4 == ipv6.Version:
		parseIPv6(data, into)
	}
}

func parseIPv4(data []byte, into *guest.LoggedPacket) {
	header := &guest.IPv4Header{
		HeaderWords: data[0] & 0xf, TOS: data[1], TotalLength: uint16At(data[2:]), Identification: uint16At(data[4:]),
		Flags: data[6] >> 5, FragmentOffset: uint16At(data[6:]) & 0x1fff, TTL: data[8], Protocol: data[9], Checksum: uint16At(data[10:]),
		Source: netip.AddrFrom4([4]byte(data[12:])), Destination: netip.AddrFrom4([4]byte(data[16:])),
	}
	into.IPv4 = header
	if length := 4 * int(header.HeaderWords); header.FragmentOffset == 0 && length >= ipv4.HeaderLen && length <= len(data) {
		parseTransport(header.Protocol, unix.IPPROTO_ICMP, data[length:], into)
	}
}

func parseIPv6(data []byte, into *guest.LoggedPacket) {
	into.IPv6 = &guest.IPv6Header{
		TrafficClass: uint8(uint16At(data) >> 4), FlowLabel: uint32At(data) & 0xfffff, PayloadLength: uint16At(data[4:]),
		NextHeader: data[6], HopLimit: data[7],
		Source: netip.AddrFrom16([16]byte(data[8:])), Destination: netip.AddrFrom16([16]byte(data[24:])),
	}
	next, rest := data[6], data[ipv6.HeaderLen:]
	for len(rest) >= shortestExtension {
		length := shortestExtension
		switch next {
		case unix.IPPROTO_HOPOPTS, unix.IPPROTO_ROUTING, unix.IPPROTO_DSTOPTS:
			length += 8 * int(rest[1])
		case unix.IPPROTO_AH:
			length += 4 * int(rest[1])
		case unix.IPPROTO_FRAGMENT:
			if offset := uint16At(rest[2:]) >> 3; offset != 0 {
				return
			}
		default:
			parseTransport(next, unix.IPPROTO_ICMPV6, rest, into)
			return
		}
		next, rest = rest[0], rest[min(length, len(rest)):]
	}
}

// parseTransport is told which protocol is the family's ICMP.
func parseTransport(protocol, icmp uint8, data []byte, into *guest.LoggedPacket) {
	switch {
	case protocol == unix.IPPROTO_TCP && len(data) >= tcpHeader:
		into.TCP = &guest.TCPHeader{
			SourcePort: uint16At(data), DestinationPort: uint16At(data[2:]), Sequence: uint32At(data[4:]), Acknowledgment: uint32At(data[8:]),
			HeaderWords: data[12] >> 4, Flags: data[13], Window: uint16At(data[14:]), Checksum: uint16At(data[16:]), Urgent: uint16At(data[18:]),
		}
	case protocol == unix.IPPROTO_UDP && len(data) >= udpHeader:
		into.UDP = &guest.UDPHeader{
			SourcePort: uint16At(data), DestinationPort: uint16At(data[2:]), Length: uint16At(data[4:]), Checksum: uint16At(data[6:]),
		}
	case protocol == icmp && len(data) >= icmpHeader:
		into.ICMP = &guest.ICMPHeader{
			Type: data[0], Code: data[1], Checksum: uint16At(data[2:]), Identifier: uint16At(data[4:]), Sequence: uint16At(data[6:]),
		}
	}
}
