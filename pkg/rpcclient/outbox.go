package rpcclient

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	amqp "github.com/rabbitmq/amqp091-go"
)

const (
	maxQueued       = 1024
	maxQueuedUrgent = 64
)

var errQueueFull = fmt.Errorf("%w: too many messages wait to be sent", ErrUnavailable)

// outgoing is a message on its way to the broker.
type outgoing struct {
	exchange, key string
	publishing    amqp.Publishing
	// fanout has its exchange declared first, since that goes with its last listener.
	fanout *Target
	// waiter is nil for a reply.
	waiter *waiter
}

// waiter is a call that waits for its reply, or a cast that waits for the broker's confirmation.
type waiter struct {
	id   string
	cast bool
	// result is the last that was not null, and belongs to the reply consumer until done is written.
	result json.RawMessage
	done   chan error
}

// outbox is a session's one writer, and matches what comes back to those who wait. No caller ever writes to the
// socket, so a broker that stops reading holds up one goroutine and a bounded queue.
type outbox struct {
	session        *session
	urgent, normal chan outgoing
	// unanswered counts the calls that a server may still reply to, whether or not their callers wait.
	unanswered atomic.Int64

	mu      sync.Mutex
	waiters map[string]*waiter
	// unconfirmed maps the channel's sequence numbers to waiters' ids.
	unconfirmed map[uint64]string
}

func newOutbox(s *session) *outbox {
	return &outbox{
		session: s, urgent: make(chan outgoing, maxQueuedUrgent), normal: make(chan outgoing, maxQueued),
		waiters: make(map[string]*waiter), unconfirmed: make(map[uint64]string),
	}
}

func (o *outbox) open() error {
	channel, err := o.session.link.amqp.Channel()
	if err != nil {
		return err
	}
	closes := channel.NotifyClose(make(chan *amqp.Error, 1))
	o.session.spawn(func() { o.session.failOnClose(closes) })
	// Unbuffered and read by one goroutine, so that a message's return is seen before its confirmation.
	returns := channel.NotifyReturn(make(chan amqp.Return))
	confirmations := channel.NotifyPublish(make(chan amqp.Confirmation))
	o.session.spawnReader(func() { o.readVerdicts(returns, confirmations) })
	if err := channel.Confirm(false); err != nil {
		return err
	}
	o.session.spawn(func() { o.session.fail(o.writeAll(channel)) })
	return nil
}

func (o *outbox) enqueue(message outgoing, urgent bool) error {
	line := o.normal
	if urgent {
		line = o.urgent
	}
	select {
	case line <- message:
		return nil
	default:
		return errQueueFull
	}
}

// send queues a message and waits for its outcome.
func (o *outbox) send(ctx context.Context, message outgoing, urgent bool) (json.RawMessage, error) {
	w := message.waiter
	o.mu.Lock()
	o.waiters[w.id] = w
	o.mu.Unlock()
	defer o.finish(w.id, nil)
	if err := o.enqueue(message, urgent); err != nil {
		return nil, err
	}
	select {
	case err := <-w.done:
		if err != nil {
			return nil, err
		}
		return w.result, nil
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	case <-o.session.ctx.Done():
		if ctx.Err() != nil {
			return nil, context.Cause(ctx)
		}
		return nil, fmt.Errorf("%w: %s: %v", ErrUnavailable, stageRun, context.Cause(o.session.ctx)) //nolint:errorlint // The session's cancellation is not the caller's.
	}
}

func (o *outbox) waiter(id string) *waiter {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.waiters[id]
}

func (o *outbox) finish(id string, err error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if w := o.waiters[id]; w != nil {
		delete(o.waiters, id)
		w.done <- err
	}
}

// next returns the message to write next, or false at the end of the session.
func (o *outbox) next() (outgoing, bool) {
	select {
	case message := <-o.urgent:
		return message, true
	default:
	}
	select {
	case message := <-o.urgent:
		return message, true
	case message := <-o.normal:
		return message, true
	case <-o.session.ctx.Done():
		return outgoing{}, false
	}
}

func (o *outbox) writeAll(channel *amqp.Channel) error {
	declarer := o.session.newDeclarer()
	for {
		message, ok := o.next()
		if !ok {
			return nil
		}
		w := message.waiter
		if w != nil && o.waiter(w.id) == nil {
			continue // Its caller gave up, and may have sent something newer.
		}
		if message.fanout != nil {
			if err := declarer.fanoutExchange(*message.fanout); err != nil {
				o.finish(w.id, err)
				continue
			}
		}
		if w != nil {
			o.track(channel.GetNextPublishSeqNo(), w)
		}
		mandatory := w != nil && message.fanout == nil
		if err := channel.Publish(message.exchange, message.key, mandatory, false, message.publishing); err != nil {
			return fmt.Errorf("publish: %w", err)
		}
	}
}

func (o *outbox) track(sequence uint64, w *waiter) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.unconfirmed[sequence] = w.id
	if !w.cast {
		o.unanswered.Add(1)
	}
}

func (o *outbox) readVerdicts(returns <-chan amqp.Return, confirmations <-chan amqp.Confirmation) {
	for {
		select {
		case returned, open := <-returns:
			if !open {
				return
			}
			if returned.Expiration != "" { // Only calls expire.
				o.unanswered.Add(-1)
			}
			o.finish(returned.MessageId, fmt.Errorf("%w %s", ErrNoRoute, returned.RoutingKey))
		case confirmation, open := <-confirmations:
			if !open {
				return
			}
			o.mu.Lock()
			id := o.unconfirmed[confirmation.DeliveryTag]
			delete(o.unconfirmed, confirmation.DeliveryTag)
			o.mu.Unlock()
			if !confirmation.Ack {
				o.finish(id, fmt.Errorf("%w: it rejected the message", ErrUnavailable))
			} else if w := o.waiter(id); w != nil && w.cast {
				o.finish(id, nil)
			}
		}
	}
}

func (o *outbox) takeReply(delivery *amqp.Delivery) {
	var answer reply
	err := unseal(delivery.Headers, delivery.Body, maxReplySize, &answer)
	if err == nil && answer.MessageID == "" {
		err = errors.New("the reply names no call")
	}
	if err != nil {
		o.session.client.badMessages.note("reply", err)
		o.finish(o.mentionedIn(delivery.Body), fmt.Errorf("bad reply: %w", err))
		return
	}
	if answer.Ending || answer.Failure != nil {
		o.unanswered.Add(-1)
	}
	w := o.waiter(answer.MessageID)
	switch {
	case w == nil || w.cast: // It comes after its call's timeout.
	case answer.Failure != nil:
		o.finish(w.id, decodeFailure(*answer.Failure))
	default:
		if w.result == nil || answer.Result != nil && string(answer.Result) != "null" {
			w.result = answer.Result
		}
		if answer.Ending {
			o.finish(w.id, nil)
		}
	}
}

// mentionedIn finds the call that an unreadable reply was meant for, so that it need not wait for its timeout.
func (o *outbox) mentionedIn(body []byte) string {
	const reach = 512 // oslo.messaging writes the id near the end
	tail := body[max(0, len(body)-reach):]
	o.mu.Lock()
	defer o.mu.Unlock()
	for id := range o.waiters {
		if bytes.Contains(tail, []byte(id)) {
			return id
		}
	}
	return ""
}
