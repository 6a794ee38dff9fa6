package metadata

import (
	"context"
	"io"
	"net/http"
	"net/netip"
	"sync"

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
	if !awaitTurn(ctx, conn.timeouts, func(ctx context.Context) bool { return conn.owner.rate.Wait(ctx, source) }) {
		return refuse(reply, http.StatusServiceUnavailable, Overloaded)
	}
	return s.answer(ctx, reply, r, sender{l.namespace, conn.owner.origin, source, conn.mac}, conn.owner.lookups)
}

// sender is what is known of a request apart from its bytes.
type sender struct {
	namespace string
	origin    Origin
	source    netip.Addr
	mac       *neutron.MAC
}

func (s *Server) answer(ctx context.Context, w *timedReply, r *http.Request, from sender, lookups *budget.Slots) Result {
	request, status := ReadRequest(w.Unwrap(), r)
	if request == nil {
		return refuse(w, status, BadRequest)
	}
	w.requestRead()
	request.Namespace, request.Origin, request.Source = from.namespace, from.origin, from.source
	request.SourceMAC = from.mac
	request.ConnectTimeout = w.timeouts.Connect
	if !awaitTurn(ctx, w.timeouts, func(ctx context.Context) bool { return lookups.Wait(ctx, from.source) }) {
		return refuse(w, http.StatusServiceUnavailable, Overloaded)
	}
	lookedUp := sync.OnceFunc(func() { lookups.Release(from.source, 1) })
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
