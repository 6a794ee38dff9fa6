package server

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net/http"
	"time"

	"netagent/internal/wait"
	"netagent/pkg/guest/link"
	"netagent/pkg/guest/metadata"
)

// askAgainInterval lets an agent that has hung up finish its exit.
const askAgainInterval = 20 * time.Millisecond

var errHungUp = errors.New("the agent has ended")

// askMetadata waits through a restart: what one agent has not begun to answer, the next is asked.
func (a *agents) askMetadata(ctx context.Context, request *metadata.Request, lookedUp func()) metadata.Response {
	response, err := a.askMetadataOnce(ctx, request, lookedUp)
	for errors.Is(err, errHungUp) && ctx.Err() == nil {
		wait.For(ctx, askAgainInterval)
		response, err = a.askMetadataOnce(ctx, request, lookedUp)
	}
	return response
}

func (a *agents) askMetadataOnce(ctx context.Context, request *metadata.Request, lookedUp func()) (metadata.Response, error) {
	unavailable := metadata.Response{Status: http.StatusServiceUnavailable, Result: metadata.LookupFailed}
	files, err := ask(ctx, a, link.AskMetadata, *request)
	if err != nil || len(files.FDs) != 1 {
		return unavailable, err
	}
	stream, err := link.FromFD(files.FDs[0])
	if err != nil {
		return unavailable, err
	}
	// The agent takes the hang-up for the end of the wait.
	stop := context.AfterFunc(ctx, func() { _ = stream.Close() })
	hangUp := closer(func() error { stop(); return stream.Close() })

	reader := bufio.NewReader(stream)
	if _, err := reader.ReadByte(); err != nil {
		return unavailable, errors.Join(errHungUp, hangUp())
	}
	lookedUp()
	response, err := http.ReadResponse(reader, &http.Request{Method: request.Method}) //nolint:bodyclose // Closing it would read on; the stream is closed.
	if err != nil {
		return metadata.Response{Status: http.StatusGatewayTimeout, Result: metadata.UpstreamFailed}, errors.Join(errHungUp, hangUp())
	}
	answer := metadata.Response{Status: response.StatusCode, Result: metadata.Result(response.Header.Get(link.ResultHeader))}
	if answer.Status != http.StatusOK {
		return answer, hangUp()
	}
	answer.Header = response.Header
	if length := response.Header.Get(link.LengthHeader); length != "" {
		answer.Header.Set("Content-Length", length)
	}
	answer.Body = struct {
		io.Reader
		io.Closer
	}{response.Body, hangUp}
	return answer, nil
}

type closer func() error

func (c closer) Close() error { return c() }
