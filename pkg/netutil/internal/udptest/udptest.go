// Package udptest opens UDP sockets in tests' namespaces.
package udptest

import (
	"net"
	"net/netip"
	"testing"

	"netagent/internal/nettest"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

// Listen opens an IPv4 socket that goes with the test.
func Listen(t testing.TB, place nettest.Place, address string) (conn *net.UDPConn) {
	t.Helper()
	err := namespace.Do(spec.Namespace(place), func() (err error) {
		conn, err = net.ListenUDP("udp4", net.UDPAddrFromAddrPort(netip.MustParseAddrPort(address)))
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}
