package dhcp

import (
	"cmp"
	"encoding/binary"
	"math"
	"net/netip"

	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"
)

// The offsets in the headers of IPv4 (RFC 791), IPv6 (RFC 8200) and UDP (RFC 768).
const (
	atLength4, atHopLimit4, atProtocol4, atChecksum4, atSource4, atDestination4 = 2, 8, 9, 10, 12, 16
	atLength6, atProtocol6, atHopLimit6, atSource6, atDestination6              = 4, 6, 7, 8, 24
	atSourcePort, atDestinationPort, atUDPLength, atUDPChecksum                 = 0, 2, 4, 6
)

const udpHeader, hopLimit = 8, 64

// udpPacket is a datagram with the addresses of its IP and UDP headers.
type udpPacket struct {
	from, to netip.AddrPort
	payload  []byte
}

// parsePacket6 makes the checks that the kernel leaves out for a packet socket. It takes no extension header.
func parsePacket6(data []byte) (p udpPacket, ok bool) {
	if len(data) < headers6 || data[0]>>4 != ipv6.Version || data[atProtocol6] != unix.IPPROTO_UDP {
		return p, false
	}
	udp := data[ipv6.HeaderLen:]
	carried, length := int(binary.BigEndian.Uint16(data[atLength6:])), int(binary.BigEndian.Uint16(udp[atUDPLength:]))
	if carried > len(udp) || length > carried || length < udpHeader {
		return p, false
	}
	// The rest is padding.
	udp = udp[:length]
	given, pseudo := binary.BigEndian.Uint16(udp[atUDPChecksum:]), pseudoHeaderSum(data[atSource6:ipv6.HeaderLen], length)
	// A sender that leaves the checksum to its device writes only the pseudo-header's sum, and veth and virtio add nothing.
	unfinished := given == pseudo
	if given == 0 || !unfinished && addWords(pseudo, udp) != math.MaxUint16 {
		return p, false
	}
	return udpPacket{
		from:    netip.AddrPortFrom(netip.AddrFrom16([16]byte(data[atSource6:])), binary.BigEndian.Uint16(udp[atSourcePort:])),
		to:      netip.AddrPortFrom(netip.AddrFrom16([16]byte(data[atDestination6:])), binary.BigEndian.Uint16(udp[atDestinationPort:])),
		payload: udp[udpHeader:],
	}, true
}

// encode writes the whole IP packet into buffer, which must have room for it.
func (p udpPacket) encode(buffer []byte) []byte {
	length := udpHeader + len(p.payload)
	putHeader := p.putHeader6
	if p.to.Addr().Is4() {
		putHeader = p.putHeader4
	}
	header, addresses := putHeader(buffer, length)
	udp := buffer[len(header):][:length]
	binary.BigEndian.PutUint16(udp[atSourcePort:], p.from.Port())
	binary.BigEndian.PutUint16(udp[atDestinationPort:], p.to.Port())
	binary.BigEndian.PutUint16(udp[atUDPLength:], uint16(length))
	clear(udp[atUDPChecksum:udpHeader])
	copy(udp[udpHeader:], p.payload)
	sum := addWords(pseudoHeaderSum(addresses, length), udp)
	// Zero would say that there is no checksum.
	binary.BigEndian.PutUint16(udp[atUDPChecksum:], cmp.Or(^sum, math.MaxUint16))
	return buffer[:len(header)+length]
}

func (p udpPacket) putHeader4(buffer []byte, udpLength int) (header, addresses []byte) {
	header = buffer[:ipv4.HeaderLen]
	clear(header)
	header[0] = ipv4.Version<<4 | ipv4.HeaderLen/4
	header[atHopLimit4] = hopLimit
	header[atProtocol4] = unix.IPPROTO_UDP
	binary.BigEndian.PutUint16(header[atLength4:], uint16(len(header)+udpLength))
	copy(header[atSource4:], p.from.Addr().AsSlice())
	copy(header[atDestination4:], p.to.Addr().AsSlice())
	binary.BigEndian.PutUint16(header[atChecksum4:], ^addWords(0, header))
	return header, header[atSource4:]
}

func (p udpPacket) putHeader6(buffer []byte, udpLength int) (header, addresses []byte) {
	header = buffer[:ipv6.HeaderLen]
	clear(header)
	header[0] = ipv6.Version << 4
	header[atHopLimit6] = hopLimit
	header[atProtocol6] = unix.IPPROTO_UDP
	binary.BigEndian.PutUint16(header[atLength6:], uint16(udpLength))
	copy(header[atSource6:], p.from.Addr().AsSlice())
	copy(header[atDestination6:], p.to.Addr().AsSlice())
	return header, header[atSource6:]
}

func pseudoHeaderSum(addresses []byte, udpLength int) uint16 {
	return addWords(addWords(uint16(udpLength), []byte{0, unix.IPPROTO_UDP}), addresses)
}

// addWords adds in ones' complement (RFC 1071). It takes up to 64 KiB.
func addWords(start uint16, data []byte) uint16 {
	sum := uint64(start)
	for ; len(data) >= 8; data = data[8:] {
		words := binary.BigEndian.Uint64(data)
		sum += words>>32 + words&math.MaxUint32
	}
	for ; len(data) >= 2; data = data[2:] {
		sum += uint64(binary.BigEndian.Uint16(data))
	}
	if len(data) == 1 {
		sum += uint64(data[0]) << 8
	}
	for sum > math.MaxUint16 {
		sum = sum>>16 + sum&math.MaxUint16
	}
	return uint16(sum)
}
