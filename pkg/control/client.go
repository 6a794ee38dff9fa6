package control

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"

	"netagent/pkg/inspect"
)

// Client is the path of a daemon's socket.
type Client string

// Status asks for the state of the daemon and of all that it serves.
func (c Client) Status(ctx context.Context) (Status, error) {
	return call[Status](ctx, c, http.MethodGet, "/status")
}

// Show asks for a router, a network, or a port's network. The error is as for Resolve.
func (c Client) Show(ctx context.Context, query inspect.Query) (inspect.Detail, error) {
	return call[inspect.Detail](ctx, c, http.MethodGet, "/show?"+QueryValues(query).Encode())
}

// Diff asks where the host is not what the server wants. A query without text stands for all.
func (c Client) Diff(ctx context.Context, query inspect.Query) ([]inspect.Difference, error) {
	return call[[]inspect.Difference](ctx, c, http.MethodGet, "/diff?"+QueryValues(query).Encode())
}

// Command is something that the daemon can be told to do.
type Command string

// The commands.
const (
	Resync      Command = "resync"
	Drain       Command = "drain"
	Undrain     Command = "undrain"
	ConfirmHost Command = "confirm-host"
)

// Send has the daemon carry out a command.
func (c Client) Send(ctx context.Context, command Command) error {
	_, err := call[struct{}](ctx, c, http.MethodPost, "/"+string(command))
	return err
}

// Profile copies one of Go's profiles, such as "heap" or "profile?seconds=30".
func (c Client) Profile(ctx context.Context, name string, to io.Writer) error {
	body, err := c.request(ctx, http.MethodGet, "/debug/pprof/"+name)
	if err != nil {
		return err
	}
	defer body.Close()
	_, err = io.Copy(to, body)
	return err
}

func call[T any](ctx context.Context, c Client, method, target string) (result T, _ error) {
	body, err := c.request(ctx, method, target)
	if err != nil {
		return result, err
	}
	defer body.Close()
	if err := json.NewDecoder(body).Decode(&result); err != nil {
		return result, fmt.Errorf("read the daemon's answer: %w", err)
	}
	return result, nil
}

// daemonError is an error that the daemon sent.
type daemonError struct {
	status int
	text   string
}

func (r daemonError) Error() string { return r.text }

func (r daemonError) Is(target error) bool {
	return target == map[int]error{
		http.StatusGone: inspect.ErrNotFound, http.StatusMultipleChoices: inspect.ErrAmbiguous, http.StatusBadRequest: inspect.ErrBadQuestion,
	}[r.status]
}

func (c Client) request(ctx context.Context, method, target string) (io.ReadCloser, error) {
	request, err := http.NewRequestWithContext(ctx, method, "http://netagent"+target, nil)
	if err != nil {
		return nil, err
	}
	transport := &http.Transport{DisableKeepAlives: true, DialContext: c.dial}
	response, err := transport.RoundTrip(request)
	if err != nil {
		if ctx.Err() != nil {
			return nil, fmt.Errorf("the daemon on %s did not answer in time", c)
		}
		return nil, err
	}
	if response.StatusCode != http.StatusOK {
		defer response.Body.Close()
		text, _ := io.ReadAll(response.Body)
		return nil, daemonError{response.StatusCode, strings.TrimSpace(string(text))}
	}
	return response.Body, nil
}

func (c Client) dial(ctx context.Context, _, _ string) (net.Conn, error) {
	if err := checkLength(string(c)); err != nil {
		return nil, err
	}
	conn, err := new(net.Dialer).DialContext(ctx, "unix", string(c))
	return conn, explainDial(string(c), err)
}
