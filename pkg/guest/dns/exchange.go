package dns

import (
	"context"
	"crypto/rand"
	"errors"
	"time"

	mdns "github.com/miekg/dns"

	"netagent/pkg/guest/dns/dnsconn"
	"netagent/pkg/guest/socket"
)

const (
	// streamTimeout leaves time to tell the guest what there is, if an upstream's TCP port is silent.
	streamTimeout = 2 * time.Second
)

// ask gets one upstream's answer, or nil. The answer is truncated only if TCP failed.
func (s *Server) ask(ctx context.Context, by claim, q *pendingQuery) *response {
	edns := true
	answer := s.exchange(ctx, socket.UDP, by, &q.query, edns)
	if answer != nil && answer.rcode() == mdns.RcodeFormatError { // RFC 6891, section 7
		edns = false
		answer = s.exchange(ctx, socket.UDP, by, &q.query, edns)
	}
	if answer == nil || !answer.truncated() || q.group.longAnswers.Acquire(ctx, 1) != nil {
		return answer
	}
	defer q.group.longAnswers.Release(1)
	if !s.longAnswers.Wait(ctx, q.guest) {
		return answer
	}
	defer s.longAnswers.Release(q.guest, 1)
	ctx, cancel := context.WithTimeout(ctx, streamTimeout)
	defer cancel()
	if whole := s.exchange(ctx, socket.TCP, by, &q.query, edns); whole != nil {
		return whole
	}
	return answer
}

// exchange uses a random port and a random id. Of the guest's query only the question and its flags go out.
func (s *Server) exchange(ctx context.Context, transport socket.Kind, by claim, q *query, edns bool) *response {
	var random [2]byte
	_, _ = rand.Read(random[:])
	id := be.Uint16(random[:])
	request := appendHeader(nil, id, q.flags&(flagRecursionDesired|flagCheckingDisabled)|flagAuthenticData, q.question)
	if edns {
		request = appendOPT(request, mdns.RcodeSuccess, q.dnssec)
	}
	parse := func(message []byte) *response {
		if transport == socket.UDP && len(message) > maxDatagram {
			be.PutUint16(message[flagsAt:], be.Uint16(message[flagsAt:])|flagTruncated)
		}
		return parseResponse(message, id, q.question)
	}
	if host := s.resolver.host; host != nil {
		message, err := host.Exchange(ctx, transport, by.upstream, request)
		if err != nil {
			return nil
		}
		return parse(message)
	}
	return s.exchangeOnSpare(ctx, transport, by, request, parse)
}

func (s *Server) exchangeOnSpare(ctx context.Context, transport socket.Kind, by claim, request []byte, parse func([]byte) *response) *response {
	stock := s.stockOf(spareFor(transport, by.upstream))
	fd, lent := stock.borrow(ctx, by)
	if !lent {
		if !by.additional && errors.Is(ctx.Err(), context.DeadlineExceeded) {
			s.blame(by.guest)
		}
		return nil
	}
	defer stock.giveBack(fd, by)
	defer disconnect(fd, transport)
	conn, err := connect(fd, by.upstream, s.deviceIndex)
	if err != nil {
		return nil
	}
	closeConn := closeAtEnd(ctx, conn)
	defer closeConn()

	var answer *response
	if transport == socket.UDP {
		_, _ = dnsconn.ExchangeDatagrams(conn, request, func(message []byte) bool {
			answer = parse(message)
			return answer != nil
		})
	} else if message, err := dnsconn.ExchangeFrames(conn, request); err == nil {
		answer = parse(message)
	}
	return answer
}
