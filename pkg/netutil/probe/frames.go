package probe

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"slices"

	"github.com/mdlayher/ndp"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/net/bpf"
	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"

	"netagent/internal/addr"
	"netagent/internal/cbpf"
)

// Offsets in an Ethernet frame that holds ARP (RFC 826) or a neighbour advertisement (RFC 4861).
const (
	etherType                          = 12
	arpOperation, arpSender            = 20, 28
	nextHeader, icmpType, advertTarget = 20, 54, 62
)

const arpRequest, arpReply = 1, 2

// request is an ARP request from source, or a neighbour solicitation from the MAC's link-local address.
func request(mac [6]byte, source, target netip.Addr) ([]byte, error) {
	if target.Is4() {
		broadcast := []byte{0xff, 0xff, 0xff, 0xff, 0xff, 0xff}
		ethernetAndIPv4 := []byte{unix.ETH_P_ARP >> 8, unix.ETH_P_ARP & 0xff, 0, 1, 8, 0, 6, 4, 0, arpRequest}
		return slices.Concat(broadcast, mac[:], ethernetAndIPv4, mac[:], source.AsSlice(), make([]byte, len(mac)), target.AsSlice()), nil
	}
	group, err := ndp.SolicitedNodeMulticast(target)
	if err != nil {
		return nil, err
	}
	source = addr.LinkLocal(mac)
	solicitation := &ndp.NeighborSolicitation{TargetAddress: target, Options: []ndp.Option{&ndp.LinkLayerAddress{Direction: ndp.Source, Addr: mac[:]}}}
	message, err := ndp.MarshalMessageChecksum(solicitation, source, group)
	header := []byte{unix.ETH_P_IPV6 >> 8, unix.ETH_P_IPV6 & 0xff, ipv6.Version << 4, 0, 0, 0, 0, byte(len(message)), unix.IPPROTO_ICMPV6, ndp.HopLimit}
	return slices.Concat([]byte{0x33, 0x33}, group.AsSlice()[12:], mac[:], header, source.AsSlice(), group.AsSlice(), message), err
}

// field is a value that an answer has at an offset.
type field struct {
	offset uint32
	size   int
	value  uint32
}

func answerFields(target netip.Addr) []field {
	fields, at := []field{{etherType, 2, unix.ETH_P_ARP}, {arpOperation, 2, arpReply}}, uint32(arpSender)
	if target.Is6() {
		fields = []field{{etherType, 2, unix.ETH_P_IPV6}, {nextHeader, 1, unix.IPPROTO_ICMPV6}, {icmpType, 1, uint32(ipv6.ICMPTypeNeighborAdvertisement)}}
		at = advertTarget
	}
	for word := range slices.Chunk(target.AsSlice(), 4) {
		fields = append(fields, field{at, 4, binary.BigEndian.Uint32(word)})
		at += 4
	}
	return fields
}

// listenForAnswers hears all protocols, since only so does a socket get the frames for a MAC that is not the device's.
func listenForAnswers(socket, index int, target netip.Addr) error {
	var instructions []bpf.Instruction
	for _, wanted := range answerFields(target) {
		instructions = append(instructions,
			bpf.LoadAbsolute{Off: wanted.offset, Size: wanted.size}, bpf.JumpIf{Val: wanted.value, SkipTrue: 1}, bpf.RetConstant{})
	}
	return errors.Join(
		cbpf.Attach(socket, append(instructions, bpf.RetConstant{Val: 1})),
		unix.SetsockoptInt(socket, unix.SOL_PACKET, unix.PACKET_IGNORE_OUTGOING, 1),
		unix.Bind(socket, &unix.SockaddrLinklayer{Protocol: nl.Swap16(unix.ETH_P_ALL), Ifindex: index}),
	)
}
