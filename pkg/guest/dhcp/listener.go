package dhcp

import (
	"errors"
	"net/netip"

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
	socket.Received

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
	switch err := d.Read(fd, d.payloadRoom[:], d.controlRoom[:]); {
	case err != nil:
		return !errors.Is(err, unix.EAGAIN)
	case d.Truncated:
		l.outcomes.Count(malformed)
	default:
		d.fd = fd
		d.deviceIndex = l.deviceIndex
		d.payload = d.payloadRoom[:d.Size]
		d.control = d.controlRoom[:d.ControlSize]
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
