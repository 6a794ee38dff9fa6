package rpcclient

import (
	"errors"
	"fmt"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

type queue struct {
	name                string
	durable, autoDelete bool
	arguments           amqp.Table
}

// sharedQueue is a queue that stock servers and agents declare too, so it must be just like theirs.
func (o *Options) sharedQueue(name string) queue {
	return queue{
		name: name, durable: o.DurableQueues || o.QuorumQueues, autoDelete: o.AutoDelete,
		arguments: o.queueArguments(o.QuorumQueues),
	}
}

// privateQueue is a queue of one connection. It outlives the connection, since a server that misses a reply queue
// ties up a thread for a minute.
func (o *Options) privateQueue(name string) queue {
	arguments := o.queueArguments(o.TransientQuorumQueues)
	arguments["x-expires"] = o.TransientQueueTTL.Milliseconds()
	return queue{name: name, durable: o.TransientQuorumQueues, arguments: arguments}
}

// fanoutQueue takes all fanouts. Where its kind allows, it goes with its consumer, so that none fills up after a crash.
func (o *Options) fanoutQueue(name string) queue {
	private := o.privateQueue(name)
	private.autoDelete = !o.TransientQuorumQueues
	return private
}

func (o *Options) stream(name string) queue {
	return queue{name: name, durable: true, arguments: amqp.Table{
		"x-queue-type": "stream", "x-max-age": fmt.Sprintf("%ds", o.TransientQueueTTL/time.Second),
	}}
}

func (o *Options) queueArguments(quorum bool) amqp.Table {
	arguments := amqp.Table{}
	if o.HAQueues {
		arguments["x-ha-policy"] = "all"
	}
	if quorum {
		arguments["x-queue-type"] = "quorum"
		for name, value := range map[string]int{
			"x-delivery-limit":       o.QuorumDeliveryLimit,
			"x-max-in-memory-length": o.QuorumMaxMemoryLength,
			"x-max-in-memory-bytes":  o.QuorumMaxMemoryBytes,
		} {
			if value != 0 {
				arguments[name] = int64(value)
			}
		}
	}
	return arguments
}

// declarer makes the requests that a broker refuses by closing their channel. It is for one goroutine.
type declarer struct {
	session *session
	channel *amqp.Channel
}

func (d *declarer) try(request func(*amqp.Channel) error) error {
	return d.session.promptly(func() (err error) {
		if d.channel == nil || d.channel.IsClosed() {
			if d.channel, err = d.session.link.amqp.Channel(); err != nil {
				return err
			}
		}
		return request(d.channel)
	})
}

// declare accepts what exists with other settings: oslo.messaging itself falls back from durable to transient, so
// the broker can differ from the configuration.
func (d *declarer) declare(name string, active, passive func(*amqp.Channel) error) error {
	err := d.try(active)
	if hasCode(err, amqp.PreconditionFailed) && d.try(passive) == nil {
		d.session.warnOnce("using what the broker has, though it differs from the configuration", "name", name, "error", err)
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
	return d.exchange(target.fanoutExchange(), amqp.ExchangeFanout, d.session.options.TransientQuorumQueues, true)
}

func (d *declarer) queue(q queue) error {
	return d.declare(q.name,
		func(c *amqp.Channel) error {
			_, err := c.QueueDeclare(q.name, q.durable, q.autoDelete, false, false, q.arguments)
			return err
		},
		func(c *amqp.Channel) error {
			_, err := c.QueueDeclarePassive(q.name, false, false, false, false, nil)
			return err
		})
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
		if err = d.fanoutExchange(target); err == nil {
			err = d.bind(queue, target.Topic, target.fanoutExchange())
		}
		if !hasCode(err, amqp.NotFound) {
			break
		}
	}
	return err
}

// consumers counts a queue's consumers. A missing queue has none.
func (d *declarer) consumers(queue string) (count int, err error) {
	err = d.try(func(c *amqp.Channel) error {
		found, err := c.QueueDeclarePassive(queue, false, false, false, false, nil)
		count = found.Consumers
		return err
	})
	if err != nil && !hasCode(err, amqp.NotFound) {
		return 0, fmt.Errorf("look at %s: %w", queue, err)
	}
	return count, nil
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
