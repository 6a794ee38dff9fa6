package metadata

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/netip"
	"net/url"
	"strings"
	"sync"
	"time"

	"netagent/pkg/guest"
	"netagent/pkg/guest/budget"
	"netagent/pkg/neutron"
)

// Result is how a request ended. It names a counter.
type Result string

// The results.
const (
	Answered       Result = "answered"
	UnknownGuest   Result = "unknown_guest"
	BadRequest     Result = "bad_request"
	RateLimited    Result = "rate_limited"
	Overloaded     Result = "overloaded"
	LookupFailed   Result = "lookup_failed"
	UpstreamDenied Result = "upstream_denied"
	UpstreamFailed Result = "upstream_failed"
)

var results = []Result{Answered, UnknownGuest, BadRequest, RateLimited, Overloaded, LookupFailed, UpstreamDenied, UpstreamFailed}

// Origin is the router or the network on which a request arrived.
type Origin struct{ Router, Network neutron.ID }

// Request is all that is passed on of a guest's request.
type Request struct {
	Origin
	Source netip.Addr
	Method string
	// Target has only a path and a query.
	Target url.URL
	Body   []byte
	// ConnectTimeout is for a connection to Nova or the stock agent.
	ConnectTimeout time.Duration
}

// Response is an answer or, without a Body, only a status.
type Response struct {
	Status int
	Result Result
	Header http.Header
	Body   io.ReadCloser
}

func refuse(w http.ResponseWriter, status int, why Result) Result {
	http.Error(w, http.StatusText(status), status)
	return why
}

func (s *Server) answerGuest(ctx context.Context, w http.ResponseWriter, r *http.Request) Result {
	conn := r.Context().Value(connKey{}).(*guestConn)
	conn.timer.Stop()
	ctx, reply, finish := newTimedReply(ctx, w, conn.timeouts)
	defer finish()
	l, source := conn.listener, conn.Peer.Addr()
	if !l.allow(source) {
		return refuse(reply, http.StatusTooManyRequests, RateLimited)
	}
	if !awaitTurn(ctx, conn.timeouts, func(ctx context.Context) bool { return l.rate.Wait(ctx, source) }) {
		return refuse(reply, http.StatusServiceUnavailable, Overloaded)
	}
	return s.answer(ctx, reply, r, l.origin, source, l.lookups)
}

func (s *Server) answer(ctx context.Context, w *timedReply, r *http.Request, origin Origin, source netip.Addr, lookups *budget.Slots) Result {
	request, status := ReadRequest(w.Unwrap(), r)
	if request == nil {
		return refuse(w, status, BadRequest)
	}
	w.requestRead()
	request.Origin, request.Source = origin, source
	request.ConnectTimeout = w.timeouts.Connect
	if !awaitTurn(ctx, w.timeouts, func(ctx context.Context) bool { return lookups.Wait(ctx, source) }) {
		return refuse(w, http.StatusServiceUnavailable, Overloaded)
	}
	lookedUp := sync.OnceFunc(func() { lookups.Release(source, 1) })
	defer lookedUp()
	w.awaitServer()
	response := s.options.Ask(ctx, request, lookedUp)
	lookedUp()
	return relay(w, response)
}

func awaitTurn(ctx context.Context, timeouts guest.MetadataTimeouts, await func(context.Context) bool) bool {
	ctx, cancel := context.WithTimeout(ctx, timeouts.Turn())
	defer cancel()
	return await(ctx)
}

// ReadRequest copies the method, path, query and body, and nothing else. It returns a status for what it refuses.
func ReadRequest(w http.ResponseWriter, r *http.Request) (*Request, int) {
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
	target := url.URL{Path: r.URL.Path, RawPath: r.URL.RawPath, RawQuery: r.URL.RawQuery}
	return &Request{Method: r.Method, Target: target, Body: body}, 0
}

func relay(w http.ResponseWriter, response Response) Result {
	if response.Body == nil {
		return refuse(w, response.Status, response.Result)
	}
	defer response.Body.Close()
	for _, name := range []string{"Content-Type", "Content-Length", "Content-Encoding"} {
		w.Header()[name] = response.Header[name]
	}
	if _, err := io.Copy(w, response.Body); err != nil {
		// A guest must not take half of its user data for all of it.
		if conn, _, err := http.NewResponseController(w).Hijack(); err == nil {
			_ = conn.Close()
		}
		return UpstreamFailed
	}
	return response.Result
}
