package dns

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"netagent/internal/panics"
	"netagent/pkg/guest/budget"
	"netagent/pkg/guest/model"
	"netagent/pkg/guest/socket"
)

// Endpoint is one DHCP port.
type Endpoint struct {
	// Addresses are the port's own. An upstream among them is never asked, since that would be a loop.
	Addresses []netip.Addr
	// Names gives the records, and the subnets whose guests may ask.
	Names *model.Network
}

// Server is the resolver of one endpoint, on one set of sockets.
type Server struct {
	resolver *Resolver
	endpoint atomic.Pointer[Endpoint]
	// deviceIndex is where a link-local upstream is sought.
	deviceIndex int
	udp, tcp    []*socket.Socket
	stocks      []*stock

	// reading is held while datagrams are read. None is read once stoppedAt is set.
	reading   sync.Mutex
	stoppedAt atomic.Pointer[time.Time]
	// work is the connections and forwards. The end of life cuts them, as they would keep a deleted namespace alive.
	work    sync.WaitGroup
	life    context.Context
	end     context.CancelFunc
	closing sync.Once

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

// Start answers on sockets of the kinds UDP and TCP. It takes them over, also when it fails, and does not wait for spares.
func (r *Resolver) Start(endpoint Endpoint, sockets []socket.Bound, spares Spares) (*Server, error) {
	s := r.newServer(endpoint)
	if len(sockets) == 0 {
		return s, nil
	}
	s.deviceIndex = sockets[0].DeviceIndex
	for _, spare := range sparesFor(r.upstreams) {
		s.stocks = append(s.stocks, newStock(s.life, spare, spares, r.log))
	}
	for i, bound := range sockets {
		if err := s.watch(bound); err != nil {
			socket.Close(sockets[i+1:]...)
			s.Close()
			return nil, fmt.Errorf("serve DNS on %s: %w", bound.Binding, err)
		}
	}
	return s, nil
}

func (r *Resolver) newServer(endpoint Endpoint) *Server {
	blame := r.outcomes.Blame("network", endpoint.Names.ID)
	s := &Server{
		resolver: r, blame: blame, cache: cache{room: r.cache.Tenant(nil)},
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

func (s *Server) watch(bound socket.Bound) error {
	list, handler := &s.udp, s.readDatagrams
	if bound.Kind == socket.TCP {
		list, handler = &s.tcp, s.accept
	} else if bound.Kind != socket.UDP {
		socket.Close(bound)
		return errors.New("it is neither UDP nor TCP")
	}
	watched, err := s.resolver.poller.Watch(bound.FD, handler)
	if err != nil {
		return err
	}
	*list = append(*list, watched)
	return nil
}

// Update swaps the names and addresses.
func (s *Server) Update(endpoint Endpoint) { s.endpoint.Store(&endpoint) }

// Finish leaves all new queries and connections to another process. It answers the forwards under way and the
// connections that it has accepted, and then closes the server and done.
func (s *Server) Finish() (done <-chan struct{}) {
	s.stopReading()
	closed := make(chan struct{})
	limit := time.AfterFunc(finishLimit, s.end)
	go panics.Log("finishing a DNS server", func() {
		defer close(closed)
		s.work.Wait()
		limit.Stop()
		s.Close()
	})
	return closed
}

// Close cuts the connections, and answers the other forwards with SERVFAIL. When it returns, every descriptor is closed.
func (s *Server) Close() {
	s.closing.Do(func() {
		s.stopReading()
		s.end()
		s.work.Wait()
		for _, udp := range s.udp {
			udp.Close()
		}
		for _, stock := range s.stocks {
			stock.close()
		}
		s.cache.close()
	})
}

// stopReading keeps the UDP sockets open, for the replies that are still to come. After it, work does not grow.
func (s *Server) stopReading() {
	s.reading.Lock()
	s.stoppedAt.CompareAndSwap(nil, new(time.Now()))
	s.reading.Unlock()
	for _, listener := range s.tcp {
		listener.Close()
	}
}

// stockOf needs the kind of spare that one of the upstreams takes.
func (s *Server) stockOf(spare socket.Spare) *stock {
	return s.stocks[slices.IndexFunc(s.stocks, func(candidate *stock) bool { return candidate.spare == spare })]
}
