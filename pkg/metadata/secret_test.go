package metadata

import (
	"io"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"testing"
)

func TestANewSecretSignsTheNextRequest(t *testing.T) {
	nova := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.WriteString(w, r.Header.Get("X-Instance-ID-Signature")[:8])
	}))
	defer nova.Close()
	options := newOptions(t, new(cloud))
	options.Nova.Port = netip.MustParseAddrPort(nova.Listener.Addr().String()).Port()
	options.Nova.SharedSecret = "old"
	service := New(options)
	run(t, service)
	expect(t, options.Socket, fromNetwork, "22fe2324 200")
	service.SetSharedSecret("new")
	expect(t, options.Socket, fromNetwork, "f5b3788e 200")
}
