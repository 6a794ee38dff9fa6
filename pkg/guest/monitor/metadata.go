package monitor

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"sync"

	"netagent/internal/panics"
	"netagent/pkg/guest"
	"netagent/pkg/guest/link"
	"netagent/pkg/guest/metadata"
)

// maxExchanges is far above what the guests' own limits let through.
const maxExchanges = 4096

// askMetadata returns the stream on which the answer will come. The process ends the request by closing that.
func (m *Monitor) askMetadata(p *process, request metadata.Request) (link.Files, error) {
	if _, err := request.URL(); err != nil {
		return link.Files{}, err
	}
	if !request.Source.IsValid() || request.Source.Zone() != "" || (request.Router == "") == (request.Network == "") {
		return link.Files{}, errors.New("the request has no source or origin")
	}
	select {
	case m.exchanges <- struct{}{}:
	default:
		return link.Files{}, errors.New("too many requests are under way")
	}
	stream, theirs, err := link.Pair()
	if err != nil {
		<-m.exchanges
		return link.Files{}, err
	}
	ctx, cancel := context.WithCancelCause(context.Background())
	// The loss of the link is no fault of Neutron's or Nova's.
	unwatch := context.AfterFunc(p.conn.Life(), func() { cancel(nil) })
	go func() {
		_, _ = stream.Read(make([]byte, 1))
		cancel(context.DeadlineExceeded) // the process hangs up only when a timeout has passed
	}()
	go func() {
		defer func() { <-m.exchanges }()
		defer unwatch()
		defer stream.Close()
		defer context.AfterFunc(ctx, func() { _ = stream.Close() })()
		panics.Log("a metadata request", func() { m.answerMetadata(ctx, p, &request, stream) })
	}()
	return link.Files{FDs: []int{theirs}}, nil
}

func (m *Monitor) answerMetadata(ctx context.Context, p *process, request *metadata.Request, stream *net.UnixConn) {
	lookedUp := sync.OnceFunc(func() { _, _ = stream.Write([]byte{0}) })
	answer := metadata.Response{Status: http.StatusServiceUnavailable, Result: metadata.LookupFailed}
	if ask := m.askerOf(ctx, p, request); ask != nil {
		// A hang-up would have the process ask again, for ever.
		panics.Log("a metadata request", func() { answer = ask(ctx, request, lookedUp) })
	}
	response := &http.Response{StatusCode: answer.Status, ProtoMajor: 1, ProtoMinor: 1, Header: http.Header{}}
	if answer.Body != nil {
		defer answer.Body.Close()
		response.Header = answer.Header.Clone()
		response.Header.Set(link.LengthHeader, answer.Header.Get("Content-Length"))
		// In chunks, so that the process can tell a body that is cut from a whole one.
		response.Body, response.ContentLength, response.TransferEncoding = io.NopCloser(answer.Body), -1, []string{"chunked"}
	} else if m.exiting() {
		return // the exit may be the cause, and the next agent is asked
	}
	response.Header.Set(link.ResultHeader, string(answer.Result))
	lookedUp()
	_ = response.Write(stream)
}

// askerOf returns nil unless the request's origin is served where it says that it came from.
func (m *Monitor) askerOf(ctx context.Context, p *process, request *metadata.Request) AskFunc {
	key := guest.Key{Service: guest.Metadata, Namespace: request.Namespace}
	if request.Namespace == "" {
		key.Service = guest.MetadataProxies
	}
	wanted, err := m.awaitWanted(ctx, p, key)
	if err != nil {
		return nil
	}
	if served := wanted.Metadata; served != nil && request.Origin != (metadata.Origin{Router: served.RouterID, Network: served.NetworkID}) {
		return nil
	}
	return wanted.Ask
}
