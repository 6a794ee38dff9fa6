package rpcclient

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"netagent/internal/wait"
)

// session is the life of one connection. Whatever goes wrong with it, a closed channel and a cancelled consumer
// included, ends all of it, so that there is one way to recover: connect, declare and resync.
type session struct {
	client  *Client
	options *Options
	link    *link
	// ctx ends with the session, and its cause says why.
	ctx   context.Context
	fail  context.CancelCauseFunc
	group sync.WaitGroup
	// closed is closed once the socket is.
	closed chan struct{}

	declarer  declarer
	outbox    *outbox
	leftovers leftovers
}

// leftovers are the private queues of a session, which the next one clears away.
type leftovers struct {
	replyQueue, fanoutQueue string
}

func newSession(ctx context.Context, client *Client, link *link) *session {
	id := newID()
	s := &session{
		client: client, options: &client.options, link: link, closed: make(chan struct{}),
		leftovers: leftovers{replyQueue: "reply_" + id},
	}
	s.ctx, s.fail = context.WithCancelCause(ctx)
	s.declarer.session = s
	s.outbox = newOutbox(s)
	if slices.ContainsFunc(client.listeners, func(l listener) bool { return l.target.Fanout }) {
		s.leftovers.fanoutQueue = "netagent_fanout_" + id
	}

	closes := link.amqp.NotifyClose(make(chan *amqp.Error, 1))
	blocks := link.amqp.NotifyBlocked(make(chan amqp.Blocking, 1))
	s.group.Go(func() {
		for block := range blocks {
			s.noteBlock(block)
		}
	})
	s.group.Go(func() { s.failOnClose(closes) })
	context.AfterFunc(s.ctx, func() {
		defer close(s.closed)
		link.close(s.dropFanoutQueue)
	})
	return s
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

// dropFanoutQueue deletes the one kind of queue that would go on filling up without us.
func (s *session) dropFanoutQueue() {
	if s.leftovers.fanoutQueue == "" || !s.options.TransientQuorumQueues {
		return
	}
	if channel, err := s.link.amqp.Channel(); err == nil {
		_, _ = channel.QueueDelete(s.leftovers.fanoutQueue, false, false, false)
	}
}

func (s *session) end(cause error) {
	s.fail(cause)
	<-s.closed
	s.group.Wait()
}

func (s *session) warnOnce(message string, attributes ...any) {
	if _, repeated := s.client.warned.LoadOrStore(fmt.Sprint(message, attributes), true); !repeated {
		s.options.Logger.Warn(message, attributes...)
	}
}

// promptly runs an exchange with the broker, and ends the session if the broker leaves it unanswered. A blocked
// broker reads nothing, so it is excused, and only its heartbeats tell that it lives.
func (s *session) promptly(exchange func() error) error {
	patience := max(s.options.Heartbeat/2, 5*time.Second)
	done := make(chan error, 1)
	go func() { done <- exchange() }()
	for wasBlocked := false; ; {
		select {
		case err := <-done:
			if err != nil && s.ctx.Err() != nil {
				return context.Cause(s.ctx)
			}
			return err
		case <-time.After(patience):
			blocked := s.client.Status().Blocked != ""
			if !blocked && !wasBlocked {
				s.fail(fmt.Errorf("the broker has not answered for %s", patience))
			}
			wasBlocked = blocked
		}
	}
}

// prepare declares and consumes everything, once no one else is on this host's queues.
func (s *session) prepare(previous *leftovers) error {
	if err := s.clearAway(previous); err != nil {
		return err
	}
	if err := s.awaitHostQueues(); err != nil {
		return err
	}
	o := s.options
	if err := s.declarer.exchange(o.Exchange, amqp.ExchangeTopic, o.DurableQueues || o.QuorumQueues, o.AutoDelete); err != nil {
		return err
	}
	if err := s.promptly(s.outbox.open); err != nil {
		return err
	}
	var channel *amqp.Channel
	err := s.promptly(func() (err error) {
		if channel, err = s.openChannel(); err != nil {
			return err
		}
		return channel.Qos(o.Prefetch, 0, false)
	})
	if err != nil {
		return err
	}
	if err := s.declarer.queue(o.privateQueue(s.leftovers.replyQueue)); err != nil {
		return err
	}
	if err := s.consume(channel, consumer{queue: s.leftovers.replyQueue, autoAck: true, handle: s.outbox.takeReply}); err != nil {
		return err
	}
	consumers, err := s.declareListeners()
	for _, c := range consumers {
		if err == nil {
			err = s.consume(channel, c)
		}
	}
	return err
}

// openChannel returns a channel that the session cannot do without.
func (s *session) openChannel() (*amqp.Channel, error) {
	channel, err := s.link.amqp.Channel()
	if err != nil {
		return nil, err
	}
	closes := channel.NotifyClose(make(chan *amqp.Error, 1))
	s.group.Go(func() { s.failOnClose(closes) })
	return channel, nil
}

func (s *session) hostQueues() (names []string) {
	for _, l := range s.client.listeners {
		if l.target.Server != "" && !l.target.Fanout {
			names = append(names, l.target.key())
		}
	}
	return names
}

// clearAway removes what this client's last connection left. After a network fault the broker can take minutes to
// notice that it is dead, and until then it feeds the host queues to it. A consumer on its reply queue proves that
// it lingers, so a host queue's only consumer is that connection, and deleting the queue is the one way to evict it.
func (s *session) clearAway(previous *leftovers) error {
	old := *previous
	if old.replyQueue == "" {
		return nil
	}
	// One try only: a queue on a failed cluster node may never answer.
	*previous = leftovers{}
	for _, name := range s.hostQueues() {
		// In this order, or the old connection could end in between and another agent be taken for it.
		count, countErr := s.declarer.consumers(name)
		lingering, lingerErr := s.declarer.consumers(old.replyQueue)
		if err := cmp.Or(countErr, lingerErr); err != nil {
			return err
		}
		if count == 1 && lingering > 0 {
			// Failing that, awaitHostQueues waits it out.
			if s.declarer.delete(name) == nil && s.options.QuorumQueues {
				wait.For(s.ctx, quorumDeletionTime)
			}
		}
	}
	if old.fanoutQueue != "" {
		_ = s.declarer.delete(old.fanoutQueue) // Failing that, it expires.
	}
	return nil
}

// RabbitMQ 3.10 finishes deleting a quorum queue after it has answered. One that is declared under the same name
// meanwhile can end up delivering nothing.
const quorumDeletionTime = time.Second

// takenQueue names a host queue that has more than the given number of consumers.
func (s *session) takenQueue(ours int) (string, error) {
	for _, name := range s.hostQueues() {
		if count, err := s.declarer.consumers(name); err != nil || count > ours {
			return name, err
		}
	}
	return "", nil
}

// The consumer of a process that was just killed is gone within this time, and is not worth a warning.
const lingerGrace = time.Second

// awaitHostQueues waits for other consumers to leave: two consumers would each get half of the messages.
func (s *session) awaitHostQueues() error {
	started, announced := time.Now(), false
	for pause := 10 * time.Millisecond; ; pause = min(2*pause, 500*time.Millisecond) {
		taken, err := s.takenQueue(0)
		if err != nil {
			return err
		}
		if taken == "" {
			s.client.update(func(status *Status) { status.WaitingFor = "" })
			if announced {
				s.options.Logger.Info("this host's queues are free")
			}
			return nil
		}
		if time.Since(started) > lingerGrace {
			if !announced {
				s.options.Logger.Warn("another agent consumes this host's queue; changing nothing until it stops", "queue", taken)
			}
			announced = true
			s.client.update(func(status *Status) { status.WaitingFor = taken })
		}
		wait.For(s.ctx, pause)
	}
}

// watch returns when the session ends. AMQP gives no notice of a second consumer, so it has to ask; the question
// also finds a silent broker sooner than heartbeats do.
func (s *session) watch() error {
	for {
		wait.For(s.ctx, s.options.Heartbeat/6)
		if s.ctx.Err() != nil {
			return context.Cause(s.ctx)
		}
		if taken, err := s.takenQueue(1); err != nil {
			return err
		} else if taken != "" {
			return fmt.Errorf("another agent began to consume %s", taken)
		}
	}
}
