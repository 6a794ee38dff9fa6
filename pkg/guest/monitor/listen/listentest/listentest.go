// Package listentest opens sockets for the tests of a protocol, which cannot import guesttest without a cycle.
package listentest

import (
	"testing"

	"netagent/internal/nettest"
	"netagent/pkg/guest"
	"netagent/pkg/guest/monitor/listen"
	"netagent/pkg/guest/socket"
	"netagent/pkg/netutil/spec"
)

// Open returns the sockets of a service that needs only a device.
func Open(t testing.TB, service guest.Service, place nettest.Place, device string) []socket.Bound {
	t.Helper()
	needs, err := listen.NeedsOf(guest.Endpoint{Key: guest.Key{Service: service, Namespace: string(place), Device: device}})
	if err != nil {
		t.Fatal(err)
	}
	sockets, err := listen.Open(spec.Namespace(place), needs.Bindings)
	if err != nil {
		t.Fatal(err)
	}
	return sockets
}
