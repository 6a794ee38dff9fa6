package socket

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"os"

	"golang.org/x/sys/unix"

	"netagent/internal/panics"
	"netagent/pkg/guest/budget"
)

// Conn is a connected socket. It implements net.Conn.
type Conn struct {
	*os.File
	// Peer has no zone, and is never an IPv4-mapped address.
	Peer netip.AddrPort
}

// NewConn takes over a non-blocking descriptor.
func NewConn(fd int, peer netip.AddrPort) *Conn {
	return &Conn{File: os.NewFile(uintptr(fd), "socket"), Peer: peer}
}

// Accept takes a waiting connection. Without one, carryOn is what the Handler should return.
//
// The rate should be far above what is served: in the kernel's queue, a quiet guest stands behind a busy one.
func Accept(listener int, rate *budget.Rate) (_ *Conn, carryOn bool) {
	if !rate.Allow() {
		return nil, false
	}
	fd, from, err := unix.Accept4(listener, unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC)
	if err != nil {
		return nil, errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.ECONNABORTED) || errors.Is(err, unix.EINTR)
	}
	return NewConn(fd, AddrPort(from)), true
}

// Read reports a timeout as a net.Error, which package http relies on.
func (c *Conn) Read(buffer []byte) (int, error) {
	n, err := c.File.Read(buffer)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		err = os.ErrDeadlineExceeded
	}
	return n, err
}

// CloseWrite ends the sending side. Package http calls it, so that a refusal reaches a peer that is still sending.
func (c *Conn) CloseWrite() error {
	raw, err := c.SyscallConn()
	if err != nil {
		return err
	}
	var shutdownErr error
	err = raw.Control(func(fd uintptr) { shutdownErr = unix.Shutdown(int(fd), unix.SHUT_WR) })
	return errors.Join(err, shutdownErr)
}

// CloseWhenDone closes the connection when ctx ends, unless stop is called first.
func (c *Conn) CloseWhenDone(ctx context.Context) (stop func() bool) {
	return context.AfterFunc(ctx, func() { panics.Log("closing a connection", func() { _ = c.Close() }) })
}

// LocalAddr is not tracked: it returns an empty address.
func (c *Conn) LocalAddr() net.Addr { return &net.TCPAddr{} }

// RemoteAddr returns Peer.
func (c *Conn) RemoteAddr() net.Addr { return net.TCPAddrFromAddrPort(c.Peer) }
