package fwaas

import (
	"encoding/binary"
	"net"
	"net/netip"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"netagent/pkg/neutron"
)

// packet has an echo's identifier as both of its ports.
type packet struct {
	protocol uint8
	from, to netip.AddrPort
	// kind is a TCP segment's flags, or an ICMP type.
	kind uint8
}

const syn, ack = 0x02, 0x10

func isICMP(protocol uint8) bool {
	return protocol == unix.IPPROTO_ICMP || protocol == unix.IPPROTO_ICMPV6
}

func checksum(parts ...[]byte) uint16 {
	var sum uint32
	for pair := range slices.Chunk(slices.Concat(parts...), 2) {
		sum += uint32(binary.BigEndian.Uint16(pair))
	}
	sum = sum>>16 + sum&0xffff
	return ^uint16(sum + sum>>16)
}

func (p packet) bytes() []byte {
	put := binary.BigEndian.PutUint16
	body, sumAt := make([]byte, 20), 2
	put(body, p.from.Port())
	put(body[2:], p.to.Port())
	switch p.protocol {
	case unix.IPPROTO_TCP:
		// Both sides begin at sequence number 0, and send no data.
		if p.kind&syn == 0 {
			body[7] = 1
		}
		if p.kind&ack != 0 {
			body[11] = 1
		}
		body[12], body[13], body[14], sumAt = 5<<4, p.kind, 0xff, 16
	case unix.IPPROTO_UDP:
		body[5], sumAt = 20, 6
	default:
		copy(body, []byte{p.kind, 0, 0, 0})
		put(body[4:], p.from.Port())
	}
	addresses := slices.Concat(p.from.Addr().AsSlice(), p.to.Addr().AsSlice())
	if p.protocol == unix.IPPROTO_ICMP {
		put(body[sumAt:], checksum(body))
	} else {
		put(body[sumAt:], max(1, checksum(addresses, []byte{0, p.protocol, 0, 20}, body)))
	}
	if p.from.Addr().Is6() {
		return slices.Concat([]byte{6 << 4, 0, 0, 0, 0, 20, p.protocol, 64}, addresses, body)
	}
	header := slices.Concat([]byte{4<<4 | 5, 0, 0, 40, 0, 0, 0, 0, 64, p.protocol, 0, 0}, addresses)
	put(header[10:], checksum(header))
	return slices.Concat(header, body)
}

func parsePacket(data []byte) (p packet, ok bool) {
	var addresses, body []byte
	switch {
	case len(data) >= 40 && data[0]>>4 == 4:
		p.protocol, addresses, body = data[9], data[12:20], data[20:]
	case len(data) >= 60 && data[0]>>4 == 6:
		p.protocol, addresses, body = data[6], data[8:40], data[40:]
	default:
		return p, false
	}
	from, _ := netip.AddrFromSlice(addresses[:len(addresses)/2])
	to, _ := netip.AddrFromSlice(addresses[len(addresses)/2:])
	fromPort, toPort := binary.BigEndian.Uint16(body), binary.BigEndian.Uint16(body[2:])
	if isICMP(p.protocol) {
		p.kind, fromPort, toPort = body[0], binary.BigEndian.Uint16(body[4:]), binary.BigEndian.Uint16(body[4:])
	}
	p.from, p.to = netip.AddrPortFrom(from, fromPort), netip.AddrPortFrom(to, toPort)
	return p, true
}

// wire stands for all the machines on one of the router's ports. No network stack answers on it.
type wire struct {
	socket, device int
	port           *neutron.RouterPort
}

func networkOrder(value uint16) uint16 {
	return binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, value))
}

func openWire(t *testing.T, port *neutron.RouterPort) *wire {
	t.Helper()
	device, err := net.InterfaceByName(port.ID.Device("tap"))
	check(t, err)
	socket, err := unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	check(t, err)
	t.Cleanup(func() { _ = unix.Close(socket) })
	check(t, unix.Bind(socket, &unix.SockaddrLinklayer{Ifindex: device.Index, Protocol: networkOrder(unix.ETH_P_ALL)}))
	check(t, unix.SetsockoptTimeval(socket, unix.SOL_SOCKET, unix.SO_RCVTIMEO, &unix.Timeval{Sec: 60}))
	return &wire{socket, device.Index, port}
}

func (w *wire) send(t *testing.T, p packet) {
	t.Helper()
	to := &unix.SockaddrLinklayer{Ifindex: w.device, Protocol: networkOrder(unix.ETH_P_IP), Halen: 6}
	if p.from.Addr().Is6() {
		to.Protocol = networkOrder(unix.ETH_P_IPV6)
	}
	copy(to.Addr[:], w.port.MAC[:])
	check(t, unix.Sendto(w.socket, p.bytes(), 0, to))
}

// receive reports false if it may not wait, and nothing is there.
func (w *wire) receive(t *testing.T, flags int) (packet, bool) {
	t.Helper()
	data := make([]byte, 1500)
	for {
		n, _, err := unix.Recvfrom(w.socket, data, flags)
		switch {
		case err == unix.EINTR:
			continue
		case err == unix.EAGAIN && flags == unix.MSG_DONTWAIT:
			return packet{}, false
		}
		check(t, err)
		if p, ok := parsePacket(data[:n]); ok {
			return p, true
		}
	}
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
