package dns

import (
	"net/netip"
	"slices"
	"sync/atomic"

	"golang.org/x/sync/semaphore"
)

// What a network has seen of a group.
const (
	reachUnknown int32 = iota
	// reachNever means that the group has been asked, and has never answered. The network may have no way out.
	reachNever
	// reachGood is final: after an answer, silence is an outage.
	reachGood
)

// serverGroup is what one network knows of the upstreams for one domain, or of those for all other names. Groups share
// no state, so that one's fault stays its own.
type serverGroup struct {
	// preferred is the upstream that answered last.
	preferred atomic.Pointer[netip.AddrPort]
	// rotation is where in the list of upstreams the attempts begin.
	rotation atomic.Uint32
	reach    atomic.Int32
	// longAnswers keeps the group to half of the network's.
	longAnswers *semaphore.Weighted
	inFlight    int // guarded by the server's inFlight.mu
}

func (s *Server) groupFor(domain string) *serverGroup {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.groups[domain] == nil {
		s.groups[domain] = &serverGroup{longAnswers: semaphore.NewWeighted(int64(longAnswerSizes.Each / 2))}
	}
	return s.groups[domain]
}

// order lists the attempts to make: first the upstream that answered last. A lone upstream is asked from two ports,
// since a path may lose all datagrams of one. Of a long list, each failure brings others to the front.
func (g *serverGroup) order(upstreams []netip.AddrPort) []netip.AddrPort {
	if len(upstreams) == 1 {
		return []netip.AddrPort{upstreams[0], upstreams[0]}
	}
	start := int(g.rotation.Load() % uint32(len(upstreams)))
	ordered := slices.Concat(upstreams[start:], upstreams[:start])
	if preferred := g.preferred.Load(); preferred != nil {
		if at := slices.Index(ordered, *preferred); at > 0 {
			ordered = slices.Insert(slices.Delete(ordered, at, at+1), 0, *preferred)
		}
	}
	return ordered
}
