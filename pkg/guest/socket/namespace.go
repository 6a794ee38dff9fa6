// Package socket is what the servers for guests share: the way to get a socket, a table of servers by device, and a
// poller that serves many sockets from one goroutine, so that an idle one costs no stack and no buffer.
//
// It bypasses package net, which dumps the host's links whenever it meets a link-local peer on a device that it does
// not know, and holds a thread in the namespace for as long as a dial takes.
package socket

import (
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"

	"netagent/pkg/neutron"
)

// Namespace does for a server what needs root in a network namespace. Its values are comparable, and print as the
// namespace's name. Its sockets never block, and are the caller's to close.
type Namespace interface {
	// Device returns an error that matches fs.ErrNotExist if the device or the namespace is missing.
	Device(name string) (Device, error)
	Listen(Binding) (fd int, err error)
	// Dial connects a UDP or TCP socket from a random port. It never waits: the first Write does, within its deadline,
	// and reports a failure to connect. A link-local peer is sought on deviceIndex or, on the host, in its zone.
	Dial(kind Kind, peer netip.AddrPort, deviceIndex int) (*Conn, error)
	Neighbours(deviceIndex int) (Neighbours, error)
}

// Device identifies one life of a device. It changes when the device or its namespace is made anew, which is when
// a server must open its sockets again.
type Device struct {
	NamespaceCookie uint64
	Index           int
}

// Kind says what a socket is for, and so how it is set up.
type Kind string

// The kinds.
const (
	// UDP reports the destination of each datagram. Its address, like that of TCP, need not exist yet, and the
	// unspecified IPv6 address stands for every address of both families.
	UDP Kind = "UDP"
	TCP Kind = "TCP"
	// DHCPServer hears the clients and relays of its address's family.
	DHCPServer Kind = "DHCP"
	// DHCPClient fails until the device holds the address.
	DHCPClient Kind = "DHCP client"
	// ICMPv6 hears router solicitations, and reports their hop limit.
	ICMPv6 Kind = "ICMPv6"
	// Packet hears ARP replies, gratuitous ARP and neighbour advertisements, also those to other MACs than the device's.
	Packet Kind = "packet"
)

// Binding is where a server listens.
type Binding struct {
	Kind    Kind
	Address netip.AddrPort
	// DeviceIndex, unless zero, limits the socket to what arrives on that device.
	DeviceIndex int
}

func (b Binding) String() string {
	if !b.Address.IsValid() {
		return fmt.Sprintf("the %s socket", b.Kind)
	}
	return fmt.Sprintf("%s %s", b.Kind, b.Address)
}

// Neighbours is one device's IPv6 neighbour table.
type Neighbours interface {
	Lookup(netip.Addr) (mac neutron.MAC, known bool)
	// Add fails if the address has an entry.
	Add(netip.Addr, neutron.MAC) error
	Remove(netip.Addr) error
	Close()
}

// Sockaddr returns an address as system calls take it. A link-local one lies on deviceIndex.
func Sockaddr(address netip.AddrPort, deviceIndex int) unix.Sockaddr {
	if address.Addr().Is4() {
		return &unix.SockaddrInet4{Addr: address.Addr().As4(), Port: int(address.Port())}
	}
	return &unix.SockaddrInet6{Addr: address.Addr().As16(), Port: int(address.Port()), ZoneId: uint32(deviceIndex)}
}
