package listen

import (
	"errors"
	"net/netip"

	"github.com/insomniacslk/dhcp/dhcpv6"
	"github.com/mdlayher/ndp"
	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"

	"netagent/pkg/guest/metadata"
	"netagent/pkg/guest/socket"
)

const (
	backlog            = 512
	solicitationBuffer = 32 << 10
)

func setUp(fd int, binding socket.Binding) error {
	index := binding.DeviceIndex
	switch binding.Kind {
	case socket.Packet:
		return setUpPacket(fd, binding, announcements)
	case socket.NFLOG:
		return setUpLog(fd)
	case socket.DHCPLink:
		return setUpPacket(fd, binding, onLinkDHCPv6)
	}
	for _, o := range optionsOf(binding) {
		if err := unix.SetsockoptInt(fd, o.level, o.name, o.value); err != nil {
			return err
		}
	}
	if binding.Kind == socket.ICMPv6 {
		return errors.Join(passOnly(fd, ipv6.ICMPTypeRouterSolicitation), join(fd, index, netip.IPv6LinkLocalAllRouters().As16()))
	}
	if err := unix.Bind(fd, socket.Sockaddr(binding.Address, index)); err != nil {
		return err
	}
	switch {
	case binding.Kind == socket.TCP:
		if binding.Address.Port() != dnsPort {
			_ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_SAVE_SYN, metadata.SaveSYNFrame) // since Linux 5.10
		}
		return unix.Listen(fd, backlog)
	case binding.Kind == socket.DHCPServer && binding.Address.Addr().Is6():
		return errors.Join(attach(fd, relayedDHCPv6), join(fd, index, [16]byte(dhcpv6.AllDHCPRelayAgentsAndServers)), join(fd, index, [16]byte(dhcpv6.AllDHCPServers)))
	}
	return nil
}

type option struct{ level, name, value int }

func optionsOf(binding socket.Binding) (options []option) {
	set := func(level, name, value int) { options = append(options, option{level, name, value}) }
	kind, is6 := binding.Kind, binding.Address.Addr().Is6()
	// Sockets that are bound to different devices can share a port, as a distributed router's must.
	if binding.DeviceIndex != 0 {
		set(unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX, binding.DeviceIndex)
	}
	if kind == socket.UDP || kind == socket.TCP {
		set(unix.IPPROTO_IP, unix.IP_FREEBIND, 1)
		if is6 {
			set(unix.IPPROTO_IPV6, unix.IPV6_V6ONLY, 0)
		}
	}
	switch {
	case kind == socket.TCP:
		set(unix.SOL_SOCKET, unix.SO_REUSEADDR, 1)
		set(unix.IPPROTO_TCP, unix.TCP_NODELAY, 1)
	case kind == socket.UDP && is6:
		set(unix.IPPROTO_IPV6, unix.IPV6_RECVPKTINFO, 1)
	case kind == socket.UDP:
		set(unix.IPPROTO_IP, unix.IP_PKTINFO, 1)
	case kind == socket.DHCPServer && is6, kind == socket.DHCPClient:
		set(unix.IPPROTO_IPV6, unix.IPV6_V6ONLY, 1)
	case kind == socket.DHCPServer:
		set(unix.SOL_SOCKET, unix.SO_BROADCAST, 1)
		set(unix.IPPROTO_IP, unix.IP_PKTINFO, 1)
		set(unix.IPPROTO_IP, unix.IP_MTU_DISCOVER, unix.IP_PMTUDISC_DONT)
	case kind == socket.ICMPv6:
		set(unix.SOL_SOCKET, unix.SO_RCVBUF, solicitationBuffer)
		set(unix.IPPROTO_IPV6, unix.IPV6_MULTICAST_HOPS, ndp.HopLimit)
		set(unix.IPPROTO_IPV6, unix.IPV6_UNICAST_HOPS, ndp.HopLimit)
		set(unix.IPPROTO_IPV6, unix.IPV6_MULTICAST_LOOP, 0)
		set(unix.IPPROTO_IPV6, unix.IPV6_RECVHOPLIMIT, 1)
	}
	return options
}

func join(fd, deviceIndex int, group [16]byte) error {
	return unix.SetsockoptIPv6Mreq(fd, unix.IPPROTO_IPV6, unix.IPV6_JOIN_GROUP, &unix.IPv6Mreq{Multiaddr: group, Interface: uint32(deviceIndex)})
}

func passOnly(fd int, kind ipv6.ICMPType) error {
	// A set bit blocks its type.
	var filter unix.ICMPv6Filter
	for i := range filter.Data {
		filter.Data[i] = ^uint32(0)
	}
	filter.Data[kind/32] &^= 1 << (kind % 32)
	return unix.SetsockoptICMPv6Filter(fd, unix.IPPROTO_ICMPV6, unix.ICMPV6_FILTER, &filter)
}
