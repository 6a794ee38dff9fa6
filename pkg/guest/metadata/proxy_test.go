package metadata

import (
	"net/http"
	"testing"
)

func FuzzProxiedGuest(f *testing.F) {
	f.Add("1.2.3.4, ::1", "cccccccc-0000-4000-8000-000000000000")
	f.Fuzz(func(t *testing.T, forwardedFor, router string) {
		header := http.Header{}
		header.Set(HeaderForwardedFor, forwardedFor)
		header.Set(HeaderRouter, router)
		if origin, source, ok := proxiedGuest(header); ok && (origin.Router == "" || !source.IsValid()) {
			t.Errorf("accepted %s on %+v", source, origin)
		}
	})
}
