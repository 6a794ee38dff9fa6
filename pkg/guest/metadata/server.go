// Package metadata reads guests' HTTP requests at the link-local metadata address, bounds them, and passes them on.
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

	"netagent/internal/panics"
	"netagent/pkg/guest/budget"
	"netagent/pkg/guest/socket"
	"netagent/pkg/inspect"
)

// The limits. docs/metadata.md lists them.
const (
	maxHeaderBytes       = 8 << 10
	maxBodyBytes         = 64 << 10
	connectionsPerSource = 16
	waitingPerSource     = 240
)

var (
	acceptRates     = budget.Rates{Assured: 200, Each: 2000, Shared: 4000}
	requestRates    = budget.Rates{Assured: 50, Each: 200, Shared: 1000}
	connectionSizes = budget.Sizes{Assured: 4, Each: 64, Shared: 256, Guest: connectionsPerSource}
	waitingSizes    = budget.Sizes{Assured: 16, Each: 1024, Shared: 2048, Guest: waitingPerSource}
	lookupSizes     = budget.Sizes{Assured: 1, Each: 4, Shared: 16}
	// A request to the stock agent lasts through its look-up and Nova's answer.
	stockAgentSizes = budget.Sizes{Assured: 2, Each: 8, Shared: 32}
)

// Options configure a Server.
type Options struct {
	// Ask answers a request. It counts as a look-up until it returns, or until it calls lookedUp.
	Ask func(ctx context.Context, request *Request, lookedUp func()) Response
	// AsksNova is false if Ask passes requests to the stock metadata agent, which may have more of them at once.
	AsksNova bool
	Logger   *slog.Logger
}

// Server runs the listeners of all namespaces. Calls for different namespaces may run concurrently.
type Server struct {
	options  Options
	outcomes *budget.Counters[Result]

	// stopped ends with Run, and ends every Listener and Proxies.
	stopped context.Context
	stop    context.CancelFunc

	poller socket.Poller
	// arriving is the connections on their way to accepted.
	arriving sync.WaitGroup
	accepted chan net.Conn

	accepts, rates                *budget.RatePool
	connections, waiting, lookups *budget.SlotPool

	mu      sync.Mutex
	proxied map[Origin]*proxiedTenant
}

// New returns a server that answers once Run is called. Start may come first.
func New(options Options) *Server {
	lookups := stockAgentSizes
	if options.AsksNova {
		lookups = lookupSizes
	}
	stopped, stop := context.WithCancel(context.Background())
	return &Server{
		stopped:     stopped,
		stop:        stop,
		options:     options,
		outcomes:    budget.NewCounters("metadata", results...),
		accepted:    make(chan net.Conn),
		accepts:     budget.NewRatePool(acceptRates),
		rates:       budget.NewRatePool(requestRates),
		connections: budget.NewSlotPool(connectionSizes),
		waiting:     budget.NewSlotPool(waitingSizes),
		lookups:     budget.NewSlotPool(lookups),
		proxied:     map[Origin]*proxiedTenant{},
	}
}

// Run answers until ctx ends, and then closes every listener.
func (s *Server) Run(ctx context.Context) (err error) {
	server := s.newHTTPServer(ctx, 0, s.answerGuest)
	panics.Restart(ctx, "the metadata server", func() { err = server.Serve(handoff{s.accepted, ctx.Done()}) })
	s.stop()
	s.poller.Close()
	s.arriving.Wait()
	return unlessClosed(err)
}

// Outcomes counts the requests so far by how they ended.
func (s *Server) Outcomes() []inspect.Outcome { return s.outcomes.Outcomes() }

// Overloads lists the routers and networks that have lately met a limit.
func (s *Server) Overloads() []inspect.Overload { return s.outcomes.Overloads() }

// tenant is the slots of one router or network.
type tenant struct {
	connections budget.Queue
	lookups     *budget.Slots
}

func (s *Server) newTenant(from Origin) tenant {
	blame := s.blame(from)
	return tenant{budget.Queue{Served: s.connections.Tenant(blame), Waiting: s.waiting.Tenant(nil)}, s.lookups.Tenant(blame)}
}

func (s *Server) blame(from Origin) budget.Blame {
	if from.Router != "" {
		return s.outcomes.Blame("router", from.Router)
	}
	return s.outcomes.Blame("network", from.Network)
}

type connKey struct{}

type handler func(context.Context, http.ResponseWriter, *http.Request) Result

// newHTTPServer takes one request a connection, so that the bounds on connections bound requests too. Without a
// headerTimeout, each connection must bring its own. The end of ctx closes the server.
func (s *Server) newHTTPServer(ctx context.Context, headerTimeout time.Duration, answer handler) *http.Server {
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
			defer s.outcomes.Recover(s.options.Logger)
			s.outcomes.Count(answer(ctx, w, r))
			returned = true
		}),
		ConnContext: func(ctx context.Context, conn net.Conn) context.Context {
			return context.WithValue(ctx, connKey{}, conn)
		},
		MaxHeaderBytes:               maxHeaderBytes,
		ReadHeaderTimeout:            headerTimeout,
		DisableGeneralOptionsHandler: true,
		ErrorLog:                     slog.NewLogLogger(s.options.Logger.Handler(), slog.LevelDebug),
	}
	server.SetKeepAlivesEnabled(false)
	context.AfterFunc(ctx, func() { panics.Log("closing the metadata server", func() { _ = server.Close() }) })
	return server
}

func unlessClosed(err error) error {
	if errors.Is(err, net.ErrClosed) || errors.Is(err, http.ErrServerClosed) {
		return nil
	}
	return err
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
