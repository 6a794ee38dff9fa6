package dhcp

import (
	"errors"
	"fmt"
	"net/netip"
	"syscall"
	"time"

	"github.com/insomniacslk/dhcp/dhcpv6"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"netagent/internal/addr"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/neutron"
)

func (s *server) listen6() (*listener, error) {
	l := &listener{rate: s.service.packets6.Tenant(), outcomes: s.service.outcomes6, handle: s.handle6}
	return s.start(l, unix.AF_INET6, func(socket int) error {
		join := func(group []byte) error {
			membership := unix.IPv6Mreq{Multiaddr: [16]byte(group), Interface: uint32(s.device.Index)}
			return unix.SetsockoptIPv6Mreq(socket, unix.IPPROTO_IPV6, unix.IPV6_JOIN_GROUP, &membership)
		}
		err := errors.Join(
			unix.SetsockoptInt(socket, unix.IPPROTO_IPV6, unix.IPV6_V6ONLY, 1),
			join(dhcpv6.AllDHCPRelayAgentsAndServers),
			join(dhcpv6.AllDHCPServers),
			unix.Bind(socket, &unix.SockaddrInet6{Port: dhcpv6.DefaultServerPort}),
		)
		if err != nil {
			return fmt.Errorf("listen on UDP port %d: %w", dhcpv6.DefaultServerPort, err)
		}
		return nil
	})
}

func (s *server) handle6(d *datagram) result {
	request, ok := parseRequest6(d.payload)
	from, isIPv6 := d.from.(*syscall.SockaddrInet6)
	if !ok || !isIPv6 {
		return malformed
	}
	sender := peer6{server: s, endpoint: s.endpoint.Load(), socket: d.socket, address: netip.AddrFrom16(from.Addr)}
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
	socket   int
	address  netip.Addr

	// table is opened on first use: most packets of a flood get no answer.
	table     *netlink.Handle
	temporary bool
}

func (p *peer6) answerClient(request *request6) verdict {
	// A DUID does not tell the MAC: it may be random, or come from another interface or from the image's first boot.
	mac, derived := addr.MACOfLinkLocal(p.address)
	if !derived {
		var failure result
		if mac, failure = p.resolve(); failure != "" {
			return verdict{result: failure}
		}
	}
	reply := answer6(p.endpoint, request, mac)
	if reply.message == nil {
		return reply.verdict
	}
	if derived && p.open() == nil {
		entry := p.entry()
		entry.State, entry.HardwareAddr = netlink.NUD_STALE, mac[:]
		// This fails if there is an entry already, which is then not ours to remove.
		p.temporary = p.table.NeighAdd(entry) == nil
	}
	return p.deliver(reply, dhcpv6.DefaultClientPort)
}

func (p *peer6) answerRelay(request *request6) verdict {
	reply := answer6(p.endpoint, request, request.relayedMAC())
	if reply.message == nil {
		return reply.verdict
	}
	if subnet := p.endpoint.Network.SubnetContaining(p.address); p.address.IsLinkLocalUnicast() || subnet != nil && subnet.Local {
		if _, known := p.lookup(); !known && !p.server.newRelays.Allow() {
			reply.result = rateLimited
			return reply.verdict
		}
	}
	return p.deliver(reply, dhcpv6.DefaultServerPort)
}

func (p *peer6) deliver(reply reply6, port int) verdict {
	if send(p.socket, reply.message, nil, p.port(port)) != nil {
		reply.result = sendFailed
	}
	return reply.verdict
}

func (p *peer6) port(port int) *unix.SockaddrInet6 {
	return &unix.SockaddrInet6{Addr: p.address.As16(), Port: port, ZoneId: uint32(p.server.device.Index)}
}

// resolve finds the MAC in the neighbour table. If it is not there, an empty datagram makes the kernel ask for it.
func (p *peer6) resolve() (neutron.MAC, result) {
	const discardPort, patience = 9, 64 * time.Millisecond
	if mac, known := p.lookup(); known {
		return mac, ""
	}
	if !p.server.solicits.Allow() {
		return neutron.MAC{}, rateLimited
	}
	p.temporary = true
	if unix.Sendto(p.socket, nil, 0, p.port(discardPort)) != nil {
		return neutron.MAC{}, sendFailed
	}
	for pause := time.Millisecond; pause <= patience; pause *= 2 {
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
	// A dump that fails, or is interrupted, at worst misses the entry.
	entries, _ := p.table.NeighList(p.server.device.Index, netlink.FAMILY_V6)
	for _, entry := range entries {
		if entry.IP.Equal(p.address.AsSlice()) && len(entry.HardwareAddr) == len(mac) {
			return neutron.MAC(entry.HardwareAddr), true
		}
	}
	return mac, false
}

func (p *peer6) open() error {
	if p.table != nil {
		return nil
	}
	return namespace.Do(p.endpoint.Namespace, func() (err error) {
		p.table, err = netlink.NewHandle(unix.NETLINK_ROUTE)
		return err
	})
}

func (p *peer6) entry() *netlink.Neigh {
	return &netlink.Neigh{LinkIndex: p.server.device.Index, Family: netlink.FAMILY_V6, IP: p.address.AsSlice()}
}

func (p *peer6) release() {
	if p.table == nil {
		return
	}
	if p.temporary {
		_ = p.table.NeighDel(p.entry()) // An entry that stays ages out.
	}
	p.table.Close()
}
