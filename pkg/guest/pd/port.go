package pd

import (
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

// portPool opens the client port of an address only while an answer is awaited there. The subnets of one router
// interface have the same address, and so share the socket.
type portPool struct {
	poller socket.Poller

	mu   sync.Mutex
	open map[portKey]*port
}

type portKey struct {
	device socket.Device
	source netip.Addr
}

type port struct {
	key    portKey
	socket *socket.Socket
	reads  *rate.Limiter

	mu      sync.Mutex
	waiting map[dhcpv6.TransactionID]chan<- answer
}

// join has a transaction's answers sent to a channel until leave.
func (p *portPool) join(ns socket.Namespace, name string, source netip.Addr, id dhcpv6.TransactionID, answers chan<- answer) (*port, error) {
	device, err := ns.Device(name)
	if err != nil {
		return nil, err
	}
	key := portKey{device, source}
	p.mu.Lock()
	defer p.mu.Unlock()
	joined := p.open[key]
	if joined == nil {
		joined, err = p.openPort(ns, key)
		if err != nil {
			return nil, err
		}
		p.open[key] = joined
	}
	joined.mu.Lock()
	defer joined.mu.Unlock()
	joined.waiting[id] = answers
	return joined, nil
}

func (p *portPool) leave(joined *port, id dhcpv6.TransactionID) {
	p.mu.Lock()
	defer p.mu.Unlock()
	joined.mu.Lock()
	delete(joined.waiting, id)
	unused := len(joined.waiting) == 0
	joined.mu.Unlock()
	if unused {
		joined.socket.Close()
		delete(p.open, joined.key)
	}
}

// openPort fails until the device holds the address, so an HA standby sends nothing.
func (p *portPool) openPort(ns socket.Namespace, key portKey) (*port, error) {
	address := netip.AddrPortFrom(key.source, dhcpv6.DefaultClientPort)
	fd, err := ns.Listen(socket.Binding{Kind: socket.DHCPClient, Address: address, DeviceIndex: key.device.Index})
	if err != nil {
		return nil, err
	}
	opened := &port{key: key, reads: rate.NewLimiter(readsPerSecond, readsPerSecond), waiting: map[dhcpv6.TransactionID]chan<- answer{}}
	opened.socket, err = p.poller.Watch(fd, opened.read)
	return opened, err
}

func (p *port) send(packet []byte) (err error) {
	p.socket.Use(func(fd int) { err = unix.Sendto(fd, packet, 0, socket.Sockaddr(allServers, p.key.device.Index)) })
	return err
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
