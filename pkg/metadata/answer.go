package metadata

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"strings"
	"sync"

	"netagent/internal/addr"
	"netagent/pkg/guest"
	"netagent/pkg/guest/budget"
	"netagent/pkg/neutron"
)

type result string

const (
	answered       result = "answered"
	unknownGuest   result = "unknown_guest"
	badRequest     result = "bad_request"
	rateLimited    result = "rate_limited"
	overloaded     result = "overloaded"
	lookupFailed   result = "lookup_failed"
	upstreamDenied result = "upstream_denied"
	upstreamFailed result = "upstream_failed"
)

var results = []result{answered, unknownGuest, badRequest, rateLimited, overloaded, lookupFailed, upstreamDenied, upstreamFailed}

const (
	headerForwardedFor = "X-Forwarded-For"
	headerRouter       = "X-Neutron-Router-ID"
	headerNetwork      = "X-Neutron-Network-ID"
)

// origin is the router or the network on which a request arrived.
type origin struct{ router, network neutron.ID }

type client struct {
	origin
	address netip.Addr
}

func refuse(w http.ResponseWriter, status int, why result) result {
	http.Error(w, http.StatusText(status), status)
	return why
}

func (s *Service) answerGuest(ctx context.Context, w http.ResponseWriter, r *http.Request) result {
	conn := r.Context().Value(connKey{}).(*guestConn)
	conn.timer.Stop()
	ctx, reply, finish := newTimedReply(ctx, w, conn.timeouts)
	defer finish()
	l, source := conn.listener, conn.Peer.Addr()
	if !l.allow(source) {
		return refuse(reply, http.StatusTooManyRequests, rateLimited)
	}
	return s.answer(ctx, reply, r, client{l.origin, source}, l.lookups)
}

func (s *Service) answer(ctx context.Context, w *timedReply, r *http.Request, who client, lookups *budget.Slots) result {
	request, status := upstreamRequest(ctx, w.Unwrap(), r)
	if request == nil {
		return refuse(w, status, badRequest)
	}
	w.requestRead()
	request.Header.Set(headerForwardedFor, who.address.String())
	if !awaitTurn(ctx, lookups, w.timeouts) {
		return refuse(w, http.StatusServiceUnavailable, overloaded)
	}
	w.awaitServer()
	if s.options.Server == nil {
		return s.askStockAgent(w, request, who, lookups)
	}

	port, err := s.findPort(ctx, who, lookups)
	s.neutronFault.note(s.log, "neutron-server", err)
	if err != nil {
		return refuse(w, http.StatusServiceUnavailable, lookupFailed)
	}
	// A tenant chooses its ports' device_id. One with space around it would reach Nova as another.
	if port.DeviceID == "" || strings.ContainsFunc(port.DeviceID, func(r rune) bool { return r <= ' ' || r > '~' }) {
		return refuse(w, http.StatusNotFound, unknownGuest)
	}
	s.options.Nova.sign(request, port)
	response, err := s.transport.RoundTrip(request)
	return s.relay(w, "Nova at "+request.URL.Host, response, err)
}

func awaitTurn(ctx context.Context, slots *budget.Slots, timeouts guest.MetadataTimeouts) bool {
	ctx, cancel := context.WithTimeout(ctx, timeouts.Turn())
	defer cancel()
	return slots.Wait(ctx)
}

// upstreamRequest copies the method, path, query and body, and nothing else. It returns a status for what it refuses.
func upstreamRequest(ctx context.Context, w http.ResponseWriter, r *http.Request) (*http.Request, int) {
	if r.Method == http.MethodConnect || !strings.HasPrefix(r.URL.Path, "/") {
		return nil, http.StatusBadRequest
	}
	if r.ContentLength > maxBodyBytes {
		return nil, http.StatusRequestEntityTooLarge
	}
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxBodyBytes))
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		return nil, http.StatusRequestEntityTooLarge
	} else if err != nil {
		return nil, http.StatusBadRequest
	}
	request, err := http.NewRequestWithContext(ctx, r.Method, "", bytes.NewReader(body))
	if err != nil {
		return nil, http.StatusBadRequest
	}
	request.URL = &url.URL{Path: r.URL.Path, RawPath: r.URL.RawPath, RawQuery: r.URL.RawQuery}
	return request, 0
}

var routerInterfaceOwners = []string{
	neutron.OwnerRouterInterface, neutron.OwnerHAReplicatedInterface, neutron.OwnerDistributedInterface,
}

// findPort returns the zero Port unless exactly one port is the guest's. It caches nothing: an address that moves to
// another machine must never fetch the former one's secrets. It releases the caller's slot in lookups.
func (s *Service) findPort(ctx context.Context, who client, lookups *budget.Slots) (neutron.Port, error) {
	defer lookups.Release(1)
	filter := neutron.PortFilter{Address: who.address}
	if who.address.Is6() && who.address.IsLinkLocalUnicast() {
		mac, derived := addr.MACOfLinkLocal(who.address)
		if !derived || mac == (neutron.MAC{}) {
			return neutron.Port{}, nil
		}
		filter = neutron.PortFilter{MAC: mac}
	}
	if who.network != "" {
		filter.NetworkIDs = []neutron.ID{who.network}
	} else {
		interfaces, err := s.options.Server.Ports(ctx, neutron.PortFilter{DeviceID: string(who.router), DeviceOwners: routerInterfaceOwners})
		// Without networks the filter would search every tenant's ports.
		if err != nil || len(interfaces) == 0 {
			return neutron.Port{}, err
		}
		for _, port := range interfaces {
			filter.NetworkIDs = append(filter.NetworkIDs, port.NetworkID)
		}
	}
	ports, err := s.options.Server.Ports(ctx, filter)
	if err != nil || len(ports) != 1 {
		return neutron.Port{}, err
	}
	return ports[0], nil
}

// askStockAgent releases the caller's slot in lookups once the agent has begun to answer.
func (s *Service) askStockAgent(w http.ResponseWriter, request *http.Request, who client, lookups *budget.Slots) result {
	request.URL.Scheme, request.URL.Host = "http", "localhost"
	// The spelling is kept as the stock proxies send it.
	if who.router != "" {
		request.Header[headerRouter] = []string{string(who.router)}
	} else {
		request.Header[headerNetwork] = []string{string(who.network)}
	}
	release := sync.OnceFunc(func() { lookups.Release(1) })
	defer release()
	response, err := s.transport.RoundTrip(request)
	release()
	return s.relay(w, "the metadata agent at "+s.options.Socket.Path, response, err)
}

var errForbidden = errors.New("403 Forbidden: is metadata_proxy_shared_secret the same as Nova's?")

// relay passes on a good answer, and of any other only the status: an error page may tell of the cloud's inside.
func (s *Service) relay(w http.ResponseWriter, upstream string, response *http.Response, err error) result {
	s.upstreamFault.note(s.log, upstream, err)
	if errors.Is(err, context.DeadlineExceeded) || errors.Is(err, os.ErrDeadlineExceeded) {
		return refuse(w, http.StatusGatewayTimeout, upstreamFailed)
	} else if err != nil {
		return refuse(w, http.StatusServiceUnavailable, upstreamFailed)
	}
	defer response.Body.Close()
	switch status := response.StatusCode; status {
	case http.StatusOK:
		s.secretFault.note(s.log, upstream, nil)
	case http.StatusForbidden:
		s.secretFault.note(s.log, upstream, errForbidden)
		return refuse(w, status, upstreamDenied)
	case http.StatusBadRequest, http.StatusNotFound, http.StatusConflict:
		return refuse(w, status, upstreamDenied)
	case http.StatusBadGateway, http.StatusServiceUnavailable, http.StatusGatewayTimeout:
		return refuse(w, status, upstreamFailed)
	default:
		return refuse(w, http.StatusInternalServerError, upstreamFailed)
	}
	for _, name := range []string{"Content-Type", "Content-Length", "Content-Encoding"} {
		w.Header()[name] = response.Header[name]
	}
	if _, err := io.Copy(w, response.Body); err != nil {
		// A guest must not take half of its user data for all of it.
		if conn, _, err := http.NewResponseController(w).Hijack(); err == nil {
			_ = conn.Close()
		}
		return upstreamFailed
	}
	return answered
}
