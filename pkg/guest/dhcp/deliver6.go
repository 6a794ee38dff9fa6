package dhcp

import (
	"net/netip"
	"syscall"
	"time"

	"github.com/insomniacslk/dhcp/dhcpv6"
	"golang.org/x/sys/unix"

	"netagent/internal/addr"
	"netagent/pkg/guest/socket"
	"netagent/pkg/neutron"
)

func (s *server) guest6(d *datagram) netip.Addr {
	from, isIPv6 := d.from.(*syscall.SockaddrInet6)
	if !isIPv6 {
		return netip.Addr{}
	}
	return s.endpoint.Load().Network.GuestAt(netip.AddrFrom16(from.Addr))
}

func (s *server) handle6(d *datagram) result {
	request, ok := parseRequest6(d.payload)
	from, isIPv6 := d.from.(*syscall.SockaddrInet6)
	if !ok || !isIPv6 {
		return malformed
	}
	sender := peer6{server: s, endpoint: s.endpoint.Load(), fd: d.fd, address: netip.AddrFrom16(from.Addr)}
	defer sender.release()
	var outcome verdict
	switch {
	case len(request.relays) > 0:
		outcome = sender.answerRelay(&request)
	case sender.address.IsLinkLocalUnicast():
		outcome = sender.answerClient(&request)
	default:
		// Only a server that offers the unicast option may be asked from another address (RFC 8415, section 18.4).
		return ignored
	}
	s.history.record(sender.endpoint.Network, true, outcome)
	return outcome.result
}

// peer6 is the sender of one packet. A neighbour entry that is made for a client lasts only until release, since
// the table is small and host-wide.
type peer6 struct {
	server   *server
	endpoint *Endpoint
	fd       int
	address  netip.Addr

	// table is opened on first use: most packets of a flood get no answer.
	table     socket.Neighbours
	temporary bool
}

func (p *peer6) answerClient(request *request6) verdict {
	// A DUID does not tell the MAC: it may be random, or come from another interface or from the image's first boot.
	mac, derived := addr.MACOfLinkLocal(p.address)
	if !derived {
		var failure result
		mac, failure = p.resolve()
		if failure != "" {
			return verdict{result: failure}
		}
	}
	reply := answer6(p.endpoint, request, mac)
	if reply.message == nil {
		return reply.verdict
	}
	if derived && p.open() == nil {
		// This fails if there is an entry already, which is then not ours to remove.
		p.temporary = p.table.Add(p.address, mac) == nil
	}
	return p.deliver(reply, dhcpv6.DefaultClientPort)
}

func (p *peer6) answerRelay(request *request6) verdict {
	reply := answer6(p.endpoint, request, request.relayedMAC())
	if reply.message == nil {
		return reply.verdict
	}
	if subnet := p.endpoint.Network.SubnetContaining(p.address); p.address.IsLinkLocalUnicast() || subnet != nil && subnet.Local {
		if _, known := p.lookup(); !known && !p.server.allowNewRelay() {
			reply.result = rateLimited
			return reply.verdict
		}
	}
	return p.deliver(reply, dhcpv6.DefaultServerPort)
}

func (p *peer6) deliver(reply reply6, port int) verdict {
	if send(p.fd, reply.message, nil, p.port(port)) != nil {
		reply.result = sendFailed
	}
	return reply.verdict
}

func (p *peer6) port(port int) *unix.SockaddrInet6 {
	return &unix.SockaddrInet6{Addr: p.address.As16(), Port: port, ZoneId: uint32(p.server.device.Index)}
}

// resolve finds the MAC in the neighbour table. If it is not there, an empty datagram makes the kernel ask for it.
func (p *peer6) resolve() (neutron.MAC, result) {
	const discardPort, longestPause = 9, 64 * time.Millisecond
	if mac, known := p.lookup(); known {
		return mac, ""
	}
	if !p.server.solicits.AllowGuest(p.address) {
		return neutron.MAC{}, rateLimited
	}
	p.temporary = true
	if unix.Sendto(p.fd, nil, 0, p.port(discardPort)) != nil {
		return neutron.MAC{}, sendFailed
	}
	for pause := time.Millisecond; pause <= longestPause; pause *= 2 {
		time.Sleep(pause)
		if mac, known := p.lookup(); known {
			return mac, ""
		}
	}
	return neutron.MAC{}, unknownClient
}

func (p *peer6) lookup() (mac neutron.MAC, known bool) {
	if p.open() != nil {
		return mac, false
	}
	return p.table.Lookup(p.address)
}

func (p *peer6) open() (err error) {
	if p.table == nil {
		p.table, err = p.endpoint.Namespace.Neighbours(p.server.device.Index)
	}
	return err
}

func (p *peer6) release() {
	if p.table == nil {
		return
	}
	if p.temporary {
		_ = p.table.Remove(p.address) // An entry that stays ages out.
	}
	p.table.Close()
}
