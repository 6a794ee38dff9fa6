package metadata

import (
	"context"
	"net/http"
	"net/netip"
	"strings"
	"time"

	"netagent/internal/panics"
	"netagent/pkg/guest"
	"netagent/pkg/neutron"
)

// The headers by which a stock proxy names a guest, spelled as it sends them.
const (
	HeaderForwardedFor = "X-Forwarded-For"
	HeaderRouter       = "X-Neutron-Router-ID"
	HeaderNetwork      = "X-Neutron-Network-ID"
)

// proxyTimeouts are Neutron's defaults, except that Server is the time that the stock metadata agent gives Nova.
var proxyTimeouts = guest.MetadataTimeouts{Connect: 30 * time.Second, Server: time.Minute, HTTPRequest: 30 * time.Second}

// proxiedTenant is the budget of a router or network behind a stock proxy, for as long as it has requests open.
type proxiedTenant struct {
	tenant
	open int
}

// maxProxyWait bounds the wait for Nova on behalf of a stock proxy that does not hang up.
const maxProxyWait = 10 * time.Minute

// whileProxyWaits returns a context that ends when the proxy has hung up, but not before least has passed. The proxy
// keeps its own role's timeout_server. Until least, a guest that hangs up frees no slot while Nova still works for it.
func whileProxyWaits(ctx context.Context, r *http.Request, least time.Duration) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	timer := panics.AfterFunc(least, "a metadata timeout", func() {
		<-r.Context().Done() // at the latest when the handler returns
		cancel(context.DeadlineExceeded)
	})
	return ctx, func() {
		timer.Stop()
		cancel(nil)
	}
}

func (s *Server) answerProxy(ctx context.Context, w http.ResponseWriter, r *http.Request) Result {
	ctx, cancel := whileProxyWaits(ctx, r, proxyTimeouts.Server)
	defer cancel()
	ctx, reply, finish := newTimedReply(ctx, w, guest.MetadataTimeouts{Connect: proxyTimeouts.Connect, Server: maxProxyWait, Client: maxProxyWait})
	defer finish()
	origin, source, ok := proxiedGuest(r.Header)
	if !ok {
		return refuse(reply, http.StatusBadRequest, BadRequest)
	}
	tenant := s.countProxied(origin, +1)
	defer s.countProxied(origin, -1)
	await := tenant.connections.Join(source)
	if await == nil || !awaitTurn(ctx, proxyTimeouts, await) {
		return refuse(reply, http.StatusServiceUnavailable, Overloaded)
	}
	defer tenant.connections.Served.Release(source, 1)
	return s.answer(ctx, reply, r, sender{origin: origin, source: source}, tenant.lookups)
}

func (s *Server) countProxied(from Origin, change int) *proxiedTenant {
	s.mu.Lock()
	defer s.mu.Unlock()
	tenant := s.proxied[from]
	if tenant == nil {
		tenant = &proxiedTenant{tenant: s.newTenant(from)}
		s.proxied[from] = tenant
	}
	tenant.open += change
	if tenant.open == 0 {
		delete(s.proxied, from)
	}
	return tenant
}

// proxiedGuest reads what a stock proxy says of a guest. The proxy appends its X-Forwarded-For to any that the guest
// sent, so only the last counts.
func proxiedGuest(header http.Header) (origin Origin, source netip.Addr, ok bool) {
	routers, networks := header.Values(HeaderRouter), header.Values(HeaderNetwork)
	forwarded := strings.Join(header.Values(HeaderForwardedFor), ",")
	address, err := netip.ParseAddr(strings.TrimSpace(forwarded[strings.LastIndexByte(forwarded, ',')+1:]))
	if err != nil || len(routers)+len(networks) != 1 {
		return origin, source, false
	}
	if len(routers) == 1 {
		origin.Router, err = neutron.ParseID(routers[0])
	} else {
		origin.Network, err = neutron.ParseID(networks[0])
	}
	return origin, address.Unmap().WithZone(""), err == nil
}
