package socket

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"

	"golang.org/x/sys/unix"

	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

// Transport is UDP or TCP.
type Transport int

// The transports.
const (
	UDP Transport = unix.SOCK_DGRAM
	TCP Transport = unix.SOCK_STREAM
)

func (t Transport) String() string {
	if t == UDP {
		return "UDP"
	}
	return "TCP"
}

const backlog = 512

// entering bounds the threads that are inside a namespace at once.
var entering = make(chan struct{}, 4)

// open makes a non-blocking socket. The empty namespace is the host's.
func open(ns spec.Namespace, transport Transport, address netip.Addr) (fd int, err error) {
	family := unix.AF_INET6
	if address.Is4() {
		family = unix.AF_INET
	}
	create := func() (err error) {
		fd, err = unix.Socket(family, int(transport)|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
		return err
	}
	if ns == "" {
		err = create()
		return fd, err
	}
	entering <- struct{}{}
	defer func() { <-entering }()
	err = namespace.Do(ns, create)
	return fd, err
}

// Binding is where a server listens.
type Binding struct {
	Transport Transport
	// Address need not exist yet. The unspecified IPv6 address stands for every address of both families.
	Address netip.AddrPort
	// DeviceIndex, unless zero, limits the socket to what arrives on that device.
	DeviceIndex int
}

// Listen opens a server's socket. A UDP socket reports the destination of each datagram.
func Listen(namespace spec.Namespace, binding Binding) (int, error) {
	address := binding.Address
	fd, err := open(namespace, binding.Transport, address.Addr())
	if errors.Is(err, unix.EAFNOSUPPORT) && address.Addr() == netip.IPv6Unspecified() {
		address = netip.AddrPortFrom(netip.IPv4Unspecified(), address.Port())
		fd, err = open(namespace, binding.Transport, address.Addr())
	}
	if err == nil {
		if err = bind(fd, binding.Transport, address, binding.DeviceIndex); err != nil {
			_ = unix.Close(fd)
		}
	}
	if err != nil {
		return -1, fmt.Errorf("listen on %s %s in %s: %w", binding.Transport, address, namespace, err)
	}
	return fd, nil
}

func bind(fd int, transport Transport, address netip.AddrPort, deviceIndex int) error {
	type option struct{ level, name, value int }
	options := []option{{unix.IPPROTO_IP, unix.IP_FREEBIND, 1}}
	if address.Addr().Is6() {
		options = append(options, option{unix.IPPROTO_IPV6, unix.IPV6_V6ONLY, 0})
	}
	if deviceIndex != 0 {
		options = append(options, option{unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX, deviceIndex})
	}
	switch {
	case transport == TCP:
		options = append(options, option{unix.SOL_SOCKET, unix.SO_REUSEADDR, 1}, option{unix.IPPROTO_TCP, unix.TCP_NODELAY, 1})
	case address.Addr().Is6():
		options = append(options, option{unix.IPPROTO_IPV6, unix.IPV6_RECVPKTINFO, 1})
	default:
		options = append(options, option{unix.IPPROTO_IP, unix.IP_PKTINFO, 1})
	}
	for _, o := range options {
		if err := unix.SetsockoptInt(fd, o.level, o.name, o.value); err != nil {
			return err
		}
	}
	if err := unix.Bind(fd, sockaddr(address, deviceIndex)); err != nil || transport == UDP {
		return err
	}
	return unix.Listen(fd, backlog)
}

// Dial connects from a random port in the namespace, or on the host if that is empty. It never waits: the first
// Write does, within its deadline, and reports a failure to connect. A link-local peer is sought on deviceIndex or,
// on the host, in its zone.
func Dial(namespace spec.Namespace, transport Transport, peer netip.AddrPort, deviceIndex int) (*Conn, error) {
	if zone := peer.Addr().Zone(); zone != "" && namespace == "" {
		if device, err := net.InterfaceByName(zone); err == nil {
			deviceIndex = device.Index
		} else if deviceIndex, err = strconv.Atoi(zone); err != nil {
			return nil, fmt.Errorf("connect to %s: no such device", peer)
		}
	}
	fd, err := open(namespace, transport, peer.Addr())
	if err != nil {
		return nil, fmt.Errorf("connect to %s: %w", peer, err)
	}
	if err := unix.Connect(fd, sockaddr(peer, deviceIndex)); err != nil && !errors.Is(err, unix.EINPROGRESS) {
		_ = unix.Close(fd)
		return nil, fmt.Errorf("connect to %s: %w", peer, err)
	}
	return newConn(fd, peer), nil
}

func sockaddr(address netip.AddrPort, deviceIndex int) unix.Sockaddr {
	if address.Addr().Is4() {
		return &unix.SockaddrInet4{Addr: address.Addr().As4(), Port: int(address.Port())}
	}
	return &unix.SockaddrInet6{Addr: address.Addr().As16(), Port: int(address.Port()), ZoneId: uint32(deviceIndex)}
}
