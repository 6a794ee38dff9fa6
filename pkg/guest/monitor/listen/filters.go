package listen

import (
	"errors"
	"math"

	"github.com/insomniacslk/dhcp/dhcpv6"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/net/bpf"
	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"

	"netagent/internal/cbpf"
	"netagent/pkg/guest/socket"
)

// Offsets in an ARP packet (RFC 826), and in an IPv6 packet with no extension header.
const (
	arpOperation, arpSender, arpTarget = 6, 14, 24
	nextHeader, payload                = 6, ipv6.HeaderLen
	udpDestination, udpHeader          = 2, 8
)

const (
	etherType, ethernetHeader = 12, 14
	arpReply                  = 2
	// announcementLength reaches the end of a neighbour advertisement's target.
	announcementLength = ethernetHeader + payload + 24
)

// announcements keeps a router's traffic, and ordinary ARP requests, in the kernel. It reads whole frames.
var announcements = []bpf.Instruction{
	bpf.LoadAbsolute{Off: etherType, Size: 2},
	bpf.JumpIf{Cond: bpf.JumpEqual, Val: unix.ETH_P_ARP, SkipFalse: 6},
	bpf.LoadAbsolute{Off: ethernetHeader + arpOperation, Size: 2},
	bpf.JumpIf{Cond: bpf.JumpEqual, Val: arpReply, SkipTrue: 9},
	bpf.LoadAbsolute{Off: ethernetHeader + arpSender, Size: 4},
	bpf.TAX{},
	bpf.LoadAbsolute{Off: ethernetHeader + arpTarget, Size: 4},
	bpf.JumpIfX{Cond: bpf.JumpEqual, SkipTrue: 5, SkipFalse: 6},

	bpf.JumpIf{Cond: bpf.JumpEqual, Val: unix.ETH_P_IPV6, SkipFalse: 5},
	bpf.LoadAbsolute{Off: ethernetHeader + nextHeader, Size: 1},
	bpf.JumpIf{Cond: bpf.JumpEqual, Val: unix.IPPROTO_ICMPV6, SkipFalse: 3},
	bpf.LoadAbsolute{Off: ethernetHeader + payload, Size: 1},
	bpf.JumpIf{Cond: bpf.JumpEqual, Val: uint32(ipv6.ICMPTypeNeighborAdvertisement), SkipFalse: 1},

	bpf.RetConstant{Val: announcementLength},
	bpf.RetConstant{Val: 0},
}

// onLinkDHCPv6 passes what clients send to the server's port. It reads from the IPv6 header on.
var onLinkDHCPv6 = []bpf.Instruction{
	bpf.LoadExtension{Num: bpf.ExtType},
	bpf.JumpIf{Cond: bpf.JumpEqual, Val: unix.PACKET_OTHERHOST, SkipTrue: 7},
	bpf.LoadAbsolute{Off: nextHeader, Size: 1},
	bpf.JumpIf{Cond: bpf.JumpEqual, Val: unix.IPPROTO_UDP, SkipFalse: 5},
	bpf.LoadAbsolute{Off: payload + udpDestination, Size: 2},
	bpf.JumpIf{Cond: bpf.JumpEqual, Val: dhcpv6.DefaultServerPort, SkipFalse: 3},
	bpf.LoadAbsolute{Off: payload + udpHeader, Size: 1},
	bpf.JumpIf{Cond: bpf.JumpEqual, Val: uint32(dhcpv6.MessageTypeRelayForward), SkipTrue: 1},
	bpf.RetConstant{Val: math.MaxUint16},
	bpf.RetConstant{Val: 0},
}

// relayedDHCPv6 passes the rest. It reads from the UDP header on.
var relayedDHCPv6 = []bpf.Instruction{
	bpf.LoadAbsolute{Off: udpHeader, Size: 1},
	bpf.JumpIf{Cond: bpf.JumpEqual, Val: uint32(dhcpv6.MessageTypeRelayForward), SkipFalse: 1},
	bpf.RetConstant{Val: math.MaxUint16},
	bpf.RetConstant{Val: 0},
}

// attach sets a filter that no holder of the socket can take off.
func attach(fd int, instructions []bpf.Instruction) error {
	return errors.Join(cbpf.Attach(fd, instructions), unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_LOCK_FILTER, 1))
}

// protocolOf returns, in network byte order, the EtherType that a packet socket hears. With none it only sends.
func protocolOf(binding socket.Binding) uint16 {
	var protocol uint16
	if binding.Kind == socket.Packet {
		protocol = unix.ETH_P_ALL
	} else if binding.Address.Addr().Is6() {
		protocol = unix.ETH_P_IPV6
	}
	return nl.Swap16(protocol)
}

func setUpPacket(fd int, binding socket.Binding, filter []bpf.Instruction) error {
	return errors.Join(
		attach(fd, filter),
		unix.SetsockoptInt(fd, unix.SOL_PACKET, unix.PACKET_IGNORE_OUTGOING, 1),
		unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: protocolOf(binding), Ifindex: binding.DeviceIndex}),
	)
}
