package rpcclient

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"time"
)

// Request is a call or a cast. It runs with an administrator's context.
type Request struct {
	Target Target
	Method string
	// Version is the lowest version of the endpoint that will do; 1.0 by default.
	Version string
	// Namespace is that of the endpoint; most have none.
	Namespace string
	// Args encodes to a JSON object of keyword arguments, or is nil.
	Args any
	// Timeout, if set, replaces the response timeout, and does not grow.
	Timeout time.Duration
	// Urgent sends the request ahead of those that wait.
	Urgent bool
}

// Call returns the JSON text of the result, which may be null. Each timeout doubles the next one of the same method,
// up to the maximum. An exception comes back as a [*RemoteError].
func (c *Client) Call(ctx context.Context, r Request) (json.RawMessage, error) {
	started, method := time.Now(), r.Target.Topic+"/"+r.Method
	timeout := cmp.Or(r.Timeout, c.timeouts.of(method))
	result, err := c.send(ctx, r, false, timeout)
	if err == nil && result == nil {
		err = errors.New("bad reply: it has no result")
	}
	took := time.Since(started)
	if r.Timeout == 0 {
		c.timeouts.learn(method, timeout, took, err)
	}
	if c.options.Observe != nil {
		c.options.Observe(r.Method, took, err)
	}
	if err != nil {
		return nil, fmt.Errorf("call %s: %w", r.Method, err)
	}
	return result, nil
}

// Cast returns once the broker has taken the message. Whether anyone handles it stays unknown. The agents only call, and
// tests play the server with this.
func (c *Client) Cast(ctx context.Context, r Request) error {
	if _, err := c.send(ctx, r, true, cmp.Or(r.Timeout, c.options.ResponseTimeout)); err != nil {
		return fmt.Errorf("cast %s: %w", r.Method, err)
	}
	return nil
}

func (c *Client) send(ctx context.Context, r Request, cast bool, timeout time.Duration) (json.RawMessage, error) {
	if r.Target.Fanout && !cast {
		return nil, errors.New("a fanout cannot be called")
	}
	if err := cmp.Or(r.Target.check(), ctx.Err()); err != nil {
		return nil, err
	}
	s, err := c.usable()
	if err != nil {
		return nil, err
	}
	return s.send(ctx, c.options.Exchange, r, cast, timeout)
}

func (s *session) send(ctx context.Context, exchange string, r Request, cast bool, timeout time.Duration) (json.RawMessage, error) {
	args, err := json.Marshal(r.Args)
	if err != nil {
		return nil, fmt.Errorf("encode the arguments: %w", err)
	}
	if string(args) == "null" {
		args = []byte("{}")
	}
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, fmt.Errorf("%w (%s)", ErrTimeout, timeout))
	defer cancel()

	w := &waiter{id: newID(), cast: cast, done: make(chan error, 1)}
	inner := request{Method: r.Method, Args: args, Version: r.Version, Namespace: r.Namespace, UniqueID: newID()}
	if !cast {
		inner.MessageID, inner.ReplyTo = w.id, s.replyQueue
	}
	message := outgoing{exchange: exchange, key: r.Target.key(), waiter: w}
	if r.Target.Fanout {
		message.exchange, message.fanout = r.Target.fanoutExchange(), &r.Target
	}
	message.publishing, err = seal(inner.asAdmin(), s.options.compresses(), maxRequestSize)
	if err != nil {
		return nil, err
	}
	message.publishing.MessageId = w.id
	if !cast {
		// A server that comes back should not work through calls that no one waits for.
		deadline, _ := ctx.Deadline()
		message.publishing.Expiration = strconv.FormatInt(max(time.Until(deadline).Milliseconds(), 1), 10)
	}
	return s.outbox.send(ctx, message, r.Urgent)
}

// timeouts holds the response timeout of each method that has needed more than the base.
type timeouts struct {
	base, limit time.Duration

	mu     sync.Mutex
	raised map[string]time.Duration
}

func (t *timeouts) of(method string) time.Duration {
	t.mu.Lock()
	defer t.mu.Unlock()
	return max(t.raised[method], t.base)
}

// learn doubles the timeout that a call ran into, so that calls that time out together double it once. Quick
// answers halve it again, or one outage would leave each later lost call waiting for minutes.
func (t *timeouts) learn(method string, allowed, took time.Duration, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case errors.Is(err, ErrTimeout):
		if t.raised == nil {
			t.raised = make(map[string]time.Duration)
		}
		t.raised[method] = max(t.raised[method], min(2*allowed, t.limit))
	case err == nil && took < t.raised[method]/4:
		t.raised[method] /= 2
	}
}
