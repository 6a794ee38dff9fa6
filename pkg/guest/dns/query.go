package dns

import (
	"encoding/binary"

	mdns "github.com/miekg/dns"
)

// Messages are read and written in place. A general codec would cost most of a query's time, and would follow the
// compression pointers that a tenant sends; here no pointer is ever followed.

const (
	port = 53

	headerLength = 12
	maxName      = 255
	maxLabel     = 63
	// questionTail is a question's type and class; recordHead a record's type, class, TTL and data length.
	questionTail = 4
	recordHead   = 10
	optLength    = 1 + recordHead
	// plainDatagram is the limit without EDNS.
	plainDatagram = 512
)

// Offsets in the header.
const (
	flagsAt      = 2
	questionsAt  = 4
	answersAt    = 6
	authorityAt  = 8
	additionalAt = 10
)

// The header's flags, and the one in an OPT record's TTL field.
const (
	flagResponse           = 0x8000
	opcodeMask             = 0x7800
	flagAuthoritative      = 0x0400
	flagTruncated          = 0x0200
	flagRecursionDesired   = 0x0100
	flagRecursionAvailable = 0x0080
	flagAuthenticData      = 0x0020
	flagCheckingDisabled   = 0x0010
	rcodeMask              = 0x000f

	flagDNSSECOK = 0x8000
)

var be = binary.BigEndian

// query is a guest's question.
type query struct {
	id, flags uint16
	// question is the name, type and class as they were sent. It is empty if they could not be read.
	question     []byte
	qtype, class uint16
	edns, dnssec bool
	// limit is the length of the longest reply that the guest takes.
	limit int
}

// parseQuery needs a whole header. It returns the code with which to turn the query down, or success.
func parseQuery(message []byte) (q query, rcode int) {
	q = query{id: be.Uint16(message), flags: be.Uint16(message[flagsAt:]), limit: plainDatagram}
	if q.flags&opcodeMask != 0 {
		return q, mdns.RcodeNotImplemented
	}
	end, compressed := skipName(message, headerLength)
	if be.Uint16(message[questionsAt:]) != 1 || end < 0 || compressed || end+questionTail > len(message) {
		return q, mdns.RcodeFormatError
	}
	q.question = message[headerLength : end+questionTail]
	q.qtype, q.class = be.Uint16(message[end:]), be.Uint16(message[end+2:])
	if q.qtype == mdns.TypeAXFR || q.qtype == mdns.TypeIXFR {
		return q, mdns.RcodeRefused
	}
	additional := be.Uint16(message[additionalAt:])
	if be.Uint16(message[answersAt:]) != 0 || be.Uint16(message[authorityAt:]) != 0 || additional > 1 {
		return q, mdns.RcodeFormatError
	}
	if additional == 1 {
		opt, ok := readRecord(message, end+questionTail)
		if !ok || opt.rtype != mdns.TypeOPT || message[end+questionTail] != 0 {
			return q, mdns.RcodeFormatError
		}
		q.edns = true
		q.dnssec = opt.ttl&flagDNSSECOK != 0
		q.limit = min(max(int(opt.class), plainDatagram), maxDatagram)
		if version := uint8(opt.ttl >> 16); version != 0 {
			return q, mdns.RcodeBadVers
		}
	}
	if q.class != mdns.ClassINET && q.class != mdns.ClassANY {
		return q, mdns.RcodeRefused
	}
	return q, mdns.RcodeSuccess
}

// skipName returns the offset after a name, or -1 if there is none.
func skipName(message []byte, start int) (end int, compressed bool) {
	const pointerBits = 0xc0
	for at := start; at < len(message) && at-start < maxName; at += 1 + int(message[at]) {
		switch length := message[at]; {
		case length == 0:
			return at + 1, false
		case length >= pointerBits && at+2 <= len(message):
			return at + 2, true
		case length > maxLabel:
			return -1, false
		}
	}
	return -1, false
}

type record struct {
	rtype, class uint16
	ttl          uint32
	ttlAt, end   int
	data         []byte
}

func readRecord(message []byte, start int) (r record, ok bool) {
	at, _ := skipName(message, start)
	if at < 0 || at+recordHead > len(message) {
		return r, false
	}
	r = record{rtype: be.Uint16(message[at:]), class: be.Uint16(message[at+2:]), ttl: be.Uint32(message[at+4:]), ttlAt: at + 4}
	r.end = at + recordHead + int(be.Uint16(message[at+8:]))
	if r.end > len(message) {
		return r, false
	}
	r.data = message[at+recordHead : r.end]
	return r, true
}

func lower(c byte) byte {
	if 'A' <= c && c <= 'Z' {
		return c + 'a' - 'A'
	}
	return c
}

// name is the question's name in lower case, without the final dot. A byte that no host name has, a dot within a
// label for one, becomes '?'.
func (q *query) name() string {
	var buffer [maxName]byte
	text := buffer[:0]
	for rest := q.question; rest[0] != 0; rest = rest[1+rest[0]:] {
		if len(text) > 0 {
			text = append(text, '.')
		}
		for _, c := range rest[1 : 1+rest[0]] {
			if c == '.' || c <= ' ' || c > '~' {
				c = '?'
			}
			text = append(text, lower(c))
		}
	}
	return string(text)
}

// appendKey appends all that decides an upstream's answer.
func (q *query) appendKey(key []byte) []byte {
	tail := len(q.question) - questionTail
	for _, c := range q.question[:tail] {
		key = append(key, lower(c))
	}
	flags := q.flags & (flagRecursionDesired | flagCheckingDisabled)
	if q.dnssec {
		flags |= flagDNSSECOK
	}
	return be.AppendUint16(append(key, q.question[tail:]...), flags)
}

func appendHeader(message []byte, id, flags uint16, question []byte) []byte {
	message = be.AppendUint16(be.AppendUint16(message, id), flags)
	message = be.AppendUint16(message, uint16(min(len(question), 1)))
	return append(append(message, 0, 0, 0, 0, 0, 0), question...)
}

func increment(message []byte, countAt int) {
	be.PutUint16(message[countAt:], be.Uint16(message[countAt:])+1)
}

func appendOPT(message []byte, rcode int, dnssec bool) []byte {
	increment(message, additionalAt)
	ttl := uint32(rcode>>4) << 24
	if dnssec {
		ttl |= flagDNSSECOK
	}
	message = be.AppendUint16(be.AppendUint16(append(message, 0), mdns.TypeOPT), maxDatagram)
	return append(be.AppendUint32(message, ttl), 0, 0)
}

// begin writes a reply's header and question to an empty buffer.
func (q *query) begin(buffer []byte, flags uint16) []byte {
	flags |= flagResponse | flagRecursionAvailable | q.flags&(opcodeMask|flagRecursionDesired|flagCheckingDisabled)
	return appendHeader(buffer[:0], q.id, flags, q.question)
}

func (q *query) fits(length int) bool {
	if q.edns {
		length += optLength
	}
	return length <= q.limit
}

func (q *query) finish(reply []byte, rcode int) []byte {
	if q.edns {
		return appendOPT(reply, rcode, q.dnssec)
	}
	return reply
}

// emptyReply is a reply without records.
func (q *query) emptyReply(buffer []byte, rcode int) []byte {
	return q.finish(q.begin(buffer, uint16(rcode)&rcodeMask), rcode)
}
