package ovsdb

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"golang.org/x/sync/errgroup"

	"netagent/internal/panics"
	"netagent/internal/wait"
)

const (
	maxMessageBytes = 64 << 20
	maxBatch        = 256
	// gatherTime lets the ports of one plan, which are plugged side by side, share a transaction.
	gatherTime = time.Millisecond
)

// session is one connection. It has one request in flight at a time, so a reply needs no matching.
type session struct {
	*Client
	conn    net.Conn
	limited *io.LimitedReader
	decoder *json.Decoder
	replies chan message
	updated chan struct{}
}

// serve runs one connection until it fails.
func (c *Client) serve(ctx context.Context, connected func()) error {
	conn, err := c.options.dial(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	group, ctx := errgroup.WithContext(ctx)
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	s := &session{
		Client: c, conn: conn, limited: &io.LimitedReader{R: conn},
		replies: make(chan message, 1), updated: make(chan struct{}, 1),
	}
	s.decoder = json.NewDecoder(s.limited)
	if err := s.monitor(); err != nil {
		return err
	}
	connected()
	write := func() error { return s.write(ctx) }
	group.Go(func() error { return panics.Catch(s.read) })
	group.Go(func() error { return panics.Catch(write) })
	return group.Wait()
}

func (s *session) send(value map[string]any) error {
	data, err := json.Marshal(value)
	if err != nil {
		return err
	}
	_ = s.conn.SetWriteDeadline(time.Now().Add(s.options.Timeout))
	_, err = s.conn.Write(data)
	return err
}

// receive returns the next message other than the server's liveness probe, which it answers.
func (s *session) receive() (message, error) {
	for {
		var received message
		s.limited.N = maxMessageBytes
		if err := s.decoder.Decode(&received); err != nil {
			if s.limited.N == 0 {
				err = fmt.Errorf("a message is longer than %d bytes", maxMessageBytes)
			}
			return message{}, err
		}
		if received.Method != "echo" {
			return received, nil
		}
		if err := s.send(map[string]any{"id": received.ID, "result": received.Params, "error": nil}); err != nil {
			return message{}, err
		}
	}
}

// monitor subscribes, and replaces the cache with the rows that the server starts with.
func (s *session) monitor() error {
	if err := s.send(map[string]any{"id": 0, "method": "monitor", "params": monitorParams}); err != nil {
		return err
	}
	_ = s.conn.SetReadDeadline(time.Now().Add(s.options.Timeout))
	reply, err := s.receive()
	err = errors.Join(err, reply.failure())
	if err != nil {
		return err
	}
	_ = s.conn.SetReadDeadline(time.Time{})
	var rows update
	if err := json.Unmarshal(reply.Result, &rows); err != nil {
		return fmt.Errorf("decode the first rows: %w", err)
	}
	// A decoder never gives its buffer back, and this one has just held the whole database.
	s.decoder = json.NewDecoder(io.MultiReader(s.decoder.Buffered(), s.limited))
	fresh := newCache()
	fresh.apply(rows)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.cache = fresh
	s.down = nil
	s.lost = make(chan struct{})
	return nil
}

func (s *session) read() error {
	for {
		received, err := s.receive()
		if err != nil {
			return err
		}
		switch received.Method {
		case "":
			select {
			case s.replies <- received:
			default:
				return errors.New("a reply came that nothing asked for")
			}
		case "update":
			changes, err := decodeUpdate(received.Params)
			if err != nil {
				return err
			}
			changed, wired := s.updateCache(changes)
			wait.Signal(s.updated)
			for _, name := range changed {
				s.options.PortChanged(name)
			}
			for _, name := range wired {
				s.options.PortWired(name)
			}
		}
	}
}

func (s *session) updateCache(changes update) (changed, wired []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.cache.apply(changes)
}

// write commits batch after batch. Each waits for ovs-vswitchd before the next starts: were it to see a port's
// removal and a new port of that name at once, it would keep the old device.
func (s *session) write(ctx context.Context) error {
	for {
		var batch []*edit
		select {
		case first := <-s.edits:
			batch = append(batch, first)
		case <-ctx.Done():
			return ctx.Err()
		}
		gathered := time.After(gatherTime)
	gather:
		for len(batch) < maxBatch {
			select {
			case next := <-s.edits:
				batch = append(batch, next)
			case <-gathered:
				break gather
			}
		}
		if err := s.commit(ctx, batch); err != nil {
			return err
		}
	}
}

// commit answers the batch's callers. Its own error means that the connection is of no more use.
func (s *session) commit(ctx context.Context, batch []*edit) error {
	if err := s.send(map[string]any{"id": 1, "method": "transact", "params": transaction(batch)}); err != nil {
		return err
	}
	var reply message
	select {
	case reply = <-s.replies:
	case <-time.After(s.options.Timeout):
		return fmt.Errorf("no answer to a transaction in %s", s.options.Timeout)
	case <-ctx.Done():
		return ctx.Err()
	}
	var epoch int64
	err := reply.failure()
	if err == nil {
		epoch, err = decodeOutcomes(reply.Result)
	}
	if errors.Is(err, errRefused) && len(batch) > 1 {
		// One caller's mistake must not fail the others.
		if err := s.commit(ctx, batch[:len(batch)/2]); err != nil {
			return err
		}
		return s.commit(ctx, batch[len(batch)/2:])
	}
	if err == nil {
		err = s.awaitSwitch(ctx, epoch)
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	for _, edit := range batch {
		edit.done <- err
	}
	return nil
}

func (s *session) awaitSwitch(ctx context.Context, epoch int64) error {
	deadline := time.After(s.options.Timeout)
	for {
		s.mu.Lock()
		applied := s.cache.appliedEpoch
		s.mu.Unlock()
		if applied >= epoch {
			return nil
		}
		select {
		case <-s.updated:
		case <-deadline:
			return ErrSwitchSilent
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}
