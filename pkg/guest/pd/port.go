package pd

import (
	"fmt"
	"net/netip"
	"sync"

	"github.com/insomniacslk/dhcp/dhcpv6"
	"golang.org/x/sys/unix"
	"golang.org/x/time/rate"

	"netagent/pkg/guest/socket"
)

const (
	maxAnswer = 1500
	// readsPerSecond bounds the work that a neighbour on the external network can cause. The kernel drops the rest.
	readsPerSecond = 200
	answerBacklog  = 8
)

var allServers = netip.MustParseAddrPort("[ff02::1:2]:547")

// port is a gateway's socket, which its subnets share.
type port struct {
	socket      *socket.Socket
	deviceIndex int
	reads       *rate.Limiter

	mu      sync.Mutex
	waiting map[dhcpv6.TransactionID]chan<- answer
}

func watchPort(poller *socket.Poller, bound socket.Bound) (_ *port, err error) {
	p := &port{
		deviceIndex: bound.DeviceIndex, reads: rate.NewLimiter(readsPerSecond, readsPerSecond),
		waiting: map[dhcpv6.TransactionID]chan<- answer{},
	}
	p.socket, err = poller.Watch(bound.FD, p.read)
	return p, err
}

// join returns a transaction's answers, until leave.
func (p *port) join(id dhcpv6.TransactionID) <-chan answer {
	answers := make(chan answer, answerBacklog)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.waiting[id] = answers
	return answers
}

func (p *port) leave(id dhcpv6.TransactionID) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.waiting, id)
}

// send fails until the device holds the source address, so an HA standby sends nothing.
func (p *port) send(packet []byte, source netip.Addr) (err error) {
	from := unix.PktInfo6(&unix.Inet6Pktinfo{Addr: source.As16(), Ifindex: uint32(p.deviceIndex)})
	p.socket.Use(func(fd int) { err = unix.Sendmsg(fd, packet, from, socket.Sockaddr(allServers, p.deviceIndex), 0) })
	if err != nil {
		return fmt.Errorf("send from %s: %w", source, err)
	}
	return nil
}

func (p *port) read(_ *socket.Socket, fd int) bool {
	if !p.reads.Allow() {
		return false
	}
	var buffer [maxAnswer]byte
	if n, err := unix.Read(fd, buffer[:]); err == nil && n >= headerLength {
		p.deliver(buffer[:n])
	}
	return true
}

func (p *port) deliver(packet []byte) {
	p.mu.Lock()
	answers := p.waiting[dhcpv6.TransactionID(packet[1:headerLength])]
	p.mu.Unlock()
	if answers == nil {
		return
	}
	if parsed, err := parseAnswer(packet); err == nil {
		select {
		case answers <- parsed:
		default:
		}
	}
}
