package dhcp

import (
	"net/netip"
	"testing"
	"time"
)

func TestRelaysAreRememberedWithinBounds(t *testing.T) {
	relays, now := recentRelays{}, time.Now()
	relay := func(network, host int) neighbour {
		return neighbour{network: id(network), address: netip.AddrFrom4([4]byte{10, 3: byte(host)})}
	}
	for network := range 20 {
		for host := range 2 * maxRelaysOfNetwork {
			relays.add(relay(network, host), now)
		}
		if want := min((network+1)*maxRelaysOfNetwork, maxRelaysOfHost); len(relays) != want {
			t.Fatalf("%d networks have %d relays, want %d", network+1, len(relays), want)
		}
	}
	if !relays.renew(relay(0, 0), now.Add(relayMemory/2)) {
		t.Error("later relays pushed out the first")
	}
	now = now.Add(relayMemory)
	if !relays.renew(relay(0, 0), now) || relays.renew(relay(0, 1), now) {
		t.Error("only the relay in use should be remembered")
	}
	relays.add(relay(19, 0), now)
	if len(relays) != 2 {
		t.Errorf("%d relays are left", len(relays))
	}
}

func TestAKnownRelayIsNotLimited(t *testing.T) {
	l := newLink(t)
	l.guest.Sh(t, "ip address add 10.0.0.9/16 dev eth0")
	l.serve(t, newService(t), endpointWith())
	w := openWire(t, l.guest)
	for range 100 {
		if reply := w.exchange(frame4(message4(discover, guestPort.MAC, via("10.0.0.9")))); reply.to.String() != "10.0.0.9:67" {
			t.Fatalf("sent to %s", reply.to)
		}
	}
}

func TestRelaysThatAnswerNoARPLeaveRoomForARealOne(t *testing.T) {
	l, service := newLink(t), newService(t)
	l.guest.Sh(t, "ip address add 10.0.0.1/16 dev eth0")
	l.serve(t, service, endpointWith())
	w := openWire(t, l.guest)
	for range 400 {
		for _, silent := range []string{"10.0.0.8", "10.0.0.9"} {
			w.answerTo(frame4(message4(discover, guestPort.MAC, via(silent))))
		}
	}
	if failed := count(service, "dhcp4", sendFailed); failed > 0 {
		t.Fatalf("%d replies found the socket full", failed)
	}
	if reply := w.exchange(frame4(message4(discover, remotePort.MAC, via("10.1.0.1")))); reply.to.String() != "10.1.0.1:67" {
		t.Errorf("sent to %s", reply.to)
	}
}
