package dhcp

import (
	"net/netip"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"netagent/pkg/guest/socket"
	"netagent/pkg/neutron"
)

// sendUDP answers on the UDP socket that a datagram came from. It sends in two steps, because the kernel computes a
// corked datagram's checksum itself. Left to the device, the checksum stays unfinished on a veth or virtio link, and
// clients that read raw frames drop the reply.
func (d *datagram) sendUDP(reply udpPacket) error {
	var source []byte
	if from := reply.from.Addr(); from.Is4() {
		source = unix.PktInfo4(&unix.Inet4Pktinfo{Ifindex: int32(d.deviceIndex), Spec_dst: from.As4()})
	}
	if _, err := unix.SendmsgN(d.fd, reply.payload, source, socket.Sockaddr(reply.to, d.deviceIndex), unix.MSG_MORE); err != nil {
		return err
	}
	return unix.Sendto(d.fd, nil, 0, nil)
}

// sendOnLink answers on a link socket, which needs no neighbour entry and makes none.
func (d *datagram) sendOnLink(fd int, mac neutron.MAC, reply udpPacket) error {
	return socket.SendOnLink(fd, d.deviceIndex, etherTypeOf(reply.to.Addr()), mac, reply.encode(d.packetRoom[:]))
}

// etherTypeOf is in the network's byte order.
func etherTypeOf(address netip.Addr) uint16 {
	if address.Is4() {
		return nl.Swap16(unix.ETH_P_IP)
	}
	return nl.Swap16(unix.ETH_P_IPV6)
}

func failureOf(sendErr error) result {
	if sendErr != nil {
		return sendFailed
	}
	return ""
}
