package dns

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"netagent/pkg/guest/socket"
)

// Spares asks the agent for 1 to 32 new sockets of the network's namespace, since this process can make none. It may
// fail, and blocks until ctx ends while the agent is away.
type Spares func(ctx context.Context, spare socket.Spare, count int) (fds []int, err error)

// spareFor keeps the families apart: an IPv6 TCP socket that has reached a mapped address stays in that state.
func spareFor(transport socket.Kind, upstream netip.AddrPort) socket.Spare {
	return socket.Spare{Kind: transport, IPv6: upstream.Addr().Is6()}
}

func sparesFor(upstreams []Upstream) (spares []socket.Spare) {
	for _, upstream := range upstreams {
		udp, tcp := spareFor(socket.UDP, upstream.address), spareFor(socket.TCP, upstream.address)
		if upstream.address.IsValid() && !slices.Contains(spares, udp) {
			spares = append(spares, udp, tcp)
		}
	}
	return spares
}

// connect gives a spare a new port. It never waits: the first Write does, and reports a failure to connect. The Conn
// has a descriptor of its own, so closing it leaves the spare open, and an idle spare is only a number.
//
// disconnect must follow even after a failure, which can leave a UDP socket bound.
func connect(fd int, upstream netip.AddrPort, deviceIndex int) (*socket.Conn, error) {
	err := unix.Connect(fd, socket.Sockaddr(upstream, deviceIndex))
	if err != nil && !errors.Is(err, unix.EINPROGRESS) {
		return nil, err
	}
	duplicate, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	return socket.NewConn(duplicate, upstream), nil
}

// disconnect makes a spare as good as new: it has no port, and nothing is left for its next user to read.
func disconnect(fd int, transport socket.Kind) {
	// Package unix has no Sockaddr of this family.
	nowhere := unix.RawSockaddr{Family: unix.AF_UNSPEC}
	_, _, _ = unix.Syscall(unix.SYS_CONNECT, uintptr(fd), uintptr(unsafe.Pointer(&nowhere)), unsafe.Sizeof(nowhere))
	// Reading the error clears it.
	_, _ = unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_ERROR)
	// TCP has dropped its queue by itself. UDP keeps it, but with no port nothing more arrives.
	var discarded [1]byte
	for queued := transport == socket.UDP; queued; {
		_, err := unix.Read(fd, discarded[:])
		queued = err == nil
	}
}
