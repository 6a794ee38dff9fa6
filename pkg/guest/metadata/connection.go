package metadata

import (
	"slices"
	"sync"
	"time"

	"netagent/internal/panics"
	"netagent/pkg/guest"
	"netagent/pkg/guest/socket"
)

// source is the connections of one address. Those past its limit wait here, and not in the kernel's queue, where
// they would stand in the way of the other guests.
type source struct {
	served  int
	waiting []*guestConn
}

// guestConn holds one of its listener's waiting slots while it waits, and then one of its connections until it is closed.
type guestConn struct {
	*socket.Conn
	listener *listener
	timeouts guest.MetadataTimeouts
	// timer ends the wait for a turn, and later the wait for the request's header.
	timer   *time.Timer
	detach  func() bool
	release sync.Once
}

func (l *listener) accept(_ *socket.Socket, fd int) bool {
	conn, carryOn := socket.Accept(fd, l.connections, l.rate)
	if conn == nil {
		return carryOn
	}
	served := false
	defer func() {
		if !served {
			l.connections.Release(1)
		}
	}()
	served = l.admit(&guestConn{Conn: conn, listener: l, detach: conn.CloseWhenDone(l.stopped)})
	return true
}

// admit reports whether the connection is served at once. Otherwise it waits, or is closed.
func (l *listener) admit(conn *guestConn) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	conn.timeouts = l.timeouts
	from := l.bySource[conn.Peer.Addr()]
	if from == nil {
		from = new(source)
		l.bySource[conn.Peer.Addr()] = from
	}
	switch {
	case from.served < connectionsPerSource:
		from.served++
		conn.serve()
		return true
	case len(from.waiting) < waitingPerSource && l.waiting.Take(1):
		from.waiting = append(from.waiting, conn)
		conn.timer = panics.AfterFunc(conn.timeouts.Turn(), "a metadata timeout", func() { l.expire(from, conn) })
	default:
		conn.turnAway()
	}
	return false
}

func (l *listener) expire(from *source, conn *guestConn) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if place := slices.Index(from.waiting, conn); place >= 0 {
		l.endWait(from, place).turnAway()
	}
}

// endWait needs l.mu held.
func (l *listener) endWait(from *source, place int) *guestConn {
	conn := from.waiting[place]
	from.waiting = slices.Delete(from.waiting, place, place+1)
	conn.timer.Stop()
	l.waiting.Release(1)
	return conn
}

// leave passes a closed connection's slot to the next of its source.
func (l *listener) leave(conn *guestConn) {
	l.mu.Lock()
	defer l.mu.Unlock()
	from := l.bySource[conn.Peer.Addr()]
	if len(from.waiting) > 0 {
		l.endWait(from, 0).serve()
		return
	}
	l.connections.Release(1)
	from.served--
	if from.served == 0 {
		delete(l.bySource, conn.Peer.Addr())
	}
}

func (c *guestConn) serve() {
	c.timer = panics.AfterFunc(c.timeouts.HTTPRequest, "a metadata timeout", func() { _ = c.Conn.Close() })
	c.listener.server.accepted <- c // never blocks: it has room for every slot
}

func (c *guestConn) turnAway() {
	c.listener.server.outcomes.Count(Overloaded)
	c.detach()
	_ = c.Conn.Close()
}

// Close is for a connection that is being served.
func (c *guestConn) Close() error {
	c.release.Do(func() {
		c.timer.Stop()
		c.detach()
		c.listener.leave(c)
	})
	return c.Conn.Close()
}
