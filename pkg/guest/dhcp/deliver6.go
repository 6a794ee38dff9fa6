package dhcp

import (
	"cmp"
	"net/netip"

	"github.com/insomniacslk/dhcp/dhcpv6"

	"netagent/internal/addr"
	"netagent/pkg/guest/model"
	"netagent/pkg/neutron"
)

var (
	allRelaysAndServers = netip.AddrFrom16([16]byte(dhcpv6.AllDHCPRelayAgentsAndServers))
	allServers          = netip.AddrFrom16([16]byte(dhcpv6.AllDHCPServers))
)

// guest6 knows a relay by its address, and a client by its MAC.
func guest6(network *model.Network, d *datagram) netip.Addr {
	if relay := d.FromIPv6(); relay.IsValid() {
		return network.GuestAt(relay)
	}
	mac, _ := d.senderMAC()
	return network.GuestWith(mac)
}

// senderMAC reports false for a group's MAC, at which a reply would reach other guests.
func (d *datagram) senderMAC() (mac neutron.MAC, ok bool) {
	const groupBit = 1
	sender, isLink := d.FromMAC()
	if !isLink || sender[0]&groupBit != 0 {
		return mac, false
	}
	return sender, true
}

// handleClient6 answers what is read from the link socket.
func (s *Server) handleClient6(endpoint *Endpoint, d *datagram) result {
	// A DUID does not tell the MAC: it may be random, or come from another interface or from the image's first boot.
	mac, hasMAC := d.senderMAC()
	packet, intact := parsePacket6(d.payload)
	if !hasMAC || !intact {
		return malformed
	}
	// Only a server that offers the unicast option may be asked from another address (RFC 8415, section 18.4).
	client := packet.from.Addr()
	if client.Is4In6() || !client.IsLinkLocalUnicast() || !endpoint.listensAt(packet.to) {
		return ignored
	}
	request, ok := parseRequest6(packet.payload)
	if !ok {
		return malformed
	}
	reply := answer6(endpoint, &request, mac)
	if reply.message != nil {
		err := d.sendOnLink(d.fd, mac, udpPacket{
			from: netip.AddrPortFrom(addr.LinkLocal(endpoint.Network.Own().MAC), dhcpv6.DefaultServerPort),
			to:   netip.AddrPortFrom(client, dhcpv6.DefaultClientPort), payload: reply.message,
		})
		reply.result = cmp.Or(failureOf(err), reply.result)
	}
	s.history.record(endpoint.Network, true, reply.verdict)
	return reply.result
}

// listensAt reports whether a packet on the link is meant for this DHCPv6 server.
func (e *Endpoint) listensAt(destination netip.AddrPort) bool {
	to, own := destination.Addr(), e.Network.Own()
	isOurs := own != nil && (to == addr.LinkLocal(own.MAC) || own.Address(to) != nil)
	return destination.Port() == dhcpv6.DefaultServerPort && (to == allRelaysAndServers || to == allServers || isOurs)
}

// handleRelay6 answers what is read from the UDP socket.
func (s *Server) handleRelay6(endpoint *Endpoint, d *datagram) result {
	request, ok := parseRequest6(d.payload)
	from := d.FromIPv6()
	if !ok || !from.IsValid() {
		return malformed
	}
	// A client's request may have come in before the socket had its filter.
	if len(request.relays) == 0 {
		return ignored
	}
	reply := answer6(endpoint, &request, request.relayedMAC())
	if reply.message != nil {
		relay := netip.AddrPortFrom(from, dhcpv6.DefaultServerPort)
		reply.result = cmp.Or(s.sendByRouting(endpoint, d, udpPacket{to: relay, payload: reply.message}), reply.result)
	}
	s.history.record(endpoint.Network, true, reply.verdict)
	return reply.result
}
