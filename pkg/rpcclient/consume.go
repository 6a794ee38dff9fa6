package rpcclient

import (
	"fmt"

	amqp "github.com/rabbitmq/amqp091-go"

	"netagent/internal/panics"
)

type consumer struct {
	queue     string
	autoAck   bool
	arguments amqp.Table
	handle    func(*amqp.Delivery)
}

func (s *session) consumerFor(l listener, queue string) consumer {
	inbox := &inbox{session: s}
	return consumer{queue: queue, handle: func(delivery *amqp.Delivery) { inbox.take(l, delivery) }}
}

// consume runs a consumer until life ends, and ends life if the broker ends the consumer. Each has a channel of its
// own, so that one's fault spares the others.
func (s *session) consume(life lifetime, c consumer) error {
	var channel *amqp.Channel
	var closes <-chan *amqp.Error
	var deliveries <-chan amqp.Delivery
	err := s.promptly(func() (err error) {
		channel, err = s.link.amqp.Channel()
		if err != nil {
			return err
		}
		closes = channel.NotifyClose(make(chan *amqp.Error, 1))
		if err := channel.Qos(s.options.Prefetch, 0, false); err != nil {
			return err
		}
		deliveries, err = channel.Consume(c.queue, c.queue, c.autoAck, false, false, false, c.arguments)
		return err
	})
	if err != nil {
		return fmt.Errorf("consume %s: %w", c.queue, err)
	}
	s.spawn(func() {
		<-life.ctx.Done()
		if s.ctx.Err() == nil {
			_ = channel.Close()
		}
	})
	s.spawn(func() {
		for delivery := range deliveries {
			// The acknowledgement comes first, so that no message can come back to do harm twice.
			if life.ctx.Err() == nil && (c.autoAck || delivery.Ack(false) == nil) {
				panics.Log("taking an RPC message", func() { c.handle(&delivery) })
			}
		}
		if channel.IsClosed() {
			if err := <-closes; err != nil {
				life.fail(err)
			}
		}
		life.fail(fmt.Errorf("the broker cancelled the consumer of %s", c.queue))
	})
	return nil
}
