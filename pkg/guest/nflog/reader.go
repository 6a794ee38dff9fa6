// Package nflog reads the packets that a firewall logs, and reduces each to the numbers in its headers.
//
// It keeps no queue. Packets stay in their socket until the agent has dealt with them, so that they outlast a restart of
// either process, and a namespace that logs more than can be written overflows only its own socket.
package nflog

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"netagent/internal/wait"
	"netagent/pkg/guest"
	"netagent/pkg/guest/socket"
)

// Deliver may wait until ctx ends. After an error it gets the same packets again.
type Deliver func(ctx context.Context, packets []guest.LoggedPacket) error

const (
	longestDatagram = 2 * guest.LogDatagramBytes
	retryInterval   = 250 * time.Millisecond
)

// buffers are shared, so that an idle socket has none.
var buffers = sync.Pool{New: func() any { return new([longestDatagram]byte) }}

// Start takes over one NFLOG socket, also when it fails.
func Start(sockets []socket.Bound, deliver Deliver) (*socket.Reader, error) {
	if len(sockets) != 1 {
		socket.Close(sockets...)
		return nil, fmt.Errorf("read a firewall's log: need one socket, not %d", len(sockets))
	}
	return socket.StartReader(sockets[0].FD, "a firewall's log", func(ctx context.Context, file *os.File) {
		raw, err := file.SyscallConn()
		for err == nil && ctx.Err() == nil {
			if relay(ctx, raw, deliver) != nil {
				wait.For(ctx, retryInterval)
			}
		}
	})
}

// relay waits for a datagram, and takes it off the socket once it is delivered.
func relay(ctx context.Context, raw syscall.RawConn, deliver Deliver) error {
	packets, err := peek(raw)
	if err == nil && len(packets) > 0 {
		err = deliver(ctx, packets)
	}
	if err != nil {
		return err
	}
	return raw.Control(func(fd uintptr) { _, _ = unix.Read(int(fd), make([]byte, 1)) })
}

func peek(raw syscall.RawConn) (packets []guest.LoggedPacket, err error) {
	waitErr := raw.Read(func(fd uintptr) (done bool) {
		buffer := buffers.Get().(*[longestDatagram]byte)
		defer buffers.Put(buffer)
		var n int
		n, _, err = unix.Recvfrom(int(fd), buffer[:], unix.MSG_PEEK)
		if err == nil {
			packets = parseDatagram(buffer[:n])
		}
		return !errors.Is(err, unix.EAGAIN)
	})
	return packets, errors.Join(waitErr, err)
}
