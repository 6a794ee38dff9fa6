// Package ra sends IPv6 router advertisements (RFC 4861) from routers' namespaces.
package ra

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"netagent/pkg/guest"
	"netagent/pkg/guest/budget"
	"netagent/pkg/inspect"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

// Options configure a Server.
type Options struct {
	// MinInterval and MaxInterval bound the time between periodic adverts: 30 and 100 seconds by default.
	MinInterval, MaxInterval time.Duration
	Logger                   *slog.Logger
}

type result string

const (
	answered  result = "answered"
	deferred  result = "deferred"
	malformed result = "malformed"
)

// readRates bound the solicitations that are read. The kernel drops the rest.
var readRates = budget.Rates{Assured: 5, Each: 100, Total: 5000}

// Server advertises on any number of devices. It is safe for concurrent use.
type Server struct {
	options  Options
	reads    *budget.RatePool
	counters *budget.Counters[result]

	mu          sync.Mutex
	advertisers map[spec.Namespace]map[string]*advertiser
	closed      bool
}

// New returns a server that advertises nothing yet.
func New(options Options) *Server {
	options.MaxInterval = min(cmp.Or(options.MaxInterval, 100*time.Second), maxRouterLifetime/advertsPerLifetime)
	options.MinInterval = min(cmp.Or(options.MinInterval, 30*time.Second), options.MaxInterval*3/4)
	options.Logger = cmp.Or(options.Logger, slog.New(slog.DiscardHandler))
	return &Server{
		options:     options,
		reads:       budget.NewRatePool(readRates),
		counters:    budget.NewCounters("ra", answered, deferred, malformed),
		advertisers: map[spec.Namespace]map[string]*advertiser{},
	}
}

// Serve makes these the namespace's advertising interfaces. A change is sent at once, and no change sends nothing.
// An interface that is no longer listed says farewell, which is heard only if its device is still there.
// The error matches fs.ErrNotExist if a device is missing; the other interfaces are served all the same.
func (s *Server) Serve(ns spec.Namespace, interfaces []guest.Advert) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return errors.New("the advertising server is closed")
	}
	running := s.advertisers[ns]
	if running == nil {
		running = map[string]*advertiser{}
	}
	for name, advertiser := range running {
		if !slices.ContainsFunc(interfaces, func(i guest.Advert) bool { return i.Device == name }) {
			advertiser.stop(true)
			delete(running, name)
		}
	}
	var errs []error
	for _, wanted := range interfaces {
		if err := s.serve(ns, running, normalised(wanted)); err != nil {
			errs = append(errs, fmt.Errorf("advertise on %s: %w", wanted.Device, err))
		}
	}
	if s.advertisers[ns] = running; len(running) == 0 {
		delete(s.advertisers, ns)
	}
	return errors.Join(errs...)
}

func (s *Server) serve(ns spec.Namespace, running map[string]*advertiser, wanted guest.Advert) error {
	device, err := namespace.FindDevice(ns, wanted.Device)
	if current := running[wanted.Device]; current != nil {
		if err == nil && current.device == device {
			current.update(wanted)
			return nil
		}
		current.stop(false)
		delete(running, wanted.Device)
	}
	if err != nil {
		return err
	}
	socket, err := openSocket(ns, device.Index)
	if err != nil {
		return err
	}
	running[wanted.Device] = startAdvertiser(s, ns, device, socket, wanted)
	return nil
}

// Withdraw tells the guests that the router has gone, and stops. Call it before the devices are removed.
func (s *Server) Withdraw(ns spec.Namespace) { s.stop(ns, true) }

// Stop falls silent, and leaves the guests their routes: another host may be serving the router.
func (s *Server) Stop(ns spec.Namespace) { s.stop(ns, false) }

func (s *Server) stop(ns spec.Namespace, farewell bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, advertiser := range s.advertisers[ns] {
		advertiser.stop(farewell)
	}
	delete(s.advertisers, ns)
}

// Close is Stop for every namespace, and for good.
func (s *Server) Close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, running := range s.advertisers {
		for _, advertiser := range running {
			advertiser.stop(false)
		}
	}
	s.advertisers, s.closed = nil, true
}

// Outcomes counts the solicitations by how they ended.
func (s *Server) Outcomes() []inspect.Outcome { return s.counters.Outcomes() }
