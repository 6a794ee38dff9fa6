package dhcp

import (
	"cmp"
	"errors"
	"net/netip"

	"github.com/insomniacslk/dhcp/dhcpv4"
	"golang.org/x/sys/unix"

	"netagent/pkg/guest/model"
	"netagent/pkg/neutron"
)

var (
	everyClient4 = netip.AddrPortFrom(netip.AddrFrom4([4]byte{255, 255, 255, 255}), dhcpv4.ClientPort)
	broadcastMAC = neutron.MAC{255, 255, 255, 255, 255, 255}
)

// guest4 goes by chaddr, as a client may have no address yet.
func guest4(network *model.Network, d *datagram) netip.Addr {
	if len(d.payload) < atHardware+len(neutron.MAC{}) {
		return netip.Addr{}
	}
	return network.GuestWith(neutron.MAC(d.payload[atHardware:]))
}

func (s *Server) handle4(endpoint *Endpoint, d *datagram) result {
	reply := answer4(endpoint, d.payload, sentToUs(d.control), d.replyRoom[:])
	if reply.message != nil {
		reply.result = cmp.Or(s.deliver4(endpoint, d, &reply), reply.result)
	}
	if endpoint.Claimed != nil {
		endpoint.claim(d.payload, reply.result)
	}
	s.history.record(endpoint.Network, false, reply.verdict)
	return reply.result
}

// sentToUs reads IP_PKTINFO: a packet is a unicast if its destination is also the local address that it reached.
func sentToUs(control []byte) bool {
	if len(control) < unix.CmsgLen(unix.SizeofInet4Pktinfo) {
		return false
	}
	info := control[unix.CmsgLen(0):]
	return [4]byte(info[4:]) == [4]byte(info[8:])
}

// deliver4 returns the reason if the reply was not sent.
func (s *Server) deliver4(endpoint *Endpoint, d *datagram, reply *reply4) result {
	mac, packet := reply.toMAC, udpPacket{
		from: netip.AddrPortFrom(reply.from, dhcpv4.ServerPort), to: netip.AddrPortFrom(reply.to, dhcpv4.ClientPort), payload: reply.message,
	}
	switch reply.route {
	case byRelay:
		packet.to = netip.AddrPortFrom(reply.to, dhcpv4.ServerPort)
		return s.sendByRouting(endpoint, d, packet)
	case byRouting:
		return s.sendByRouting(endpoint, d, packet)
	case byBroadcast:
		mac, packet.to = broadcastMAC, everyClient4
	case byMAC:
	}
	if s.link4 != nil {
		if err := d.sendOnLink(s.link4.FD, mac, packet); !errors.Is(err, unix.EMSGSIZE) {
			return failureOf(err)
		}
	}
	// A broadcast reaches the client too, and the kernel cuts it to fit an MTU that is less than DHCP counts on.
	packet.to = everyClient4
	return failureOf(d.sendUDP(packet))
}
