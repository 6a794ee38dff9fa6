package ha

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"
	"time"

	"golang.org/x/net/ipv4"

	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil/namespace"
)

const (
	// A standby of the lowest priority takes over within a second of a resignation.
	handOverTimeout = 3 * time.Second
	probeTimeout    = 2 * time.Second
)

// answersAt reports whether a peer is there. Nothing listens on the port, so a live peer refuses the connection.
func answersAt(ctx context.Context, vrrp *plan.VRRP, peer netip.Addr) bool {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	const unusedPort = 9
	conn, err := namespace.Dial(ctx, vrrp.Namespace, "tcp", netip.AddrPortFrom(peer, unusedPort))
	if err == nil {
		_ = conn.Close()
	}
	return err == nil || errors.Is(err, syscall.ECONNREFUSED)
}

// HandOver resigns, and returns once a peer advertises that it is active.
func (i *instance) HandOver(ctx context.Context, vrrp *plan.VRRP) error {
	device, err := namespace.FindDevice(vrrp.Namespace, vrrp.Device)
	if err != nil {
		return err
	}
	var adverts net.PacketConn
	if err := namespace.Do(vrrp.Namespace, func() (err error) {
		adverts, err = net.ListenPacket("ip4:112", "0.0.0.0")
		return err
	}); err != nil {
		return fmt.Errorf("listen for VRRP: %w", err)
	}
	defer adverts.Close()
	if err := ipv4.NewPacketConn(adverts).JoinGroup(&net.Interface{Index: device.Index}, &net.IPAddr{IP: net.IPv4(224, 0, 0, 18)}); err != nil {
		return fmt.Errorf("listen for VRRP: %w", err)
	}
	if _, err := i.Resign(ctx); err != nil {
		return err
	}
	if err := adverts.SetReadDeadline(time.Now().Add(handOverTimeout)); err != nil {
		return err
	}
	for packet := make([]byte, 1500); ; {
		size, from, err := adverts.ReadFrom(packet)
		if err != nil {
			return errors.New("no peer took over")
		}
		// RFC 3768, section 5.1: the second octet is the router id, and the third the priority.
		if size > 2 && int(packet[1]) == vrrp.ID && packet[2] != 0 && from.String() != vrrp.Self.String() {
			return nil
		}
	}
}
