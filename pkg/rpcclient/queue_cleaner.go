package rpcclient

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"netagent/internal/wait"
)

// nameListenerQueue names a private queue, and sees to it that the queue is deleted after its life.
func (s *session) nameListenerQueue(life lifetime, prefix string) string {
	name := prefix + newID()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.listenerQueues[name] = true
	s.spawn(func() {
		<-life.ctx.Done()
		if s.ctx.Err() != nil {
			return // The end of the session sees to it.
		}
		s.client.queueCleaner.discard(leftover{name: name})
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.listenerQueues, name)
	})
	return name
}

// dropPrivateQueues is the last act of a connection. The reply queue stays while a reply may come, since a server that
// misses it ties up a thread for a minute.
func (s *session) dropPrivateQueues() {
	s.mu.Lock()
	names := slices.Collect(maps.Keys(s.listenerQueues))
	s.mu.Unlock()
	if s.outbox.unanswered.Load() <= 0 {
		names = append(names, s.replyQueue)
	}
	channel, err := s.link.amqp.Channel()
	if err != nil {
		return
	}
	for _, name := range names {
		_, _ = channel.QueueDelete(name, false, false, true)
	}
}

// leftover is a private queue that is of no use after a time.
type leftover struct {
	name string
	due  time.Time
}

// maxLeftovers bounds the queueCleaner's list. A queue that drops off it is left to expire.
const maxLeftovers = 256

// queueCleaner deletes the private queues that their sessions could not. Until they expire they would fill up with casts.
type queueCleaner struct {
	wake chan struct{}

	mu        sync.Mutex
	host      broker
	leftovers []leftover
}

func newQueueCleaner() *queueCleaner { return &queueCleaner{wake: make(chan struct{}, 1)} }

// use names a host that has just taken a login.
func (q *queueCleaner) use(host broker) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.host = host
	q.wakeUp()
}

func (q *queueCleaner) discard(queue leftover) {
	if queue.name != "" {
		q.keep(queue)
		q.wakeUp()
	}
}

func (q *queueCleaner) wakeUp() {
	wait.Signal(q.wake)
}

func (q *queueCleaner) keep(queue leftover) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.leftovers = append(q.leftovers, queue)
	q.leftovers = q.leftovers[max(0, len(q.leftovers)-maxLeftovers):]
}

func (q *queueCleaner) take() (broker, []leftover) {
	q.mu.Lock()
	defer q.mu.Unlock()
	leftovers := q.leftovers
	q.leftovers = nil
	return q.host, leftovers
}

func (q *queueCleaner) run(ctx context.Context, client *Client) {
	var retry <-chan time.Time
	for {
		select {
		case <-ctx.Done():
			return
		case <-q.wake:
		case <-retry:
		}
		retry = nil
		if !q.sweep(ctx, client) {
			retry = time.After(listenerBackoff.Max)
		}
	}
}

// sweep deletes what is due, and reports whether nothing is left.
func (q *queueCleaner) sweep(ctx context.Context, client *Client) (done bool) {
	host, leftovers := q.take()
	side := client.newSideLink(ctx, host)
	defer side.close()
	var failed []leftover
	done = true
	for _, queue := range leftovers {
		if len(failed) > 0 || time.Now().Before(queue.due) {
			q.keep(queue)
			done = false
		} else if err := side.delete(queue.name); err != nil && !hasCode(err, amqp.AccessRefused) {
			failed = append(failed, queue)
		}
	}
	for _, queue := range failed { // It goes last, so that it holds up no other.
		q.keep(queue)
	}
	return done && len(failed) == 0
}
