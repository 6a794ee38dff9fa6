package rpcclient

import (
	"context"
	"errors"
	"sync"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"netagent/internal/retry"
)

// listenerBackoff is the pause between two tries to set up a listener.
var listenerBackoff = retry.Backoff{First: firstBackoff, Max: 5 * time.Second}

// startListeners returns when each listener has had its first try, or is too slow to keep the calls waiting.
func (s *session) startListeners(previous predecessor) error {
	var queues []*queueListener
	fanouts := &fanoutListeners{session: s, side: s.client.newSideLink(s.ctx, s.host)}
	for _, l := range s.client.listeners {
		if l.target.Fanout || l.overhears {
			fanouts.listeners = append(fanouts.listeners, l)
		} else {
			queues = append(queues, &queueListener{listener: l, session: s, side: s.client.newSideLink(s.ctx, s.host)})
		}
	}
	if err := s.awaitHostQueues(queues, previous); err != nil {
		for _, q := range queues {
			q.side.close()
		}
		return err
	}

	tried := make(chan struct{}, len(queues)+1)
	start := func(keep func(tried func())) {
		s.spawn(func() { keep(sync.OnceFunc(func() { tried <- struct{}{} })) })
	}
	start(fanouts.keep)
	for _, q := range queues {
		start(q.keep)
	}
	ctx, cancel := context.WithTimeout(s.ctx, requestTimeout)
	defer cancel()
	for range cap(tried) {
		select {
		case <-tried:
		case <-ctx.Done():
		}
	}
	return context.Cause(s.ctx)
}

// queueListener keeps a consumer on a host's or a topic's queue.
type queueListener struct {
	listener
	session *session
	side    *sideLink
	// fault is why it is unknown whether another agent is on the queue, as the session begins.
	fault error
	// ghosts counts the consumers that were found to take nothing.
	ghosts int
	// standIn is the life of the private queue that gets a missing host queue's messages, or zero.
	standIn lifetime
	// unbound means that the stand-in alone gets them.
	unbound bool
}

func (q *queueListener) isHostQueue() bool { return q.target.Server != "" }

func (q *queueListener) keep(tried func()) {
	s := q.session
	defer q.side.close()
	backoff := listenerBackoff
	for err := q.fault; s.ctx.Err() == nil; err = q.awaitFree() {
		life := newLifetime(s.ctx)
		if err == nil {
			err = q.listen(life)
		}
		s.listenerFaults.note(map[string]error{q.name(): err})
		if err == nil {
			q.closeStandIn()
			q.unbound = false
		} else {
			life.fail(err)
			q.openStandIn()
			q.unbindIfLost(err)
		}
		q.side.close()
		tried()

		began := time.Now()
		<-life.ctx.Done()
		if time.Since(began) > steadyAfter {
			backoff.Reset()
		}
		s.listenerFaults.note(map[string]error{q.name(): context.Cause(life.ctx)})
		backoff.Wait(s.ctx)
	}
}

func (q *queueListener) listen(life lifetime) error {
	s, name := q.session, q.name()
	if err := q.side.queue(s.options.sharedQueue(name)); err != nil {
		return err
	}
	if err := q.side.bind(name, name, s.options.Exchange); err != nil {
		return err
	}
	if err := s.consume(life, s.consumerFor(q.listener, name)); err != nil {
		return err
	}
	if q.isHostQueue() {
		s.noteGhosts(name, q.ghosts)
		s.spawn(func() { s.guard(life.ctx, q.target) })
	}
	return nil
}

// openStandIn binds a private queue to the host queue's routing key, so that the server is heard while that queue is
// out of reach: a durable classic one is, for as long as its node is down.
func (q *queueListener) openStandIn() {
	s := q.session
	if !q.isHostQueue() || s.ctx.Err() != nil || q.hasStandIn() {
		return
	}
	q.standIn = newLifetime(s.ctx)
	name := s.nameListenerQueue(q.standIn, "netagent_host_")
	err := q.side.queue(s.options.listenerQueue(name))
	if err == nil {
		err = s.consume(q.standIn, s.consumerFor(q.listener, name))
	}
	if err == nil {
		err = q.side.bind(name, q.name(), s.options.Exchange)
	}
	if err != nil {
		q.standIn.fail(err)
		return
	}
	s.options.Logger.Info("a private queue stands in for this host's queue", "queue", q.name())
	s.listenerFaults.announceGap()
}

// unbindIfLost takes a durable classic queue on a failed node off the exchange. The broker rejects each message that
// is routed there, and the server sends it again and again while its API request waits. Any agent that gets to
// consume the queue binds it anew.
func (q *queueListener) unbindIfLost(fault error) {
	s := q.session
	lost := errors.Is(fault, errNoAnswer) || hasCode(fault, amqp.NotFound)
	if q.unbound || !lost || !q.hasStandIn() || !s.options.durableClassic() || !s.client.nodeMayBeDown(s.ctx) {
		return
	}
	err := q.side.try(func(c *amqp.Channel) error { return c.QueueUnbind(q.name(), q.name(), s.options.Exchange, nil) })
	q.unbound = err == nil
}

func (q *queueListener) hasStandIn() bool { return q.standIn.ctx != nil && q.standIn.ctx.Err() == nil }

func (q *queueListener) closeStandIn() {
	if q.hasStandIn() {
		q.standIn.fail(nil)
	}
}
