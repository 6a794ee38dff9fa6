package dns

import (
	"bytes"
	"math"
	"time"

	mdns "github.com/miekg/dns"
)

const (
	maxCacheTime         = time.Hour
	maxNegativeCacheTime = 5 * time.Minute
	// minSOA is the length of an SOA record's data with two empty names.
	minSOA = 22
)

// response is an upstream's answer, without its OPT record. It is never changed once it is read.
type response struct {
	message []byte
	// ttlsAt are the offsets of the records' TTLs.
	ttlsAt []uint16
	// lifetime is zero for an answer that must not be cached.
	lifetime time.Duration
}

func (r *response) flags() uint16 { return be.Uint16(r.message[flagsAt:]) }
func (r *response) rcode() int    { return int(r.flags() & rcodeMask) }

func (r *response) truncated() bool { return r.flags()&flagTruncated != 0 }

// usable is false for an answer that another upstream might better.
func (r *response) usable() bool {
	return !r.truncated() && (r.rcode() == mdns.RcodeSuccess || r.rcode() == mdns.RcodeNameError)
}

// passable reports whether an answer that is not usable may go to the guest for want of a better one. A truncated
// one may only if it has records, and not over TCP: else the guest could take it for a denial.
func (r *response) passable(q *query) bool {
	return !r.truncated() || r.rcode() == mdns.RcodeSuccess && len(r.ttlsAt) > 0 && q.limit < maxMessage
}

// parseResponse returns nil unless message is a well-formed answer to exactly this id and question.
func parseResponse(message []byte, id uint16, question []byte) *response {
	if len(message) < headerLength || be.Uint16(message) != id {
		return nil
	}
	flags, questions := be.Uint16(message[flagsAt:]), be.Uint16(message[questionsAt:])
	if flags&(flagResponse|opcodeMask) != flagResponse {
		return nil
	}
	empty := func(flags uint16) *response { return &response{message: appendHeader(nil, id, flags, question)} }
	if questions == 0 && !empty(flags).usable() {
		return empty(flags) // servers may leave the question out of a refusal
	}
	end := headerLength + len(question)
	if questions != 1 || end > len(message) || !sameQuestion(message[headerLength:end], question) {
		return nil
	}
	if flags&flagTruncated != 0 {
		return parseTruncated(message, end)
	}

	answers, authority := int(be.Uint16(message[answersAt:])), int(be.Uint16(message[authorityAt:]))
	r := &response{message: bytes.Clone(message), lifetime: maxCacheTime}
	var hasSOA bool
	for i := range answers + authority + int(be.Uint16(message[additionalAt:])) {
		record, ok := readRecord(message, end)
		if !ok || record.rtype == mdns.TypeOPT && i < answers+authority {
			return nil
		}
		if record.rtype == mdns.TypeOPT {
			if extendedRcode := record.ttl >> 24; extendedRcode != 0 {
				return empty(flagResponse | mdns.RcodeServerFailure)
			}
			// Later records go too: they are optional, and moving them would break their pointers.
			be.PutUint16(r.message[additionalAt:], uint16(i-answers-authority))
			break
		}
		if record.ttl > math.MaxInt32 { // RFC 2181, section 8
			record.ttl = 0
		}
		if record.rtype == mdns.TypeSOA && i >= answers && i < answers+authority && len(record.data) >= minSOA {
			// RFC 2308, section 5
			hasSOA = true
			record.ttl = min(record.ttl, be.Uint32(record.data[len(record.data)-4:]))
			r.lifetime = min(r.lifetime, maxNegativeCacheTime)
		}
		be.PutUint32(r.message[record.ttlAt:], record.ttl)
		r.lifetime = min(r.lifetime, time.Duration(record.ttl)*time.Second)
		r.ttlsAt = append(r.ttlsAt, uint16(record.ttlAt))
		end = record.end
	}
	r.message = r.message[:end]
	referral := r.rcode() == mdns.RcodeSuccess && answers == 0 && authority > 0 && !hasSOA
	if referral && flags&flagRecursionDesired != 0 && flags&(flagRecursionAvailable|flagAuthoritative) == 0 {
		// The server does not recurse. Under our own RA flag, its answer would say that there is no such record.
		return empty(flagResponse | mdns.RcodeServerFailure)
	}
	if negative := r.rcode() == mdns.RcodeNameError || answers == 0; !r.usable() || negative && !hasSOA {
		r.lifetime = 0
	}
	return r
}

// parseTruncated keeps the whole records of the answer section, which begins at end.
func parseTruncated(message []byte, end int) *response {
	r := new(response)
	for range be.Uint16(message[answersAt:]) {
		record, ok := readRecord(message, end)
		if !ok || record.rtype == mdns.TypeOPT {
			break
		}
		r.ttlsAt = append(r.ttlsAt, uint16(record.ttlAt))
		end = record.end
	}
	r.message = bytes.Clone(message[:end])
	setAnswersOnly(r.message, len(r.ttlsAt))
	return r
}

func setAnswersOnly(message []byte, answers int) {
	be.PutUint16(message[answersAt:], uint16(answers))
	clear(message[authorityAt:headerLength])
}

// shortened has the answer records that fit the guest's limit, which serve a client that cannot ask again over TCP.
func (r *response) shortened(q *query) *response {
	const ttlAndLength = 6
	end, answers := headerLength+len(q.question), 0
	for _, ttlAt := range r.ttlsAt[:be.Uint16(r.message[answersAt:])] {
		dataAt := int(ttlAt) + ttlAndLength
		next := dataAt + int(be.Uint16(r.message[dataAt-2:]))
		if !q.fits(next) {
			break
		}
		end = next
		answers++
	}
	short := &response{message: bytes.Clone(r.message[:end]), ttlsAt: r.ttlsAt[:answers]}
	be.PutUint16(short.message[flagsAt:], r.flags()|flagTruncated)
	setAnswersOnly(short.message, answers)
	return short
}

func sameQuestion(a, b []byte) bool {
	tail := len(a) - questionTail
	for i := range tail {
		if lower(a[i]) != lower(b[i]) {
			return false
		}
	}
	return bytes.Equal(a[tail:], b[tail:])
}

// replyTo writes the answer for one guest, with its own spelling of the name and the TTLs less age.
func (r *response) replyTo(q *query, age time.Duration, buffer []byte) []byte {
	if !q.fits(len(r.message)) {
		r = r.shortened(q)
	}
	flags := r.flags() & (rcodeMask | flagTruncated)
	if q.dnssec || q.flags&flagAuthenticData != 0 { // RFC 6840, section 5.8
		flags |= r.flags() & flagAuthenticData
	}
	reply := q.begin(buffer, flags)
	copy(reply[answersAt:headerLength], r.message[answersAt:])
	reply = append(reply, r.message[len(reply):]...)
	for _, at := range r.ttlsAt {
		be.PutUint32(reply[at:], be.Uint32(reply[at:])-uint32(age/time.Second))
	}
	return q.finish(reply, mdns.RcodeSuccess)
}
