package dhcp

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"sync"
	"time"

	"netagent/pkg/dhcp/store"
	"netagent/pkg/neutron"
)

const (
	// maxPortsAtOnce keeps an answer below the 16 MiB that RabbitMQ 4 takes by default. A port has about 1.4 kB.
	maxPortsAtOnce = 8000
	// fewPorts cannot be why an answer was lost.
	fewPorts = 1000
	// lossSpan is how long a lost answer is not asked for again.
	lossSpan = time.Hour
	// wholeHost stands for all networks in source.lostAt.
	wholeHost = neutron.ID("")
)

var errNotFetched = errors.New("the network is yet to be fetched")

// source asks the server in one call where the answer fits a message, and else in pieces. The broker drops an answer
// that is too large and tells only the server, so a timeout is the one sign of it.
type source struct {
	server neutron.DHCPServer
	// pieces is nil for a server that needs no broker.
	pieces neutron.PiecewiseDHCPServer
	store  *store.Store
	log    *slog.Logger

	mu sync.Mutex
	// lostAt has the networks whose whole answer did not come, although the server was there.
	lostAt map[neutron.ID]time.Time
}

func newSource(options Options, known *store.Store) *source {
	pieces, _ := options.Server.(neutron.PiecewiseDHCPServer)
	return &source{server: options.Server, pieces: pieces, store: known, log: options.Logger, lostAt: map[neutron.ID]time.Time{}}
}

func (s *source) noteLoss(id neutron.ID) {
	s.mu.Lock()
	defer s.mu.Unlock()
	maps.DeleteFunc(s.lostAt, func(_ neutron.ID, at time.Time) bool { return time.Since(at) > lossSpan })
	s.lostAt[id] = time.Now()
}

func (s *source) isLarge(id neutron.ID, ports int) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.pieces != nil && (ports > maxPortsAtOnce || ports > fewPorts && time.Since(s.lostAt[id]) < lossSpan)
}

func (s *source) hostIsLarge() bool {
	ports := 0
	for _, id := range s.store.IDs() {
		ports += s.store.PortCount(id)
	}
	return s.isLarge(wholeHost, ports)
}

// activeNetworks names a large host's networks as invalid, which keeps them as they are until each has been fetched.
func (s *source) activeNetworks(ctx context.Context) (answer neutron.Batch[neutron.Network], err error) {
	large := s.hostIsLarge()
	if !large {
		answer, err = s.server.ActiveNetworks(ctx)
		if s.pieces == nil || !errors.Is(err, neutron.ErrTimeout) {
			return answer, err
		}
	}
	enabled, err := s.pieces.AgentEnabled(ctx)
	if err != nil {
		return answer, err
	} else if !enabled {
		// Only the server knows whether a disabled agent keeps its networks.
		return s.server.ActiveNetworks(ctx)
	}
	if !large {
		// The server is there now, but an outage may have ended just then. The pieces cost it too much for a guess.
		if answer, err := s.server.ActiveNetworks(ctx); !errors.Is(err, neutron.ErrTimeout) {
			return answer, err
		}
		s.log.Warn("the server's answer with all networks did not come, and may be too large for the broker; asking in pieces")
		s.noteLoss(wholeHost)
	}
	ids, err := s.pieces.ScheduledNetworks(ctx)
	answer.Invalid = make(map[neutron.ID]error, len(ids))
	for _, id := range ids {
		answer.Invalid[id] = errNotFetched
	}
	return answer, err
}

func (s *source) network(ctx context.Context, id neutron.ID) (network neutron.Network, err error) {
	if s.isLarge(id, s.store.PortCount(id)) {
		return s.pieces.NetworkInPieces(ctx, id)
	}
	network, err = s.server.Network(ctx, id)
	if s.pieces == nil || !errors.Is(err, neutron.ErrTimeout) {
		return network, err
	}
	network, err = s.pieces.NetworkInPieces(ctx, id)
	if err == nil {
		s.noteLoss(id)
	}
	return network, err
}
