package dhcp

import (
	"bytes"
	"encoding/binary"
	"errors"
	"log/slog"
	"net/netip"
	"slices"
	"testing"

	"github.com/insomniacslk/dhcp/dhcpv4"
	"github.com/insomniacslk/dhcp/dhcpv6"
	"golang.org/x/sys/unix"

	"netagent/internal/addr"
	"netagent/internal/nettest"
	"netagent/pkg/guest/monitor/listen"
	"netagent/pkg/guest/socket"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// link is a veth from a server's namespace, with the device tap0, to a guest's, with eth0.
type link struct {
	server, guest nettest.Place
}

// newLink leaves checksum offload on at the server's end, so that a reply is only valid if the server finished it.
func newLink(t testing.TB) link {
	l := link{nettest.NewPlace(t), nettest.NewPlace(t)}
	l.server.Sh(t, `echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad
		ip link add tap0 address %s type veth peer name eth0 address %s netns %s
		ip address add 10.0.0.2/16 broadcast + dev tap0; ip address add 2001:db8::2/64 dev tap0; ip link set tap0 up
		ip route add default via 10.0.0.1`, ownPort.MAC, guestPort.MAC, l.guest)
	l.guest.Sh(t, "echo 0 >/proc/sys/net/ipv6/conf/eth0/accept_dad; ethtool -K eth0 tx off; ip link set eth0 up")
	l.awaitAddresses(t)
	return l
}

func (l link) awaitAddresses(t testing.TB) {
	nettest.Eventually(t, "both ends have link-local addresses", func() bool {
		const show = "ip -6 address show scope link -tentative"
		return l.server.Sh(t, show) != "" && l.guest.Sh(t, show) != ""
	})
}

// openSockets opens a device's sockets of both families, as the agent does.
func openSockets(t testing.TB, place nettest.Place, name string) []socket.Bound {
	t.Helper()
	device, err := namespace.FindDevice(spec.Namespace(place), name)
	if err != nil {
		t.Fatal(err)
	}
	var bindings []socket.Binding
	for _, address := range []string{"0.0.0.0:67", "[::]:547"} {
		for _, kind := range []socket.Kind{socket.DHCPServer, socket.DHCPLink} {
			bindings = append(bindings, socket.Binding{Kind: kind, Address: netip.MustParseAddrPort(address), DeviceIndex: device.Index})
		}
	}
	sockets, err := listen.Open(spec.Namespace(place), bindings)
	if err != nil {
		t.Fatal(err)
	}
	return sockets
}

// without closes some of the sockets, and returns the others.
func without(sockets []socket.Bound, unwanted func(socket.Bound) bool) (kept []socket.Bound) {
	for _, bound := range sockets {
		if unwanted(bound) {
			socket.Close(bound)
		} else {
			kept = append(kept, bound)
		}
	}
	return kept
}

func startServer(t testing.TB, service *Service, endpoint *Endpoint, sockets []socket.Bound) *Server {
	t.Helper()
	server, err := service.Start(*endpoint, sockets)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(server.Close)
	return server
}

func (l link) serve(t testing.TB, service *Service, endpoint *Endpoint) *Server {
	t.Helper()
	return startServer(t, service, endpoint, openSockets(t, l.server, "tap0"))
}

func newService(t testing.TB) *Service {
	service := New(Options{Logger: slog.Default()})
	t.Cleanup(service.Close)
	return service
}

// wire sends and reads whole frames on a guest's device, so that one socket can play any number of clients.
type wire struct {
	t      testing.TB
	socket int
}

func openWire(t testing.TB, place nettest.Place) wire {
	ns, w := spec.Namespace(place), wire{t: t}
	device, err := namespace.FindDevice(ns, "eth0")
	if err == nil {
		err = namespace.Do(ns, func() (err error) {
			w.socket, err = unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0)
			return err
		})
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Close(w.socket) })
	all := binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, unix.ETH_P_ALL))
	if err := unix.Bind(w.socket, &unix.SockaddrLinklayer{Protocol: all, Ifindex: device.Index}); err != nil {
		t.Fatal(err)
	}
	if err := unix.SetsockoptTimeval(w.socket, unix.SOL_SOCKET, unix.SO_RCVTIMEO, &unix.Timeval{Sec: 30}); err != nil {
		t.Fatal(err)
	}
	return w
}

// frame is a UDP datagram with all its addresses.
type frame struct {
	fromMAC, toMAC neutron.MAC
	from, to       netip.AddrPort
	payload        []byte
	// intact is whether a received frame has a checksum, and the right one.
	intact bool
}

func checksum(parts ...[]byte) uint16 {
	var sum uint32
	for i, octet := range slices.Concat(parts...) {
		sum += uint32(octet) << (8 * (1 - i%2))
	}
	for sum > 0xffff {
		sum = sum>>16 + sum&0xffff
	}
	return ^uint16(sum)
}

func be16(number int) []byte { return binary.BigEndian.AppendUint16(nil, uint16(number)) }

func (f frame) checksum(udp []byte) uint16 {
	return checksum(f.from.Addr().AsSlice(), f.to.Addr().AsSlice(), be16(unix.IPPROTO_UDP), be16(len(udp)), udp)
}

func (f frame) bytes() []byte {
	udp := slices.Concat(be16(int(f.from.Port())), be16(int(f.to.Port())), be16(8+len(f.payload)), be16(0), f.payload)
	if sum := f.checksum(udp); sum == 0 {
		copy(udp[6:], be16(0xffff))
	} else {
		copy(udp[6:], be16(int(sum)))
	}
	addresses := slices.Concat(f.from.Addr().AsSlice(), f.to.Addr().AsSlice())
	if f.to.Addr().Is6() {
		return slices.Concat(f.toMAC[:], f.fromMAC[:], be16(unix.ETH_P_IPV6), []byte{0x60, 0, 0, 0}, be16(len(udp)), []byte{unix.IPPROTO_UDP, 64}, addresses, udp)
	}
	header := slices.Concat([]byte{0x45, 0}, be16(20+len(udp)), []byte{0, 0, 0, 0, 64, unix.IPPROTO_UDP, 0, 0}, addresses)
	copy(header[10:], be16(int(checksum(header))))
	return slices.Concat(f.toMAC[:], f.fromMAC[:], be16(unix.ETH_P_IP), header, udp)
}

// frame4 sends a message as its kind of client would: from a relay, from its address, or by broadcast.
func frame4(message *dhcpv4.DHCPv4) frame {
	f := frame{
		fromMAC: neutron.MAC(message.ClientHWAddr), toMAC: ownPort.MAC, payload: message.ToBytes(),
		to: netip.MustParseAddrPort("10.0.0.2:67"),
	}
	if relay := address4(message.GatewayIPAddr.To4()); relay.IsValid() {
		f.from = netip.AddrPortFrom(relay, 67)
	} else if client := address4(message.ClientIPAddr.To4()); client.IsValid() {
		f.from = netip.AddrPortFrom(client, 68)
	} else {
		f.toMAC, f.from, f.to = broadcastMAC, netip.MustParseAddrPort("0.0.0.0:68"), netip.MustParseAddrPort("255.255.255.255:67")
	}
	return f
}

func frame6(mac neutron.MAC, message dhcpv6.DHCPv6) frame {
	return frame{
		fromMAC: mac, toMAC: neutron.MAC{0x33, 0x33, 0, 1, 0, 2}, payload: message.ToBytes(),
		from: netip.AddrPortFrom(addr.LinkLocal(mac), 546), to: netip.MustParseAddrPort("[ff02::1:2]:547"),
	}
}

func (w wire) send(f frame) {
	if _, err := unix.Write(w.socket, f.bytes()); err != nil {
		w.t.Fatal(err)
	}
}

// receive returns the next datagram from a DHCP server's port.
func (w wire) receive() frame {
	w.t.Helper()
	for data := make([]byte, 2048); ; {
		size, err := unix.Read(w.socket, data)
		if errors.Is(err, unix.EINTR) {
			continue
		} else if err != nil {
			w.t.Fatalf("no reply: %v", err)
		}
		var addresses, udp []byte
		if bytes.Equal(data[12:14], be16(unix.ETH_P_IP)) && data[23] == unix.IPPROTO_UDP {
			addresses, udp = data[26:34], data[34:size]
		} else if bytes.Equal(data[12:14], be16(unix.ETH_P_IPV6)) && data[20] == unix.IPPROTO_UDP {
			addresses, udp = data[22:54], data[54:size]
		} else {
			continue
		}
		source, _ := netip.AddrFromSlice(addresses[:len(addresses)/2])
		destination, _ := netip.AddrFromSlice(addresses[len(addresses)/2:])
		f := frame{
			toMAC: neutron.MAC(data), fromMAC: neutron.MAC(data[6:]), payload: udp[8:],
			from: netip.AddrPortFrom(source, binary.BigEndian.Uint16(udp)), to: netip.AddrPortFrom(destination, binary.BigEndian.Uint16(udp[2:])),
		}
		f.intact = f.checksum(udp) == 0 && binary.BigEndian.Uint16(udp[6:]) != 0
		if f.from.Port() == 67 || f.from.Port() == 547 {
			return f
		}
	}
}

func (w wire) exchange(f frame) frame {
	w.t.Helper()
	w.send(f)
	return w.receive()
}

// answerTo tells silence from slowness without a timeout: a server answers in order, so it sends a second request,
// which guestPort must get an answer to. The payload is nil for silence.
func (w wire) answerTo(f frame) (answer frame) {
	w.t.Helper()
	marker := []byte{0xfe, 0xed, 0xff, 0xff}
	last, at := frame4(message4(discover, guestPort.MAC, dhcpv4.WithTransactionID([4]byte(marker)))), 4
	if f.to.Addr().Is6() {
		message := message6(information)
		message.TransactionID = [3]byte(marker)
		last, at = frame6(guestPort.MAC, message), 1
	}
	w.send(f)
	for reply := w.exchange(last); !bytes.HasPrefix(reply.payload[at:], marker[:3]); reply = w.receive() {
		// The two families have a server each, whose replies keep no order between them.
		if reply.from.Addr().Is6() == f.to.Addr().Is6() {
			answer = reply
		}
	}
	return answer
}
