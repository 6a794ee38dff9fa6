package metadata_test

import (
	"io"
	"net"
	"net/netip"
	"strings"
	"testing"

	"netagent/pkg/guest"
	"netagent/pkg/guest/metadata"
	agent "netagent/pkg/metadata"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

func (n *tenant) sendFrom(t *testing.T, lastByte int, request string) (conn net.Conn) {
	dialer := net.Dialer{LocalAddr: &net.TCPAddr{IP: net.IPv4(10, 0, 0, byte(lastByte))}}
	if err := namespace.Do(spec.Namespace(n.guest), func() (err error) {
		conn, err = dialer.Dial("tcp", netip.AddrPortFrom(guest.MetadataIPv4, 80).String())
		return err
	}); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = conn.Close() })
	_, _ = io.WriteString(conn, request) // it may have been turned away already
	return conn
}

func (n *tenant) expectNeighbourAnswered(t *testing.T) {
	t.Helper()
	if got := ending(t, n.sendFrom(t, 11, "GET / HTTP/1.0\r\n\r\n")); !strings.Contains(got, "X-Instance-Id: neighbour") {
		t.Fatalf("the neighbour got %q", got)
	}
}

// The busy guest's look-ups never end, so a neighbour that had to wait behind them would get no answer.
func TestABusyGuestLeavesItsNeighbourLookups(t *testing.T) {
	busy := netip.MustParseAddr("10.0.0.10")
	s := run(t, agent.Options{Server: &cloud{stalledGuest: busy}, Nova: newNova(t)})
	n := newTenant(t, s, guest.MetadataEndpoint{NetworkID: red})
	for range 20 {
		for range 20 {
			n.sendFrom(t, 10, "GET / HTTP/1.0\r\n\r\n")
		}
		n.expectNeighbourAnswered(t)
	}
	if got := s.Overloads(); len(got) != 1 || got[0].Kind != "network" || got[0].ID != red || got[0].Guest != busy {
		t.Errorf("overloads: %v", got)
	}
}

func TestIdleConnectionsOfSeveralGuestsLeaveTheNeighbourOne(t *testing.T) {
	s := run(t, agent.Options{Server: new(cloud), Nova: newNova(t)})
	n := newTenant(t, s, guest.MetadataEndpoint{NetworkID: red})
	for i := range 2 * metadata.ConnectionSizes.Each {
		n.sendFrom(t, 14+i%6, "")
	}
	for range 20 {
		n.expectNeighbourAnswered(t)
	}
}
