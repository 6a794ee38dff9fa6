// Package dns is the resolver on a network's DHCP port. It answers for the network's ports, and forwards and caches
// the rest. It serves the network's own guests only, and networks share nothing but the budgets.
package dns

import (
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"netagent/pkg/guest/budget"
	"netagent/pkg/guest/model"
	"netagent/pkg/guest/socket"
	"netagent/pkg/inspect"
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
	local         result = "local"
	cached        result = "cached"
	forwarded     result = "forwarded"
	failed        result = "upstream_failed"
	refused       result = "refused"
	overloaded    result = "overloaded"
	malformed     result = "malformed"
	foreignSource result = "foreign_source"
)

// Options configure a Resolver.
type Options struct {
	// Upstreams are asked from inside each network's namespace.
	Upstreams []Upstream
	// LocalResolver, when there are no Upstreams, has the servers in the host's resolv.conf asked, from the host.
	LocalResolver bool
	// Host is where the sockets for LocalResolver are opened.
	Host   socket.Namespace
	Logger *slog.Logger
}

// Endpoint is one DHCP port.
type Endpoint struct {
	Namespace socket.Namespace
	Device    string
	// Addresses are the port's own. An upstream among them is never asked, since that would be a loop.
	Addresses []netip.Prefix
	// Names gives the records, and the subnets whose guests may ask.
	Names *model.Network
}

// Resolver serves every network. It is safe for concurrent use, but the calls of Serve and Stop for one device must
// not overlap.
type Resolver struct {
	upstreams []Upstream
	// host is nil unless the host's resolver is used.
	host     *hostResolver
	log      *slog.Logger
	outcomes *budget.Counters[result]

	poller socket.Poller
	batch  *socket.Batch // used by the poller's goroutine only
	work   sync.WaitGroup

	queryRate, forwardRate, connectionRate    *budget.RatePool
	forwards, connections, longAnswers, cache *budget.SlotPool

	servers socket.Table[*server]
}

// server is the resolver of one endpoint, for one life of its device.
type server struct {
	resolver *Resolver
	device   socket.Device
	endpoint atomic.Pointer[Endpoint]
	sockets  socket.Set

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

// New returns a resolver that serves nothing yet.
func New(options Options) *Resolver {
	r := &Resolver{
		upstreams:      options.Upstreams,
		log:            options.Logger,
		outcomes:       budget.NewCounters("dns", local, cached, forwarded, failed, refused, overloaded, malformed, foreignSource),
		batch:          socket.NewBatch(maxDatagram),
		queryRate:      budget.NewRatePool(queryRates),
		forwardRate:    budget.NewRatePool(forwardRates),
		connectionRate: budget.NewRatePool(connectionRates),
		forwards:       budget.NewSlotPool(forwardSizes),
		connections:    budget.NewSlotPool(connectionSizes),
		longAnswers:    budget.NewSlotPool(longAnswerSizes),
		cache:          budget.NewSlotPool(cacheSizes),
	}
	if options.LocalResolver && len(options.Upstreams) == 0 {
		r.host = &hostResolver{ns: options.Host, path: "/etc/resolv.conf"}
	}
	return r
}

// Close stops every server, for good, and waits for the queries under way.
func (r *Resolver) Close() {
	r.servers.Close()
	r.poller.Close()
	r.work.Wait()
}

// Outcomes counts the queries so far by how they ended.
func (r *Resolver) Outcomes() []inspect.Outcome { return r.outcomes.Outcomes() }

// Serve answers on every address of the endpoint's device. A later call swaps the names, and opens the sockets again
// if the device was made anew. The error matches fs.ErrNotExist if the device is missing.
func (r *Resolver) Serve(endpoint Endpoint) error {
	s, err := r.servers.Serve(endpoint.Namespace, endpoint.Device, nil, func(device socket.Device) (*server, error) {
		return r.start(endpoint, device)
	})
	if err != nil {
		return fmt.Errorf("serve DNS: %w", err)
	}
	s.endpoint.Store(&endpoint)
	return nil
}

// Stop closes the device's sockets, if it has any.
func (r *Resolver) Stop(ns socket.Namespace, device string) { r.servers.Stop(ns, device) }

func (r *Resolver) start(endpoint Endpoint, device socket.Device) (*server, error) {
	s := r.newServer(endpoint, device)
	address := netip.AddrPortFrom(netip.IPv6Unspecified(), port)
	bindings := []socket.Binding{
		{Kind: socket.UDP, Address: address, DeviceIndex: device.Index},
		{Kind: socket.TCP, Address: address, DeviceIndex: device.Index},
	}
	if err := s.sockets.Listen(endpoint.Namespace, bindings, s.watch); err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

func (r *Resolver) newServer(endpoint Endpoint, device socket.Device) *server {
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

func (s *server) watch(binding socket.Binding, fd int) (socket.Closer, error) {
	if binding.Kind == socket.TCP {
		return s.resolver.poller.Watch(fd, s.accept)
	}
	return s.resolver.poller.Watch(fd, s.readDatagrams)
}

func (s *server) Close() {
	s.end()
	s.sockets.Close()
	s.cache.close()
}
