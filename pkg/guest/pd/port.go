package pd

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"sync"

	"github.com/insomniacslk/dhcp/dhcpv6"
	"golang.org/x/sys/unix"
	"golang.org/x/time/rate"

	"netagent/internal/panics"
	"netagent/pkg/guest/budget"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

const (
	maxAnswer = 1500
	// readsPerSecond bounds the work that a neighbour on the external network can cause. The kernel drops the rest.
	readsPerSecond = 200
	answerBacklog  = 8
)

var allServers = netip.MustParseAddr("ff02::1:2")

// portPool opens the client port of an address only while an answer is awaited there. The subnets of one router
// interface have the same address, and so share the socket.
type portPool struct {
	log *slog.Logger

	mu   sync.Mutex
	open map[portKey]*port
}

type portKey struct {
	device namespace.Device
	source netip.Addr
}

type port struct {
	key  portKey
	file *os.File
	// stop ends the reader, and waits for it.
	stop func()

	mu      sync.Mutex
	waiting map[dhcpv6.TransactionID]chan<- answer
}

// join has a transaction's answers sent to a channel until leave.
func (p *portPool) join(ns spec.Namespace, name string, source netip.Addr, id dhcpv6.TransactionID, answers chan<- answer) (*port, error) {
	device, err := namespace.FindDevice(ns, name)
	if err != nil {
		return nil, err
	}
	key := portKey{device, source}
	p.mu.Lock()
	defer p.mu.Unlock()
	joined := p.open[key]
	if joined == nil {
		if joined, err = openPort(ns, key, p.log); err != nil {
			return nil, fmt.Errorf("bind port %d of %s: %w", dhcpv6.DefaultClientPort, source, err)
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
		joined.stop()
		delete(p.open, joined.key)
	}
}

// openPort fails until the device holds the address, so an HA standby sends nothing.
func openPort(ns spec.Namespace, key portKey, log *slog.Logger) (*port, error) {
	var fd int
	err := namespace.Do(ns, func() (err error) {
		fd, err = unix.Socket(unix.AF_INET6, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
		return err
	})
	if err != nil {
		return nil, err
	}
	if err := unix.Bind(fd, key.address(key.source, dhcpv6.DefaultClientPort)); err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	p := &port{key: key, file: os.NewFile(uintptr(fd), "dhcpv6"), waiting: map[dhcpv6.TransactionID]chan<- answer{}}
	ctx, cancel := context.WithCancel(context.Background())
	var reader sync.WaitGroup
	reader.Go(func() { panics.Restart(ctx, "the reader of DHCPv6 answers", func() { p.read(ctx, log) }) })
	p.stop = func() {
		cancel()
		_ = p.file.Close()
		reader.Wait()
	}
	return p, nil
}

func (k portKey) address(address netip.Addr, port int) unix.Sockaddr {
	return &unix.SockaddrInet6{Addr: address.As16(), Port: port, ZoneId: uint32(k.device.Index)}
}

func (p *port) send(packet []byte) error {
	raw, err := p.file.SyscallConn()
	if err != nil {
		return err
	}
	var sendErr error
	err = raw.Control(func(fd uintptr) {
		sendErr = unix.Sendto(int(fd), packet, 0, p.key.address(allServers, dhcpv6.DefaultServerPort))
	})
	return errors.Join(err, sendErr)
}

func (p *port) read(ctx context.Context, log *slog.Logger) {
	counters := budget.NewCounters[string]("pd")
	buffer := make([]byte, maxAnswer)
	for reads := rate.NewLimiter(readsPerSecond, readsPerSecond); reads.Wait(ctx) == nil; {
		if n, err := p.file.Read(buffer); err == nil && n >= headerLength {
			func() {
				defer counters.Recover(log)
				p.deliver(buffer[:n])
			}()
		}
	}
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
