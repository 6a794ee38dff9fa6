// Package monitor is root's side of the servers for guests: it enters namespaces, and opens their sockets for them.
package monitor

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"

	"golang.org/x/sys/unix"

	"netagent/pkg/guest/socket"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

// Namespace is the socket.Namespace of that name.
type Namespace spec.Namespace

// Host is the agent's own namespace. It is only for Dial.
const Host Namespace = ""

// entering bounds the threads that are inside a namespace at once.
var entering = make(chan struct{}, 4)

// Device implements socket.Namespace.
func (n Namespace) Device(name string) (socket.Device, error) {
	device, err := namespace.FindDevice(spec.Namespace(n), name)
	return socket.Device(device), err
}

// Dial implements socket.Namespace.
func (n Namespace) Dial(kind socket.Kind, peer netip.AddrPort, deviceIndex int) (_ *socket.Conn, err error) {
	if zone := peer.Addr().Zone(); zone != "" && n == Host {
		deviceIndex, err = indexOfZone(zone)
		if err != nil {
			return nil, fmt.Errorf("connect to %s: no such device", peer)
		}
	}
	fd, err := n.open(kind, peer.Addr())
	if err != nil {
		return nil, fmt.Errorf("connect to %s: %w", peer, err)
	}
	if err := unix.Connect(fd, socket.Sockaddr(peer, deviceIndex)); err != nil && !errors.Is(err, unix.EINPROGRESS) {
		_ = unix.Close(fd)
		return nil, fmt.Errorf("connect to %s: %w", peer, err)
	}
	return socket.NewConn(fd, peer), nil
}

func indexOfZone(zone string) (int, error) {
	if device, err := net.InterfaceByName(zone); err == nil {
		return device.Index, nil
	}
	return strconv.Atoi(zone)
}

func (n Namespace) open(kind socket.Kind, address netip.Addr) (fd int, err error) {
	family, socketType, protocol := unix.AF_INET6, unix.SOCK_DGRAM, 0
	if address.Is4() {
		family = unix.AF_INET
	}
	switch kind {
	case socket.TCP:
		socketType = unix.SOCK_STREAM
	case socket.ICMPv6:
		socketType, protocol = unix.SOCK_RAW, unix.IPPROTO_ICMPV6
	case socket.Packet:
		// With no protocol it hears nothing until it is bound, behind its filter.
		family, socketType = unix.AF_PACKET, unix.SOCK_RAW
	}
	create := func() (err error) {
		fd, err = unix.Socket(family, socketType|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, protocol)
		return err
	}
	if n == Host {
		err = create()
		return fd, err
	}
	entering <- struct{}{}
	defer func() { <-entering }()
	err = namespace.Do(spec.Namespace(n), create)
	return fd, err
}
