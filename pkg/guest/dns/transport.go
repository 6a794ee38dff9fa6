package dns

import (
	"context"
	"net/netip"
	"sync"
	"time"

	"netagent/internal/panics"
	"netagent/pkg/guest/dns/dnsconn"
	"netagent/pkg/guest/socket"
)

// admits keeps the resolver closed to all but the network's guests, also where its address is public.
func (e *Endpoint) admits(source netip.Addr) bool {
	return e.Names.SubnetContaining(source) != nil || source.Is6() && source.IsLinkLocalUnicast()
}

// readDatagrams reads nothing while the network is over its rate, so the kernel drops a flood at no cost to us.
func (s *Server) readDatagrams(udp *socket.Socket, fd int) bool {
	s.reading.Lock()
	defer s.reading.Unlock()
	if s.stoppedAt.Load() != nil {
		return false
	}
	for ; s.unpaid > 0; s.unpaid-- {
		if !s.queryRate.Allow() {
			s.blame(s.endpoint.Load().Names.GuestAt(s.lastPeer))
			return false
		}
	}
	s.unpaid = s.resolver.batch.Exchange(fd, func(request []byte, from *socket.ReturnPath, reply []byte) []byte {
		defer s.resolver.outcomes.Recover(s.resolver.log)
		peer := from.Peer()
		s.lastPeer = peer
		if !s.endpoint.Load().admits(peer) {
			s.resolver.outcomes.Count(foreignSource)
			return nil
		}
		reply, pending := s.answer(request, peer, socket.UDP, reply)
		if pending != nil {
			path := *from
			s.work.Go(func() {
				s.forward(pending, func(reply []byte) { udp.Use(func(fd int) { path.Send(fd, reply) }) })
			})
		}
		return reply
	})
	return true
}

func (s *Server) accept(_ *socket.Socket, fd int) bool {
	conn, carryOn := socket.Accept(fd, s.acceptRate)
	if conn == nil {
		return carryOn
	}
	endpoint := s.endpoint.Load()
	if !endpoint.admits(conn.Peer.Addr()) {
		s.resolver.outcomes.Count(foreignSource)
		_ = conn.Close()
		return true
	}
	guest := endpoint.Names.GuestAt(conn.Peer.Addr())
	await := s.connections.Join(guest)
	if await == nil {
		s.resolver.outcomes.Count(overloaded)
		_ = conn.Close()
		return true
	}
	s.work.Go(func() { s.serveConnection(conn, guest, await) })
	return true
}

// serveConnection answers a connection's queries, in whatever order their answers come (RFC 7766, section 7).
func (s *Server) serveConnection(conn *socket.Conn, guest netip.Addr, await func(context.Context) bool) {
	defer s.resolver.outcomes.Recover(s.resolver.log)
	ctx, cancel := context.WithTimeout(s.life, connectionLife)
	defer cancel()
	closeConn := closeAtEnd(ctx, conn)
	defer closeConn()
	if !await(ctx) {
		return
	}
	defer s.connections.Served.Release(guest, 1)
	if !s.connectionRate.Wait(ctx, guest) {
		return
	}

	send := func(reply []byte) {
		_ = conn.SetWriteDeadline(time.Now().Add(connectionWriteLimit))
		if dnsconn.WriteFrame(conn, reply) != nil {
			cancel()
		}
	}
	var forwards sync.WaitGroup
	defer forwards.Wait()
	for first := true; s.queryRate.Wait(ctx, guest); first = false {
		idleSince := time.Now()
		// A connection that is never idle must end too, when the server finishes.
		if stoppedAt := s.stoppedAt.Load(); stoppedAt != nil && !first {
			idleSince = *stoppedAt
		}
		_ = conn.SetReadDeadline(idleSince.Add(connectionIdle))
		request, err := dnsconn.ReadFrame(conn, maxDatagram)
		if err != nil {
			return
		}
		switch reply, pending := s.answer(request, conn.Peer.Addr(), socket.TCP, nil); {
		case pending != nil:
			forwards.Go(func() { s.forward(pending, send) })
		case reply == nil:
			return
		default:
			send(reply)
		}
	}
}

// closeAtEnd closes conn when ctx ends or closeNow is called. Unlike a second Close, closeNow returns only once the
// descriptor is gone.
func closeAtEnd(ctx context.Context, conn *socket.Conn) (closeNow func()) {
	closeOnce := sync.OnceFunc(func() { _ = conn.Close() })
	stop := context.AfterFunc(ctx, func() { panics.Log("closing a connection", closeOnce) })
	return func() {
		stop()
		closeOnce()
	}
}
