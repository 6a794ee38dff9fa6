//go:build e2e

package bench

import (
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/ports"
	"github.com/insomniacslk/dhcp/dhcpv4"

	"netagent/test/bench/figures"
	"netagent/test/internal/kit"
)

// Where the headers of a frame begin, and their lengths.
const (
	ipAt, ipLength   = 14, 20
	udpAt, udpLength = ipAt + ipLength, 8
	dhcpAt           = udpAt + udpLength
)

// client is a MAC, and the address that it must get.
type client struct {
	mac     net.HardwareAddr
	address netip.Addr
}

func clientOf(t testing.TB, port *ports.Port) client {
	t.Helper()
	mac, err := net.ParseMAC(port.MACAddress)
	kit.Check(t, err)
	return client{mac, netip.MustParseAddr(port.FixedIPs[0].IPAddress)}
}

// frame asks for a broadcast reply: unicast to 1,000 clients would fill the machine's neighbour table.
func (c client) frame(transaction uint32, kind dhcpv4.MessageType, options ...dhcpv4.Option) []byte {
	asked := dhcpv4.OptParameterRequestList(dhcpv4.OptionSubnetMask, dhcpv4.OptionRouter, dhcpv4.OptionDomainNameServer,
		dhcpv4.OptionDomainName, dhcpv4.OptionInterfaceMTU, dhcpv4.OptionBroadcastAddress, dhcpv4.OptionClasslessStaticRoute)
	message := dhcpv4.DHCPv4{
		OpCode: dhcpv4.OpcodeBootRequest, HWType: syscall.ARPHRD_ETHER, ClientHWAddr: c.mac,
		Options: dhcpv4.OptionsFromList(append(options, dhcpv4.OptMessageType(kind), asked)...),
	}
	message.SetBroadcast()
	binary.BigEndian.PutUint32(message.TransactionID[:], transaction)
	body := message.ToBytes()

	word := func(value int) []byte { return binary.BigEndian.AppendUint16(nil, uint16(value)) }
	ip := slices.Concat([]byte{0x45, 0}, word(ipLength+udpLength+len(body)), make([]byte, 4),
		[]byte{64, syscall.IPPROTO_UDP}, word(0), make([]byte, 4), slices.Repeat([]byte{0xff}, 4))
	sum := 0
	for pair := range slices.Chunk(ip, 2) {
		sum += int(binary.BigEndian.Uint16(pair))
	}
	copy(ip[10:], word(0xffff-sum%0xffff))
	udp := slices.Concat(word(dhcpv4.ClientPort), word(dhcpv4.ServerPort), word(udpLength+len(body)), word(0))
	return slices.Concat(slices.Repeat([]byte{0xff}, 6), []byte(c.mac), word(syscall.ETH_P_IP), ip, udp, body)
}

// replyIn returns a server's message and its transaction, or nil for any other frame.
func replyIn(frame []byte) (*dhcpv4.DHCPv4, uint32) {
	if len(frame) < dhcpAt || frame[ipAt+9] != syscall.IPPROTO_UDP || binary.BigEndian.Uint16(frame[udpAt+2:]) != dhcpv4.ClientPort {
		return nil, 0
	}
	reply, err := dhcpv4.FromBytes(frame[dhcpAt:])
	if err != nil {
		return nil, 0
	}
	return reply, binary.BigEndian.Uint32(reply.TransactionID[:])
}

func (c client) isGiven(reply *dhcpv4.DHCPv4, kind dhcpv4.MessageType) bool {
	return reply != nil && reply.MessageType() == kind && reply.YourIPAddr.Equal(c.address.AsSlice())
}

// offerProbe asks for the client's offer on a device.
func (c client) offerProbe(t testing.TB, place kit.Place, device string) probe {
	t.Helper()
	return probe{
		socket:  packetSocket(t, place, device),
		first:   rand.Uint32(),
		request: func(number uint32) []byte { return c.frame(number, dhcpv4.MessageTypeDiscover) },
		answer: func(frame []byte) (uint32, bool) {
			reply, transaction := replyIn(frame)
			return transaction, c.isGiven(reply, dhcpv4.MessageTypeOffer)
		},
	}
}

func guestsOfferProbe(t testing.TB, guest *kit.Guest) probe {
	t.Helper()
	return clientOf(t, guest.Port).offerProbe(t, guest.Place, "eth0")
}

// storm makes whole exchanges, 32 at once, for the clients in turn, and records their rate. Only an ACK of the right
// address counts. The first meter is the server's, and a second is the switch's.
func (s sheet) storm(t testing.TB, socket *os.File, clients []client, measured ...*meter) {
	t.Helper()
	const window, allLostAfter = 32, 500 * time.Millisecond
	discovers, requests := make([][]byte, len(clients)), make([][]byte, len(clients))
	for n, c := range clients {
		discovers[n] = c.frame(uint32(n), dhcpv4.MessageTypeDiscover)
	}
	send := func(frame []byte) {
		_, err := socket.Write(frame)
		kit.Check(t, err)
	}
	turn, done, frame := 0, 0.0, make([]byte, 2048)
	begin := func(exchanges int) {
		for range min(exchanges, len(clients)) {
			turn++
			send(discovers[turn%len(clients)])
		}
		kit.Check(t, socket.SetReadDeadline(time.Now().Add(allLostAfter)))
	}
	before, began := meters(measured).read(t), time.Now()
	for begin(window); time.Since(began) < sample(5*time.Second); {
		length, err := socket.Read(frame)
		if errors.Is(err, os.ErrDeadlineExceeded) {
			begin(window)
			continue
		}
		kit.Check(t, err)
		switch reply, n := replyIn(frame[:length]); {
		case n >= uint32(len(clients)):
		case clients[n].isGiven(reply, dhcpv4.MessageTypeOffer):
			if requests[n] == nil {
				requests[n] = clients[n].frame(n, dhcpv4.MessageTypeRequest,
					dhcpv4.OptRequestedIPAddress(reply.YourIPAddr), dhcpv4.OptServerIdentifier(reply.ServerIdentifier()))
			}
			send(requests[n])
		case clients[n].isGiven(reply, dhcpv4.MessageTypeAck):
			done++
			begin(1)
		}
	}
	took, spent := time.Since(began), meters(measured).read(t).since(before)
	if done == 0 {
		t.Fatal("no DHCP exchange finished")
	}
	s.record(t, figures.Figure{Title: "DHCP exchanges in a second", Rate: true}, done/took.Seconds())
	s.record(t, figures.Exchanges, done/spent[measured[0]].Seconds())
	if len(measured) > 1 {
		s.record(t, figures.SwitchedExchanges, done/spent.sum(measured).Seconds())
	}
}
