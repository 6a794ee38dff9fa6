package budget

import (
	"bytes"
	"context"
	"log/slog"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"

	"netagent/pkg/inspect"
)

func TestFloodsLeaveTheAssuredRate(t *testing.T) {
	const seconds = 10
	rates := Rates{Assured: 10, Each: 100, Total: 400}
	for _, flooders := range []int{1, 3, 15} {
		pool := NewRatePool(rates)
		quiet, loud := pool.Tenant(), make([]*Rate, flooders)
		for i := range loud {
			loud[i] = pool.Tenant()
		}
		allowed, total := make([]int, flooders), 0
		for now := time.Duration(0); now < seconds*time.Second; now += time.Millisecond {
			for i, tenant := range loud {
				for range 3 {
					if tenant.allowAt(now) {
						allowed[i]++
						total++
					}
				}
			}
			if now%(time.Second/time.Duration(rates.Assured)) == 0 && !quiet.allowAt(now) {
				t.Fatalf("beside %d floods, the quiet tenant was refused at %s", flooders, now)
			}
		}
		if most := slices.Max(allowed); most > rates.Each*(seconds+1) || total > rates.Total*(seconds+1) {
			t.Errorf("%d floods got %d, one of them %d", flooders, total, most)
		}
		if flooders == 1 && total < rates.Each*seconds {
			t.Errorf("a lone tenant got only %d", total)
		}
	}
}

func TestSlotsKeepTheirBounds(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		sizes := Sizes{Assured: 2, Each: 7, Total: 20}
		pool := NewSlotPool(sizes)
		var tenants [5]*Slots
		var held [5]int
		for i := range tenants {
			tenants[i] = pool.Tenant()
		}
		for range 100 {
			i, n := rapid.IntRange(0, 4).Draw(t, "tenant"), rapid.IntRange(-2, 4).Draw(t, "slots")
			switch {
			case n < 0 && held[i]+n >= 0:
				tenants[i].Release(-n)
				held[i] += n
			case n > 0 && tenants[i].Take(n):
				held[i] += n
			case n > 0 && held[i]+n <= sizes.Assured:
				t.Fatalf("tenant %d was refused its assured share at %v", i, held)
			}
			if sum := held[0] + held[1] + held[2] + held[3] + held[4]; held[i] > sizes.Each || sum > sizes.Total || sum != pool.Held() {
				t.Fatalf("tenants hold %v, and the pool says %d", held, pool.Held())
			}
		}
	})
}

func TestWaitersAreServedInOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pool := NewSlotPool(Sizes{Assured: 1, Each: 1, Total: 4})
		slots := pool.Tenant()
		slots.Take(1)
		impatient, cancel := context.WithCancel(t.Context())
		served := make(chan int, 3)
		for i, ctx := range []context.Context{t.Context(), impatient, t.Context()} {
			go func() {
				if slots.Wait(ctx) {
					served <- i
					slots.Release(1)
				}
			}()
			synctest.Wait()
		}
		cancel()
		synctest.Wait()
		slots.Release(1)
		synctest.Wait()
		if first, second := <-served, <-served; first != 0 || second != 2 || pool.Held() != 0 {
			t.Errorf("served %d, then %d, and %d are held", first, second, pool.Held())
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
