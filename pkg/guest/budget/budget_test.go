package budget

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"

	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
)

func guest(n int) netip.Addr { return netip.AddrFrom4([4]byte{10, 0, byte(n >> 8), byte(n)}) }

func TestFloodsLeaveTheAssuredRate(t *testing.T) {
	const seconds = 10
	rates := Rates{Assured: 10, Each: 100, Shared: 200}
	for _, flooders := range []int{1, 3, 15, 100} {
		synctest.Test(t, func(t *testing.T) {
			pool := NewRatePool(rates)
			quiet, loud := pool.Tenant(nil), make([]*Rate, flooders)
			for i := range loud {
				loud[i] = pool.Tenant(nil)
			}
			allowed, total := make([]int, flooders), 0
			for now := time.Duration(0); now < seconds*time.Second; now += 5 * time.Millisecond {
				for i, tenant := range loud {
					for range 3 {
						if tenant.Allow() {
							allowed[i]++
							total++
						}
					}
				}
				if now%(time.Second/time.Duration(rates.Assured)) == 0 && !quiet.Allow() {
					t.Fatalf("beside %d floods, the quiet tenant was refused at %s", flooders, now)
				}
				time.Sleep(5 * time.Millisecond)
			}
			if most := slices.Max(allowed); most > rates.Each*(seconds+1) || total > (rates.Shared+flooders*rates.Assured)*(seconds+1) {
				t.Errorf("%d floods got %d, one of them %d", flooders, total, most)
			}
			if flooders == 1 && total < rates.Each*seconds {
				t.Errorf("a lone tenant got only %d", total)
			}
		})
	}
}

// rapid prints the seed of a failure, and -rapid.seed repeats it.
func TestBusyGuestsLeaveAQuietOneItsRate(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		// Each busy guest asks so often in every tick.
		busy := rapid.SliceOfN(rapid.IntRange(1, 20), 1, 10).Draw(t, "busy guests")
		rapid.SyncTest(t, func(t *rapid.T) {
			const seconds, ticks = 4, 100
			rates := Rates{Assured: 50, Each: 200, Shared: 1000}
			rate, total := NewRatePool(rates).Tenant(nil), 0
			for tick := range seconds * ticks {
				for i, asks := range busy {
					for range asks {
						if rate.AllowGuest(guest(1 + i)) {
							total++
						}
					}
				}
				// Guests that begin together look alike at first.
				if tick >= 2*ticks && tick%10 == 0 && !rate.AllowGuest(guest(0)) {
					t.Fatalf("the quiet guest was refused at tick %d", tick)
				}
				time.Sleep(time.Second / ticks)
			}
			if total < min(busy[0]*ticks, rates.Each)*seconds || total > (rates.Each+rates.Assured)*(seconds+1) {
				t.Fatalf("the busy guests got %d", total)
			}
		})
	})
}

func TestMadeUpGuestsTakeBoundedMemory(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rate := NewRatePool(Rates{Assured: 1, Each: 1, Shared: 1}).Tenant(nil)
		for i := range 50_000 {
			rate.AllowGuest(guest(i))
		}
		if len(rate.asked) > maxGuests+1 {
			t.Errorf("%d guests are remembered", len(rate.asked))
		}
	})
}

func TestSlotsAreBoundedAndFair(t *testing.T) {
	const tenants, guests = 12, 3
	sizes := Sizes{Assured: 4, Each: 14, Shared: 20}
	rapid.Check(t, func(t *rapid.T) {
		pool := NewSlotPool(sizes)
		var slots [tenants]*Slots
		var held [tenants][guests]int
		for i := range slots {
			slots[i] = pool.Tenant(nil)
		}
		total := 0
		for range 300 {
			i, g := rapid.IntRange(0, tenants-1).Draw(t, "tenant"), rapid.IntRange(0, guests-1).Draw(t, "guest")
			n := max(rapid.IntRange(-2, 4).Draw(t, "slots"), -held[i][g])
			own, tenant := held[i][g], held[i][0]+held[i][1]+held[i][2]
			switch {
			case n <= 0:
				slots[i].Release(guest(g), -n)
			case slots[i].Take(guest(g), n):
			case tenant+n <= sizes.Assured:
				t.Fatalf("tenant %d was refused its assured share at %v", i, held)
			case tenant+n <= sizes.Each && total+n <= sizes.Shared:
				t.Fatalf("guest %d of %d was refused though there is room at %v", g, i, held)
			case own == 0 && n == 1 && slices.Max(held[i][:]) == tenant:
				t.Fatalf("one guest kept guest %d of %d out at %v", g, i, held)
			default:
				n = 0
			}
			held[i][g] += n
			total += n
			if tenant+n > sizes.Each+sizes.Assured || total > sizes.Shared+2*tenants*sizes.Assured || total != pool.Held() {
				t.Fatalf("guests hold %v, and the pool says %d", held, pool.Held())
			}
		}
		for i := range held {
			for g, n := range held[i] {
				slots[i].Release(guest(g), n)
			}
			if slots[i].byGuest != nil || slots[i].regular != 0 || slots[i].reserved != 0 {
				t.Fatalf("an idle tenant keeps %+v", slots[i])
			}
		}
	})
}

func TestWaitersAreServedByWhatTheyHoldAndThenInOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pool := NewSlotPool(Sizes{Assured: 1, Each: 2, Shared: 4})
		slots := pool.Tenant(nil)
		slots.Take(guest(0), 2)
		slots.Take(guest(9), 1)
		impatient, cancel := context.WithCancel(t.Context())
		served := make(chan int, 4)
		for i, ctx := range []context.Context{t.Context(), t.Context(), impatient, t.Context()} {
			go func() {
				if slots.Wait(ctx, guest(i)) {
					served <- i
					slots.Release(guest(i), 1)
				}
			}()
			synctest.Wait()
		}
		cancel()
		synctest.Wait()
		slots.Release(guest(0), 1)
		synctest.Wait()
		slots.Release(guest(9), 1)
		synctest.Wait()
		if order := []int{<-served, <-served, <-served}; !slices.Equal(order, []int{1, 3, 0}) || pool.Held() != 1 {
			t.Errorf("served %v, and %d are held", order, pool.Held())
		}
	})
}

func TestOverloadsNameTheWorstAndEnd(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		counters := NewCounters[string]("dns")
		for i := range 2 * maxListed {
			counters.Blame("network", neutron.ID(fmt.Sprint(i)))(guest(0))
		}
		blame := counters.Blame("network", "worst")
		for _, g := range []int{1, 7, 7, 2, 7, 7, 3} {
			blame(guest(g))
		}
		want := inspect.Overload{Service: "dns", Kind: "network", ID: "worst", Guest: guest(7), Count: 7, LastAt: time.Now()}
		if got := counters.Overloads(); len(got) != maxListed || got[0] != want {
			t.Errorf("got %v", got)
		}
		time.Sleep(overloadMemory)
		if got := counters.Overloads(); got != nil {
			t.Errorf("after its end: %v", got)
		}
	})
}

func TestPanicsAreCountedAndLoggedOnce(t *testing.T) {
	var log bytes.Buffer
	counters := NewCounters("dns", "good", "bad")
	counters.Count("good")
	for range 2 {
		func() {
			defer counters.Recover(slog.New(slog.NewTextHandler(&log, nil)))
			panic("boom")
		}()
	}
	want := []inspect.Outcome{{Service: "dns", Result: "good", Count: 1}, {Service: "dns", Result: "bad"}, {Service: "dns", Result: "panic", Count: 2}}
	if got := counters.Outcomes(); !slices.Equal(got, want) || strings.Count(log.String(), "cause=boom") != 1 {
		t.Errorf("got %v, and the log %s", got, &log)
	}
}
