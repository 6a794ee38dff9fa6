package metadata

import (
	"maps"
	"net/netip"
	"time"

	"netagent/pkg/guest"
)

const maxTrackedSources = 1024

// limiter counts as haproxy does for the stock agents: refused requests count too.
type limiter struct {
	limit   guest.MetadataRateLimit
	sources map[netip.Addr]*history
}

type history struct{ base, burst slidingCount }

func (l *limiter) configure(limit guest.MetadataRateLimit) {
	if l.limit != limit {
		*l = limiter{limit: limit}
	}
}

func (l *limiter) allow(source netip.Addr, now time.Time) bool {
	if source.Is4() && !l.limit.IPv4 || source.Is6() && !l.limit.IPv6 {
		return true
	}
	seen := l.sources[source]
	if seen == nil {
		l.makeRoom(now)
		seen = new(history)
		l.sources[source] = seen
	}
	base, burst := seen.base.add(l.limit.Base, now), seen.burst.add(l.limit.Burst, now)
	return base && burst
}

func (l *limiter) makeRoom(now time.Time) {
	if l.sources == nil {
		l.sources = map[netip.Addr]*history{}
	}
	maps.DeleteFunc(l.sources, func(_ netip.Addr, seen *history) bool {
		return len(l.sources) >= maxTrackedSources ||
			seen.base.forgotten(l.limit.Base, now) && seen.burst.forgotten(l.limit.Burst, now)
	})
}

// slidingCount estimates a sliding window from the counts of two fixed ones.
type slidingCount struct {
	start             time.Time
	current, previous int
}

func (c *slidingCount) forgotten(window guest.RateWindow, now time.Time) bool {
	return now.Sub(c.start) >= 2*window.Duration
}

// add counts a request and reports whether the window allows it.
func (c *slidingCount) add(window guest.RateWindow, now time.Time) bool {
	switch {
	case window.Duration <= 0:
		return true
	case c.forgotten(window, now):
		*c = slidingCount{start: now}
	case now.Sub(c.start) >= window.Duration:
		*c = slidingCount{start: c.start.Add(window.Duration), previous: c.current}
	}
	c.current++
	overlap := 1 - float64(now.Sub(c.start))/float64(window.Duration)
	return c.current+int(float64(c.previous)*overlap) <= window.Requests
}
