// Package socket is what the servers for guests share: the description of a socket that the agent has opened, and a
// poller that serves many sockets from one goroutine, so that an idle one costs no stack and no buffer.
//
// It bypasses package net, which dumps the host's links whenever it meets a link-local peer on a device that it does
// not know.
package socket

import (
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"
)

// Kind says what a socket is for, and so how it is set up. The names pass between builds: a socket that is set up
// differently needs a new one.
type Kind string

// The kinds.
const (
	// UDP reports the destination of each datagram. Its address, like that of TCP, need not exist yet, and the
	// unspecified IPv6 address stands for every address of both families.
	UDP Kind = "UDP"
	TCP Kind = "TCP"
	// DHCPServer hears the clients and relays of IPv4, or the relays of IPv6.
	DHCPServer Kind = "DHCP"
	// DHCPLink sends IP packets of its address's family to a MAC. For IPv6 it also hears the clients on the link.
	DHCPLink Kind = "DHCP link"
	// DHCPClient sends from an address that IPV6_PKTINFO names, and fails while the device lacks that.
	DHCPClient Kind = "DHCP client"
	// ICMPv6 hears router solicitations, and reports their hop limit.
	ICMPv6 Kind = "ICMPv6"
	// Packet hears ARP replies, gratuitous ARP and neighbour advertisements, also those to other MACs than the device's.
	Packet Kind = "packet"
	// NFLOG is a netlink socket that hears guest.LogGroup. The kernel takes no order on it from a process without capabilities.
	NFLOG Kind = "NFLOG"
	// Unix is a listener that the agent has made by itself.
	Unix Kind = "Unix"
)

// ClosesSlowly is true of packet sockets, whose last close takes 15 ms.
func (k Kind) ClosesSlowly() bool { return k == Packet || k == DHCPLink }

// Binding is where a server listens.
type Binding struct {
	Kind    Kind           `json:"kind"`
	Address netip.AddrPort `json:"address"`
	// DeviceIndex, unless zero, limits the socket to what arrives on that device.
	DeviceIndex int `json:"device_index"`
}

func (b Binding) String() string {
	if !b.Address.IsValid() {
		return fmt.Sprintf("the %s socket", b.Kind)
	}
	return fmt.Sprintf("%s %s", b.Kind, b.Address)
}

// Bound is an open socket. It never blocks. Other processes hold it too, so nobody may shut it down, and a reader
// may find nothing there after all.
type Bound struct {
	Binding
	FD int
}

// Close closes this process's descriptors.
func Close(sockets ...Bound) {
	for _, bound := range sockets {
		_ = unix.Close(bound.FD)
	}
}

// Sockaddr returns an address as system calls take it. A link-local one lies on deviceIndex.
func Sockaddr(address netip.AddrPort, deviceIndex int) unix.Sockaddr {
	if address.Addr().Is4() {
		return &unix.SockaddrInet4{Addr: address.Addr().As4(), Port: int(address.Port())}
	}
	return &unix.SockaddrInet6{Addr: address.Addr().As16(), Port: int(address.Port()), ZoneId: uint32(deviceIndex)}
}

// AddrPort is the reverse of Sockaddr. The address has no zone, and is never IPv4-mapped.
func AddrPort(address unix.Sockaddr) netip.AddrPort {
	switch address := address.(type) {
	case *unix.SockaddrInet4:
		return netip.AddrPortFrom(netip.AddrFrom4(address.Addr), uint16(address.Port))
	case *unix.SockaddrInet6:
		return netip.AddrPortFrom(netip.AddrFrom16(address.Addr).Unmap(), uint16(address.Port))
	}
	return netip.AddrPort{}
}

// Spare is the kind of a socket that is neither bound nor connected, with which a resolver reaches its upstreams.
type Spare struct {
	// Kind is UDP or TCP.
	Kind Kind
	IPv6 bool
}
