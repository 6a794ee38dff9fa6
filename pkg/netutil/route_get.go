package netutil

import (
	"errors"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"netagent/internal/addr"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

// Arrival is what routing sees of a packet that has come in.
type Arrival struct {
	Device              string
	Source, Destination netip.Addr
	Mark                uint32
}

// NotForwardedError is the kernel's answer that it would not forward a packet.
type NotForwardedError struct{ unix.Errno }

// KernelRoute asks the kernel where it would forward a packet, and sends none. The next hop is invalid for a
// destination on the link.
func KernelRoute(ns spec.Namespace, packet Arrival) (device string, nextHop netip.Addr, err error) {
	kernel, err := namespace.Netlink(ns)
	if err != nil {
		return "", nextHop, err
	}
	defer kernel.Close()
	routes, err := kernel.RouteGetWithOptions(packet.Destination.AsSlice(),
		&netlink.RouteGetOptions{Iif: packet.Device, SrcAddr: packet.Source.AsSlice(), Mark: packet.Mark})
	switch answer, answered := errors.AsType[unix.Errno](err); {
	case answered:
		return "", nextHop, NotForwardedError{answer}
	case err != nil:
		return "", nextHop, err
	case len(routes) == 0:
		return "", nextHop, errors.New("the kernel gave no answer")
	case routes[0].Type != unix.RTN_UNICAST:
		return "", nextHop, NotForwardedError{unix.ENETUNREACH}
	}
	link, err := kernel.LinkByIndex(routes[0].LinkIndex)
	if err != nil {
		return "", nextHop, err
	}
	return link.Attrs().Name, addr.FromIP(routes[0].Gw), nil
}
