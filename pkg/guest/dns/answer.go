package dns

import (
	"bytes"
	"context"
	"net/netip"
	"time"

	mdns "github.com/miekg/dns"

	"netagent/pkg/guest/model"
	"netagent/pkg/guest/socket"
)

// answer replies at once, into buffer, or returns a query that must be given to forward. With neither, the request
// deserves silence.
func (s *Server) answer(request []byte, source netip.Addr, transport socket.Kind, buffer []byte) ([]byte, *pendingQuery) {
	count := s.resolver.outcomes.Count
	// Answering a response would let two servers bounce a packet for ever.
	if len(request) < headerLength || be.Uint16(request[flagsAt:])&flagResponse != 0 {
		count(malformed)
		return nil, nil
	}
	q, rcode := parseQuery(request)
	if transport == socket.TCP {
		q.limit = maxMessage
	}
	if rcode == mdns.RcodeFormatError {
		count(malformed)
		return q.emptyReply(buffer, rcode), nil
	} else if rcode != mdns.RcodeSuccess {
		count(refused)
		return q.emptyReply(buffer, rcode), nil
	}

	endpoint, name := s.endpoint.Load(), q.name()
	if reply := answerLocally(endpoint.Names, &q, name, buffer); reply != nil {
		count(local)
		return reply, nil
	}
	var keyBuffer [maxName + questionTail + 2]byte
	key := q.appendKey(keyBuffer[:0])
	if known, age := s.cache.get(key, time.Now()); known != nil {
		count(cached)
		return relay(endpoint.Names, &q, name, known, age, buffer), nil
	}

	route := s.resolver.upstreamsFor(name, endpoint.Addresses)
	switch {
	case len(route.servers) > 0:
	case s.resolver.host != nil && !neverPublic(endpoint.Names, name):
		// The host may get its servers at any moment.
		count(failed)
		return q.emptyReply(buffer, mdns.RcodeServerFailure), nil
	case route.localOnly || ownZone(endpoint.Names, name):
		count(local)
		return deny(endpoint.Names, &q, name, buffer), nil
	default:
		count(refused)
		return q.emptyReply(buffer, mdns.RcodeRefused), nil
	}
	guest := endpoint.Names.GuestAt(source)
	pending := &pendingQuery{query: q, pile: pileOf(guest, s.groupFor(route.domain), name), key: string(key), upstreams: route.servers, arrived: time.Now()}
	pending.question = bytes.Clone(q.question)
	pending.ctx, pending.cancel = context.WithTimeout(s.life, forwardTimeout)
	if !s.inFlight.admit(pending) {
		pending.cancel()
		count(overloaded)
		return q.emptyReply(buffer, mdns.RcodeServerFailure), nil
	}
	return nil, pending
}

// answerLocally answers for the addresses of a guest's name, and the name of a guest's address. It returns nil for all
// else, which is the upstreams' to answer.
func answerLocally(names *model.Network, q *query, name string, buffer []byte) []byte {
	wants := func(rtype uint16) bool { return q.qtype == rtype || q.qtype == mdns.TypeANY }
	if wants(mdns.TypeA) || wants(mdns.TypeAAAA) {
		if addresses := names.LookupName(name); len(addresses) > 0 {
			reply := q.begin(buffer, flagAuthoritative)
			for _, address := range addresses {
				whole := address.As16()
				if address.Is4() && wants(mdns.TypeA) {
					reply = q.appendAnswer(reply, mdns.TypeA, whole[12:])
				} else if address.Is6() && wants(mdns.TypeAAAA) {
					reply = q.appendAnswer(reply, mdns.TypeAAAA, whole[:])
				}
			}
			return q.finish(reply, mdns.RcodeSuccess)
		}
	}
	if wants(mdns.TypePTR) {
		if owner, found := ownerOfReverse(names, name); found {
			var wire [maxName]byte
			return q.finish(q.appendAnswer(q.begin(buffer, flagAuthoritative), mdns.TypePTR, model.AppendName(wire[:0], owner.FQDN)), mdns.RcodeSuccess)
		}
	}
	return nil
}

// relay passes an upstream's answer on, but never that a name which exists here does not. A guest's cache would take
// that for all types of the name, and for all names below it (RFC 8020).
func relay(names *model.Network, q *query, name string, answer *response, age time.Duration, buffer []byte) []byte {
	if answer.rcode() == mdns.RcodeNameError && (holds(names, name) || within(names.Settings.Domain, name)) {
		return q.emptyReply(buffer, mdns.RcodeSuccess)
	}
	return answer.replyTo(q, age, buffer)
}

// deny says that there is no such record. Without an SOA record, that is not to be cached (RFC 2308, section 5).
func deny(names *model.Network, q *query, name string, buffer []byte) []byte {
	if holds(names, name) || name == names.Settings.Domain {
		return q.emptyReply(buffer, mdns.RcodeSuccess)
	}
	return q.emptyReply(buffer, mdns.RcodeNameError)
}

// appendAnswer gives the record a TTL of zero, as dnsmasq does, so that a guest sees a change at once. If the record does
// not fit, it marks the reply as truncated.
func (q *query) appendAnswer(reply []byte, rtype uint16, data []byte) []byte {
	const pointerToQuestion, pointerLength = 0xc000 | headerLength, 2
	if !q.fits(len(reply) + pointerLength + recordHead + len(data)) {
		be.PutUint16(reply[flagsAt:], be.Uint16(reply[flagsAt:])|flagTruncated)
		return reply
	}
	increment(reply, answersAt)
	reply = be.AppendUint16(be.AppendUint16(be.AppendUint16(reply, pointerToQuestion), rtype), mdns.ClassINET)
	return append(be.AppendUint16(be.AppendUint32(reply, 0), uint16(len(data))), data...)
}
