// Package listen knows which sockets an endpoint needs, opens them in its namespace, and checks those that another
// process hands back.
package listen

import (
	"cmp"
	"errors"
	"net/netip"
	"slices"
	"sync"

	"github.com/insomniacslk/dhcp/dhcpv4"
	"github.com/insomniacslk/dhcp/dhcpv6"
	"golang.org/x/sys/unix"

	"netagent/pkg/guest"
	"netagent/pkg/guest/model"
	"netagent/pkg/guest/socket"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

const dnsPort, httpPort = 53, 80

// Needs are an endpoint's sockets, for one life of its namespace and devices.
type Needs struct {
	NamespaceCookie uint64
	Bindings        []socket.Binding
}

// everyAddress is the unspecified IPv6 address, which stands for both families, unless the kernel has no IPv6.
var everyAddress = sync.OnceValue(func() netip.Addr {
	fd, err := unix.Socket(unix.AF_INET6, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if errors.Is(err, unix.EAFNOSUPPORT) {
		return netip.IPv4Unspecified()
	}
	_ = unix.Close(fd)
	return netip.IPv6Unspecified()
})

// NeedsOf looks the endpoint's devices up. The error matches fs.ErrNotExist if one of them or the namespace is missing.
func NeedsOf(endpoint guest.Endpoint) (Needs, error) {
	ns := spec.Namespace(endpoint.Namespace)
	// The loopback device lives as long as its namespace.
	device, err := namespace.FindDevice(ns, cmp.Or(endpoint.Device, "lo"))
	if err != nil {
		return Needs{}, err
	}
	needs := Needs{NamespaceCookie: device.NamespaceCookie}
	add := func(kind socket.Kind, address netip.Addr, port uint16) {
		needs.Bindings = append(needs.Bindings, socket.Binding{Kind: kind, Address: netip.AddrPortFrom(address, port), DeviceIndex: device.Index})
	}
	switch endpoint.Service {
	case guest.NativeDHCP, guest.DistributedDHCP:
		native := endpoint.Service == guest.NativeDHCP
		if servesDHCP(endpoint.Network.Network, netip.Addr.Is4) {
			add(socket.DHCPServer, netip.IPv4Unspecified(), dhcpv4.ServerPort)
			add(socket.DHCPLink, netip.IPv4Unspecified(), dhcpv4.ServerPort)
		}
		if native && servesDHCP(endpoint.Network.Network, netip.Addr.Is6) {
			add(socket.DHCPServer, netip.IPv6Unspecified(), dhcpv6.DefaultServerPort)
			add(socket.DHCPLink, netip.IPv6Unspecified(), dhcpv6.DefaultServerPort)
		}
		if native {
			add(socket.UDP, everyAddress(), dnsPort)
			add(socket.TCP, everyAddress(), dnsPort)
		}
	case guest.Advertising:
		add(socket.ICMPv6, netip.Addr{}, 0)
	case guest.Delegating:
		add(socket.DHCPClient, netip.IPv6Unspecified(), dhcpv6.DefaultClientPort)
	case guest.Holders:
		add(socket.Packet, netip.Addr{}, 0)
	case guest.FirewallLog:
		needs.Bindings = []socket.Binding{{Kind: socket.NFLOG}}
	case guest.Metadata:
		needs.Bindings, err = metadataBindings(ns, endpoint.Metadata)
	}
	return needs, err
}

func servesDHCP(network neutron.Network, inFamily func(netip.Addr) bool) bool {
	return slices.ContainsFunc(slices.Concat(network.Subnets, network.NonLocalSubnets), func(subnet neutron.Subnet) bool {
		subnet.CIDR = subnet.CIDR.Masked()
		return inFamily(subnet.CIDR.Addr()) && (&model.Subnet{Subnet: subnet}).Served()
	})
}

func metadataBindings(ns spec.Namespace, e *guest.MetadataEndpoint) ([]socket.Binding, error) {
	at := func(address netip.Addr, deviceIndex int) socket.Binding {
		return socket.Binding{Kind: socket.TCP, Address: netip.AddrPortFrom(address, cmp.Or(e.Port, httpPort)), DeviceIndex: deviceIndex}
	}
	if (e.RouterID == "") == (e.NetworkID == "") {
		return nil, errors.New("need either a router or a network")
	}
	var linkLocal []socket.Binding
	for _, name := range e.Devices {
		device, err := namespace.FindDevice(ns, name)
		if err != nil {
			return nil, err
		}
		linkLocal = append(linkLocal, at(guest.MetadataIPv6, device.Index))
	}
	switch {
	case e.RouterID != "" && e.IPv6:
		return []socket.Binding{at(everyAddress(), 0)}, nil
	case e.RouterID != "":
		return []socket.Binding{at(netip.IPv4Unspecified(), 0)}, nil
	case e.IPv6:
		return append(linkLocal, at(guest.MetadataIPv4, 0)), nil
	}
	return []socket.Binding{at(guest.MetadataIPv4, 0)}, nil
}
