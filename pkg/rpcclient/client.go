// Package rpcclient speaks oslo.messaging's RPC over one AMQP connection to RabbitMQ: it calls, casts and serves.
//
// Nothing is held back across an outage. While there is no connection, calls fail at once, and whoever needs to
// catch up learns of each new connection from [Client.Connected].
package rpcclient

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	"netagent/internal/wait"
)

// Errors that callers branch on.
var (
	// ErrTimeout means that no reply came in time. The call may still have run.
	ErrTimeout = errors.New("no reply in time")
	// ErrUnavailable means that the broker cannot take the message now, or went away while a call waited.
	ErrUnavailable = errors.New("the broker is unavailable")
	// ErrNoRoute means that the broker has no queue for the target: its server has not connected yet.
	ErrNoRoute = errors.New("no server listens on the topic")
)

// RemoteError is an exception that the other side raised. No class hierarchy travels with it.
type RemoteError struct {
	// Class and Module are Python's names, such as "KeyError" and "builtins".
	Class, Module, Message string
}

// Error returns the class and the message.
func (e *RemoteError) Error() string { return e.Class + ": " + e.Message }

// Target addresses one server of a topic by name, all of them if Fanout is set, and else any one.
type Target struct {
	Topic  string
	Server string
	Fanout bool
}

// key is both the routing key and the queue's name.
func (t Target) key() string {
	if t.Server == "" || t.Fanout {
		return t.Topic
	}
	return t.Topic + "." + t.Server
}

func (t Target) fanoutExchange() string { return t.Topic + "_fanout" }

func (t Target) check() error {
	if t.Topic == "" || len(t.key()) > maxNameLength || len(t.fanoutExchange()) > maxNameLength {
		return fmt.Errorf("the queue name %.64q is empty or too long", t.key())
	}
	return nil
}

// Status is the state of the connection.
type Status struct {
	// Connected means that the queues are consumed and that calls can be made, unless Blocked is set.
	Connected bool
	// Broker is the host and port in use, or last tried.
	Broker string
	// Since is when Connected last changed.
	Since time.Time
	// Blocked is the broker's reason, while a resource alarm makes it refuse messages.
	Blocked string
	// WaitingFor names a queue of this host while another consumer is on it.
	WaitingFor string
	// LastError is why the last connection ended or failed. It stays after a recovery.
	LastError error
	// Connections counts the connections that became ready.
	Connections uint64
	// BadMessages counts the messages that were malformed, oversized or for an unknown method.
	BadMessages uint64
}

// Client is one connection, shared by all callers and endpoints. Its methods are safe for concurrent use.
type Client struct {
	options   Options
	brokers   []broker
	listeners []listener
	timeouts  timeouts
	complain  *complaints
	warned    sync.Map

	mu      sync.Mutex
	started bool
	status  Status
	session *session      // nil unless ready
	ready   chan struct{} // closed when session is next set
}

// New checks the options and opens nothing.
func New(options Options) (*Client, error) {
	brokers, ignored, err := options.parseTransportURL()
	if err != nil {
		return nil, fmt.Errorf("transport_url: %w", err)
	}
	if err := options.complete(); err != nil {
		return nil, err
	}
	if options.TLS {
		if _, err := options.tlsConfig(""); err != nil {
			return nil, err
		}
	}
	for _, key := range ignored {
		options.Logger.Warn("an option in transport_url has no effect", "option", key)
	}
	// Agents that share a transport_url should not all start on its first host.
	shuffle(brokers)
	return &Client{
		options:  options,
		brokers:  brokers,
		timeouts: timeouts{base: options.ResponseTimeout, limit: options.MaxResponseTimeout},
		complain: newComplaints(options.Logger),
		status:   Status{Since: time.Now()},
		ready:    make(chan struct{}),
	}, nil
}

func shuffle(brokers []broker) {
	rand.Shuffle(len(brokers), func(i, j int) { brokers[i], brokers[j] = brokers[j], brokers[i] })
}

// Status returns the state of the connection.
func (c *Client) Status() Status {
	c.mu.Lock()
	defer c.mu.Unlock()
	status := c.status
	status.BadMessages = c.complain.count.Load()
	return status
}

func (c *Client) update(change func(*Status)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	change(&c.status)
}

// Connected waits until the client is connected and consumes its queues, and returns a channel that is closed when
// that connection ends. Messages may have been lost between one connection and the next.
func (c *Client) Connected(ctx context.Context) (lost <-chan struct{}, err error) {
	for ctx.Err() == nil {
		c.mu.Lock()
		current, ready := c.session, c.ready
		c.mu.Unlock()
		if current != nil && current.ctx.Err() == nil {
			return current.ctx.Done(), nil
		}
		select {
		case <-ready:
		case <-ctx.Done():
		}
	}
	return nil, ctx.Err()
}

// usable returns the session that can take a message now, or the reason why there is none.
func (c *Client) usable() (*session, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.status.WaitingFor != "":
		return nil, fmt.Errorf("%w: another agent consumes %s", ErrUnavailable, c.status.WaitingFor)
	case c.session == nil:
		return nil, fmt.Errorf("%w: %w", ErrUnavailable, cmp.Or(c.status.LastError, errors.New("not connected yet")))
	case c.status.Blocked != "":
		return nil, fmt.Errorf("%w: it blocks publishers: %s", ErrUnavailable, c.status.Blocked)
	}
	return c.session, nil
}

const (
	firstPause = 50 * time.Millisecond
	longPause  = 2 * time.Second
	// A connection that ends sooner than this belongs to the same outage, and is retried as slowly.
	steadyAfter = 10 * time.Second
)

// Run keeps the client connected, over all hosts in turn, until ctx ends. It then returns nil. It fails only
// if it is called twice, or if a served target is invalid.
func (c *Client) Run(ctx context.Context) error {
	c.mu.Lock()
	again := c.started
	c.started = true
	c.mu.Unlock()
	if again {
		return errors.New("rpcclient: Run was called twice")
	}
	for _, l := range c.listeners {
		if err := l.target.check(); err != nil {
			return err
		}
	}

	log := &outageLog{log: c.options.Logger}
	var previous leftovers
	pause := firstPause
	for {
		for _, host := range c.brokers {
			steady, err := c.connect(ctx, host, &previous, log)
			if ctx.Err() != nil {
				return nil //nolint:nilerr // Being told to stop is no fault.
			}
			if steady {
				pause = firstPause
				log.reset()
			}
			log.failed(host, err)
		}
		wait.For(ctx, pause/2+rand.N(pause/2))
		pause = min(2*pause, longPause)
		if c.options.FailoverStrategy == "shuffle" {
			shuffle(c.brokers)
		}
	}
}

// connect runs one connection from its dial to its end.
func (c *Client) connect(ctx context.Context, host broker, previous *leftovers, log *outageLog) (steady bool, err error) {
	c.update(func(status *Status) { status.Broker = host.String() })
	var readyAt time.Time
	link, err := dial(ctx, &c.options, host)
	if err == nil {
		s := newSession(ctx, c, link)
		if err = during(stageDeclare, s.prepare(previous)); err == nil {
			readyAt = time.Now()
			*previous = s.leftovers
			c.adopt(s)
			log.connected(host)
			err = during(stageRun, s.watch())
		}
		s.end(err)
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	if c.session != nil {
		c.session, c.status.Connected, c.status.Since = nil, false, time.Now()
	}
	c.status.Blocked, c.status.WaitingFor = "", ""
	if ctx.Err() == nil {
		c.status.LastError = fmt.Errorf("%s: %w", host, err)
	}
	return !readyAt.IsZero() && time.Since(readyAt) > steadyAfter, err
}

func (c *Client) adopt(s *session) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.session, c.status.Connected, c.status.Since = s, true, time.Now()
	c.status.Connections++
	close(c.ready)
	c.ready = make(chan struct{})
}

// Probe logs in to each host of the transport_url once, and declares and consumes nothing. It returns the outcome
// by host and port, with nil for a login that worked.
func (c *Client) Probe(ctx context.Context) map[string]error {
	options := c.options
	brokers, _, _ := options.parseTransportURL() // Run may be shuffling c.brokers.
	outcomes := make([]error, len(brokers))
	var group sync.WaitGroup
	for i, host := range brokers {
		group.Go(func() {
			var link *link
			if link, outcomes[i] = dial(ctx, &c.options, host); outcomes[i] == nil {
				link.close(func() {})
			}
		})
	}
	group.Wait()
	byHost := make(map[string]error)
	for i, host := range brokers {
		byHost[host.String()] = errors.Join(byHost[host.String()], outcomes[i])
	}
	return byHost
}
