package socket

import (
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"
)

// These calls never block, so the scheduler is not told of them. Telling it wakes the runtime's monitor thread, which
// costs more than an answer.

// Received describes a datagram that was read.
type Received struct {
	Size, ControlSize int
	Truncated         bool
	from              unix.RawSockaddrAny
}

// Read reads one datagram, and allocates nothing.
func (r *Received) Read(fd int, payload, control []byte) error {
	vector := unix.Iovec{Base: unsafe.SliceData(payload)}
	vector.SetLen(len(payload))
	header := unix.Msghdr{
		Name: (*byte)(unsafe.Pointer(&r.from)), Namelen: unix.SizeofSockaddrAny, Iov: &vector, Iovlen: 1, Control: unsafe.SliceData(control),
	}
	header.SetControllen(len(control))
	r.from.Addr.Family = unix.AF_UNSPEC
	size, _, errno := unix.RawSyscall(unix.SYS_RECVMSG, uintptr(fd), uintptr(unsafe.Pointer(&header)), 0)
	if errno != 0 {
		return errno
	}
	r.Size, r.ControlSize, r.Truncated = int(size), int(header.Controllen), header.Flags&unix.MSG_TRUNC != 0
	return nil
}

// FromIPv6 is invalid unless the socket is one of IPv6. It has no zone.
func (r *Received) FromIPv6() netip.Addr {
	if r.from.Addr.Family != unix.AF_INET6 {
		return netip.Addr{}
	}
	return netip.AddrFrom16((*unix.RawSockaddrInet6)(unsafe.Pointer(&r.from)).Addr)
}

// FromMAC reports false unless the socket is a packet socket on an Ethernet.
func (r *Received) FromMAC() (mac [6]byte, ok bool) {
	link := (*unix.RawSockaddrLinklayer)(unsafe.Pointer(&r.from))
	if link.Family != unix.AF_PACKET || int(link.Halen) != len(mac) {
		return mac, false
	}
	return [6]byte(link.Addr[:]), true
}

// SendOnLink sends a packet by a packet socket. etherType is in the network's byte order.
func SendOnLink(fd, deviceIndex int, etherType uint16, mac [6]byte, packet []byte) error {
	to := unix.RawSockaddrLinklayer{Family: unix.AF_PACKET, Protocol: etherType, Ifindex: int32(deviceIndex), Halen: uint8(len(mac))}
	copy(to.Addr[:], mac[:])
	_, _, errno := unix.RawSyscall6(unix.SYS_SENDTO, uintptr(fd), uintptr(unsafe.Pointer(unsafe.SliceData(packet))), uintptr(len(packet)), 0,
		uintptr(unsafe.Pointer(&to)), unix.SizeofSockaddrLinklayer)
	if errno != 0 {
		return errno
	}
	return nil
}
