package holder

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"slices"
	"time"

	"golang.org/x/time/rate"

	"netagent/internal/wait"
	"netagent/pkg/guest"
	"netagent/pkg/guest/budget"
	"netagent/pkg/guest/socket"
	"netagent/pkg/neutron"
)

const (
	answerTimeout = 500 * time.Millisecond
	// The first rounds are close together, since a new port may not be wired yet. Later ones make up for a lost
	// announcement.
	firstInterval, lastInterval = time.Second, 15 * time.Second
	// addressesAtOnce keeps the answers within the socket's buffer.
	addressesAtOnce    = 32
	questionsPerSecond = 500
	// Each change costs an apply of the router.
	changesPerSecond, changesAtOnce = 2, 2 * addressesAtOnce
)

// Watcher serves one life of one device.
type Watcher struct {
	wanted guest.SharedAddresses
	reader *socket.Reader

	file               *os.File
	askingMAC          neutron.MAC
	found              Found
	reads              *budget.Rate
	questions, changes *rate.Limiter
	// answers has an entry for each address that is being asked for.
	answers map[netip.Addr][]neutron.MAC
}

// Start takes over one packet socket, also when it fails, and asks at once.
func (f *Finder) Start(wanted guest.SharedAddresses, sockets []socket.Bound, found Found) (_ *Watcher, err error) {
	if len(sockets) != 1 {
		socket.Close(sockets...)
		return nil, fmt.Errorf("follow the shared addresses on %s: need one socket, not %d", wanted.Device, len(sockets))
	}
	w := &Watcher{
		wanted: wanted, askingMAC: f.askingMAC(wanted.Device), found: found, reads: f.reads.Tenant(nil),
		questions: rate.NewLimiter(questionsPerSecond, addressesAtOnce), changes: rate.NewLimiter(changesPerSecond, changesAtOnce),
	}
	w.reader, err = socket.StartReader(sockets[0].FD, "the watch of shared addresses", w.run)
	if err != nil {
		return nil, fmt.Errorf("follow the shared addresses on %s: %w", wanted.Device, err)
	}
	return w, nil
}

// Close ends a call of Found that blocks, and waits for it.
func (w *Watcher) Close() { w.reader.Close() }

func (w *Watcher) run(ctx context.Context, file *os.File) {
	w.file = file
	addresses := slices.SortedFunc(maps.Keys(w.wanted.Claims), netip.Addr.Compare)
	for interval := firstInterval; ctx.Err() == nil; interval = min(2*interval, lastInterval) {
		for some := range slices.Chunk(addresses, addressesAtOnce) {
			w.ask(ctx, some)
		}
		w.listen(ctx, interval)
	}
}

// ask also asks from the router's own MAC: a switch may send a local machine's answer to an unknown MAC off the host.
func (w *Watcher) ask(ctx context.Context, addresses []netip.Addr) {
	w.answers = map[netip.Addr][]neutron.MAC{}
	for _, address := range addresses {
		w.answers[address] = nil
		for _, claimant := range w.wanted.Claims[address] {
			if w.questions.Wait(ctx) != nil {
				return
			}
			// What cannot be sent now is sent in the next round.
			_ = w.file.SetWriteDeadline(time.Now().Add(answerTimeout))
			_, _ = w.file.Write(question(w.askingMAC, claimant, address))
			_, _ = w.file.Write(question(w.wanted.MAC, claimant, address))
		}
	}
	w.listen(ctx, answerTimeout)
	for address, holders := range w.answers {
		if len(holders) > 0 {
			w.tell(ctx, address, holders)
		}
	}
	w.answers = nil
}

func (w *Watcher) listen(ctx context.Context, period time.Duration) {
	_ = w.file.SetReadDeadline(time.Now().Add(period))
	buffer := make([]byte, longestHeader)
	for ctx.Err() == nil && w.reads.Wait(ctx, netip.Addr{}) {
		n, err := w.file.Read(buffer)
		switch {
		case err == nil:
			w.handle(ctx, buffer[:n])
		case errors.Is(err, os.ErrDeadlineExceeded):
			return
		default:
			// The device is down, or gone.
			wait.For(ctx, answerTimeout)
		}
	}
}

func (w *Watcher) handle(ctx context.Context, frame []byte) {
	heard, ok := parse(frame)
	if !ok || !slices.Contains(w.wanted.Claims[heard.address], heard.sender) {
		return
	}
	if heard.unasked {
		// An answer from before the announcement must not undo it.
		delete(w.answers, heard.address)
		w.tell(ctx, heard.address, []neutron.MAC{heard.sender})
	} else if holders, asked := w.answers[heard.address]; asked && !slices.Contains(holders, heard.sender) {
		w.answers[heard.address] = append(holders, heard.sender)
	}
}

func (w *Watcher) tell(ctx context.Context, address netip.Addr, holders []neutron.MAC) {
	if ctx.Err() == nil && w.found(ctx, address, holders) {
		_ = w.changes.Wait(ctx)
	}
}
