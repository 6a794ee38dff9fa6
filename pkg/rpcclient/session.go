package rpcclient

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"netagent/internal/panics"
	"netagent/internal/wait"
)

// session is the life of one connection. Whatever goes wrong with its calls, a closed channel and a cancelled reply
// consumer included, ends all of it. Its listeners fail and come back by themselves.
type session struct {
	lifetime
	client  *Client
	options *Options
	id      string
	host    broker
	link    *link
	group   sync.WaitGroup
	// closed is closed once the socket is.
	closed chan struct{}

	declarer       *declarer
	outbox         *outbox
	listenerFaults *listenerFaults
	replyQueue     string

	mu sync.Mutex
	// listenerQueues are the private queues that may exist, beside the reply queue.
	listenerQueues map[string]bool
	// ghosts counts the consumers that each host queue had before ours.
	ghosts map[string]int
}

// lifetime is a context whose cause says why it ended.
type lifetime struct {
	ctx  context.Context
	fail context.CancelCauseFunc
}

func newLifetime(parent context.Context) lifetime {
	ctx, fail := context.WithCancelCause(parent)
	return lifetime{ctx, fail}
}

func newSession(ctx context.Context, client *Client, host broker, link *link) *session {
	id := newID()
	s := &session{
		lifetime: newLifetime(ctx), client: client, options: &client.options, id: id, host: host, link: link,
		closed: make(chan struct{}), replyQueue: "reply_" + id,
		listenerQueues: make(map[string]bool), ghosts: make(map[string]int),
	}
	s.declarer, s.outbox = s.newDeclarer(), newOutbox(s)
	s.listenerFaults = newListenerFaults(s.ctx, client.listeners, s.options.Logger)

	closes := link.amqp.NotifyClose(make(chan *amqp.Error, 1))
	blocks := link.amqp.NotifyBlocked(make(chan amqp.Blocking, 1))
	s.spawnReader(func() {
		for block := range blocks {
			s.noteBlock(block)
		}
	})
	s.spawn(func() { s.failOnClose(closes) })
	context.AfterFunc(s.ctx, func() {
		defer close(s.closed)
		panics.Log("closing the connection to the broker", func() { link.close(s.dropPrivateQueues) })
	})
	return s
}

// spawn runs a goroutine of the session. Its panic ends the session, and the next one starts clean.
func (s *session) spawn(work func()) {
	s.group.Go(func() { s.survives(work) })
}

// spawnReader is spawn for a loop that must go on after a panic, since the AMQP library waits for it to read.
func (s *session) spawnReader(loop func()) {
	s.group.Go(func() {
		for done := false; !done; {
			done = s.survives(loop)
		}
	})
}

func (s *session) survives(work func()) bool {
	err := panics.Catch(func() error { work(); return nil })
	if err != nil {
		s.fail(err)
	}
	return err == nil
}

// newDeclarer declares on the session's own connection, which is for what calls cannot do without.
func (s *session) newDeclarer() *declarer {
	var spare spareChannel
	return &declarer{client: s.client, try: func(request func(*amqp.Channel) error) error {
		return s.promptly(func() error { return spare.try(s.link.amqp, request) })
	}}
}

func (s *session) failOnClose(closes <-chan *amqp.Error) {
	if err := <-closes; err != nil {
		s.fail(err)
	}
}

func (s *session) noteBlock(block amqp.Blocking) {
	reason := ""
	if block.Active {
		reason = cmp.Or(block.Reason, "resource alarm")
		s.options.Logger.Warn("the broker blocks publishers; waiting", "reason", reason)
	} else {
		s.options.Logger.Info("the broker takes messages again")
	}
	s.client.update(func(status *Status) { status.Blocked = reason })
}

// end closes the connection, and returns what the next session must know of it.
func (s *session) end(cause error) predecessor {
	s.fail(cause)
	<-s.closed
	s.group.Wait()
	for name := range s.listenerQueues {
		s.client.queueCleaner.discard(leftover{name: name})
	}
	reply := leftover{name: s.replyQueue}
	if s.outbox.unanswered.Load() > 0 {
		reply.due = time.Now().Add(s.options.ResponseTimeout)
	}
	return predecessor{replyQueue: reply, ghosts: s.ghosts}
}

// promptly runs an exchange with the broker, and ends the session if the broker leaves it unanswered. A blocked
// broker reads nothing, so it is excused, and only its heartbeats tell that it lives.
func (s *session) promptly(exchange func() error) error {
	timeout := max(s.options.Heartbeat/2, 5*time.Second)
	done := make(chan error, 1)
	go func() { done <- panics.Catch(exchange) }()
	for wasBlocked := false; ; {
		select {
		case err := <-done:
			if err != nil && s.ctx.Err() != nil {
				return context.Cause(s.ctx)
			}
			return err
		case <-time.After(timeout):
			blocked := s.client.Status().Blocked != ""
			if !blocked && !wasBlocked {
				s.fail(fmt.Errorf("the broker has not answered for %s", timeout))
			}
			wasBlocked = blocked
		}
	}
}

// prepare makes calls possible, and starts the listeners once no other agent is on this host's queues.
func (s *session) prepare(previous predecessor) error {
	o := s.options
	if err := s.declarer.exchange(o.Exchange, amqp.ExchangeTopic, o.DurableQueues || o.QuorumQueues, o.AutoDelete); err != nil {
		return err
	}
	if err := s.promptly(s.outbox.open); err != nil {
		return err
	}
	if err := s.declarer.queue(o.privateQueue(s.replyQueue)); err != nil {
		return err
	}
	if err := s.consume(s.lifetime, consumer{queue: s.replyQueue, autoAck: true, handle: s.outbox.takeReply}); err != nil {
		return err
	}
	return s.startListeners(previous)
}

// watch returns when the session ends. Its question finds a silent broker sooner than heartbeats do.
func (s *session) watch() error {
	for {
		wait.For(s.ctx, s.options.watchInterval())
		if s.ctx.Err() != nil {
			return context.Cause(s.ctx)
		}
		if _, err := s.declarer.look(s.replyQueue); err != nil {
			return err
		}
	}
}
