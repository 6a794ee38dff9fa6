package kit

import (
	"errors"
	"net"
	"net/netip"
	"time"

	"github.com/insomniacslk/dhcp/dhcpv4"
)

// Renews sends one unicast REQUEST for the guest's address, and fails unless that server acknowledges it.
// udhcpc is of no use here: it sends from a socket that it closes at once, and so can lose a prompt answer.
func (g *Guest) Renews(server netip.Addr) error {
	mac, err := net.ParseMAC(g.Port.MACAddress)
	if err != nil {
		return err
	}
	request, err := dhcpv4.New(dhcpv4.WithHwAddr(mac), dhcpv4.WithClientIP(g.Address.AsSlice()), dhcpv4.WithMessageType(dhcpv4.MessageTypeRequest))
	if err != nil {
		return err
	}
	conn, err := Open(g.Place, func() (*net.UDPConn, error) {
		return net.DialUDP("udp4", net.UDPAddrFromAddrPort(netip.AddrPortFrom(g.Address, dhcpv4.ClientPort)),
			net.UDPAddrFromAddrPort(netip.AddrPortFrom(server, dhcpv4.ServerPort)))
	})
	if err != nil {
		return err
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(awaitTimeout))
	if _, err := conn.Write(request.ToBytes()); err != nil {
		return err
	}
	packet := make([]byte, MTU)
	length, err := conn.Read(packet)
	if err != nil {
		return err
	}
	reply, err := dhcpv4.FromBytes(packet[:length])
	if err != nil {
		return err
	}
	return errors.Join(Expect(reply.TransactionID, request.TransactionID), Expect(reply.MessageType(), dhcpv4.MessageTypeAck),
		Expect(reply.YourIPAddr.String(), g.Address.String()), Expect(reply.ServerIdentifier().String(), server.String()))
}
