package dns

import (
	"bytes"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	mdns "github.com/miekg/dns"

	"netagent/internal/sockets"
	"netagent/pkg/dhcp/internal/model"
)

// answer replies at once, into buffer, or returns a query that must be given to forward. With neither, the request
// deserves silence.
func (s *server) answer(request []byte, transport sockets.Transport, buffer []byte) ([]byte, *pendingQuery) {
	count := s.resolver.outcomes.Count
	// Answering a response would let two servers bounce a packet for ever.
	if len(request) < headerLength || be.Uint16(request[flagsAt:])&flagResponse != 0 {
		count(malformed)
		return nil, nil
	}
	q, rcode := parseQuery(request)
	if transport == sockets.TCP {
		q.limit = maxMessage
	}
	if rcode == mdns.RcodeFormatError {
		count(malformed)
		return q.emptyReply(buffer, 0, rcode), nil
	} else if rcode != mdns.RcodeSuccess {
		count(refused)
		return q.emptyReply(buffer, 0, rcode), nil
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
		return known.replyTo(&q, age, buffer), nil
	}

	upstreams, localOnly := s.resolver.upstreamsFor(name, endpoint.Addresses)
	inOwnZone := ownZone(endpoint.Names, name)
	switch {
	case localOnly || len(upstreams) == 0 && inOwnZone:
		count(local)
		return q.emptyReply(buffer, 0, mdns.RcodeNameError), nil
	case len(upstreams) == 0:
		count(refused)
		return q.emptyReply(buffer, 0, mdns.RcodeRefused), nil
	case !s.forwardRate.Allow() || !s.forwards.Take(1):
		count(overloaded)
		return q.emptyReply(buffer, 0, mdns.RcodeRefused), nil
	}
	pending := &pendingQuery{query: q, key: string(key), upstreams: upstreams, inOwnZone: inOwnZone}
	pending.deniable = inOwnZone && (!s.publicDomain.Load() || !inDomain(endpoint.Names, name))
	pending.question = bytes.Clone(q.question)
	return nil, pending
}

// answerLocally returns nil for a name that an upstream may know.
func answerLocally(names *model.Network, q *query, name string, buffer []byte) []byte {
	wants := func(rtype uint16) bool { return q.qtype == rtype || q.qtype == mdns.TypeANY }
	var reply []byte
	if addresses := names.LookupName(name); len(addresses) > 0 {
		reply = q.begin(buffer, flagAuthoritative)
		for _, address := range addresses {
			whole := address.As16()
			rtype, data := mdns.TypeAAAA, whole[:]
			if address.Is4() {
				rtype, data = mdns.TypeA, whole[12:]
			}
			if wants(rtype) && q.fits(len(reply)) {
				reply = appendAnswer(reply, rtype, data)
			}
		}
	} else if address, reverse := addressOfReverse(name); reverse {
		owner, found := names.LookupAddress(address)
		if !found {
			return nil
		}
		if reply = q.begin(buffer, flagAuthoritative); wants(mdns.TypePTR) {
			var wire [maxName]byte
			reply = appendAnswer(reply, mdns.TypePTR, model.AppendName(wire[:0], owner.FQDN))
		}
	} else if generatedHere(names, name) {
		return q.emptyReply(buffer, flagAuthoritative, mdns.RcodeNameError)
	} else {
		return nil
	}
	if !q.fits(len(reply)) {
		return q.emptyReply(buffer, flagAuthoritative|flagTruncated, mdns.RcodeSuccess)
	}
	return q.finish(reply)
}

// appendAnswer gives the record a TTL of zero, as dnsmasq does, so that a guest sees a change at once.
func appendAnswer(reply []byte, rtype uint16, data []byte) []byte {
	const pointerToQuestion = 0xc000 | headerLength
	increment(reply, answersAt)
	reply = be.AppendUint16(be.AppendUint16(be.AppendUint16(reply, pointerToQuestion), rtype), mdns.ClassINET)
	return append(be.AppendUint16(be.AppendUint32(reply, 0), uint16(len(data))), data...)
}

// addressOfReverse reads a whole address from a name under in-addr.arpa or ip6.arpa.
func addressOfReverse(name string) (netip.Addr, bool) {
	if octets, found := strings.CutSuffix(name, ".in-addr.arpa"); found {
		backwards, err := netip.ParseAddr(octets)
		if err != nil || !backwards.Is4() {
			return netip.Addr{}, false
		}
		address := backwards.As4()
		slices.Reverse(address[:])
		return netip.AddrFrom4(address), true
	}
	const nibbleCount = 32
	nibbles, found := strings.CutSuffix(name, "ip6.arpa")
	if !found || len(nibbles) != 2*nibbleCount {
		return netip.Addr{}, false
	}
	var address [16]byte
	for i := range nibbleCount {
		nibble, err := strconv.ParseUint(nibbles[2*i:2*i+1], 16, 4)
		if err != nil || nibbles[2*i+1] != '.' {
			return netip.Addr{}, false
		}
		address[15-i/2] |= byte(nibble) << (4 * (i % 2))
	}
	return netip.AddrFrom16(address), true
}

// generatedHere reports whether name is the one that an unnamed port of this network would have. No upstream knows it.
func generatedHere(names *model.Network, name string) bool {
	digits, generated := strings.CutPrefix(name, "host-")
	digits, domain, _ := strings.Cut(digits, ".")
	if !generated || domain != "" && domain != names.Settings.Domain {
		return false
	}
	for _, separator := range []string{".", ":"} {
		if address, err := netip.ParseAddr(strings.ReplaceAll(digits, "-", separator)); err == nil {
			return names.SubnetContaining(address) != nil
		}
	}
	return false
}

// ownZone reports whether a port of this network could have the name. An upstream may know it all the same, as when
// the cloud's domain is also a public one.
func ownZone(names *model.Network, name string) bool {
	if address, reverse := addressOfReverse(name); reverse {
		return names.SubnetContaining(address) != nil
	}
	return bare(name) || inDomain(names, name)
}

func inDomain(names *model.Network, name string) bool {
	domain := names.Settings.Domain
	return domain != "" && name != domain && within(name, domain)
}

func bare(name string) bool { return name != "" && !strings.Contains(name, ".") }

func within(name, domain string) bool {
	rest, found := strings.CutSuffix(name, domain)
	return found && (rest == "" || strings.HasSuffix(rest, "."))
}
