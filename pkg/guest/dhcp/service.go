// Package dhcp answers DHCPv4 and DHCPv6 in process.
//
// Neutron assigns every address, so there are no leases to keep: a reply is a pure function of the request, the
// client's MAC and a snapshot (answer4, answer6). Delivering it is a separate step (deliver4, deliver6).
package dhcp

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"netagent/pkg/guest/budget"
	"netagent/pkg/guest/model"
	"netagent/pkg/inspect"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// The limits, in events a second. A tenant is one device.
var (
	packetRates4 = budget.Rates{Assured: 200, Each: 30_000, Total: 80_000}
	packetRates6 = budget.Rates{Assured: 50, Each: 1_000, Total: 4_000}
	// Lending a neighbour entry takes the kernel's network configuration lock, which all of the host shares.
	lendingRates = budget.Rates{Assured: 50, Each: 1_000, Total: 4_000}
	// Asking for an IPv6 client's MAC holds up its network's DHCPv6 until the answer comes.
	solicitRates = budget.Rates{Assured: 2, Each: 8, Total: 200}
	// A relay's neighbour entry stays in the host-wide table for up to a minute.
	newRelayRates = budget.Rates{Assured: 1, Each: 2, Total: 8}
)

// Options configure a Service.
type Options struct {
	Logger *slog.Logger
}

// Endpoint is a device to answer on, and what to answer there.
type Endpoint struct {
	Namespace spec.Namespace
	Device    string
	Network   *model.Network
	// Unconfirmed marks a Network from saved state. It may be out of date, so no client is told to give up an address.
	Unconfirmed bool
	// Gateways, if set, ask for distributed DHCP: they are the addresses of Device, a router's interface, and serve
	// as server ids. Only IPv4 is answered, and no relay.
	Gateways []netip.Addr
	// Answers, if set, picks the ports to answer by their MAC. It is called for each packet, concurrently.
	Answers func(neutron.MAC) bool
}

// Service runs the DHCP servers of a host. It is safe for concurrent use, but the calls of Serve and Stop for one
// device must not overlap.
type Service struct {
	log                                               *slog.Logger
	outcomes4, outcomes6                              *budget.Counters[result]
	packets4, packets6, lendings, solicits, newRelays *budget.RatePool

	mu      sync.Mutex
	servers map[place]*server
}

type place struct {
	namespace spec.Namespace
	device    string
}

// server serves one life of one device.
type server struct {
	service                       *Service
	device                        namespace.Device
	endpoint                      atomic.Pointer[Endpoint]
	history                       history
	lendings, solicits, newRelays *budget.Rate

	mu     sync.Mutex
	v4, v6 *listener
}

// New returns a Service that serves nothing yet.
func New(options Options) *Service {
	return &Service{
		log:       cmp.Or(options.Logger, slog.New(slog.DiscardHandler)),
		outcomes4: budget.NewCounters("dhcp4", slices.Concat(results4, sharedResults)...),
		outcomes6: budget.NewCounters("dhcp6", slices.Concat(results6, sharedResults)...),
		packets4:  budget.NewRatePool(packetRates4),
		packets6:  budget.NewRatePool(packetRates6),
		lendings:  budget.NewRatePool(lendingRates),
		solicits:  budget.NewRatePool(solicitRates),
		newRelays: budget.NewRatePool(newRelayRates),
		servers:   map[place]*server{},
	}
}

// Serve starts to answer on a device, or swaps what is answered there. Once it returns, every request is answered
// from the new Network. It opens the sockets anew if the device was made anew. The error matches fs.ErrNotExist if
// the device is missing, and unix.EADDRINUSE if another server holds the port.
func (s *Service) Serve(endpoint Endpoint) error {
	at := place{endpoint.Namespace, endpoint.Device}
	device, err := namespace.FindDevice(endpoint.Namespace, endpoint.Device)
	if err != nil {
		return fmt.Errorf("serve DHCP: %w", err)
	}
	running := s.server(at)
	if running == nil || running.device != device {
		s.Stop(at.namespace, at.device)
		running = &server{
			service: s, device: device,
			lendings: s.lendings.Tenant(), solicits: s.solicits.Tenant(), newRelays: s.newRelays.Tenant(),
		}
	}
	running.endpoint.Store(&endpoint)
	running.history.forgetDeleted(endpoint.Network)
	s.mu.Lock()
	s.servers[at] = running
	s.mu.Unlock()
	if err := running.listen(endpoint.serves(false), endpoint.serves(true)); err != nil {
		return fmt.Errorf("serve DHCP on %s in %s: %w", at.device, at.namespace, err)
	}
	return nil
}

// Stop closes a device's sockets, and returns once nothing more is answered there.
func (s *Service) Stop(namespace spec.Namespace, device string) {
	at := place{namespace, device}
	s.mu.Lock()
	running := s.servers[at]
	delete(s.servers, at)
	s.mu.Unlock()
	if running != nil {
		running.stop()
	}
}

// Close stops every server.
func (s *Service) Close() {
	s.mu.Lock()
	servers := s.servers
	s.servers = map[place]*server{}
	s.mu.Unlock()
	for _, running := range servers {
		running.stop()
	}
}

// Outcomes counts how requests ended, on all devices.
func (s *Service) Outcomes() []inspect.Outcome {
	return append(s.outcomes4.Outcomes(), s.outcomes6.Outcomes()...)
}

func (s *Service) server(at place) *server {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.servers[at]
}

// listen keeps a socket open for each family that is wanted, and only for those.
func (s *server) listen(ipv4, ipv6 bool) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	set := func(slot **listener, wanted bool, open func() (*listener, error)) (err error) {
		if wanted && *slot == nil {
			*slot, err = open()
		} else if !wanted && *slot != nil {
			(*slot).close()
			*slot = nil
		}
		return err
	}
	return errors.Join(set(&s.v4, ipv4, s.listen4), set(&s.v6, ipv6, s.listen6))
}

func (s *server) stop() { _ = s.listen(false, false) } // Only opening can fail.

func (e *Endpoint) distributed() bool { return len(e.Gateways) > 0 }

func (e *Endpoint) serves(ipv6 bool) bool {
	return (!ipv6 || !e.distributed()) && slices.ContainsFunc(e.Network.Subnets, func(subnet model.Subnet) bool {
		return subnet.Served() && subnet.CIDR.Addr().Is6() == ipv6
	})
}
