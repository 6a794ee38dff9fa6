// Package ovsdb is a small client for Open vSwitch's database (RFC 7047): enough to plug and unplug ports.
package ovsdb

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"netagent/internal/panics"
	"netagent/internal/retry"
)

// longestWait bounds a call, however long Timeout is and however many batches are ahead.
const longestWait = 40 * time.Second

// ErrUnreachable is matched by the errors of a client that has no connection.
var ErrUnreachable = errors.New("OVSDB is unreachable")

// ErrSwitchSilent means that a wait ran out. The change may still be made.
var ErrSwitchSilent = errors.New("ovs-vswitchd did not act on the change in time: is it running?")

// Options configures a Client. All but the files are required.
type Options struct {
	// Remote is unix:PATH, tcp:HOST:PORT or ssl:HOST:PORT, or several with commas between.
	Remote                    string
	KeyFile, CertFile, CAFile string
	// Timeout bounds each wait for ovsdb-server and for ovs-vswitchd.
	Timeout time.Duration
	Logger  *slog.Logger
	// These are called once the cache shows the news, and must not block. A port's tag is no change, and a port is
	// wired when it leaves the dead VLAN.
	Connected              func()
	PortChanged, PortWired func(name string)
}

// Client answers questions from a cache that the server keeps current, and sends the edits of concurrent callers as
// one transaction. While the connection is down the cache holds what was last known. It is safe for concurrent use.
type Client struct {
	options Options
	edits   chan *edit
	// longestWait is the constant, but for tests.
	longestWait time.Duration
	// tried is closed when the first attempt to connect has ended, either way.
	tried     chan struct{}
	markTried func()

	mu    sync.Mutex
	cache *cache
	// down is nil while connected. lost is closed when that connection ends.
	down error
	lost chan struct{}
}

// New returns a client that connects when it runs.
func New(options Options) *Client {
	c := &Client{options: options, edits: make(chan *edit), tried: make(chan struct{}), cache: newCache(), longestWait: longestWait}
	c.markTried = sync.OnceFunc(func() { close(c.tried) })
	c.down = c.unreachable(errors.New("not connected yet"))
	return c
}

func (c *Client) unreachable(cause error) error {
	return fmt.Errorf("%w at %s: %w", ErrUnreachable, c.options.Remote, cause)
}

// Run keeps the connection until the context ends.
func (c *Client) Run(ctx context.Context) {
	backoff := retry.Backoff{First: 100 * time.Millisecond, Max: 2 * time.Second}
	fault := retry.Fault{Log: c.options.Logger, Begins: "OVSDB is unreachable: ports stay as they are", Ends: "OVSDB is reachable again"}
	connected := func() {
		fault.Note(nil, "remote", c.options.Remote)
		backoff.Reset()
		c.markTried()
		c.options.Connected()
	}
	for {
		// A new connection builds the cache anew, so that also mends what a panic has left.
		err := panics.Catch(func() error { return c.serve(ctx, connected) })
		c.mu.Lock()
		if c.down == nil {
			close(c.lost)
		}
		c.down = c.unreachable(err)
		c.mu.Unlock()
		c.markTried()
		if ctx.Err() == nil {
			fault.Note(err, "remote", c.options.Remote)
			backoff.Wait(ctx)
		}
		if ctx.Err() != nil {
			return
		}
	}
}

// Ready returns nil if the cache is current. It waits only for the first attempt to connect.
func (c *Client) Ready(ctx context.Context) error {
	select {
	case <-c.tried:
	case <-time.After(min(c.options.Timeout, c.longestWait)):
		c.markTried() // or each port of a plan would wait in turn
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.down
}

// Bridge looks a bridge up.
func (c *Client) Bridge(name string) (Bridge, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, bridge := range c.cache.bridges {
		if bridge.Name == name {
			return bridge, true
		}
	}
	return Bridge{}, false
}

// Port looks a port up, on any bridge.
func (c *Client) Port(name string) (Port, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if port := c.cache.ports[name]; port != nil && port.portUUID != "" && port.interfaceUUID != "" {
		return *port, true
	}
	return Port{}, false
}

// HasMAC reports whether any port has this attached-mac.
func (c *Client) HasMAC(mac [6]byte) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.cache.macs[mac] > 0
}

// Owned lists an owner's ports by name.
func (c *Client) Owned(owner string) (ports []Port) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for port := range c.cache.owned[owner] {
		ports = append(ports, *port)
	}
	slices.SortFunc(ports, func(a, b Port) int { return cmp.Compare(a.Name, b.Name) })
	return ports
}

// Owners lists all that own a port.
func (c *Client) Owners() []string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Collect(maps.Keys(c.cache.owned))
}
