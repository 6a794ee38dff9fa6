package capture

import (
	"encoding/binary"
	"fmt"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

	"netagent/internal/cbpf"
	"netagent/pkg/neutron"
)

// maxAddresses keeps a filter within the 20 KiB that old kernels give a socket for it.
const maxAddresses = 16

// Offsets in a frame.
const (
	destinationMACAt, sourceMACAt, etherTypeAt, payloadAt = 0, 6, 12, 14

	protocol4At, source4At, destination4At = payloadAt + 9, payloadAt + 12, payloadAt + 16
	source6At, destination6At              = payloadAt + 8, payloadAt + 24
	arpSenderAt, arpTargetAt               = payloadAt + 14, payloadAt + 24
	// These are for headers without options, as every server and kernel sends them.
	udp4At, clientMACAt  = payloadAt + 20, udp4At + 8 + 28
	protocol6At, icmp6At = payloadAt + 6, payloadAt + 40
	solicitedAt          = icmp6At + 8
)

// field is bytes that a frame must have at an offset.
type field struct {
	at    uint32
	bytes []byte
}

func etherType(value uint16) field {
	return field{etherTypeAt, binary.BigEndian.AppendUint16(nil, value)}
}

func (p Point) attachFilter(fd int, snapLength uint32) error {
	filter, err := p.filter(snapLength)
	if err != nil {
		return err
	}
	return cbpf.Attach(fd, filter)
}

// filter passes so many bytes of each frame that is the point's.
func (p Point) filter(snapLength uint32) ([]bpf.Instruction, error) {
	if len(p.Addresses) > maxAddresses {
		return nil, fmt.Errorf("a capture can follow at most %d addresses: capture the guest's network", maxAddresses)
	}
	var program []bpf.Instruction
	for _, fields := range p.patterns() {
		program = append(program, passIf(fields, snapLength)...)
	}
	if len(program) == 0 {
		return []bpf.Instruction{bpf.RetConstant{Val: snapLength}}, nil
	}
	return append(program, bpf.RetConstant{Val: 0}), nil
}

// patterns lists the kinds of frame to take.
func (p Point) patterns() (patterns [][]field) {
	ipv4, ipv6, arp := etherType(unix.ETH_P_IP), etherType(unix.ETH_P_IPV6), etherType(unix.ETH_P_ARP)
	if mac := p.MAC[:]; p.MAC != (neutron.MAC{}) {
		const dhcpServerPort = 67
		broadcastReply := []field{ipv4, {protocol4At, []byte{unix.IPPROTO_UDP}}, {udp4At, []byte{0, dhcpServerPort}}, {clientMACAt, mac}}
		const routerAdvertisement = 134
		advertisement := []field{ipv6, {destinationMACAt, []byte{0x33}}, {protocol6At, []byte{unix.IPPROTO_ICMPV6}}, {icmp6At, []byte{routerAdvertisement}}}
		patterns = [][]field{{{sourceMACAt, mac}}, {{destinationMACAt, mac}}, broadcastReply, advertisement}
	}
	for _, address := range p.Addresses {
		bytes := address.AsSlice()
		if address.Is4() {
			patterns = append(patterns,
				[]field{ipv4, {source4At, bytes}}, []field{ipv4, {destination4At, bytes}},
				[]field{arp, {arpSenderAt, bytes}}, []field{arp, {arpTargetAt, bytes}})
			continue
		}
		const neighbourSolicitation = 135
		patterns = append(patterns,
			[]field{ipv6, {source6At, bytes}}, []field{ipv6, {destination6At, bytes}},
			[]field{ipv6, {protocol6At, []byte{unix.IPPROTO_ICMPV6}}, {icmp6At, []byte{neighbourSolicitation}}, {solicitedAt, bytes}})
	}
	return patterns
}

// passIf goes on after its last instruction unless all fields match. It tests the length first, since a load past a
// frame's end would drop the frame.
func passIf(fields []field, snapLength uint32) []bpf.Instruction {
	type test struct {
		load    bpf.Instruction
		failsIf bpf.JumpTest
		value   uint32
	}
	tests := []test{{bpf.LoadExtension{Num: bpf.ExtLen}, bpf.JumpLessThan, 0}}
	for _, f := range fields {
		tests[0].value = max(tests[0].value, f.at+uint32(len(f.bytes)))
		for done := 0; done < len(f.bytes); {
			size := min(4, len(f.bytes)-done)
			var word [4]byte
			copy(word[4-size:], f.bytes[done:])
			tests = append(tests, test{bpf.LoadAbsolute{Off: f.at + uint32(done), Size: size}, bpf.JumpNotEqual, binary.BigEndian.Uint32(word[:])})
			done += size
		}
	}
	var program []bpf.Instruction
	for i, t := range tests {
		program = append(program, t.load, bpf.JumpIf{Cond: t.failsIf, Val: t.value, SkipTrue: uint8(2*(len(tests)-i) - 1)})
	}
	return append(program, bpf.RetConstant{Val: snapLength})
}
