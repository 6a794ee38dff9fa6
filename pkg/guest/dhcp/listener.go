package dhcp

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"netagent/internal/panics"
	"netagent/pkg/guest/budget"
	"netagent/pkg/netutil/namespace"
)

// datagram is a packet as it was read, with room for its reply. An idle socket holds none.
type datagram struct {
	socket           int
	payload, control []byte
	from             syscall.Sockaddr

	payloadRoom, replyRoom [maxPacket]byte
	controlRoom            [64]byte
}

var datagrams = sync.Pool{New: func() any { return new(datagram) }}

// listener is a UDP socket on a device, with the one goroutine that reads it and answers.
type listener struct {
	file     *os.File
	cancel   context.CancelFunc
	done     chan struct{}
	log      *slog.Logger
	rate     *budget.Rate
	outcomes *budget.Counters[result]
	handle   func(*datagram) result
}

// start opens the socket inside the namespace, lets prepare set it up and bind it, and starts to read.
func (s *server) start(l *listener, family int, prepare func(socket int) error) (*listener, error) {
	endpoint := s.endpoint.Load()
	var socket int
	err := namespace.Do(endpoint.Namespace, func() (err error) {
		socket, err = unix.Socket(family, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("open a socket: %w", err)
	}
	// Sockets that are bound to different devices can share a port, as a distributed router's must.
	if err = unix.SetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX, s.device.Index); err == nil {
		err = prepare(socket)
	}
	if err != nil {
		_ = unix.Close(socket)
		return nil, err
	}
	l.file, l.done = os.NewFile(uintptr(socket), "dhcp"), make(chan struct{})
	l.log = s.service.log.With("network", endpoint.Network.ID)
	raw, err := l.file.SyscallConn()
	if err != nil {
		return nil, errors.Join(err, l.file.Close())
	}
	var ctx context.Context
	ctx, l.cancel = context.WithCancel(context.Background())
	go func() {
		defer close(l.done)
		// Waiting for the rate before the read leaves it to the kernel to drop a flood.
		panics.Restart(ctx, "a DHCP listener", func() {
			for receive := l.receive; l.rate.Wait(ctx) && raw.Read(receive) == nil; {
			}
		})
	}()
	return l, nil
}

// receive reports false if there was nothing to read.
func (l *listener) receive(socket uintptr) bool {
	d := datagrams.Get().(*datagram)
	defer datagrams.Put(d)
	// The net package would look up IPv6 zones in the wrong namespace, and x/sys adds a system call to each read.
	size, controlSize, flags, from, err := syscall.Recvmsg(int(socket), d.payloadRoom[:], d.controlRoom[:], 0)
	switch {
	case err != nil:
		return !errors.Is(err, unix.EAGAIN)
	case flags&unix.MSG_TRUNC != 0:
		l.outcomes.Count(malformed)
	default:
		d.socket, d.payload, d.control, d.from = int(socket), d.payloadRoom[:size], d.controlRoom[:controlSize], from
		l.contain(d)
	}
	return true
}

func (l *listener) contain(d *datagram) {
	defer l.outcomes.Recover(l.log)
	l.outcomes.Count(l.handle(d))
}

func (l *listener) close() {
	l.cancel()
	_ = l.file.Close()
	<-l.done
}

// send never blocks. It sends in two steps, because the kernel computes a corked datagram's checksum itself. Left to
// the device, the checksum stays unfinished on a veth or virtio link, and clients that read raw frames drop the reply.
func send(socket int, message, control []byte, to unix.Sockaddr) error {
	if _, err := unix.SendmsgN(socket, message, control, to, unix.MSG_MORE); err != nil {
		return err
	}
	return unix.Sendto(socket, nil, 0, nil)
}
