package fwaaslog

import (
	"context"
	"errors"
	"math"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"netagent/pkg/guest"
	"netagent/pkg/guest/budget"
	"netagent/pkg/inspect"
)

// oldestPacket bounds the time that the guest-services process may give a line.
const oldestPacket = 24 * time.Hour

// counts say what became of logged packets. A packet that several projects log has a line for each.
type counts struct {
	written, failed atomic.Uint64
	// overflowed found no room in their socket, and unwanted ones belong to no log any more.
	overflowed, unwanted atomic.Uint64
}

func (c *counts) outcomes() []inspect.Outcome {
	outcome := func(result string, count *atomic.Uint64) inspect.Outcome {
		return inspect.Outcome{Service: "firewall_log", Result: result, Count: count.Load()}
	}
	return []inspect.Outcome{
		outcome("written", &c.written), outcome("write_failed", &c.failed), outcome("overflow", &c.overflowed), outcome("unwanted", &c.unwanted),
	}
}

// feed turns one namespace's packets into lines. They come from a process that a guest may have taken over, so the
// text of a line is ours but for its numbers and addresses, and their rate is bounded here as well as in the kernel.
type feed struct {
	output *output
	counts *counts
	rate   *budget.Rate
	// heads has an entry for each tag that the namespace's rules give.
	heads atomic.Pointer[map[guest.LogTag][]string]

	// mu is held through a write, so only logged may take it.
	mu sync.Mutex
	// first and last are the numbers of the packets that were last dealt with, if started is set.
	started     bool
	first, last uint32
	firstText   string
}

// logged implements monitor.Endpoint.Logged.
func (f *feed) logged(ctx context.Context, packets []guest.LoggedPacket) error {
	if !f.mu.TryLock() {
		return errBusy
	}
	defer f.mu.Unlock()
	first, last, firstText := packets[0].Sequence, packets[len(packets)-1].Sequence, describe(packets[0])
	if f.started && first == f.first && last == f.last && firstText == f.firstText {
		return nil // a process has ended before it heard our answer
	}
	var lines []line
	var unwanted uint64
	heads := *f.heads.Load()
	for _, packet := range packets {
		if !f.rate.Wait(ctx, netip.Addr{}) {
			return ctx.Err()
		}
		if len(heads[packet.LogTag]) == 0 {
			unwanted++
			continue
		}
		at, description := timeOf(packet), describe(packet)
		for _, head := range heads[packet.LogTag] {
			lines = append(lines, line{at, head + description})
		}
	}
	if err := f.write(ctx, lines); err != nil {
		return err
	}
	f.counts.unwanted.Add(unwanted)
	// The numbers wrap around, and a new socket's begin again at zero.
	if gap := first - f.last - 1; f.started && first != 0 && gap < math.MaxInt32 {
		f.counts.overflowed.Add(uint64(gap))
	}
	f.started, f.first, f.last, f.firstText = true, first, last, firstText
	return nil
}

var errBusy = errors.New("earlier packets are still being written")

func (f *feed) write(ctx context.Context, lines []line) error {
	if len(lines) == 0 {
		return nil
	}
	written, err := f.output.write(ctx, lines)
	if err != nil {
		return err
	}
	f.counts.written.Add(uint64(written))
	f.counts.failed.Add(uint64(len(lines) - written))
	return nil
}

func timeOf(packet guest.LoggedPacket) time.Time {
	now := time.Now()
	if packet.Time.After(now) || packet.Time.Before(now.Add(-oldestPacket)) {
		return now
	}
	return packet.Time
}
