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
	queryRates      = budget.Rates{Assured: 500, Each: 20_000, Shared: 50_000}
	forwardRates    = budget.Rates{Assured: 50, Each: 500, Shared: 1000}
	acceptRates     = budget.Rates{Assured: 200, Each: 2000, Shared: 4000}
	connectionRates = budget.Rates{Assured: 20, Each: 200, Shared: 1000}
	forwardSizes    = budget.Sizes{Assured: 8, Each: 128, Shared: 256}
	connectionSizes = budget.Sizes{Assured: 4, Each: 32, Shared: 128}
	waitingSizes    = budget.Sizes{Assured: 8, Each: 256, Shared: 1024}
	longAnswerSizes = budget.Sizes{Assured: 1, Each: 16, Shared: 32}
	cacheSizes      = budget.Sizes{Assured: 8 << 10, Each: 256 << 10, Shared: 4 << 20}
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

	queryRate, forwardRate, acceptRate, connectionRate *budget.RatePool
	forwards, connections, waiting, longAnswers, cache *budget.SlotPool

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

	blame                                 budget.Blame
	queryRate, acceptRate, connectionRate *budget.Rate
	connections                           budget.Queue
	longAnswers                           *budget.Slots
	// unpaid counts the datagrams that were answered and are not yet charged to queryRate.
	unpaid int
	// lastPeer sent the last of them. In a flood, that is most likely its cause.
	lastPeer netip.Addr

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
		acceptRate:     budget.NewRatePool(acceptRates),
		connectionRate: budget.NewRatePool(connectionRates),
		forwards:       budget.NewSlotPool(forwardSizes),
		connections:    budget.NewSlotPool(connectionSizes),
		waiting:        budget.NewSlotPool(waitingSizes),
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

// Overloads lists the networks that have lately met a limit.
func (r *Resolver) Overloads() []inspect.Overload { return r.outcomes.Overloads() }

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
	blame := r.outcomes.Blame("network", endpoint.Names.ID)
	s := &server{
		resolver: r, device: device, blame: blame, cache: cache{room: r.cache.Tenant(nil)},
		queryRate: r.queryRate.Tenant(blame), acceptRate: r.acceptRate.Tenant(nil), connectionRate: r.connectionRate.Tenant(blame),
		connections: budget.Queue{Served: r.connections.Tenant(blame), Waiting: r.waiting.Tenant(nil)},
		longAnswers: r.longAnswers.Tenant(blame),
		inFlight:    inFlight{slots: r.forwards.Tenant(blame), rate: r.forwardRate.Tenant(blame)},
		flights:     map[string]*flight{}, groups: map[string]*serverGroup{},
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
