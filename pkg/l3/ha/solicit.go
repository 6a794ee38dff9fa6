package ha

import (
	"context"
	"net"
	"time"

	"golang.org/x/net/ipv6"

	"netagent/internal/panics"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

// solicitRouters asks upstream for an advert, from which the kernel learns its default route. A host that has just
// become active would otherwise wait for the next periodic one. The first try may come before the device has its
// link-local address.
func solicitRouters(ctx context.Context, ns spec.Namespace, device string) {
	for _, delay := range []time.Duration{0, 250 * time.Millisecond, 4 * time.Second} {
		select {
		case <-time.After(delay):
			// If it fails, the periodic adverts remain.
			panics.Log("a router solicitation", func() { _ = solicit(ns, device) })
		case <-ctx.Done():
			return
		}
	}
}

func solicit(ns spec.Namespace, name string) error {
	device, err := namespace.FindDevice(ns, name)
	if err != nil {
		return err
	}
	return namespace.Do(ns, func() error {
		conn, err := net.ListenPacket("ip6:58", "::")
		if err != nil {
			return err
		}
		defer conn.Close()
		// RFC 4861, section 4.1. The kernel fills in the checksum.
		message := []byte{byte(ipv6.ICMPTypeRouterSolicitation), 7: 0}
		control := &ipv6.ControlMessage{HopLimit: 255, IfIndex: device.Index}
		_, err = ipv6.NewPacketConn(conn).WriteTo(message, control, &net.IPAddr{IP: net.IPv6linklocalallrouters})
		return err
	})
}
