package dns

import (
	"net/netip"

	"netagent/pkg/guest/budget"
)

// claim is one attempt's need of a socket.
type claim struct {
	pile
	upstream netip.AddrPort
	// additional is set if an earlier attempt of the same query was still under way.
	additional bool
}

// rank orders claims, the best first. A claim gets a socket only if that leaves as many free as its rank. A query to a
// dead server holds its socket for seconds, so the last ones are kept for claims that are unlike those that have one.
type rank int

const (
	// A dead upstream must never hold them all, or no query would get to the next one.
	newUpstreamOfQuietGuest rank = iota
	newGuest
	newUpstreamOfBusyGuest
	newPile
	ordinary
	additionalAttempt
)

// loans counts the sockets that are in use.
type loans struct {
	byGuest    budget.Tally[netip.Addr]
	byUpstream budget.Tally[netip.AddrPort]
	byPile     budget.Tally[pile]
}

func (l *loans) add(c claim, n int) {
	l.byGuest.Add(c.guest, n)
	l.byUpstream.Add(c.upstream, n)
	l.byPile.Add(c.pile, n)
}

func (l *loans) rank(c claim) rank {
	held, unasked := l.byGuest[c.guest], l.byUpstream[c.upstream] == 0
	switch {
	case unasked && held <= 1:
		return newUpstreamOfQuietGuest
	case held == 0:
		return newGuest
	case unasked:
		return newUpstreamOfBusyGuest
	case c.additional:
		return additionalAttempt
	case l.byPile[c.pile] == 0:
		return newPile
	}
	return ordinary
}
