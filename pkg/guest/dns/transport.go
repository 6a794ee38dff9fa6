package dns

import (
	"context"
	"io"
	"math"
	"net/netip"
	"sync"
	"time"

	"netagent/pkg/guest/socket"
)

// admits keeps the resolver closed to all but the network's guests, also where its address is public.
func (e *Endpoint) admits(source netip.Addr) bool {
	return e.Names.SubnetContaining(source) != nil || source.Is6() && source.IsLinkLocalUnicast()
}

// readDatagrams reads nothing while the network is over its rate, so the kernel drops a flood at no cost to us.
func (s *server) readDatagrams(udp *socket.Socket, fd int) bool {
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
			s.resolver.work.Go(func() {
				s.forward(pending, func(reply []byte) { udp.Use(func(fd int) { path.Send(fd, reply) }) })
			})
		}
		return reply
	})
	return true
}

func (s *server) accept(_ *socket.Socket, fd int) bool {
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
	s.resolver.work.Go(func() { s.serveConnection(conn, guest, await) })
	return true
}

// serveConnection answers a connection's queries, in whatever order their answers come (RFC 7766, section 7).
func (s *server) serveConnection(conn *socket.Conn, guest netip.Addr, await func(context.Context) bool) {
	defer s.resolver.outcomes.Recover(s.resolver.log)
	defer conn.Close()
	ctx, cancel := context.WithTimeout(s.life, connectionLife)
	defer cancel()
	if !await(ctx) {
		return
	}
	defer s.connections.Served.Release(guest, 1)
	conn.CloseWhenDone(ctx)
	if !s.connectionRate.Wait(ctx, guest) {
		return
	}

	send := func(reply []byte) {
		_ = conn.SetWriteDeadline(time.Now().Add(connectionWriteLimit))
		if writeFrame(conn, reply) != nil {
			cancel()
		}
	}
	var forwards sync.WaitGroup
	defer forwards.Wait()
	for s.queryRate.Wait(ctx, guest) {
		_ = conn.SetReadDeadline(time.Now().Add(connectionIdle))
		request, err := readFrame(conn, maxDatagram)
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

const maxMessage = math.MaxUint16

func readFrame(from io.Reader, limit int) ([]byte, error) {
	var prefix [2]byte
	if _, err := io.ReadFull(from, prefix[:]); err != nil {
		return nil, err
	}
	length := int(be.Uint16(prefix[:]))
	if length > limit {
		return nil, io.ErrShortBuffer
	}
	message := make([]byte, length)
	_, err := io.ReadFull(from, message)
	return message, err
}

// writeFrame writes once, so that the frames of several goroutines do not mix.
func writeFrame(to io.Writer, message []byte) error {
	frame := be.AppendUint16(make([]byte, 0, 2+len(message)), uint16(len(message)))
	_, err := to.Write(append(frame, message...))
	return err
}
