package dhcp

import (
	"bytes"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/insomniacslk/dhcp/dhcpv4"
	"pgregory.net/rapid"

	"netagent/pkg/guest/model"
	"netagent/pkg/neutron"
)

// piecesOf returns each instance of an option, in the order in which a client reads them.
func piecesOf(packet []byte, code byte) (pieces [][]byte) {
	var overload byte
	read := func(area []byte) {
		for ; area[0] != optEnd; area = area[2+int(area[1]):] {
			switch value := area[2:][:area[1]]; area[0] {
			case code:
				pieces = append(pieces, value)
			case optOverload:
				overload = value[0]
			}
		}
	}
	read(packet[atOptions:])
	if overload&overloadFile != 0 {
		read(packet[atFile:atCookie])
	}
	if overload&overloadServerName != 0 {
		read(packet[atServerName:atFile])
	}
	return pieces
}

// routesIn reads each piece by itself, with the library.
func routesIn(t interface{ Fatalf(string, ...any) }, pieces [][]byte) (routes []string) {
	for _, piece := range pieces {
		var decoded dhcpv4.Routes
		if err := decoded.FromBytes(piece); err != nil {
			t.Fatalf("the piece %x is not whole routes: %v", piece, err)
		}
		for _, route := range decoded {
			routes = append(routes, route.Dest.String()+" "+route.Router.String())
		}
	}
	return routes
}

func TestWhateverTheSizeTheDefaultAndMetadataRoutesArrive(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		network, guest, wishes := baseNetwork(), guestPort, []byte{1, 3, 6, 121, 249}
		count := rapid.IntRange(0, 200).Draw(t, "routes")
		for i := range count {
			to := netip.PrefixFrom(netip.AddrFrom4([4]byte{byte(20 + i)}), rapid.IntRange(8, 32).Draw(t, "bits"))
			network.Subnets[0].HostRoutes = append(network.Subnets[0].HostRoutes, neutron.Route{Destination: to, NextHop: ip("10.0.0.9")})
		}
		crowded := rapid.Bool().Draw(t, "crowded")
		if crowded {
			for _, code := range []string{"200", "201", "202"} {
				guest = withOptions(guest, 4, code, strings.Repeat("x", rapid.IntRange(1, 255).Draw(t, "length")))
			}
			wishes = append(wishes, 200, 201, 202)
		}
		network.Ports = []neutron.Port{guest}
		size := rapid.SampledFrom([]uint16{0, 576, 800, 1500}).Draw(t, "size")
		reply := ask4(&Endpoint{Network: model.New(network, ownPort, settings)}, message4(discover, guest.MAC,
			with(optRequestList, rapid.Permutation(wishes).Draw(t, "wishes")...), with(optClientID, make([]byte, rapid.IntRange(2, 64).Draw(t, "id"))...),
			dhcpv4.WithOption(dhcpv4.OptMaxMessageSize(size))))
		if limit := min(max(int(size), 576), 1450) - headers4; len(reply.message) > limit {
			t.Fatalf("%d bytes, with a limit of %d", len(reply.message), limit)
		}
		for _, code := range []byte{121, 249} {
			pieces := piecesOf(reply.message, code)
			if len(pieces) == 0 {
				t.Fatalf("no option %d", code)
			}
			first, all := routesIn(t, pieces[:1]), routesIn(t, pieces)
			if !slices.Contains(first, "0.0.0.0/0 10.0.0.1") || !slices.Contains(first, "169.254.169.254/32 10.0.0.2") {
				t.Fatalf("option %d begins with %q", code, first)
			}
			if roomy := size == 1500 && count <= 100 || count <= 30; roomy && !crowded && code == 121 && len(all) != count+3 {
				t.Fatalf("%d routes of %d", len(all), count+3)
			}
		}
		if m := decode4(t, reply.message); len(m.Router()) == 0 || !crowded && len(m.DNS()) == 0 {
			t.Fatalf("the routes left no room for %v", m)
		}
	})
}

func TestACutOptionHasEachRouteAfterTheWayToItsNextHop(t *testing.T) {
	network := baseNetwork()
	network.Ports, network.Subnets[0].GatewayIP = []neutron.Port{guestPort}, ip("192.0.2.1")
	routes := []neutron.Route{{Destination: prefix("198.51.100.0/24"), NextHop: ip("10.2.0.9")}}
	for i := range 40 {
		routes = append(routes, neutron.Route{Destination: netip.PrefixFrom(netip.AddrFrom4([4]byte{192, 0, 2, byte(40 - i)}), 32), NextHop: ip("0.0.0.0")})
	}
	network.Subnets[0].HostRoutes = routes
	reply := ask4(&Endpoint{Network: model.New(network, ownPort, settings)}, message4(discover, guestPort.MAC, with(optRequestList, 121)))
	got := routesIn(t, piecesOf(reply.message, 121))
	want := []string{"192.0.2.1/32 0.0.0.0", "0.0.0.0/0 192.0.2.1", "169.254.169.254/32 10.0.0.2", "10.2.0.0/24 0.0.0.0", "198.51.100.0/24 10.2.0.9"}
	if len(got) != 44 || !slices.Equal(got[:len(want)], want) {
		t.Errorf("got %q", got)
	}
}

func TestAPortsOwnRoutesAreCutToo(t *testing.T) {
	for name, value := range map[string]string{
		"text":  strings.Repeat("192.0.2.0/24,10.0.0.9,", 31) + "0.0.0.0/0,10.0.0.8",
		"bytes": strings.Repeat("18:c0:00:02:0a:00:00:09:", 31) + "00:0a:00:00:08",
	} {
		reply := ask4(endpointWith(withOptions(guestPort, 4, "121", value)), message4(discover, guestPort.MAC, with(optRequestList, 3, 6, 12, 15, 121)))
		if got := routesIn(t, piecesOf(reply.message, 121)); len(got) != 32 || got[0] != "0.0.0.0/0 10.0.0.8" {
			t.Errorf("as %s: got %q", name, got)
		}
	}
}

func TestManyResolversStayInOnePiece(t *testing.T) {
	network := baseNetwork()
	network.Ports = []neutron.Port{guestPort}
	for i := range 70 {
		network.Subnets[0].DNSNameservers = append(network.Subnets[0].DNSNameservers, netip.AddrFrom4([4]byte{192, 0, 2, byte(1 + i)}))
	}
	endpoint := &Endpoint{Network: model.New(network, ownPort, settings)}
	pieces := piecesOf(ask4(endpoint, message4(discover, guestPort.MAC, with(optRequestList, 6))).message, 6)
	if len(pieces) != 1 || !bytes.HasPrefix(pieces[0], []byte{192, 0, 2, 1}) || len(endpoint.Network.Problems()) != 1 {
		t.Errorf("got %x, and the problems %v", pieces, endpoint.Network.Problems())
	}
}

func TestTheClientIDIsReturned(t *testing.T) {
	for _, id := range [][]byte{nil, {255, 1, 2}} {
		for _, message := range []*dhcpv4.DHCPv4{
			message4(discover, guestPort.MAC), message4(inform, guestPort.MAC, from("10.0.0.10")),
			message4(request, guestPort.MAC, from("10.0.0.10")), message4(request, guestPort.MAC, from("10.0.0.99")),
		} {
			if id != nil {
				with(optClientID, id...)(message)
			}
			reply := ask4(endpointWith(withOptions(guestPort, 4, "client-id", "other")), message)
			if got := decode4(t, reply.message).Options[optClientID]; !bytes.Equal(got, id) {
				t.Errorf("%s has the client id %x, want %x", reply.result, got, id)
			}
		}
	}
}
