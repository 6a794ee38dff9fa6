package dhcp

import (
	"context"
	"errors"
	"log/slog"
	"net/netip"
	"os"
	"sync"
	"syscall"

	"github.com/insomniacslk/dhcp/dhcpv4"
	"github.com/insomniacslk/dhcp/dhcpv6"
	"golang.org/x/sys/unix"

	"netagent/pkg/guest/budget"
	"netagent/pkg/guest/socket"
)

// datagram is a packet as it was read, with room for its reply. An idle socket holds none.
type datagram struct {
	fd               int
	payload, control []byte
	from             syscall.Sockaddr

	payloadRoom, replyRoom [maxPacket]byte
	controlRoom            [64]byte
}

var datagrams = sync.Pool{New: func() any { return new(datagram) }}

// listener answers on one socket. It has a goroutine of its own, since reaching a client may wait for the kernel's
// network configuration lock or for a neighbour's answer, and that must not hold up other networks.
type listener struct {
	log      *slog.Logger
	outcomes *budget.Counters[result]
	guestOf  func(*datagram) netip.Addr
	handle   func(*datagram) result
	// answers is nil where all that is read is answered.
	reads, answers *budget.Rate
	// lastGuest sent the last packet. In a flood, that is most likely its cause.
	lastGuest netip.Addr
}

func (s *server) binding(ipv6 bool) socket.Binding {
	address := netip.AddrPortFrom(netip.IPv4Unspecified(), dhcpv4.ServerPort)
	if ipv6 {
		address = netip.AddrPortFrom(netip.IPv6Unspecified(), dhcpv6.DefaultServerPort)
	}
	return socket.Binding{Kind: socket.DHCPServer, Address: address, DeviceIndex: s.device.Index}
}

func (s *server) listen(binding socket.Binding, fd int) (socket.Closer, error) {
	service, network := s.service, s.endpoint.Load().Network.ID
	l := &listener{log: service.log.With("network", network)}
	if binding.Address.Addr().Is6() {
		l.outcomes, l.guestOf, l.handle = service.outcomes6, s.guest6, s.handle6
		blame := l.outcomes.Blame("network", network)
		l.reads, l.answers = service.packets6.Tenant(blame), service.answers6.Tenant(blame)
	} else {
		l.outcomes, l.guestOf, l.handle = service.outcomes4, s.guest4, s.handle4
		l.reads = service.packets4.Tenant(l.outcomes.Blame("network", network))
	}
	return socket.StartReader(fd, "a DHCP listener", l.run)
}

func (l *listener) run(ctx context.Context, file *os.File) {
	raw, err := file.SyscallConn()
	// Waiting for the rate before the read leaves it to the kernel to drop a flood.
	for receive := l.receive; err == nil && l.reads.Wait(ctx, l.lastGuest); {
		err = raw.Read(receive)
	}
}

// receive reports false if there was nothing to read.
func (l *listener) receive(fd uintptr) bool {
	d := datagrams.Get().(*datagram)
	defer datagrams.Put(d)
	// The net package would look up IPv6 zones in the wrong namespace, and x/sys adds a system call to each read.
	size, controlSize, flags, from, err := syscall.Recvmsg(int(fd), d.payloadRoom[:], d.controlRoom[:], 0)
	switch {
	case err != nil:
		return !errors.Is(err, unix.EAGAIN)
	case flags&unix.MSG_TRUNC != 0:
		l.outcomes.Count(malformed)
	default:
		d.fd = int(fd)
		d.from = from
		d.payload = d.payloadRoom[:size]
		d.control = d.controlRoom[:controlSize]
		l.contain(d)
	}
	return true
}

func (l *listener) contain(d *datagram) {
	defer l.outcomes.Recover(l.log)
	l.lastGuest = l.guestOf(d)
	if l.answers != nil && !l.answers.AllowGuest(l.lastGuest) {
		l.outcomes.Count(rateLimited)
		return
	}
	l.outcomes.Count(l.handle(d))
}

// send never blocks. It sends in two steps, because the kernel computes a corked datagram's checksum itself. Left to
// the device, the checksum stays unfinished on a veth or virtio link, and clients that read raw frames drop the reply.
func send(fd int, message, control []byte, to unix.Sockaddr) error {
	if _, err := unix.SendmsgN(fd, message, control, to, unix.MSG_MORE); err != nil {
		return err
	}
	return unix.Sendto(fd, nil, 0, nil)
}
