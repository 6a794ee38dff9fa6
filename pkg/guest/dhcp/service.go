// Package dhcp answers DHCPv4 and DHCPv6 on sockets that it is given, and needs no privilege.
//
// Neutron assigns every address, so there are no leases to keep: a reply is a pure function of the request, the
// client's MAC and a snapshot (answer4, answer6). Delivering it is a separate step (deliver4, deliver6).
package dhcp

import (
	"log/slog"
	"slices"

	"golang.org/x/time/rate"

	"netagent/pkg/guest/budget"
	"netagent/pkg/guest/socket"
	"netagent/pkg/inspect"
)

// The limits, in events a second. A tenant is one device.
var (
	packetRates4 = budget.Rates{Assured: 200, Each: 30_000, Shared: 40_000}
	// A DHCPv6 answer costs far more than a read, so more is read than answered, to find the quiet guests in a flood.
	packetRates6 = budget.Rates{Assured: 200, Each: 20_000, Shared: 40_000}
	answerRates6 = budget.Rates{Assured: 50, Each: 1_000, Shared: 2_000}
	// A relay's neighbour entry stays in the host-wide table for up to a minute.
	newRelayRates = budget.Rates{Assured: 1, Each: 2, Shared: 4}
	// The kernel waits three seconds for a neighbour. What these let pass in that time fits a socket that is backed up.
	backedUpRates = budget.Rates{Assured: 8, Each: 8, Shared: 100}
)

// newRelaysOnHost bounds even the assured shares, since a full neighbour table would cut off every network.
const newRelaysOnHost = 8

// Options configure a Service.
type Options struct {
	Logger *slog.Logger
}

// Service is what the DHCP servers of a host share. It is safe for concurrent use.
type Service struct {
	log                                               *slog.Logger
	outcomes4, outcomes6                              *budget.Counters[result]
	packets4, packets6, answers6, newRelays, backedUp *budget.RatePool
	allNewRelays                                      *rate.Limiter

	poller socket.Poller
	// Only the poller's goroutine uses these.
	inHand datagram
	relays recentRelays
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
		newRelays: budget.NewRatePool(newRelayRates),
		backedUp:  budget.NewRatePool(backedUpRates),
		relays:    recentRelays{},

		allNewRelays: rate.NewLimiter(newRelaysOnHost, newRelaysOnHost),
	}
}

// Close ends all reading, for good. Each Server still needs its own Close.
func (s *Service) Close() { s.poller.Close() }

// Outcomes counts how requests ended, on all devices.
func (s *Service) Outcomes() []inspect.Outcome {
	return append(s.outcomes4.Outcomes(), s.outcomes6.Outcomes()...)
}

// Overloads lists the networks that have lately met a limit.
func (s *Service) Overloads() []inspect.Overload {
	return append(s.outcomes4.Overloads(), s.outcomes6.Overloads()...)
}
