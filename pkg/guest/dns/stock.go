package dns

import (
	"cmp"
	"context"
	"log/slog"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"netagent/internal/panics"
	"netagent/internal/wait"
	"netagent/pkg/guest/socket"
)

const (
	// The standing stock is all that a network has while the agent is away.
	standingUDP, standingTCP = 8, 1
	maxOrder                 = 32
	// orderTimeout gets over an order that an agent has taken with it.
	orderTimeout                 = 5 * time.Second
	minOrderPause, maxOrderPause = 50 * time.Millisecond, 30 * time.Second
	// trimInterval is how long a socket beyond the standing stock must have been needless before it is closed.
	trimInterval = 10 * time.Second
)

// stock is one network's spare sockets of one kind. With just its standing stock, it runs no goroutine and no timer.
type stock struct {
	spare    socket.Spare
	standing int
	order    Spares
	life     context.Context
	log      *slog.Logger
	refills  sync.WaitGroup

	mu      sync.Mutex
	free    []int
	lent    int
	loans   loans
	waiters []*waiter
	// demand is nil unless refill runs. It tells refill of a new waiter.
	demand chan struct{}
	// trimmer is nil unless there are more sockets than the standing stock. leastFree is since it was set.
	trimmer   *time.Timer
	leastFree int
}

type waiter struct {
	claim
	granted chan int
}

// newStock orders the standing stock in the background.
func newStock(life context.Context, spare socket.Spare, order Spares, log *slog.Logger) *stock {
	s := &stock{spare: spare, standing: standingUDP, order: order, life: life, log: log}
	if spare.Kind == socket.TCP {
		s.standing = standingTCP
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.demandMore()
	return s
}

// borrow waits for a socket that is given back or new, until ctx ends. If it lends one, giveBack must follow.
func (s *stock) borrow(ctx context.Context, by claim) (fd int, lent bool) {
	s.mu.Lock()
	// This passes no waiter unfairly: what is free is kept from all of them.
	if s.hasOneFor(s.loans.rank(by)) {
		defer s.mu.Unlock()
		return s.lend(by), true
	}
	self := &waiter{claim: by, granted: make(chan int, 1)}
	s.waiters = append(s.waiters, self)
	s.demandMore()
	s.mu.Unlock()

	select {
	case fd := <-self.granted:
		return fd, true
	case <-ctx.Done():
	}
	if !s.withdraw(self) {
		s.giveBack(<-self.granted, by)
	}
	return -1, false
}

// withdraw reports false if the waiter has just been granted a socket.
func (s *stock) withdraw(w *waiter) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	place := slices.Index(s.waiters, w)
	if place < 0 {
		return false
	}
	s.waiters = slices.Delete(s.waiters, place, place+1)
	return true
}

func (s *stock) giveBack(fd int, by claim) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.lent--
	s.loans.add(by, -1)
	s.free = append(s.free, fd)
	s.grant()
}

// hasOneFor, lend, grant and demandMore need s.mu held.
func (s *stock) hasOneFor(r rank) bool { return len(s.free) > min(int(r), s.standing-1) }

func (s *stock) lend(to claim) int {
	last := len(s.free) - 1
	fd := s.free[last]
	s.free = s.free[:last]
	s.leastFree = min(s.leastFree, last)
	s.lent++
	s.loans.add(to, 1)
	return fd
}

// grant serves waiters by rank, then the guest that holds least, then in order of arrival.
func (s *stock) grant() {
	for len(s.waiters) > 0 {
		next := slices.MinFunc(s.waiters, func(a, b *waiter) int {
			return cmp.Or(cmp.Compare(s.loans.rank(a.claim), s.loans.rank(b.claim)), cmp.Compare(s.loans.byGuest[a.guest], s.loans.byGuest[b.guest]))
		})
		if !s.hasOneFor(s.loans.rank(next.claim)) {
			return
		}
		s.waiters = slices.DeleteFunc(s.waiters, func(w *waiter) bool { return w == next })
		next.granted <- s.lend(next.claim)
	}
	s.waiters = nil
}

func (s *stock) demandMore() {
	if s.demand != nil {
		wait.Signal(s.demand)
		return
	}
	demand := make(chan struct{}, 1)
	s.demand = demand
	s.refills.Go(func() { panics.Restart(s.life, "ordering DNS sockets", func() { s.refill(demand) }) })
}

// refill orders until the standing stock is there and nobody waits.
func (s *stock) refill(demand <-chan struct{}) {
	for pause := minOrderPause; s.life.Err() == nil; {
		count := s.nextOrder()
		if count == 0 {
			return
		}
		ctx, cancel := context.WithTimeout(s.life, orderTimeout)
		fds, err := s.order(ctx, s.spare, count)
		cancel()
		s.receive(fds)
		if len(fds) > 0 {
			pause = minOrderPause
			continue
		}
		s.log.Debug("no sockets for DNS upstreams", "kind", s.spare.Kind, "ipv6", s.spare.IPv6, "error", err)
		wait.For(s.life, minOrderPause)
		select {
		case <-s.life.Done():
		case <-demand:
		case <-time.After(pause - minOrderPause):
		}
		pause = min(2*pause, maxOrderPause)
	}
}

// nextOrder returns how many sockets to order. With none, refill counts as ended.
func (s *stock) nextOrder() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.waiters) > 0 {
		return min(max(len(s.waiters), s.standing), maxOrder)
	}
	missing := max(s.standing-len(s.free)-s.lent, 0)
	if missing == 0 {
		s.demand = nil
	}
	return missing
}

func (s *stock) receive(fds []int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.free = append(s.free, fds...)
	s.grant()
	if s.trimmer == nil {
		s.planTrim()
	}
}

// planTrim needs s.mu held.
func (s *stock) planTrim() {
	s.trimmer = nil
	if len(s.free)+s.lent > s.standing {
		s.leastFree = len(s.free)
		s.trimmer = panics.AfterFunc(trimInterval, "closing spare DNS sockets", s.trim)
	}
}

// trim leaves as many as would have kept the standing stock free at the busiest moment.
func (s *stock) trim() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closeFree(max(s.leastFree-s.standing, 0))
	s.planTrim()
}

// closeFree needs s.mu held.
func (s *stock) closeFree(count int) {
	for _, fd := range s.free[:count] {
		_ = unix.Close(fd)
	}
	s.free = slices.Clone(s.free[count:])
	s.leastFree = 0
}

// close comes after life has ended and every socket is back.
func (s *stock) close() {
	s.refills.Wait()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.trimmer != nil {
		s.trimmer.Stop()
	}
	s.closeFree(len(s.free))
}
