package metadata

import (
	"context"
	"sync"
	"time"

	"netagent/internal/panics"
	"netagent/pkg/guest"
	"netagent/pkg/guest/socket"
)

// guestConn is a connection that is being served. It holds one of its listener's connections until it is closed.
type guestConn struct {
	*socket.Conn
	listener *listener
	timeouts guest.MetadataTimeouts
	// timer ends the wait for the request's header.
	timer   *time.Timer
	detach  func() bool
	release sync.Once
}

// accept has connections wait here, and not in the kernel's queue, where they would stand in the way of other guests.
func (l *listener) accept(_ *socket.Socket, fd int) bool {
	conn, carryOn := socket.Accept(fd, l.accepts)
	if conn == nil {
		return carryOn
	}
	await := l.connections.Join(conn.Peer.Addr())
	if await == nil {
		l.turnAway(conn)
		return true
	}
	l.mu.Lock()
	timeouts := l.timeouts
	l.mu.Unlock()
	l.server.arriving.Go(func() { panics.Log("a metadata connection", func() { l.serve(conn, timeouts, await) }) })
	return true
}

func (l *listener) serve(conn *socket.Conn, timeouts guest.MetadataTimeouts, await func(context.Context) bool) {
	turn, cancel := context.WithTimeout(l.stopped, timeouts.Turn())
	defer cancel()
	if !await(turn) {
		l.turnAway(conn)
		return
	}
	served := &guestConn{Conn: conn, listener: l, timeouts: timeouts, detach: conn.CloseWhenDone(l.stopped)}
	served.timer = panics.AfterFunc(timeouts.HTTPRequest, "a metadata timeout", func() { _ = conn.Close() })
	select {
	case l.server.accepted <- served:
	case <-l.stopped.Done():
		_ = served.Close()
	}
}

func (l *listener) turnAway(conn *socket.Conn) {
	if l.stopped.Err() == nil {
		l.server.outcomes.Count(Overloaded)
	}
	_ = conn.Close()
}

func (c *guestConn) Close() error {
	c.release.Do(func() {
		c.timer.Stop()
		c.detach()
		c.listener.connections.Served.Release(c.Peer.Addr(), 1)
	})
	return c.Conn.Close()
}
