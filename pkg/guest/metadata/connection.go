package metadata

import (
	"context"
	"sync"
	"time"

	"netagent/internal/panics"
	"netagent/pkg/guest/socket"
	"netagent/pkg/neutron"
)

// guestConn is a connection that is being served. It holds one of its listener's connections until it is closed.
type guestConn struct {
	*socket.Conn
	mac      *neutron.MAC
	listener *Listener
	terms
	// timer ends the wait for the request's header.
	timer   *time.Timer
	detach  func() bool
	release sync.Once
}

// accept has connections wait here, and not in the kernel's queue, where they would stand in the way of other guests.
func (l *Listener) accept(_ *socket.Socket, fd int) bool {
	conn, carryOn := socket.Accept(fd, l.accepts)
	if conn == nil {
		return carryOn
	}
	terms := l.currentTerms()
	l.open.Add(1)
	await := terms.owner.connections.Join(conn.Peer.Addr())
	if await == nil {
		l.turnAway(conn)
		return true
	}
	mac := senderOf(fd, conn)
	l.server.arriving.Go(func() { panics.Log("a metadata connection", func() { l.serve(conn, mac, terms, await) }) })
	return true
}

func (l *Listener) serve(conn *socket.Conn, mac *neutron.MAC, terms terms, await func(context.Context) bool) {
	turn, cancel := context.WithTimeout(l.stopped, terms.timeouts.Turn())
	defer cancel()
	if !await(turn) {
		l.turnAway(conn)
		return
	}
	served := &guestConn{Conn: conn, mac: mac, listener: l, terms: terms, detach: conn.CloseWhenDone(l.stopped)}
	served.timer = panics.AfterFunc(terms.timeouts.HTTPRequest, "a metadata timeout", func() { _ = conn.Close() })
	select {
	case l.server.accepted <- served:
	case <-l.stopped.Done():
		_ = served.Close()
	}
}

func (l *Listener) turnAway(conn *socket.Conn) {
	if l.stopped.Err() == nil {
		l.server.outcomes.Count(Overloaded)
	}
	_ = conn.Close()
	l.open.Done()
}

func (c *guestConn) Close() error {
	defer c.release.Do(func() {
		c.timer.Stop()
		c.detach()
		c.owner.connections.Served.Release(c.Peer.Addr(), 1)
		c.listener.open.Done()
	})
	return c.Conn.Close()
}
