package dns

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"netagent/pkg/guest/budget"
)

// inFlight holds one network's forwarded queries. Queries for a dead server pile up, so when there is no room, a new
// query takes the place of an old one from the busiest guest's largest pile.
type inFlight struct {
	slots *budget.Slots
	rate  *budget.Rate

	mu sync.Mutex
	// piles hold their oldest query first.
	piles map[pile][]*pendingQuery
}

// pile is the queries that are likely to share a fate.
type pile struct {
	guest netip.Addr
	group *serverGroup
	// domain is the name's last two labels. One domain's servers may be dead behind an upstream that is well.
	domain string
}

func pileOf(guest netip.Addr, group *serverGroup, name string) pile {
	rest := name[:max(strings.LastIndexByte(name, '.'), 0)]
	return pile{guest, group, name[strings.LastIndexByte(rest, '.')+1:]}
}

// admit reports whether the query may be forwarded. If so, leave must follow.
func (f *inFlight) admit(q *pendingQuery) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	// The rate comes second, so that queries which find no room do not use it up.
	if f.slots.Take(q.guest, 1) {
		if !f.rate.AllowGuest(q.guest) {
			f.slots.Release(q.guest, 1)
			return false
		}
	} else {
		displaced := f.toDisplace(q)
		if displaced == nil || !f.rate.AllowGuest(q.guest) {
			return false
		}
		f.remove(displaced)
		f.slots.Pass(displaced.guest, q.guest)
		displaced.cancel()
	}
	if f.piles == nil {
		f.piles = map[pile][]*pendingQuery{}
	}
	f.piles[q.pile] = append(f.piles[q.pile], q)
	q.group.inFlight++
	return true
}

// toDisplace returns nil if the newcomer has no better claim than those that wait.
func (f *inFlight) toDisplace(newcomer *pendingQuery) *pendingQuery {
	yielder, lead := f.slots.Yielder(newcomer.guest)
	var largest []*pendingQuery
	for pile, queries := range f.piles {
		if pile.guest == yielder && (largest == nil || comparePiles(queries, largest) > 0) {
			largest = queries
		}
	}
	if largest == nil {
		return nil
	}
	oldest := largest[0]
	excess := len(largest) - len(f.piles[newcomer.pile])
	if yielder != newcomer.guest {
		excess = lead
	} else if oldest.group != newcomer.group {
		excess = oldest.group.inFlight - newcomer.group.inFlight
	}
	if excess > 1 || time.Since(oldest.arrived) >= attemptInterval {
		return oldest
	}
	return nil
}

func comparePiles(a, b []*pendingQuery) int {
	return cmp.Or(cmp.Compare(a[0].group.inFlight, b[0].group.inFlight), cmp.Compare(len(a), len(b)), b[0].arrived.Compare(a[0].arrived))
}

func (f *inFlight) leave(q *pendingQuery) {
	q.cancel()
	f.mu.Lock()
	defer f.mu.Unlock()
	// A displaced query has passed its slot on.
	if f.remove(q) {
		f.slots.Release(q.guest, 1)
	}
}

func (f *inFlight) remove(q *pendingQuery) bool {
	queries := f.piles[q.pile]
	at := slices.Index(queries, q)
	if at < 0 {
		return false
	}
	q.group.inFlight--
	if len(queries) == 1 {
		delete(f.piles, q.pile)
	} else {
		f.piles[q.pile] = slices.Delete(queries, at, at+1)
	}
	return true
}
