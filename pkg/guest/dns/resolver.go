// Package dns is the resolver on a network's DHCP port. It answers for the network's ports, and forwards and caches
// the rest. It serves the network's own guests only, and networks share nothing but the budgets.
package dns

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"netagent/pkg/guest/budget"
	"netagent/pkg/guest/model"
	sockets "netagent/pkg/guest/socket"
	"netagent/pkg/inspect"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

// The limits. docs/dns.md lists them.
const (
	// maxDatagram fits the smallest IPv6 MTU, so that no answer is fragmented.
	maxDatagram          = 1232
	connectionIdle       = 5 * time.Second
	connectionLife       = 2 * time.Minute
	connectionWriteLimit = 2 * time.Second
)

var (
	queryRates      = budget.Rates{Assured: 500, Each: 20_000, Total: 100_000}
	forwardRates    = budget.Rates{Assured: 50, Each: 500, Total: 2000}
	connectionRates = budget.Rates{Assured: 20, Each: 200, Total: 2000}
	forwardSizes    = budget.Sizes{Assured: 8, Each: 128, Total: 512}
	connectionSizes = budget.Sizes{Assured: 2, Each: 32, Total: 256}
	longAnswerSizes = budget.Sizes{Assured: 1, Each: 16, Total: 64}
	cacheSizes      = budget.Sizes{Assured: 8 << 10, Each: 256 << 10, Total: 8 << 20}
)

type result string

const (
	local      result = "local"
	cached     result = "cached"
	forwarded  result = "forwarded"
	failed     result = "upstream_failed"
	refused    result = "refused"
	overloaded result = "overloaded"
	malformed  result = "malformed"
	stranger   result = "foreign_source"
)

// Options configure a Resolver.
type Options struct {
	// Upstreams are asked from inside each network's namespace.
	Upstreams []Upstream
	// LocalResolver, when there are no Upstreams, has the servers in the host's resolv.conf asked, from the host.
	LocalResolver bool
	Logger        *slog.Logger
}

// Endpoint is one DHCP port.
type Endpoint struct {
	Namespace spec.Namespace
	Device    string
	// Addresses are the port's own. An upstream among them is never asked, since that would be a loop.
	Addresses []netip.Prefix
	// Names gives the records, and the subnets whose guests may ask.
	Names *model.Network
}

// Resolver serves every network. Its methods are safe for concurrent use.
type Resolver struct {
	upstreams []Upstream
	// host is nil unless the host's resolver is used.
	host     *hostResolver
	log      *slog.Logger
	outcomes *budget.Counters[result]

	poller sockets.Poller
	batch  *sockets.Batch // used by the poller's goroutine only
	work   sync.WaitGroup

	queryRate, forwardRate, connectionRate    *budget.RatePool
	forwards, connections, longAnswers, cache *budget.SlotPool

	mu      sync.Mutex
	servers map[place]*server
}

type place struct {
	namespace spec.Namespace
	device    string
}

// server is the resolver of one endpoint, for one life of its device.
type server struct {
	resolver *Resolver
	device   namespace.Device
	endpoint atomic.Pointer[Endpoint]
	udp, tcp *sockets.Socket // guarded by resolver.mu

	// life ends the connections and forwards, which would keep a deleted namespace alive.
	life context.Context
	end  context.CancelFunc

	queryRate, connectionRate *budget.Rate
	connections, longAnswers  *budget.Slots
	// unpaid counts the datagrams that were answered and are not yet charged to queryRate.
	unpaid int

	cache    cache
	inFlight inFlight

	mu      sync.Mutex
	flights map[string]*flight
	groups  map[string]*serverGroup
}

// New returns a resolver that answers once Run is called. Serve may come first.
func New(options Options) *Resolver {
	if options.Logger == nil {
		options.Logger = slog.New(slog.DiscardHandler)
	}
	r := &Resolver{
		upstreams:      options.Upstreams,
		log:            options.Logger,
		outcomes:       budget.NewCounters("dns", local, cached, forwarded, failed, refused, overloaded, malformed, stranger),
		batch:          sockets.NewBatch(maxDatagram),
		queryRate:      budget.NewRatePool(queryRates),
		forwardRate:    budget.NewRatePool(forwardRates),
		connectionRate: budget.NewRatePool(connectionRates),
		forwards:       budget.NewSlotPool(forwardSizes),
		connections:    budget.NewSlotPool(connectionSizes),
		longAnswers:    budget.NewSlotPool(longAnswerSizes),
		cache:          budget.NewSlotPool(cacheSizes),
		servers:        map[place]*server{},
	}
	if options.LocalResolver && len(options.Upstreams) == 0 {
		r.host = &hostResolver{path: "/etc/resolv.conf"}
	}
	return r
}

// Run answers until ctx ends, and then closes every socket.
func (r *Resolver) Run(ctx context.Context) error {
	err := r.poller.Run(ctx)
	r.stopAll()
	r.work.Wait()
	return err
}

func (r *Resolver) stopAll() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for key := range r.servers {
		r.stop(key)
	}
}

// Outcomes counts the queries so far by how they ended.
func (r *Resolver) Outcomes() []inspect.Outcome { return r.outcomes.Outcomes() }

// Serve answers on every address of the endpoint's device. A later call swaps the names, and opens the sockets again
// if the device was made anew. The error matches fs.ErrNotExist if the device is missing.
func (r *Resolver) Serve(endpoint Endpoint) error {
	if endpoint.Names == nil {
		return errors.New("serve DNS: no network")
	}
	device, err := namespace.FindDevice(endpoint.Namespace, endpoint.Device)
	if err != nil {
		return fmt.Errorf("serve DNS: %w", err)
	}
	key := place{endpoint.Namespace, endpoint.Device}

	r.mu.Lock()
	defer r.mu.Unlock()
	if s := r.servers[key]; s != nil && s.device == device {
		s.endpoint.Store(&endpoint)
		return nil
	}
	r.stop(key)
	s := r.newServer(endpoint, device)
	if s.udp, err = s.listen(sockets.UDP, s.readDatagrams); err == nil {
		s.tcp, err = s.listen(sockets.TCP, s.accept)
	}
	if err != nil {
		s.close()
		return fmt.Errorf("serve DNS: %w", err)
	}
	r.servers[key] = s
	return nil
}

// Stop closes the device's sockets, if it has any.
func (r *Resolver) Stop(namespace spec.Namespace, device string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.stop(place{namespace, device})
}

func (r *Resolver) stop(key place) {
	if s := r.servers[key]; s != nil {
		s.close()
		delete(r.servers, key)
	}
}

func (r *Resolver) newServer(endpoint Endpoint, device namespace.Device) *server {
	s := &server{
		resolver: r, device: device, cache: cache{room: r.cache.Tenant()},
		queryRate: r.queryRate.Tenant(), connectionRate: r.connectionRate.Tenant(),
		connections: r.connections.Tenant(), longAnswers: r.longAnswers.Tenant(),
		inFlight: inFlight{slots: r.forwards.Tenant(), rate: r.forwardRate.Tenant()},
		flights:  map[string]*flight{}, groups: map[string]*serverGroup{},
	}
	s.endpoint.Store(&endpoint)
	s.life, s.end = context.WithCancel(context.Background())
	return s
}

func (s *server) listen(transport sockets.Transport, ready sockets.Handler) (*sockets.Socket, error) {
	fd, err := sockets.Listen(s.endpoint.Load().Namespace, sockets.Binding{
		Transport: transport, Address: netip.AddrPortFrom(netip.IPv6Unspecified(), port), DeviceIndex: s.device.Index,
	})
	if err != nil {
		return nil, err
	}
	return s.resolver.poller.Watch(fd, ready)
}

func (s *server) close() {
	s.end()
	s.udp.Close()
	s.tcp.Close()
	s.cache.close()
}
