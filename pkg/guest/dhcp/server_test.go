package dhcp

import (
	"errors"
	"os"
	"slices"
	"strings"
	"testing"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"netagent/pkg/guest/socket"
	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
)

func (l link) expectNoSockets(t *testing.T) {
	t.Helper()
	if sockets := l.server.Sh(t, "ss -Hanu0"); sockets != "" {
		t.Errorf("still open:\n%s", sockets)
	}
}

func isDeaf(server *Server, protocol string) bool {
	return slices.ContainsFunc(server.Explain(guestPort.MAC), func(f inspect.Finding) bool {
		return strings.HasPrefix(f.Text, protocol+": nothing listens on tap0")
	})
}

func TestCloseLeavesNothing(t *testing.T) {
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	l, service := newLink(t), newService(t)
	server := l.serve(t, service, endpointWith())
	server.Close()
	server.Close()
	l.expectNoSockets(t)

	service.Close()
	if _, err := service.Start(*endpointWith(), openSockets(t, l.server, "tap0")); !errors.Is(err, os.ErrClosed) {
		t.Errorf("a start after the service's end: %v", err)
	}
	l.expectNoSockets(t)
}

func TestAnotherServerHoldsThePorts(t *testing.T) {
	l := newLink(t)
	links := without(openSockets(t, l.server, "tap0"), func(b socket.Bound) bool { return b.Kind == socket.DHCPServer })
	for _, sockets := range [][]socket.Bound{links, nil} {
		server := startServer(t, newService(t), endpointWith(), sockets)
		if !isDeaf(server, "DHCPv4") || !isDeaf(server, "DHCPv6") {
			t.Errorf("with %d sockets: %v", len(sockets), server.Explain(guestPort.MAC))
		}
	}
	l.expectNoSockets(t)
}

func TestWithoutLinkSocketsDHCPv4IsBroadcast(t *testing.T) {
	l := newLink(t)
	sockets := without(openSockets(t, l.server, "tap0"), func(b socket.Bound) bool { return b.Kind == socket.DHCPLink })
	server := startServer(t, newService(t), endpointWith(), sockets)
	if reply := openWire(t, l.guest).exchange(frame4(message4(discover, guestPort.MAC))); reply.to != everyClient4 || !reply.intact {
		t.Errorf("sent to %s, with a good checksum: %t", reply.to, reply.intact)
	}
	if isDeaf(server, "DHCPv4") || !isDeaf(server, "DHCPv6") {
		t.Errorf("findings: %v", server.Explain(guestPort.MAC))
	}
}

func TestAHandOverLosesNoRequest(t *testing.T) {
	for name, question := range map[string]frame{
		"DHCPv4": frame4(message4(discover, guestPort.MAC)), "DHCPv6": frame6(guestPort.MAC, message6(information)),
	} {
		t.Run(name, func(t *testing.T) {
			l := newLink(t)
			w, sockets := openWire(t, l.guest), openSockets(t, l.server, "tap0")
			copies := slices.Clone(sockets)
			for i := range copies {
				fd, err := unix.FcntlInt(uintptr(sockets[i].FD), unix.F_DUPFD_CLOEXEC, 0)
				if err != nil {
					t.Fatal(err)
				}
				copies[i].FD = fd
			}
			inHand, closing, held := make(chan struct{}, 1), make(chan struct{}), endpointWith()
			held.Answers = func(neutron.MAC) bool {
				inHand <- struct{}{}
				<-closing
				return true
			}
			old := startServer(t, newService(t), held, copies)
			w.send(question)
			<-inHand
			go close(closing)
			old.Close()
			w.receive()

			w.send(question)
			startServer(t, newService(t), endpointWith(), sockets)
			w.receive()
		})
	}
}

func TestServingGoesOnAfterTheDeviceWasDown(t *testing.T) {
	l := newLink(t)
	l.serve(t, newService(t), endpointWith())
	l.server.Sh(t, "ip link set tap0 down; ip link set tap0 up")
	l.awaitAddresses(t)
	w := openWire(t, l.guest)
	w.exchange(frame4(message4(discover, guestPort.MAC)))
	w.exchange(frame6(guestPort.MAC, message6(information)))
}
