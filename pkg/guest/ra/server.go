// Package ra sends IPv6 router advertisements (RFC 4861) from routers' namespaces.
package ra

import (
	"log/slog"
	"time"

	"netagent/pkg/guest/budget"
	"netagent/pkg/guest/socket"
	"netagent/pkg/inspect"
)

// Options configure a Server.
type Options struct {
	// MinInterval and MaxInterval bound the time between periodic adverts.
	MinInterval, MaxInterval time.Duration
	Logger                   *slog.Logger
}

type result string

const (
	answered  result = "answered"
	deferred  result = "deferred"
	malformed result = "malformed"
)

var (
	// readRates bound the solicitations that are read. The kernel drops the rest.
	readRates = budget.Rates{Assured: 50, Each: 5000, Shared: 10_000}
	// Beyond unicastRates, solicitations share one multicast answer. Each interface has them to itself.
	unicastRates = budget.Rates{Assured: 20, Each: 20, Shared: 1}
)

// Server advertises on any number of devices. Calls for different devices may run concurrently.
type Server struct {
	options         Options
	reads, unicasts *budget.RatePool
	counters        *budget.Counters[result]

	poller socket.Poller
	buffer [maxSolicitation]byte // used by the poller's goroutine only
}

// New returns a server that advertises nothing yet.
func New(options Options) *Server {
	options.MaxInterval = min(options.MaxInterval, maxRouterLifetime/advertsPerLifetime)
	options.MinInterval = min(options.MinInterval, options.MaxInterval*3/4)
	return &Server{
		options:  options,
		reads:    budget.NewRatePool(readRates),
		unicasts: budget.NewRatePool(unicastRates),
		counters: budget.NewCounters("ra", answered, deferred, malformed),
	}
}

// Close comes after that of every Advertiser.
func (s *Server) Close() { s.poller.Close() }

// Outcomes counts the solicitations by how they ended.
func (s *Server) Outcomes() []inspect.Outcome { return s.counters.Outcomes() }

// Overloads lists the routers that have lately met a limit.
func (s *Server) Overloads() []inspect.Overload { return s.counters.Overloads() }
