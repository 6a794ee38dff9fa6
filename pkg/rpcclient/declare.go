package rpcclient

import (
	"context"
	"errors"
	"fmt"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

// declarer makes the requests that a broker refuses by closing their channel. It is for one goroutine.
type declarer struct {
	client *Client
	// try runs a request on an open channel.
	try func(request func(*amqp.Channel) error) error
}

// spareChannel is a channel that is opened anew after each refusal.
type spareChannel struct{ channel *amqp.Channel }

func (c *spareChannel) try(connection *amqp.Connection, request func(*amqp.Channel) error) (err error) {
	if c.channel == nil || c.channel.IsClosed() {
		c.channel, err = connection.Channel()
		if err != nil {
			return err
		}
	}
	return request(c.channel)
}

func (c *spareChannel) close() {
	if c.channel != nil {
		_ = c.channel.Close()
	}
}

const requestTimeout = 5 * time.Second

var errNoAnswer = fmt.Errorf("the broker has not answered for %s, as when the queue's node is down", requestTimeout)

// sideLink declares over a connection of its own, opened on demand. RabbitMQ refuses some queues by closing the whole
// connection, and stalls on those of a failed node; neither may reach the connection that carries the calls.
type sideLink struct {
	declarer
	link  *link
	spare spareChannel
}

func (c *Client) newSideLink(ctx context.Context, host broker) *sideLink {
	side := &sideLink{}
	side.declarer = declarer{client: c, try: func(request func(*amqp.Channel) error) (err error) {
		if side.link == nil || side.link.amqp.IsClosed() {
			side.close()
			side.link, err = dial(ctx, &c.options, host)
			if err != nil {
				return err
			}
		}
		return side.bounded(ctx, request)
	}}
	return side
}

func (l *sideLink) bounded(ctx context.Context, request func(*amqp.Channel) error) error {
	ctx, cancel := context.WithTimeoutCause(ctx, requestTimeout, errNoAnswer)
	defer cancel()
	socket := l.link.socket
	disarm := context.AfterFunc(ctx, func() { socket.Close() })
	err := l.spare.try(l.link.amqp, request)
	if !disarm() {
		l.close()
		return context.Cause(ctx)
	}
	return err
}

// close ends the connection until the next request.
func (l *sideLink) close() {
	if l.link != nil {
		l.link.close(func() {})
	}
	l.link, l.spare = nil, spareChannel{}
}

// declare accepts what exists with other settings: oslo.messaging itself falls back from durable to transient, so
// the broker can differ from the configuration.
func (d *declarer) declare(name string, active, passive func(*amqp.Channel) error) error {
	err := d.try(active)
	if hasCode(err, amqp.PreconditionFailed) && d.try(passive) == nil {
		d.client.warnOnce("using what the broker has, though it differs from the configuration", "name", name, "error", err)
		return nil
	}
	if err != nil {
		return fmt.Errorf("declare %s: %w", name, err)
	}
	return nil
}

func (d *declarer) exchange(name, kind string, durable, autoDelete bool) error {
	return d.declare(name,
		func(c *amqp.Channel) error {
			return c.ExchangeDeclare(name, kind, durable, autoDelete, false, false, nil)
		},
		func(c *amqp.Channel) error {
			return c.ExchangeDeclarePassive(name, kind, durable, autoDelete, false, false, nil)
		})
}

func (d *declarer) fanoutExchange(target Target) error {
	return d.exchange(target.fanoutExchange(), amqp.ExchangeFanout, d.client.options.TransientQuorumQueues, true)
}

const transientAdvice = "RabbitMQ 4.3 refuses transient queues by default: set rabbit_quorum_queue and " +
	"rabbit_transient_quorum_queue in [oslo_messaging_rabbit], here and on neutron-server, or set " +
	"deprecated_features.permit.transient_nonexcl_queues = true in rabbitmq.conf"

func (d *declarer) queue(q queue) error {
	err := d.declare(q.name,
		func(c *amqp.Channel) error {
			_, err := c.QueueDeclare(q.name, q.durable, q.autoDelete, false, false, q.arguments)
			return err
		},
		func(c *amqp.Channel) error {
			_, err := c.QueueDeclarePassive(q.name, false, false, false, false, nil)
			return err
		})
	if !q.durable && hasCode(err, amqp.InternalError) {
		return fmt.Errorf("%w; %s", err, transientAdvice)
	}
	return err
}

func (d *declarer) bind(queue, key, exchange string) error {
	if err := d.try(func(c *amqp.Channel) error { return c.QueueBind(queue, key, exchange, false, nil) }); err != nil {
		return fmt.Errorf("bind %s to %s: %w", queue, exchange, err)
	}
	return nil
}

// bindFanout tries again when the exchange vanishes in between, as it does when its last other listener leaves.
func (d *declarer) bindFanout(queue string, target Target) (err error) {
	for range 3 {
		err = d.fanoutExchange(target)
		if err == nil {
			err = d.bind(queue, target.Topic, target.fanoutExchange())
		}
		if !hasCode(err, amqp.NotFound) {
			break
		}
	}
	return err
}

// look counts a queue's consumers, and the messages that none of them has been given. A missing queue has no name.
func (d *declarer) look(queue string) (found amqp.Queue, err error) {
	err = d.try(func(c *amqp.Channel) (err error) {
		found, err = c.QueueDeclarePassive(queue, false, false, false, false, nil)
		return err
	})
	if err != nil && !hasCode(err, amqp.NotFound) {
		return amqp.Queue{}, fmt.Errorf("look at %s: %w", queue, err)
	}
	return found, nil
}

func (d *declarer) delete(queue string) error {
	return d.try(func(c *amqp.Channel) error {
		_, err := c.QueueDelete(queue, false, false, false)
		return err
	})
}

func hasCode(err error, code int) bool {
	refusal, ok := errors.AsType[*amqp.Error](err)
	return ok && refusal.Code == code
}
