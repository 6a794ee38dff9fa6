package dhcp

import (
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"netagent/pkg/guest"
	"netagent/pkg/guest/budget"
	"netagent/pkg/guest/model"
	"netagent/pkg/guest/socket"
	"netagent/pkg/neutron"
)

// Endpoint is a device to answer on, and what to answer there.
type Endpoint struct {
	Device  string
	Network *model.Network
	// Unconfirmed marks a Network from saved state. It may be out of date, so no client is told to give up an address.
	Unconfirmed bool
	// Gateways, if set, ask for distributed DHCP: they are the addresses of Device, a router's interface, and serve
	// as server ids. Only IPv4 is answered, and no relay.
	Gateways []netip.Addr
	// Answers, if set, picks the ports to answer by their MAC. It is called for each packet, concurrently, and must
	// not block.
	Answers func(neutron.MAC) bool
	// Claimed is set on a network with a dynamic pool, and is told whether the client has a port. It must not block.
	Claimed func(_ guest.Claim, known bool)
}

func (e *Endpoint) distributed() bool { return len(e.Gateways) > 0 }

// Server answers on one device.
type Server struct {
	service             *Service
	log                 *slog.Logger
	endpoint            atomic.Pointer[Endpoint]
	history             history
	newRelays, backedUp *budget.Rate

	// A socket that is missing is nil. Nothing is read from link4.
	udp4, udp6, link6 *socket.Socket
	link4             *socket.Bound
	closing           sync.Once
}

// Start takes the sockets over, also when it fails. They are at most one DHCPServer and one DHCPLink of each family.
func (s *Service) Start(endpoint Endpoint, sockets []socket.Bound) (*Server, error) {
	server := &Server{
		service: s, log: s.log.With("network", endpoint.Network.ID),
		newRelays: s.newRelays.Tenant(nil), backedUp: s.backedUp.Tenant(nil),
	}
	server.endpoint.Store(&endpoint)
	err4 := server.listen4(socketsOf(sockets, netip.Addr.Is4))
	err6 := server.listen6(socketsOf(sockets, netip.Addr.Is6))
	if err := errors.Join(err4, err6); err != nil {
		server.Close()
		return nil, fmt.Errorf("serve DHCP on %s: %w", endpoint.Device, err)
	}
	return server, nil
}

// socketsOf picks a family's sockets. It closes a link socket that comes alone: another server then holds the port,
// and answers the same clients.
func socketsOf(sockets []socket.Bound, inFamily func(netip.Addr) bool) (udp, link *socket.Bound) {
	find := func(kind socket.Kind) *socket.Bound {
		at := slices.IndexFunc(sockets, func(b socket.Bound) bool { return b.Kind == kind && inFamily(b.Address.Addr()) })
		if at < 0 {
			return nil
		}
		return new(sockets[at])
	}
	udp, link = find(socket.DHCPServer), find(socket.DHCPLink)
	if udp == nil && link != nil {
		socket.Close(*link)
		return nil, nil
	}
	return udp, link
}

func (s *Server) listen4(udp, link *socket.Bound) (err error) {
	s.link4 = link
	outcomes := s.service.outcomes4
	reads := s.service.packets4.Tenant(outcomes.Blame("network", s.endpoint.Load().Network.ID))
	s.udp4, err = s.watch(udp, listener{outcomes: outcomes, reads: reads, guestOf: guest4, handle: s.handle4})
	return err
}

func (s *Server) listen6(udp, link *socket.Bound) error {
	outcomes := s.service.outcomes6
	blame := outcomes.Blame("network", s.endpoint.Load().Network.ID)
	both := listener{outcomes: outcomes, reads: s.service.packets6.Tenant(blame), answers: s.service.answers6.Tenant(blame), guestOf: guest6}
	relays, clients := both, both
	relays.handle, clients.handle = s.handleRelay6, s.handleClient6
	var udpErr, linkErr error
	s.udp6, udpErr = s.watch(udp, relays)
	s.link6, linkErr = s.watch(link, clients)
	return errors.Join(udpErr, linkErr)
}

func (s *Server) watch(bound *socket.Bound, l listener) (watched *socket.Socket, err error) {
	if bound != nil {
		l.server, l.deviceIndex = s, bound.DeviceIndex
		watched, err = s.service.poller.Watch(bound.FD, new(l).serve)
	}
	return watched, err
}

// Update swaps what is answered. Once it returns, every request that is read is answered from the new Network.
func (s *Server) Update(endpoint Endpoint) {
	s.endpoint.Store(&endpoint)
	s.history.forgetDeleted(endpoint.Network)
}

// Close returns once the packet in hand is answered. What is unread stays for whoever else holds the sockets.
func (s *Server) Close() {
	s.closing.Do(func() {
		for _, watched := range []*socket.Socket{s.udp4, s.udp6, s.link6} {
			if watched != nil {
				watched.Close()
			}
		}
		if s.link4 != nil {
			socket.Close(*s.link4)
		}
	})
}

// hearsClients reports whether the requests of a family's clients on the link are read.
func (s *Server) hearsClients(ipv6 bool) bool {
	if ipv6 {
		return s.link6 != nil
	}
	return s.udp4 != nil
}
