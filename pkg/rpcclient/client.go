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

	"netagent/internal/panics"
	"netagent/internal/retry"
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
	// Connected means that calls can be made, unless Blocked is set, and that all but the Missing listeners hear.
	Connected bool
	// Broker is the host and port in use, or last tried.
	Broker string
	// Since is when Connected last changed.
	Since time.Time
	// Blocked is the broker's reason, while a resource alarm makes it refuse messages.
	Blocked string
	// WaitingFor names a queue of this host while another agent consumes it.
	WaitingFor string
	// Missing lists, by name, the listeners that cannot be set up on this connection. They are tried again.
	Missing []MissingListener
	// LastError is why the last connection ended or failed. It stays after a recovery.
	LastError error
	// Connections counts the connections that became ready.
	Connections uint64
	// BadMessages counts the messages that were malformed, oversized or for an unknown method.
	BadMessages uint64
}

// MissingListener is a served target whose messages may not arrive.
type MissingListener struct {
	// Name is that of its queue, or of its fanout exchange.
	Name string
	Err  error
}

// Client is one connection, shared by all callers and endpoints. Its methods are safe for concurrent use.
type Client struct {
	options      Options
	brokers      []broker
	listeners    []listener
	timeouts     timeouts
	badMessages  *badMessageLog
	warned       sync.Map
	queueCleaner *queueCleaner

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
		options:      options,
		brokers:      brokers,
		timeouts:     timeouts{base: options.ResponseTimeout, limit: options.MaxResponseTimeout},
		badMessages:  newBadMessageLog(options.Logger),
		queueCleaner: newQueueCleaner(),
		status:       Status{Since: time.Now()},
		ready:        make(chan struct{}),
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
	status.BadMessages = c.badMessages.count.Load()
	if c.session != nil {
		status.Missing = c.session.listenerFaults.missing()
	}
	return status
}

func (c *Client) update(change func(*Status)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	change(&c.status)
}

func (c *Client) warnOnce(message string, attributes ...any) {
	if _, repeated := c.warned.LoadOrStore(fmt.Sprint(message, attributes), true); !repeated {
		c.options.Logger.Warn(message, attributes...)
	}
}

// Connected waits until the client is connected, and returns a channel that is closed when messages may have been
// lost: when that connection ends, or a missing listener comes back. Call it again then, and catch up.
func (c *Client) Connected(ctx context.Context) (lost <-chan struct{}, err error) {
	for ctx.Err() == nil {
		c.mu.Lock()
		current, ready := c.session, c.ready
		c.mu.Unlock()
		if current != nil && current.ctx.Err() == nil {
			return current.listenerFaults.gap(), nil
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
	firstBackoff      = 50 * time.Millisecond
	maxConnectBackoff = 2 * time.Second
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
	var group sync.WaitGroup
	defer group.Wait()
	group.Go(func() { panics.Restart(ctx, "the removal of old queues", func() { c.queueCleaner.run(ctx, c) }) })
	var previous predecessor
	backoff := retry.Backoff{First: firstBackoff, Max: maxConnectBackoff}
	for {
		for _, host := range c.brokers {
			steady, err := c.connect(ctx, host, &previous, log)
			if ctx.Err() != nil {
				return nil //nolint:nilerr // Being told to stop is no fault.
			}
			if steady {
				backoff.Reset()
				log.reset()
			}
			log.failed(host, err)
		}
		backoff.Wait(ctx)
		if c.options.FailoverStrategy == "shuffle" {
			shuffle(c.brokers)
		}
	}
}

// connect runs one connection from its dial to its end.
func (c *Client) connect(ctx context.Context, host broker, previous *predecessor, log *outageLog) (steady bool, err error) {
	c.update(func(status *Status) { status.Broker = host.String() })
	var readyAt time.Time
	var s *session
	err = panics.Catch(func() error {
		link, err := dial(ctx, &c.options, host)
		if err != nil {
			return err
		}
		c.queueCleaner.use(host)
		s = newSession(ctx, c, host, link)
		if err := s.prepare(*previous); err != nil {
			return during(stageDeclare, err)
		}
		readyAt = time.Now()
		c.queueCleaner.discard(previous.replyQueue)
		c.adopt(s)
		log.connected(host)
		return during(stageRun, s.watch())
	})
	if s != nil {
		if left := s.end(err); readyAt.IsZero() {
			c.queueCleaner.discard(left.replyQueue)
		} else {
			*previous = left
		}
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
