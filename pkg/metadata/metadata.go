// Package metadata answers guests at the link-local metadata address, from listeners inside their namespaces.
//
// A guest's identity is the listener that it reached and its source address. Nothing that it sends counts.
package metadata

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"netagent/internal/panics"
	"netagent/pkg/guest/budget"
	"netagent/pkg/guest/socket"
	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
)

// The limits. docs/metadata.md lists them.
const (
	maxHeaderBytes       = 8 << 10
	maxBodyBytes         = 64 << 10
	connectionsPerSource = 16
	waitingPerSource     = 240
)

var (
	requestRates    = budget.Rates{Assured: 20, Each: 200, Total: 2000}
	connectionSizes = budget.Sizes{Assured: 4, Each: 64, Total: 512}
	waitingSizes    = budget.Sizes{Assured: 16, Each: 512, Total: 4096}
	lookupSizes     = budget.Sizes{Assured: 1, Each: 4, Total: 32}
	// A request to the stock agent lasts through its look-up and Nova's answer.
	stockAgentSizes = budget.Sizes{Assured: 2, Each: 8, Total: 64}
)

// Options configure a Service.
type Options struct {
	// Server gives the service the metadata role: it then finds each guest's port and asks Nova itself, and serves
	// Socket. When it is nil, requests are passed to the stock agent on Socket.
	Server neutron.MetadataServer
	Nova   Nova
	Socket Socket
	Logger *slog.Logger
}

// Service runs the listeners of all namespaces. Its methods are safe for concurrent use.
type Service struct {
	options  Options
	log      *slog.Logger
	outcomes *budget.Counters[result]

	poller    socket.Poller
	listeners socket.Table[*listener]
	accepted  chan net.Conn
	transport *http.Transport

	rates                         *budget.RatePool
	connections, waiting, lookups *budget.SlotPool

	neutronFault, upstreamFault, secretFault fault

	mu      sync.Mutex
	proxied map[origin]*proxiedTenant
}

// New returns a service that answers once Run is called. Serve may come first.
func New(options Options) *Service {
	if options.Logger == nil {
		options.Logger = slog.New(slog.DiscardHandler)
	}
	s := &Service{
		options:     options,
		log:         options.Logger,
		outcomes:    budget.NewCounters("metadata", results...),
		accepted:    make(chan net.Conn, connectionSizes.Total),
		rates:       budget.NewRatePool(requestRates),
		connections: budget.NewSlotPool(connectionSizes),
		waiting:     budget.NewSlotPool(waitingSizes),
		proxied:     map[origin]*proxiedTenant{},
	}
	if options.Server != nil {
		s.transport, s.lookups = options.Nova.transport(), budget.NewSlotPool(lookupSizes)
	} else {
		s.transport, s.lookups = options.Socket.transport(), budget.NewSlotPool(stockAgentSizes)
	}
	return s
}

// Run answers until ctx ends, and then closes every listener.
func (s *Service) Run(ctx context.Context) error {
	group, ctx := errgroup.WithContext(ctx)
	start := func(what string, loop func() error) {
		group.Go(func() (err error) {
			panics.Restart(ctx, what, func() { err = loop() })
			return err
		})
	}
	start("the metadata server", func() error { return s.serveHTTP(ctx, handoff{s.accepted, ctx.Done()}, 0, s.answerGuest) })
	if s.options.Server != nil && s.options.Socket.Path != "" {
		start("metadata_proxy_socket", func() error { return s.serveSocket(ctx) })
	}
	err := group.Wait()
	s.listeners.Close()
	s.poller.Close()
	for len(s.accepted) > 0 {
		_ = (<-s.accepted).Close()
	}
	s.transport.CloseIdleConnections()
	return err
}

// Outcomes counts the requests so far by how they ended.
func (s *Service) Outcomes() []inspect.Outcome { return s.outcomes.Outcomes() }

type connKey struct{}

type handler func(context.Context, http.ResponseWriter, *http.Request) result

// serveHTTP takes one request a connection, so that the bounds on connections bound requests too. Without a
// headerTimeout, each connection must bring its own.
func (s *Service) serveHTTP(ctx context.Context, from net.Listener, headerTimeout time.Duration, answer handler) error {
	server := &http.Server{
		// The request's own context is not used: a guest that hangs up must not free its slot while Neutron or Nova
		// still works for it.
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			returned := false
			// After a panic, the server would send an empty 200, which a guest takes for its data.
			defer func() {
				if !returned {
					panic(http.ErrAbortHandler)
				}
			}()
			defer s.outcomes.Recover(s.log)
			s.outcomes.Count(answer(ctx, w, r))
			returned = true
		}),
		ConnContext: func(ctx context.Context, conn net.Conn) context.Context {
			return context.WithValue(ctx, connKey{}, conn)
		},
		MaxHeaderBytes:               maxHeaderBytes,
		ReadHeaderTimeout:            headerTimeout,
		DisableGeneralOptionsHandler: true,
		ErrorLog:                     slog.NewLogLogger(s.log.Handler(), slog.LevelDebug),
	}
	server.SetKeepAlivesEnabled(false)
	defer context.AfterFunc(ctx, func() { panics.Log("closing the metadata server", func() { _ = server.Close() }) })()
	if err := server.Serve(from); ctx.Err() == nil && !errors.Is(err, net.ErrClosed) {
		return err
	}
	return server.Close()
}

// handoff gives the connections of all namespaces to one HTTP server.
type handoff struct {
	accepted <-chan net.Conn
	done     <-chan struct{}
}

func (h handoff) Accept() (net.Conn, error) {
	select {
	case conn := <-h.accepted:
		return conn, nil
	case <-h.done:
		return nil, net.ErrClosed
	}
}

func (handoff) Close() error   { return nil }
func (handoff) Addr() net.Addr { return &net.TCPAddr{} }

// fault logs when a dependency starts to fail and when it recovers. Guests can make it flap, so it logs a failure
// once a minute at most.
type fault struct {
	mu       sync.Mutex
	standing bool
	loggedAt time.Time
}

func (f *fault) note(log *slog.Logger, subject string, err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	switch {
	case err != nil && !f.standing && time.Since(f.loggedAt) > time.Minute:
		f.standing, f.loggedAt = true, time.Now()
		log.Warn("metadata requests fail", "at", subject, "error", err)
	case err == nil && f.standing:
		f.standing = false
		log.Info("metadata requests work again", "at", subject)
	}
}
