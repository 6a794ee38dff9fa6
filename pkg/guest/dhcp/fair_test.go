package dhcp

import (
	"testing"
	"time"
)

func TestSolicitsLeaveTheNeighbourItsAnswers(t *testing.T) {
	l, service, busy := newLink(t), newService(t), port(20, "10.0.0.20")
	l.serve(t, service, endpointWith(guestPort, busy))
	w := openWire(t, l.guest)
	flood, question := frame6(busy.MAC, message6(solicit, associationOf(1))), frame6(guestPort.MAC, message6(solicit, associationOf(1)))
	// A round fits the socket's buffer, so a stalled machine loses nothing.
	for round := 0; round < 40 || round < 400 && count(service, "dhcp6", rateLimited) == 0; round++ {
		for range 120 {
			w.send(flood)
		}
		for reply := w.exchange(question); reply.toMAC != guestPort.MAC; {
			reply = w.receive()
		}
		time.Sleep(30 * time.Millisecond)
	}
	if got := service.Overloads(); len(got) != 1 || got[0].Service != "dhcp6" || got[0].Guest != ip("10.0.0.20") {
		t.Errorf("overloads: %v", got)
	}
}
