package rpcclient

import (
	"errors"
	"fmt"

	amqp "github.com/rabbitmq/amqp091-go"
)

type consumer struct {
	queue     string
	autoAck   bool
	arguments amqp.Table
	handle    func(*amqp.Delivery)
}

// declareListeners declares and binds the listeners' queues, and returns what is to be consumed.
func (s *session) declareListeners() ([]consumer, error) {
	var consumers []consumer
	var fanouts []listener
	o, d := s.options, &s.declarer
	for _, l := range s.client.listeners {
		inbox := &inbox{session: s}
		own := consumer{handle: func(delivery *amqp.Delivery) { inbox.take(l, delivery) }}
		var err error
		switch {
		case !l.target.Fanout:
			own.queue = l.target.key()
			if err = d.queue(o.sharedQueue(own.queue)); err == nil {
				err = d.bind(own.queue, own.queue, o.Exchange)
			}
		case o.StreamFanout && s.declareStream(l.target):
			// A resync follows each connection, so older news is of no use.
			own.queue, own.arguments = l.target.fanoutExchange(), amqp.Table{"x-stream-offset": "next"}
			err = d.bindFanout(own.queue, l.target)
		default:
			fanouts = append(fanouts, l)
			continue
		}
		if err != nil {
			return nil, err
		}
		consumers = append(consumers, own)
	}
	if len(fanouts) == 0 {
		return consumers, nil
	}
	private, err := s.declareFanoutQueue(fanouts)
	return append(consumers, private), err
}

// declareStream reports whether the stream can be used. A broker's crash can leave one unusable for good, and a
// private queue on the same exchange gets the same messages.
func (s *session) declareStream(target Target) bool {
	err := s.declarer.queue(s.options.stream(target.fanoutExchange()))
	if err != nil && s.ctx.Err() == nil {
		s.warnOnce("a fanout stream is unusable; using a queue in its place", "error", err)
	}
	return err == nil
}

// declareFanoutQueue binds one queue to all fanouts. A delivery's exchange tells its topic.
func (s *session) declareFanoutQueue(fanouts []listener) (consumer, error) {
	name := s.leftovers.fanoutQueue
	if err := s.declarer.queue(s.options.fanoutQueue(name)); err != nil {
		return consumer{}, err
	}
	byExchange := make(map[string]listener)
	for _, l := range fanouts {
		byExchange[l.target.fanoutExchange()] = l
		if err := s.declarer.bindFanout(name, l.target); err != nil {
			return consumer{}, err
		}
	}
	inbox := &inbox{session: s}
	return consumer{queue: name, handle: func(delivery *amqp.Delivery) {
		if l, bound := byExchange[delivery.Exchange]; bound {
			inbox.take(l, delivery)
		} else {
			s.client.complain.about("fanout", errors.New("it came through no exchange that the queue is bound to"))
		}
	}}, nil
}

func (s *session) consume(channel *amqp.Channel, c consumer) error {
	var deliveries <-chan amqp.Delivery
	err := s.promptly(func() (err error) {
		deliveries, err = channel.Consume(c.queue, c.queue, c.autoAck, false, false, false, c.arguments)
		return err
	})
	if err != nil {
		return fmt.Errorf("consume %s: %w", c.queue, err)
	}
	s.group.Go(func() {
		for delivery := range deliveries {
			// The acknowledgement comes first, so that no message can come back to do harm twice.
			if s.ctx.Err() == nil && (c.autoAck || delivery.Ack(false) == nil) {
				c.handle(&delivery)
			}
		}
		if !channel.IsClosed() {
			s.fail(fmt.Errorf("the broker cancelled the consumer of %s", c.queue))
		}
	})
	return nil
}
