// Package ra sends IPv6 router advertisements (RFC 4861) from routers' namespaces.
package ra

import (
	"errors"
	"fmt"
	"log/slog"
	"time"

	"netagent/pkg/guest"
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

// Server advertises on any number of devices. Calls for different namespaces may run concurrently.
type Server struct {
	options         Options
	reads, unicasts *budget.RatePool
	counters        *budget.Counters[result]

	poller      socket.Poller
	buffer      [maxSolicitation]byte // used by the poller's goroutine only
	advertisers socket.Table[*advertiser]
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

// Serve makes these the namespace's advertising interfaces. A change is sent at once, and no change sends nothing.
// An interface that is no longer listed says farewell, which is heard only if its device is still there.
// The error matches fs.ErrNotExist if a device is missing; the other interfaces are served all the same.
func (s *Server) Serve(ns socket.Namespace, adverts []guest.Advert) error {
	var devices []string
	for _, advert := range adverts {
		devices = append(devices, advert.Device)
	}
	for _, departed := range s.advertisers.RemoveOthers(ns, devices...) {
		departed.withdraw()
	}
	var errs []error
	for _, advert := range adverts {
		wanted := normalised(advert)
		running, err := s.advertisers.Serve(ns, wanted.Device, nil, func(device socket.Device) (*advertiser, error) {
			return s.start(ns, device, wanted)
		})
		if err != nil {
			s.advertisers.Stop(ns, advert.Device)
			errs = append(errs, fmt.Errorf("advertise on %s: %w", advert.Device, err))
			continue
		}
		running.update(wanted)
	}
	return errors.Join(errs...)
}

// Withdraw tells the guests that the router has gone, and stops. Call it before the devices are removed.
func (s *Server) Withdraw(ns socket.Namespace) { _ = s.Serve(ns, nil) } // Only starting can fail.

// Stop falls silent, and leaves the guests their routes: another host may be serving the router.
func (s *Server) Stop(ns socket.Namespace) { s.advertisers.StopOthers(ns) }

// Close is Stop for every namespace, and for good.
func (s *Server) Close() {
	s.advertisers.Close()
	s.poller.Close()
}

// Outcomes counts the solicitations by how they ended.
func (s *Server) Outcomes() []inspect.Outcome { return s.counters.Outcomes() }

// Overloads lists the routers that have lately met a limit.
func (s *Server) Overloads() []inspect.Overload { return s.counters.Overloads() }
