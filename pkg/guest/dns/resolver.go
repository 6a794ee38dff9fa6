// Package dns is the resolver on a network's DHCP port. It answers for the network's ports, and forwards and caches
// the rest. It serves the network's own guests only, and networks share nothing but the budgets.
package dns

import (
	"context"
	"log/slog"
	"net/netip"
	"time"

	"netagent/pkg/guest/budget"
	"netagent/pkg/guest/dns/dnsconn"
	"netagent/pkg/guest/socket"
	"netagent/pkg/inspect"
)

// The limits. docs/dns.md lists them.
const (
	maxDatagram          = dnsconn.MaxDatagram
	maxMessage           = dnsconn.MaxMessage
	connectionIdle       = 5 * time.Second
	connectionLife       = 2 * time.Minute
	connectionWriteLimit = 2 * time.Second
	// finishLimit has room for a query that comes at the end of connectionIdle, and is forwarded.
	finishLimit = connectionIdle + forwardTimeout + time.Second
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
	// Host, unless nil, is asked if there are no Upstreams.
	Host   HostResolver
	Logger *slog.Logger
}

// HostResolver asks the servers in the host's resolv.conf, from the host.
type HostResolver interface {
	// Servers never blocks.
	Servers() []netip.AddrPort
	// Exchange returns one server's answer, and repeats a request over UDP by itself. It returns when ctx ends.
	Exchange(ctx context.Context, transport socket.Kind, server netip.AddrPort, request []byte) ([]byte, error)
}

// Resolver is what the servers of all networks share. It is safe for concurrent use.
type Resolver struct {
	upstreams []Upstream
	// host is nil unless the host's resolvers are used.
	host     HostResolver
	log      *slog.Logger
	outcomes *budget.Counters[result]

	poller socket.Poller
	batch  *socket.Batch // used by the poller's goroutine only

	queryRate, forwardRate, acceptRate, connectionRate *budget.RatePool
	forwards, connections, waiting, longAnswers, cache *budget.SlotPool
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
	if len(options.Upstreams) == 0 {
		r.host = options.Host
	}
	return r
}

// Close is for good, and comes after every Server is closed.
func (r *Resolver) Close() { r.poller.Close() }

// Outcomes counts the queries so far by how they ended.
func (r *Resolver) Outcomes() []inspect.Outcome { return r.outcomes.Outcomes() }

// Overloads lists the networks that have lately met a limit.
func (r *Resolver) Overloads() []inspect.Overload { return r.outcomes.Overloads() }
