package main

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/insomniacslk/dhcp/dhcpv4"
	"github.com/miekg/dns"

	"netagent/internal/nettest"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

// upstreamAnswer is what the mock upstream says of every name.
const upstreamAnswer = "192.0.2.7"

// guestServices lists the box's guest-services processes.
func guestServices(t *testing.T) (pids []int) {
	t.Helper()
	for field := range strings.FieldsSeq(box.Sh(t, "pgrep -fx 'netagent guest-services' || [ $? = 1 ]")) {
		pids = append(pids, decode[int](t, field))
	}
	return pids
}

// awaitOwnProcess waits until the daemon is well and its own guest-services process is the only one.
func awaitOwnProcess(t *testing.T) (pid int) {
	t.Helper()
	nettest.Eventually(t, "only the daemon's own guest-services process runs", func() bool {
		code, output := run(t, "status", "--json")
		if code != 0 {
			return false
		}
		pid = decode[status](t, output).GuestServices.PID
		return slices.Equal(guestServices(t), []int{pid})
	})
	return pid
}

// restart starts the daemon after its end, and returns its guest-services process once that has taken everything over.
func (c *cloud) restart(t *testing.T) (pid int) {
	t.Helper()
	c.process = start(t, c.flags, c.environment...)
	return awaitOwnProcess(t)
}

func procPath(pid int, name string) string { return "/proc/" + strconv.Itoa(pid) + "/" + name }

// listen opens a socket in a place, until the test ends.
func listen(t *testing.T, place nettest.Place, network, address string) (conn net.PacketConn) {
	t.Helper()
	nettest.NeedRoot(t)
	open := func() (err error) {
		conn, err = net.ListenPacket(network, address)
		return err
	}
	var err error
	if place == box {
		err = open()
	} else {
		err = namespace.Do(spec.Namespace(place), open)
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { conn.Close() })
	return conn
}

// receive hands each packet to hear, until the socket is closed.
func receive(conn net.PacketConn, hear func(packet []byte, from net.Addr)) {
	for packet := make([]byte, 1500); ; {
		length, from, err := conn.ReadFrom(packet)
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err == nil {
			hear(packet[:length], from)
		}
	}
}

func mockUpstream(t *testing.T, place nettest.Place, address string) {
	t.Helper()
	conn := listen(t, place, "udp4", address+":53")
	go receive(conn, func(packet []byte, from net.Addr) {
		var query dns.Msg
		if query.Unpack(packet) != nil || len(query.Question) != 1 {
			return
		}
		reply := new(dns.Msg).SetReply(&query)
		header := dns.RR_Header{Name: query.Question[0].Name, Rrtype: dns.TypeA, Class: dns.ClassINET, Ttl: 60}
		reply.Answer = []dns.RR{&dns.A{Hdr: header, A: net.ParseIP(upstreamAnswer)}}
		packed, _ := reply.Pack()
		_, _ = conn.WriteTo(packed, from)
	})
}

func udpAddress(address string, port uint16) net.Addr {
	return net.UDPAddrFromAddrPort(netip.AddrPortFrom(netip.MustParseAddr(address), port))
}

// dhcpRequest is a message of the guest web, with a number for its transaction.
func dhcpRequest(number uint16, kind dhcpv4.MessageType, more ...dhcpv4.Modifier) []byte {
	mac, _ := net.ParseMAC(webMAC)
	request, _ := dhcpv4.New(append(more,
		dhcpv4.WithHwAddr(mac), dhcpv4.WithMessageType(kind), dhcpv4.WithTransactionID(dhcpv4.TransactionID{byte(number >> 8), byte(number)}))...)
	return request.ToBytes()
}

// refusesAnotherAddress reports whether the guest web gets a NAK for an address that is not its own. A request for its
// own follows, whose ACK shows that no NAK is still to come.
func (c cloud) refusesAnotherAddress(t *testing.T) (refused bool) {
	t.Helper()
	conn := listen(t, c.web, "udp4", fmt.Sprint(":", dhcpv4.ClientPort))
	defer conn.Close()
	for number, address := range []string{"10.0.0.99", webAddress} {
		wish := dhcpv4.WithOption(dhcpv4.OptRequestedIPAddress(net.ParseIP(address)))
		request := dhcpRequest(uint16(number), dhcpv4.MessageTypeRequest, wish, dhcpv4.WithBroadcast(true))
		if _, err := conn.WriteTo(request, udpAddress("255.255.255.255", dhcpv4.ServerPort)); err != nil {
			t.Fatal(err)
		}
	}
	_ = conn.SetReadDeadline(time.Now().Add(time.Minute))
	for packet := make([]byte, 1500); ; {
		length, _, err := conn.ReadFrom(packet)
		if err != nil {
			t.Fatal(err)
		}
		reply, err := dhcpv4.FromBytes(packet[:length])
		switch {
		case err != nil:
			t.Fatal(err)
		case reply.MessageType() == dhcpv4.MessageTypeNak:
			refused = true
		case reply.YourIPAddr.String() == webAddress:
			return refused
		default:
			t.Fatalf("the guest got %s", reply.Summary())
		}
	}
}

// awaitAgentMissed waits until the guest-services process has noticed the daemon's end.
func (c cloud) awaitAgentMissed(t *testing.T) {
	t.Helper()
	nettest.Eventually(t, "the NAKs end", func() bool { return !c.refusesAnotherAddress(t) })
}
