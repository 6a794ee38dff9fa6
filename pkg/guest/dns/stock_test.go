package dns

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"

	"netagent/pkg/guest/socket"
)

// agent hands out descriptors that stand for sockets.
type agent struct {
	mu          sync.Mutex
	away, fails bool
	orders      []int
	given       []int
}

func (a *agent) set(away, fails bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.away, a.fails = away, fails
}

func (a *agent) spares(ctx context.Context, _ socket.Spare, count int) (fds []int, err error) {
	a.mu.Lock()
	a.orders = append(a.orders, count)
	if a.away {
		a.mu.Unlock()
		<-ctx.Done()
		return nil, ctx.Err()
	}
	defer a.mu.Unlock()
	if a.fails {
		return nil, errors.New("over the rate")
	}
	for range count {
		fds = append(fds, must(unix.Eventfd(0, unix.EFD_CLOEXEC)))
	}
	a.given = append(a.given, fds...)
	return fds, nil
}

func (a *agent) stillOpen() (count int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, fd := range a.given {
		if _, err := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0); err == nil {
			count++
		}
	}
	return count
}

func (a *agent) stock(t *testing.T) *stock {
	s := newStock(t.Context(), socket.Spare{Kind: socket.UDP}, a.spares, slog.Default())
	t.Cleanup(s.close)
	synctest.Wait()
	return s
}

func claimOf(guest, upstream int, domain string) claim {
	address := func(n int) netip.Addr { return netip.AddrFrom4([4]byte{10, 0, 0, byte(n)}) }
	return claim{pile: pile{guest: address(guest), domain: domain}, upstream: netip.AddrPortFrom(address(upstream), port)}
}

// hold has an attempt wait for a socket and keep it, until end is called.
func hold(t *testing.T, s *stock, by claim) (has func() bool, end func()) {
	ctx, cancel := context.WithCancel(t.Context())
	got := make(chan int, 1)
	go func() {
		if fd, lent := s.borrow(ctx, by); lent {
			got <- fd
			<-ctx.Done()
			s.giveBack(fd, by)
		}
	}()
	synctest.Wait()
	end = func() {
		cancel()
		synctest.Wait()
	}
	t.Cleanup(end)
	return func() bool { return len(got) > 0 }, end
}

func TestTheStandingStockIsOrderedUntilItComes(t *testing.T) {
	for name, a := range map[string]*agent{"away": {away: true}, "failing": {fails: true}} {
		synctest.Test(t, func(t *testing.T) {
			s := a.stock(t)
			time.Sleep(10 * time.Minute)
			a.set(false, false)
			time.Sleep(maxOrderPause + orderTimeout)
			synctest.Wait()
			if freeIn(s) != standingUDP || len(a.orders) > 60 {
				t.Errorf("%s: %d sockets after %d orders", name, freeIn(s), len(a.orders))
			}
		})
	}
}

func TestAQueryCutsThePauseAfterAFailedOrderShort(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a := &agent{fails: true}
		s := a.stock(t)
		time.Sleep(time.Minute)
		a.set(false, false)
		has, _ := hold(t, s, claimOf(1, 53, ""))
		time.Sleep(2 * minOrderPause)
		if !has() {
			t.Error("the query still waits")
		}
	})
}

func TestTheStockGrowsAndShrinksBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a := new(agent)
		s := a.stock(t)
		a.set(false, true)
		var ends []func()
		const queries = 100
		for range queries {
			_, end := hold(t, s, claimOf(1, 53, ""))
			ends = append(ends, end)
		}
		a.set(false, false)
		time.Sleep(3 * trimInterval)
		synctest.Wait()
		if held := a.stillOpen() - freeIn(s); held != queries || slices.Max(a.orders) != maxOrder {
			t.Errorf("%d are held, after the orders %v", held, a.orders)
		}
		for _, end := range ends {
			end()
		}
		time.Sleep(2 * trimInterval)
		synctest.Wait()
		if a.stillOpen() != standingUDP || freeIn(s) != standingUDP || s.trimmer != nil || s.demand != nil {
			t.Errorf("%d are open in the idle stock %+v", a.stillOpen(), s)
		}
	})
}

func TestWhoGetsTheLastSockets(t *testing.T) {
	additional := func(c claim) claim {
		c.additional = true
		return c
	}
	oneDomain := func(int) claim { return claimOf(1, 53, "dead") }
	manyDomains := func(i int) claim { return claimOf(1, 53, fmt.Sprint(i)) }
	for name, c := range map[string]struct {
		stuck    func(i int) claim
		newcomer claim
		served   bool
	}{
		"more of the same":              {oneDomain, claimOf(1, 53, "dead"), false},
		"another domain":                {oneDomain, claimOf(1, 53, "well"), true},
		"another guest":                 {manyDomains, claimOf(2, 53, "well"), true},
		"another guest, many upstreams": {func(i int) claim { return claimOf(1, 53+i/10, fmt.Sprint(i)) }, claimOf(2, 53, "well"), true},
		"the next upstream":             {manyDomains, additional(claimOf(1, 54, "0")), true},
		"the next upstream, many guests": {
			func(i int) claim { return claimOf(i, 53, "") }, additional(claimOf(0, 54, "")), true,
		},
		"a first attempt": {func(int) claim { return additional(claimOf(1, 53, "")) }, claimOf(1, 53, ""), true},
	} {
		synctest.Test(t, func(t *testing.T) {
			a := new(agent)
			s := a.stock(t)
			a.set(true, false)
			for i := range 30 {
				hold(t, s, c.stuck(i))
			}
			if has, _ := hold(t, s, c.newcomer); has() != c.served {
				t.Errorf("%s: served is %t", name, has())
			}
		})
	}
}

func TestAReturnedSocketGoesToTheQuietGuest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a := new(agent)
		s := a.stock(t)
		a.set(true, false)
		_, endFirst := hold(t, s, claimOf(0, 53, ""))
		for i := range standingUDP - 2 {
			hold(t, s, claimOf(1+i, 53, ""))
		}
		busyHas, _ := hold(t, s, claimOf(1, 53, ""))
		_, giveUp := hold(t, s, claimOf(98, 53, ""))
		quietHas, _ := hold(t, s, claimOf(99, 53, ""))
		giveUp()
		if quietHas() {
			t.Fatal("one upstream has every socket")
		}
		endFirst()
		if busyHas() || !quietHas() {
			t.Errorf("the busy guest has it: %t, the quiet one: %t", busyHas(), quietHas())
		}
	})
}
