package dhcp

import (
	"net/netip"
	"slices"
	"unsafe"

	"github.com/insomniacslk/dhcp/dhcpv4"
	"golang.org/x/sys/unix"

	"netagent/pkg/guest/model"
	"netagent/pkg/neutron"
)

var limitedBroadcast = netip.AddrFrom4([4]byte{255, 255, 255, 255})

// guest4 goes by chaddr, as a client may have no address yet.
func (s *server) guest4(d *datagram) netip.Addr {
	const chaddrAt = 28
	if len(d.payload) < chaddrAt+len(neutron.MAC{}) {
		return netip.Addr{}
	}
	return s.endpoint.Load().Network.GuestWith(neutron.MAC(d.payload[chaddrAt:]))
}

func (s *server) handle4(d *datagram) result {
	endpoint := s.endpoint.Load()
	reply := answer4(endpoint, d.payload, sentToUs(d.control), d.replyRoom[:])
	if reply.message != nil {
		if failure := s.deliver4(d.fd, endpoint, &reply); failure != "" {
			reply.result = failure
		}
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
func (s *server) deliver4(fd int, endpoint *Endpoint, reply *reply4) result {
	to, port := reply.to, dhcpv4.ClientPort
	table := arpTable{fd, endpoint.Device}
	switch reply.route {
	case byBroadcast:
		to = limitedBroadcast
	case byMAC:
		// A client without an address cannot answer ARP, so the kernel is lent its MAC. The entry goes at once, since
		// the table is small and host-wide. Where that fails, a broadcast reaches the client too.
		switch known, flags := table.get(to); {
		case flags&arpComplete != 0 && known == reply.toMAC:
		case flags&arpPermanent == 0 && s.lendings.Allow() && table.set(to, reply.toMAC) == nil:
			defer table.remove(to)
		default:
			to = limitedBroadcast
		}
	case byRelay, byRouting:
		if reply.route == byRelay {
			port = dhcpv4.ServerPort
		}
		if _, flags := table.get(to); flags&arpComplete == 0 && endpoint.resolves(to) && !s.allowNewRelay() {
			return rateLimited
		}
	}
	source := unix.PktInfo4(&unix.Inet4Pktinfo{Ifindex: int32(s.device.Index), Spec_dst: reply.from.As4()})
	if send(fd, reply.message, source, &unix.SockaddrInet4{Addr: to.As4(), Port: port}) != nil {
		return sendFailed
	}
	return ""
}

// resolves reports whether a packet to an address makes a neighbour entry for that address, rather than use a
// gateway's. Without a route, the kernel takes every IPv4 address to be on the link of a bound socket.
func (e *Endpoint) resolves(to netip.Addr) bool {
	if subnet := e.Network.SubnetContaining(to); subnet != nil && subnet.Local {
		return true
	}
	return !slices.ContainsFunc(e.Network.Subnets, func(s model.Subnet) bool { return s.Self.Is4() && s.GatewayIP.IsValid() })
}

// The flags of an ARP entry, from linux/if_arp.h.
const (
	arpComplete  = 0x02
	arpPermanent = 0x04
)

// arpTable reaches a device's ARP entries through any socket of its namespace, with no need to enter it (arp(7)).
type arpTable struct {
	fd     int
	device string
}

// arpRequest is struct arpreq.
type arpRequest struct {
	address  unix.RawSockaddrInet4
	hardware struct {
		family uint16
		mac    neutron.MAC
		_      [8]byte
	}
	flags  int32
	_      unix.RawSockaddrInet4
	device [unix.IFNAMSIZ]byte
}

func (t arpTable) call(operation uintptr, address netip.Addr, request *arpRequest) error {
	request.address = unix.RawSockaddrInet4{Family: unix.AF_INET, Addr: address.As4()}
	copy(request.device[:], t.device)
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(t.fd), operation, uintptr(unsafe.Pointer(request))); errno != 0 {
		return errno
	}
	return nil
}

// get returns no flags if there is no entry.
func (t arpTable) get(address netip.Addr) (neutron.MAC, int32) {
	var request arpRequest
	if t.call(unix.SIOCGARP, address, &request) != nil {
		return neutron.MAC{}, 0
	}
	return request.hardware.mac, request.flags
}

func (t arpTable) set(address netip.Addr, mac neutron.MAC) error {
	request := arpRequest{flags: arpComplete}
	request.hardware.family, request.hardware.mac = unix.ARPHRD_ETHER, mac
	return t.call(unix.SIOCSARP, address, &request)
}

// remove may fail without harm: the entry then ages out.
func (t arpTable) remove(address netip.Addr) { _ = t.call(unix.SIOCDARP, address, &arpRequest{}) }
