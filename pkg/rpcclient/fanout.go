package rpcclient

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

// fanoutListeners keeps all fanouts heard: each by its stream, or else by one private queue that they share. What is
// overheard comes by that queue too.
type fanoutListeners struct {
	session   *session
	side      *sideLink
	listeners []listener
}

func (f *fanoutListeners) keep(tried func()) {
	s := f.session
	defer f.side.close()
	backoff := listenerBackoff
	for s.ctx.Err() == nil {
		began := time.Now()
		cause := f.listen(tried)
		if time.Since(began) > steadyAfter {
			backoff.Reset()
		}
		faults := make(map[string]error)
		for _, l := range f.listeners {
			faults[l.name()] = cause
		}
		s.listenerFaults.note(faults)
		backoff.Wait(s.ctx)
	}
}

// listen goes on trying the fanouts that it cannot bind, and returns when the broker ends any of its consumers.
func (f *fanoutListeners) listen(tried func()) error {
	s := f.session
	b := &fanoutBinder{fanoutListeners: f, life: newLifetime(s.ctx), streams: s.options.StreamFanout}
	backoff := listenerBackoff
	for pending := slices.Clone(f.listeners); len(pending) > 0 && b.life.ctx.Err() == nil; {
		faults := make(map[string]error)
		b.queueErr = nil
		for _, l := range pending {
			faults[l.name()] = b.bind(l)
		}
		f.side.close()
		s.listenerFaults.note(faults)
		pending = slices.DeleteFunc(pending, func(l listener) bool { return faults[l.name()] == nil })
		if len(pending) > 0 {
			tried()
			backoff.Wait(b.life.ctx)
		}
	}
	tried()
	<-b.life.ctx.Done()
	return context.Cause(b.life.ctx)
}

// fanoutBinder sets up consumers that end together.
type fanoutBinder struct {
	*fanoutListeners
	life    lifetime
	streams bool
	// queue is the private queue, named at the first need. queueErr is why it failed in this round.
	queue     string
	consuming bool
	queueErr  error
}

func (b *fanoutBinder) bind(l listener) error {
	if b.streams && !l.overhears {
		err := b.bindStream(l)
		if err == nil || b.life.ctx.Err() != nil {
			return err
		}
		// A broker's crash can leave a stream unusable for good, and a queue on its exchange gets the same messages.
		b.session.client.warnOnce("a fanout stream is unusable; using a queue in its place", "error", err)
		// The other streams would each take as long to fail.
		b.streams = !errors.Is(err, errNoAnswer)
	}
	if !b.consuming && b.queueErr == nil {
		b.queueErr = b.openQueue()
		b.consuming = b.queueErr == nil
	}
	if b.queueErr != nil {
		return b.queueErr
	}
	if l.overhears {
		return b.side.bind(b.queue, l.name(), b.session.options.Exchange)
	}
	return b.side.bindFanout(b.queue, l.target)
}

func (b *fanoutBinder) bindStream(l listener) error {
	s := b.session
	if err := b.side.queue(s.options.stream(l.name())); err != nil {
		return err
	}
	if err := b.side.bindFanout(l.name(), l.target); err != nil {
		return err
	}
	// A resync follows, so older news is of no use.
	stream := s.consumerFor(l, l.name())
	stream.arguments = amqp.Table{"x-stream-offset": "next"}
	return s.consume(b.life, stream)
}

// openQueue consumes the private queue. A delivery's exchange tells its topic or, if it is overheard, its routing key does.
func (b *fanoutBinder) openQueue() error {
	s := b.session
	if b.queue == "" {
		b.queue = s.nameListenerQueue(b.life, "netagent_fanout_")
	}
	if err := b.side.queue(s.options.listenerQueue(b.queue)); err != nil {
		return err
	}
	byName := make(map[string]listener)
	for _, l := range b.listeners {
		byName[l.name()] = l
	}
	inbox := &inbox{session: s}
	return s.consume(b.life, consumer{queue: b.queue, handle: func(delivery *amqp.Delivery) {
		name := delivery.Exchange
		if name == s.options.Exchange {
			topic, _, _ := strings.Cut(delivery.RoutingKey, ".")
			name = overhearing(topic).name()
		}
		if l, bound := byName[name]; bound {
			inbox.take(l, delivery)
		} else {
			s.client.badMessages.note("fanout", errors.New("it came through no exchange that the queue is bound to"))
		}
	}})
}
