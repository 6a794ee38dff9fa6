package ra

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"syscall"

	"github.com/mdlayher/ndp"
	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"

	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

const (
	// maxSolicitation is ample: a real one has 16 bytes, or 24 with a nonce.
	maxSolicitation = 256
	receiveBuffer   = 32 << 10
)

// socket is ICMPv6 on one device. It avoids package net, which would look the device up in the wrong namespace.
type socket struct {
	file  *os.File
	raw   syscall.RawConn
	index int
}

func openSocket(ns spec.Namespace, index int) (*socket, error) {
	var fd int
	err := namespace.Do(ns, func() (err error) {
		fd, err = unix.Socket(unix.AF_INET6, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, unix.IPPROTO_ICMPV6)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("open an ICMPv6 socket: %w", err)
	}
	// A set bit blocks its type.
	var filter unix.ICMPv6Filter
	for i := range filter.Data {
		filter.Data[i] = ^uint32(0)
	}
	filter.Data[ipv6.ICMPTypeRouterSolicitation/32] &^= 1 << (ipv6.ICMPTypeRouterSolicitation % 32)
	allRouters := &unix.IPv6Mreq{Multiaddr: netip.IPv6LinkLocalAllRouters().As16(), Interface: uint32(index)}
	err = errors.Join(
		unix.SetsockoptICMPv6Filter(fd, unix.IPPROTO_ICMPV6, unix.ICMPV6_FILTER, &filter),
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX, index),
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, receiveBuffer),
		unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_MULTICAST_HOPS, ndp.HopLimit),
		unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_UNICAST_HOPS, ndp.HopLimit),
		unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_MULTICAST_LOOP, 0),
		unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_RECVHOPLIMIT, 1),
		unix.SetsockoptIPv6Mreq(fd, unix.IPPROTO_IPV6, unix.IPV6_JOIN_GROUP, allRouters),
	)
	s := &socket{file: os.NewFile(uintptr(fd), "icmpv6"), index: index}
	if err == nil {
		s.raw, err = s.file.SyscallConn()
	}
	if err != nil {
		s.close()
		return nil, fmt.Errorf("set up an ICMPv6 socket: %w", err)
	}
	return s, nil
}

func (s *socket) close() { _ = s.file.Close() }

// send never waits. It fails while the device lacks the source address, as on an HA standby.
func (s *socket) send(packet []byte, source, destination netip.Addr) error {
	from := unix.PktInfo6(&unix.Inet6Pktinfo{Addr: source.As16(), Ifindex: uint32(s.index)})
	to := &unix.SockaddrInet6{Addr: destination.As16(), ZoneId: uint32(s.index)}
	var sendErr error
	err := s.raw.Control(func(fd uintptr) { sendErr = unix.Sendmsg(int(fd), packet, from, to, 0) })
	return errors.Join(err, sendErr)
}

// receive waits for a packet, and fails only once the socket is closed. An unreadable packet is returned as empty.
func (s *socket) receive(buffer []byte) (packet []byte, source netip.Addr, hopLimit int, err error) {
	var control [32]byte
	err = s.raw.Read(func(fd uintptr) bool {
		n, controlLength, flags, from, err := unix.Recvmsg(int(fd), buffer, control[:], 0)
		sender, isIPv6 := from.(*unix.SockaddrInet6)
		if err != nil || !isIPv6 || flags&unix.MSG_TRUNC != 0 || controlLength < unix.CmsgLen(4) {
			return !errors.Is(err, unix.EAGAIN)
		}
		packet, source = buffer[:n], netip.AddrFrom16(sender.Addr)
		hopLimit = int(binary.NativeEndian.Uint32(control[unix.CmsgLen(0):]))
		return true
	})
	return packet, source, hopLimit, err
}
