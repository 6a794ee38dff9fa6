package dhcp

import (
	"errors"
	"net/netip"
	"syscall"

	"golang.org/x/sys/unix"

	"netagent/pkg/guest/budget"
	"netagent/pkg/guest/model"
	"netagent/pkg/guest/socket"
)

// packetsPerTurn bounds how long a busy socket holds up the others.
const packetsPerTurn = 16

// datagram is a packet as it was read, with room for its reply.
type datagram struct {
	fd, deviceIndex int
	// payload begins with the IP header if it was read from a link socket.
	payload, control []byte
	from             syscall.Sockaddr

	payloadRoom, replyRoom, packetRoom [maxPacket]byte
	controlRoom                        [64]byte
}

// listener answers on one socket.
type listener struct {
	server      *Server
	deviceIndex int
	outcomes    *budget.Counters[result]
	guestOf     func(*model.Network, *datagram) netip.Addr
	handle      func(*Endpoint, *datagram) result
	// answers is nil where all that is read is answered.
	reads, answers *budget.Rate
	// mayRead is kept while the socket is empty, so that only packets count against the rate.
	mayRead bool
	// lastGuest sent the last packet. In a flood, that is most likely its cause.
	lastGuest netip.Addr
}

func (l *listener) serve(_ *socket.Socket, fd int) (carryOn bool) {
	for range packetsPerTurn {
		// Asking the rate before the read leaves it to the kernel to drop a flood.
		l.mayRead = l.mayRead || l.reads.AllowGuest(l.lastGuest)
		if !l.mayRead {
			return false
		}
		if !l.receive(fd) {
			break
		}
		l.mayRead = false
	}
	return true
}

// receive reports false if there was nothing to read.
func (l *listener) receive(fd int) bool {
	d := &l.server.service.inHand
	// The net package would look up IPv6 zones in the wrong namespace, and x/sys adds a system call to each read.
	size, controlSize, flags, from, err := syscall.Recvmsg(fd, d.payloadRoom[:], d.controlRoom[:], 0)
	switch {
	case err != nil:
		return !errors.Is(err, unix.EAGAIN)
	case flags&unix.MSG_TRUNC != 0:
		l.outcomes.Count(malformed)
	default:
		d.fd = fd
		d.deviceIndex = l.deviceIndex
		d.from = from
		d.payload = d.payloadRoom[:size]
		d.control = d.controlRoom[:controlSize]
		l.contain(d)
	}
	return true
}

func (l *listener) contain(d *datagram) {
	defer l.outcomes.Recover(l.server.log)
	endpoint := l.server.endpoint.Load()
	l.lastGuest = l.guestOf(endpoint.Network, d)
	if l.answers != nil && !l.answers.AllowGuest(l.lastGuest) {
		l.outcomes.Count(rateLimited)
		return
	}
	l.outcomes.Count(l.handle(endpoint, d))
}
