package listen

import (
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"netagent/pkg/guest/socket"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

// shape is the arguments of socket(2).
type shape struct{ family, socketType, protocol int }

func shapeOf(kind socket.Kind, ipv4 bool) shape {
	family := unix.AF_INET6
	if ipv4 {
		family = unix.AF_INET
	}
	switch kind {
	case socket.TCP:
		return shape{family, unix.SOCK_STREAM, unix.IPPROTO_TCP}
	case socket.ICMPv6:
		return shape{family, unix.SOCK_RAW, unix.IPPROTO_ICMPV6}
	case socket.Packet:
		// With no protocol it hears nothing until it is bound, behind its filter.
		return shape{unix.AF_PACKET, unix.SOCK_RAW, 0}
	case socket.NFLOG:
		return shape{unix.AF_NETLINK, unix.SOCK_RAW, unix.NETLINK_NETFILTER}
	case socket.DHCPLink:
		return shape{unix.AF_PACKET, unix.SOCK_DGRAM, 0}
	}
	return shape{family, unix.SOCK_DGRAM, unix.IPPROTO_UDP}
}

func (s shape) open() (int, error) {
	return unix.Socket(s.family, s.socketType|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, s.protocol)
}

// entering bounds the threads that are inside a namespace at once.
var entering = make(chan struct{}, 4)

func inside(ns spec.Namespace, work func() error) error {
	entering <- struct{}{}
	defer func() { <-entering }()
	return namespace.Do(ns, work)
}

// Open returns the sockets that could be opened, also with an error. The error matches unix.EADDRINUSE if another
// server holds a port.
func Open(ns spec.Namespace, bindings []socket.Binding) (opened []socket.Bound, err error) {
	if len(bindings) == 0 {
		return nil, nil
	}
	err = inside(ns, func() (errs error) {
		for _, binding := range bindings {
			// Whoever holds the port would answer each client as well.
			if binding.Kind == socket.DHCPLink && errs != nil {
				continue
			}
			fd, err := open(binding)
			if err != nil {
				errs = errors.Join(errs, fmt.Errorf("listen on %s: %w", binding, err))
				continue
			}
			opened = append(opened, socket.Bound{Binding: binding, FD: fd})
		}
		return errs
	})
	return opened, err
}

func open(binding socket.Binding) (int, error) {
	fd, err := shapeOf(binding.Kind, binding.Address.Addr().Is4()).open()
	if err != nil {
		return -1, err
	}
	if err := setUp(fd, binding); err != nil {
		_ = unix.Close(fd)
		return -1, err
	}
	return fd, nil
}

// Spares opens sockets that are neither bound nor connected. It returns all or none.
func Spares(ns spec.Namespace, spare socket.Spare, count int) (fds []int, err error) {
	if spare.Kind != socket.UDP && spare.Kind != socket.TCP {
		return nil, fmt.Errorf("no spare socket is of the kind %.32q", spare.Kind)
	}
	err = inside(ns, func() error {
		for range count {
			fd, err := shapeOf(spare.Kind, !spare.IPv6).open()
			if err != nil {
				return err
			}
			fds = append(fds, fd)
		}
		return nil
	})
	if err != nil {
		for _, fd := range fds {
			_ = unix.Close(fd)
		}
		return nil, err
	}
	return fds, nil
}

// Meets asks the kernel whether a socket is what it claims to be, and is among those that are needed.
func (n Needs) Meets(claimed socket.Bound) bool {
	if !slices.Contains(n.Bindings, claimed.Binding) {
		return false
	}
	option := func(name int) int {
		value, err := unix.GetsockoptInt(claimed.FD, unix.SOL_SOCKET, name)
		if err != nil {
			return -1
		}
		return value
	}
	cookie, err := unix.GetsockoptUint64(claimed.FD, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE)
	found := shape{option(unix.SO_DOMAIN), option(unix.SO_TYPE), option(unix.SO_PROTOCOL)}
	if err != nil || cookie != n.NamespaceCookie || found != shapeOf(claimed.Kind, claimed.Address.Addr().Is4()) {
		return false
	}
	name, err := unix.Getsockname(claimed.FD)
	if err != nil || unix.SetNonblock(claimed.FD, true) != nil {
		return false
	}
	if link, isPacket := name.(*unix.SockaddrLinklayer); isPacket {
		return link.Ifindex == claimed.DeviceIndex && link.Protocol == protocolOf(claimed.Binding)
	}
	// Without capabilities, a process can neither connect such a socket nor change what it hears.
	if claimed.Kind == socket.NFLOG {
		return true
	}
	// A socket that was connected would hear one peer only.
	if _, err := unix.Getpeername(claimed.FD); err == nil {
		return false
	}
	listens := option(unix.SO_ACCEPTCONN) == 1
	return option(unix.SO_BINDTOIFINDEX) == claimed.DeviceIndex && listens == (claimed.Kind == socket.TCP) &&
		(claimed.Kind == socket.ICMPv6 || socket.AddrPort(name) == claimed.Address)
}
