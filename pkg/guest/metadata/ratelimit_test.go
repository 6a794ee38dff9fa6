package metadata

import (
	"net/netip"
	"testing"
	"time"

	"netagent/pkg/guest"
)

func TestRateLimitSlidesAndStaysSmall(t *testing.T) {
	var l limiter
	l.configure(guest.MetadataRateLimit{IPv4: true, Base: guest.RateWindow{Duration: 10 * time.Second, Requests: 4}})
	start, source := time.Now(), netip.MustParseAddr("10.0.0.1")
	for _, step := range []struct{ second, asked, allowed int }{{0, 4, 4}, {15, 3, 2}, {40, 5, 4}} {
		allowed := 0
		for range step.asked {
			if l.allow(source, start.Add(time.Duration(step.second)*time.Second)) {
				allowed++
			}
		}
		if allowed != step.allowed {
			t.Errorf("%+v: allowed %d", step, allowed)
		}
	}
	for range 2 * maxTrackedSources {
		source = source.Next()
		l.allow(source, start.Add(time.Minute))
	}
	if len(l.sources) != maxTrackedSources {
		t.Errorf("%d sources are tracked", len(l.sources))
	}
}
