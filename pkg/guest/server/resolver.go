package server

import (
	"context"
	"net/netip"
	"sync"
	"time"

	"netagent/internal/panics"
	"netagent/pkg/guest/link"
	"netagent/pkg/guest/socket"
)

const resolversMaxAge, noResolversMaxAge = time.Second, 100 * time.Millisecond

// hostResolver has the agent ask the host's resolvers. A socket of the host's namespace could be connected to anything.
type hostResolver struct {
	agents *agents

	mu      sync.Mutex
	servers []netip.AddrPort
	askedAt time.Time
}

// Servers returns those that are known, and has the list renewed while queries come.
func (h *hostResolver) Servers() []netip.AddrPort {
	h.mu.Lock()
	defer h.mu.Unlock()
	if age := time.Since(h.askedAt); age > resolversMaxAge || len(h.servers) == 0 && age > noResolversMaxAge {
		h.askedAt = time.Now()
		go panics.Log("the renewal of the host's resolvers", h.renew)
	}
	return h.servers
}

func (h *hostResolver) renew() {
	if servers := tell(context.Background(), h.agents, link.HostResolvers, link.None{}); len(servers) > 0 {
		h.mu.Lock()
		defer h.mu.Unlock()
		h.servers = servers
	}
}

func (h *hostResolver) Exchange(ctx context.Context, transport socket.Kind, server netip.AddrPort, request []byte) ([]byte, error) {
	return ask(ctx, h.agents, link.AskHostResolver, link.Query{Transport: transport, Server: server, Message: request})
}
