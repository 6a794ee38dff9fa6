// Package dhcp answers DHCPv4 and DHCPv6 in process.
//
// Neutron assigns every address, so there are no leases to keep: a reply is a pure function of the request, the
// client's MAC and a snapshot (answer4, answer6). Delivering it is a separate step (deliver4, deliver6).
package dhcp

import (
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"sync/atomic"

	"golang.org/x/time/rate"

	"netagent/pkg/guest/budget"
	"netagent/pkg/guest/model"
	"netagent/pkg/guest/socket"
	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
)

// The limits, in events a second. A tenant is one device.
var (
	packetRates4 = budget.Rates{Assured: 200, Each: 30_000, Shared: 40_000}
	// A DHCPv6 answer costs far more than a read, so more is read than answered, to find the quiet guests in a flood.
	packetRates6 = budget.Rates{Assured: 200, Each: 20_000, Shared: 40_000}
	answerRates6 = budget.Rates{Assured: 50, Each: 1_000, Shared: 2_000}
	// Lending a neighbour entry takes the kernel's network configuration lock, which all of the host shares.
	lendingRates = budget.Rates{Assured: 50, Each: 1_000, Shared: 2_000}
	// Asking for an IPv6 client's MAC holds up its network's DHCPv6 until the answer comes.
	solicitRates = budget.Rates{Assured: 2, Each: 8, Shared: 100}
	// A relay's neighbour entry stays in the host-wide table for up to a minute.
	newRelayRates = budget.Rates{Assured: 1, Each: 2, Shared: 4}
)

// newRelaysOnHost bounds even the assured shares, since a full neighbour table would cut off every network.
const newRelaysOnHost = 8

// Options configure a Service.
type Options struct {
	Logger *slog.Logger
}

// Endpoint is a device to answer on, and what to answer there.
type Endpoint struct {
	Namespace socket.Namespace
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
	log                                                         *slog.Logger
	outcomes4, outcomes6                                        *budget.Counters[result]
	packets4, packets6, answers6, lendings, solicits, newRelays *budget.RatePool
	allNewRelays                                                *rate.Limiter

	servers socket.Table[*server]
}

// server serves one life of one device.
type server struct {
	service                       *Service
	device                        socket.Device
	endpoint                      atomic.Pointer[Endpoint]
	history                       history
	lendings, solicits, newRelays *budget.Rate
	sockets                       socket.Set
}

// New returns a Service that serves nothing yet.
func New(options Options) *Service {
	return &Service{
		log:       options.Logger,
		outcomes4: budget.NewCounters("dhcp4", slices.Concat(results4, sharedResults)...),
		outcomes6: budget.NewCounters("dhcp6", slices.Concat(results6, sharedResults)...),
		packets4:  budget.NewRatePool(packetRates4),
		packets6:  budget.NewRatePool(packetRates6),
		answers6:  budget.NewRatePool(answerRates6),
		lendings:  budget.NewRatePool(lendingRates),
		solicits:  budget.NewRatePool(solicitRates),
		newRelays: budget.NewRatePool(newRelayRates),

		allNewRelays: rate.NewLimiter(newRelaysOnHost, newRelaysOnHost),
	}
}

// Serve starts to answer on a device, or swaps what is answered there. Once it returns, every request is answered
// from the new Network. It opens the sockets anew if the device was made anew. The error matches fs.ErrNotExist if
// the device is missing, and unix.EADDRINUSE if another server holds the port.
func (s *Service) Serve(endpoint Endpoint) error {
	running, err := s.servers.Serve(endpoint.Namespace, endpoint.Device, nil, func(device socket.Device) (*server, error) {
		return s.newServer(&endpoint, device), nil
	})
	if err != nil {
		return fmt.Errorf("serve DHCP: %w", err)
	}
	running.endpoint.Store(&endpoint)
	running.history.forgetDeleted(endpoint.Network)
	var wanted []socket.Binding
	for _, ipv6 := range []bool{false, true} {
		if endpoint.serves(ipv6) {
			wanted = append(wanted, running.binding(ipv6))
		}
	}
	if err := running.sockets.Listen(endpoint.Namespace, wanted, running.listen); err != nil {
		return fmt.Errorf("serve DHCP on %s: %w", endpoint.Device, err)
	}
	return nil
}

// Stop closes a device's sockets, and returns once nothing more is answered there.
func (s *Service) Stop(ns socket.Namespace, device string) { s.servers.Stop(ns, device) }

// Close stops every server, for good.
func (s *Service) Close() { s.servers.Close() }

// Outcomes counts how requests ended, on all devices.
func (s *Service) Outcomes() []inspect.Outcome {
	return append(s.outcomes4.Outcomes(), s.outcomes6.Outcomes()...)
}

// Overloads lists the networks that have lately met a limit.
func (s *Service) Overloads() []inspect.Overload {
	return append(s.outcomes4.Overloads(), s.outcomes6.Overloads()...)
}

func (s *Service) newServer(endpoint *Endpoint, device socket.Device) *server {
	added := &server{
		service: s, device: device,
		lendings: s.lendings.Tenant(nil), newRelays: s.newRelays.Tenant(nil),
		solicits: s.solicits.Tenant(s.outcomes6.Blame("network", endpoint.Network.ID)),
	}
	added.endpoint.Store(endpoint)
	return added
}

func (s *server) Close() { s.sockets.Close() }

func (s *server) allowNewRelay() bool { return s.newRelays.Allow() && s.service.allNewRelays.Allow() }

func (e *Endpoint) distributed() bool { return len(e.Gateways) > 0 }

func (e *Endpoint) serves(ipv6 bool) bool {
	return (!ipv6 || !e.distributed()) && slices.ContainsFunc(e.Network.Subnets, func(subnet model.Subnet) bool {
		return subnet.Served() && subnet.CIDR.Addr().Is6() == ipv6
	})
}
