package announce

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/mdlayher/ndp"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"netagent/internal/addr"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

// announceBurst addresses are announced between two pauses of a millisecond, so that a tap's queue keeps up.
const announceBurst = 64

// fewAddresses are looked up one by one, which costs the same however many the namespace has.
const fewAddresses = 8

// announceOutcome is what a round of announcements found.
type announceOutcome struct {
	// gone are the addresses that the namespace no longer answers for.
	gone map[announcedAddress]bool
	// silent are the devices that are down or have never received a packet.
	silent map[string]bool
}

// sendAnnouncements tells the neighbours on each device, once, that the addresses are at its MAC.
func sendAnnouncements(ns spec.Namespace, byDevice map[string][]netip.Addr) (announceOutcome, error) {
	outcome := announceOutcome{gone: map[announcedAddress]bool{}, silent: map[string]bool{}}
	if len(byDevice) == 0 {
		return outcome, nil
	}
	var handle *netlink.Handle
	var socket int
	err := namespace.Do(ns, func() (err error) {
		handle, err = namespace.NewHandle()
		if err != nil {
			return err
		}
		// With protocol 0 the socket receives nothing.
		socket, err = unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			handle.Close()
		}
		return err
	})
	if err != nil {
		return outcome, err
	}
	defer handle.Close()
	defer unix.Close(socket)
	if err := unix.SetsockoptTimeval(socket, unix.SOL_SOCKET, unix.SO_SNDTIMEO, &unix.Timeval{Sec: 1}); err != nil {
		return outcome, err
	}
	var errs []error
	for device, addresses := range byDevice {
		if err := outcome.announceOn(handle, socket, device, addresses); err != nil {
			errs = append(errs, fmt.Errorf("announce on %s: %w", device, err))
		}
	}
	return outcome, errors.Join(errs...)
}

func (o announceOutcome) announceOn(handle *netlink.Handle, socket int, device string, addresses []netip.Addr) error {
	link, err := namespace.LinkByName(handle, device)
	if err != nil {
		return err
	}
	if link == nil {
		for _, address := range addresses {
			o.gone[announcedAddress{device, address}] = true
		}
		return nil
	}
	attrs := link.Attrs()
	usable, err := answeredAddresses(handle, link, addresses)
	if err != nil {
		return err
	}
	down := !namespace.IsUp(link) || len(attrs.HardwareAddr) != 6
	o.silent[device] = down || attrs.Statistics != nil && attrs.Statistics.RxPackets == 0
	for i, address := range addresses {
		ready, answered := usable[address]
		o.gone[announcedAddress{device, address}] = !answered
		if !ready || down {
			continue
		}
		if i%announceBurst == announceBurst-1 {
			time.Sleep(time.Millisecond)
		}
		// ENOBUFS is a lost packet, which the next round makes up for.
		if err := sendAnnouncement(socket, attrs.Index, attrs.HardwareAddr, address); err != nil && !errors.Is(err, unix.ENOBUFS) {
			return err
		}
	}
	return nil
}

// answeredAddresses finds the addresses that the link answers for: its own, and by proxy those that have a host route
// elsewhere or a proxy entry. The value is false while duplicate address detection has not passed.
func answeredAddresses(handle *netlink.Handle, link netlink.Link, wanted []netip.Addr) (map[netip.Addr]bool, error) {
	answered := map[netip.Addr]bool{}
	if len(wanted) <= fewAddresses && !slices.ContainsFunc(wanted, func(address netip.Addr) bool { return !routeProves(handle, link, address) }) {
		for _, address := range wanted {
			answered[address] = true
		}
		return answered, nil
	}
	add := func(ip net.IP, ready bool) {
		if address := addr.FromIP(ip); address.IsValid() {
			answered[address] = ready
		}
	}
	held, err := namespace.WholeDump(func() ([]netlink.Addr, error) { return handle.AddrList(link, netlink.FAMILY_ALL) })
	if err != nil {
		return nil, err
	}
	for _, address := range held {
		add(address.IP, address.Flags&unix.IFA_F_TENTATIVE == 0)
	}
	if !slices.ContainsFunc(wanted, func(address netip.Addr) bool { _, found := answered[address]; return !found }) {
		return answered, nil
	}
	routes, err := namespace.WholeDump(func() ([]netlink.Route, error) { return handle.RouteList(nil, netlink.FAMILY_ALL) })
	if err != nil {
		return nil, err
	}
	for _, route := range routes {
		if route.Dst != nil && route.LinkIndex != link.Attrs().Index {
			if ones, bits := route.Dst.Mask.Size(); ones == bits {
				add(route.Dst.IP, true)
			}
		}
	}
	proxies, err := handle.NeighProxyList(link.Attrs().Index, netlink.FAMILY_ALL)
	for _, proxy := range proxies {
		add(proxy.IP, true)
	}
	return answered, err
}

// routeProves reports whether one look-up shows that the link answers for an IPv4 address. False proves nothing.
func routeProves(handle *netlink.Handle, link netlink.Link, address netip.Addr) bool {
	if !address.Is4() {
		return false
	}
	routes, err := handle.RouteGetWithOptions(address.AsSlice(), &netlink.RouteGetOptions{FIBMatch: true})
	if err != nil || len(routes) == 0 || addr.FromIPNet(routes[0].Dst) != addr.Single(address) {
		return false
	}
	onLink := routes[0].LinkIndex == link.Attrs().Index
	return routes[0].Type == unix.RTN_LOCAL && onLink || routes[0].Type == unix.RTN_UNICAST && !onLink
}

func sendAnnouncement(socket, index int, mac net.HardwareAddr, address netip.Addr) error {
	send := func(etherType uint16, to [8]byte, packet []byte) error {
		protocol := nl.Swap16(etherType)
		for {
			err := unix.Sendto(socket, packet, 0, &unix.SockaddrLinklayer{Protocol: protocol, Ifindex: index, Halen: 6, Addr: to})
			if !errors.Is(err, unix.EINTR) {
				return err
			}
		}
	}
	if address.Is6() {
		packet, err := unsolicitedAdvertisement(mac, address)
		if err != nil {
			return err
		}
		return send(unix.ETH_P_IPV6, [8]byte{0x33, 0x33, 0, 0, 0, 1}, packet)
	}
	// Some neighbours heed only requests, and some only replies.
	const request, reply = 1, 2
	broadcast := [8]byte{0xff, 0xff, 0xff, 0xff, 0xff, 0xff}
	if err := send(unix.ETH_P_ARP, broadcast, gratuitousARP(request, mac, make([]byte, 6), address)); err != nil {
		return err
	}
	return send(unix.ETH_P_ARP, broadcast, gratuitousARP(reply, mac, mac, address))
}

// gratuitousARP follows RFC 5944, section 4.6.
func gratuitousARP(operation byte, sender, target net.HardwareAddr, address netip.Addr) []byte {
	ethernetAndIPv4 := []byte{0, 1, 8, 0, 6, 4, 0, operation}
	return slices.Concat(ethernetAndIPv4, sender, address.AsSlice(), target, address.AsSlice())
}

// unsolicitedAdvertisement follows RFC 4861, section 7.2.6. Without the router flag, hosts would drop their route to us.
func unsolicitedAdvertisement(mac net.HardwareAddr, address netip.Addr) ([]byte, error) {
	allNodes := netip.IPv6LinkLocalAllNodes()
	message, err := ndp.MarshalMessageChecksum(&ndp.NeighborAdvertisement{
		Router: true, Override: true, TargetAddress: address,
		Options: []ndp.Option{&ndp.LinkLayerAddress{Direction: ndp.Target, Addr: mac}},
	}, address, allNodes)
	header := []byte{6 << 4, 0, 0, 0, 0, byte(len(message)), unix.IPPROTO_ICMPV6, ndp.HopLimit}
	return slices.Concat(header, address.AsSlice(), allNodes.AsSlice(), message), err
}
