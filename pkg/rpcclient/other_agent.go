package rpcclient

// Two consumers on a host queue would each get half of its messages, so a client keeps off while another agent is
// there. The broker's count of consumers cannot tell: a quorum queue goes on counting those of a failed node, its
// ghosts, until that node returns. A probe, which is a call to the host's own queue, can:
//
//   - it is answered: an agent lives;
//   - it leaves the queue and is not answered: an agent is connected, and slow;
//   - it stays in the queue, as does all before it: there are only ghosts, or an agent is so slow that its prefetch
//     is used up. The latter is assumed where there can be no ghosts.

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"golang.org/x/sync/errgroup"

	"netagent/internal/panics"
	"netagent/internal/retry"
	"netagent/internal/wait"
)

// Stock agents answer an unknown method with NoSuchMethod, and log nothing if its name has this ending.
const probeSuffix = "_ignore_errors"

const probeMethod = "netagent_probe" + probeSuffix

const (
	// stallTime is how long a queue must hand out nothing before its consumers may be taken for ghosts.
	stallTime = 3 * time.Second
	// probeInterval is the pause after a probe has ended.
	probeInterval = 5 * time.Second
	// The broker drops a connection that is silent for this many heartbeat timeouts.
	heartbeatsToDrop = 3
	// RabbitMQ 3.10 finishes deleting a quorum queue after it has answered. One that is declared under the same name
	// meanwhile can end up delivering nothing.
	quorumDeletionTime = time.Second
)

// probe goes through the default exchange, so that only the host queue itself gets it.
func (s *session) probe(ctx context.Context, target Target, cast bool, timeout time.Duration) (answer string, err error) {
	result, err := s.send(ctx, "", Request{Target: target, Method: probeMethod, Urgent: true}, cast, timeout)
	if _, answered := errors.AsType[*RemoteError](err); answered {
		return "", nil
	}
	return string(result), err
}

type verdict int

const (
	free verdict = iota
	undecided
	taken
)

// inquiry finds out, one look at a time, whether another agent consumes a host queue.
type inquiry struct {
	*queueListener
	// ctx ends the probe.
	ctx      context.Context
	previous predecessor

	// seen is when the queue was first found to have consumers, and moved is when it last handed out a message.
	seen, moved time.Time
	backlog     int
	// outcome is nil unless a probe is out.
	outcome   chan error
	nextProbe time.Time
	answered  bool
	// marked is when a message was put in the queue while it seemed empty.
	marked time.Time
	// nodeDown holds until nodesDue.
	nodeDown bool
	nodesDue time.Time
}

func (q *inquiry) step() (verdict, error) {
	found, err := q.side.look(q.name())
	if err != nil {
		return undecided, err
	}
	q.ghosts = found.Consumers
	if found.Consumers == 0 {
		q.seen = time.Time{}
		if found.Name != "" && found.Messages == 0 && q.session.options.QuorumQueues {
			return q.confirmEmpty()
		}
		return free, nil
	}

	now := time.Now()
	if q.seen.IsZero() {
		q.seen, q.moved, q.marked, q.answered = now, now, time.Time{}, false
		if o := q.session.options; o.durableClassic() {
			// A queue that was only slow may have been unbound as lost, and its consumer would not know.
			_ = q.side.bind(q.name(), q.name(), o.Exchange)
		}
	}
	if found.Messages == 0 || found.Messages < q.backlog {
		q.moved = now
	}
	q.backlog = found.Messages
	q.keepProbing(now)
	switch {
	case q.outcome != nil && q.onlyGhosts(now.Sub(q.moved)):
		return free, nil
	case q.answered:
		return taken, nil
	case now.Sub(q.seen) < 2*stallTime || q.evictPredecessor(found.Consumers):
		return undecided, nil
	}
	return taken, nil
}

// confirmEmpty puts a message in a quorum queue, which also reports no consumers and no messages when its leader is
// absent or slow. Any true count will show that message or a consumer.
func (q *inquiry) confirmEmpty() (verdict, error) {
	if q.marked.IsZero() {
		if _, err := q.session.probe(q.ctx, q.target, true, requestTimeout); err != nil && !errors.Is(err, ErrNoRoute) {
			return undecided, fmt.Errorf("send to %s: %w", q.name(), err)
		}
		q.marked = time.Now()
	}
	if time.Since(q.marked) < stallTime {
		return undecided, nil
	}
	return free, nil
}

// keepProbing has one probe out at a time, since more would use up a slow agent's prefetch.
func (q *inquiry) keepProbing(now time.Time) {
	select {
	case err := <-q.outcome:
		q.outcome, q.nextProbe, q.answered = nil, now.Add(probeInterval), err == nil
	default:
	}
	if q.outcome != nil || now.Before(q.nextProbe) {
		return
	}
	s, outcome := q.session, make(chan error, 1)
	q.outcome, q.moved = outcome, now
	s.spawn(func() {
		_, err := s.probe(q.ctx, q.target, false, (heartbeatsToDrop+1)*s.options.Heartbeat)
		outcome <- err
	})
}

func (q *inquiry) onlyGhosts(stalled time.Duration) bool {
	o := q.session.options
	switch {
	case stalled < stallTime:
		return false
	case stalled > heartbeatsToDrop*o.Heartbeat:
		return true
	case !o.DurableQueues && !o.QuorumQueues: // A durable queue is a quorum queue if its virtual host says so.
		return false
	}
	if time.Now().After(q.nodesDue) {
		q.nodeDown = q.session.client.nodeMayBeDown(q.ctx)
		q.nodesDue = time.Now().Add(probeInterval)
	}
	return q.nodeDown
}

// nodeMayBeDown is false only if transport_url lists a cluster whose nodes all take a login. A single host may be a
// load balancer.
func (c *Client) nodeMayBeDown(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, stallTime)
	defer cancel()
	logins := slices.Collect(maps.Values(c.Probe(ctx)))
	return len(logins) == 1 || errors.Join(logins...) != nil
}

// predecessor is the client's last session that listened.
type predecessor struct {
	replyQueue leftover
	// ghosts counts the consumers that each of its host queues had beside its own.
	ghosts map[string]int
}

func (s *session) noteGhosts(queue string, count int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.ghosts[queue] = count
}

// evictPredecessor deletes the host queue if the silent consumer on it is this client's last connection. After a
// network fault the broker can take minutes to notice that it is dead, and feeds the queue to it until then. A
// consumer on its reply queue proves that it lingers. That look comes after the count of consumers, or the
// connection could end in between and another agent be taken for it.
func (q *inquiry) evictPredecessor(consumers int) (evicted bool) {
	previous := q.previous
	q.previous = predecessor{} // One try only.
	if ghosts, listened := previous.ghosts[q.name()]; !listened || consumers != ghosts+1 {
		return false
	}
	if reply, err := q.side.look(previous.replyQueue.name); err != nil || reply.Consumers == 0 {
		return false
	}
	if q.side.delete(q.name()) != nil {
		return false
	}
	if q.session.options.QuorumQueues {
		wait.For(q.ctx, quorumDeletionTime)
	}
	return true
}

// poll repeats a look, quickly at first, until it is done or fails.
func poll(ctx context.Context, look func() (done bool, err error)) error {
	backoff := retry.Backoff{First: 10 * time.Millisecond, Max: 500 * time.Millisecond}
	for ctx.Err() == nil {
		if done, err := look(); done || err != nil {
			return err
		}
		backoff.Wait(ctx)
	}
	return context.Cause(ctx)
}

// awaitHostQueues waits until no other agent is on any host queue. A queue that the broker cannot show feeds no
// agent, and holds up nothing.
func (s *session) awaitHostQueues(queues []*queueListener, previous predecessor) error {
	ctx, cancel := context.WithCancel(s.ctx)
	defer cancel()
	var inquiries []*inquiry
	for _, q := range queues {
		if q.isHostQueue() {
			inquiries = append(inquiries, &inquiry{queueListener: q, ctx: ctx, previous: previous})
		}
	}
	announced := false
	err := poll(ctx, func() (bool, error) {
		verdicts, err := stepAll(inquiries)
		if i := slices.Index(verdicts, taken); i >= 0 {
			name := inquiries[i].name()
			if !announced {
				s.options.Logger.Warn("another agent consumes this host's queue; changing nothing until it stops", "queue", name)
			}
			announced = true
			s.client.update(func(status *Status) { status.WaitingFor = name })
		}
		return !slices.ContainsFunc(verdicts, func(v verdict) bool { return v != free }), err
	})
	if err == nil && announced {
		s.client.update(func(status *Status) { status.WaitingFor = "" })
		s.options.Logger.Info("this host's queues are free")
	}
	return err
}

// stepAll looks at all queues at once, since each can take a request's whole time. A failed login is no queue's fault.
func stepAll(inquiries []*inquiry) ([]verdict, error) {
	verdicts := make([]verdict, len(inquiries))
	var group errgroup.Group
	for i, q := range inquiries {
		if q.fault != nil {
			continue
		}
		group.Go(func() error {
			return panics.Catch(func() error {
				verdict, err := q.step()
				if _, login := errors.AsType[*stageError](err); login || err == nil {
					verdicts[i] = verdict
					return err
				}
				q.fault = err
				return nil
			})
		})
	}
	return verdicts, group.Wait()
}

// awaitFree comes before each further try to listen. It ends the session if another agent has come meanwhile.
func (q *queueListener) awaitFree() error {
	if !q.isHostQueue() {
		return nil
	}
	ctx, cancel := context.WithCancel(q.session.ctx)
	defer cancel()
	inquiry := &inquiry{queueListener: q, ctx: ctx}
	return poll(ctx, func() (bool, error) {
		verdict, err := inquiry.step()
		if verdict == taken {
			q.session.stepBack(q.target)
		}
		return verdict == free, err
	})
}

func (s *session) stepBack(target Target) {
	s.fail(fmt.Errorf("another agent began to consume %s", target.key()))
}

// guard ends the session if another agent joins it on a host queue. AMQP gives no notice of that, so it has to ask.
func (s *session) guard(ctx context.Context, target Target) {
	var spare spareChannel
	defer spare.close()
	// No time limit: if the queue's node fails, the broker cancels the consumer, and ctx ends.
	looker := declarer{client: s.client, try: func(request func(*amqp.Channel) error) error { return spare.try(s.link.amqp, request) }}
	for wait.For(ctx, s.options.watchInterval()); ctx.Err() == nil; wait.For(ctx, s.options.watchInterval()) {
		found, err := looker.look(target.key())
		if err == nil && found.Consumers > 1 && s.sharesQueue(ctx, target, found.Consumers) {
			s.stepBack(target)
		}
	}
}

// sharesQueue reports whether any of a row of probes goes elsewhere. The broker deals them out in turn.
func (s *session) sharesQueue(ctx context.Context, target Target, consumers int) bool {
	const most = 16
	for range min(2*consumers, most) {
		answer, err := s.probe(ctx, target, false, requestTimeout)
		switch {
		case errors.Is(err, ErrTimeout):
			return s.client.Status().Blocked == ""
		case err != nil:
			return false
		case answer != strconv.Quote(s.id):
			return true
		}
	}
	return false
}
