package ra

import (
	"context"
	"math/rand/v2"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"netagent/internal/addr"
	"netagent/internal/panics"
	"netagent/pkg/guest"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

const (
	// multicastGap is the least time between adverts that solicitations cause for everyone (RFC 4861, section 10).
	multicastGap = 3 * time.Second
	// After a start or a change, initialAdverts go out initialGap apart: the first may be lost on a new port.
	initialAdverts = 3
	initialGap     = 4 * time.Second
	// Beyond this rate, solicitations share one multicast answer.
	unicastsPerSecond = 20
	// A failed advert is repeated after firstRetry, then ever more slowly.
	firstRetry, lastRetry = 50 * time.Millisecond, 16 * time.Second
	// logRetry is the pause at which a failure has outlasted duplicate address detection, and is worth a line.
	logRetry = 128 * firstRetry
)

// advertiser serves one life of one device.
type advertiser struct {
	server   *Server
	ns       spec.Namespace
	device   namespace.Device
	socket   *socket
	unicasts *rate.Limiter
	cancel   context.CancelFunc
	done     chan struct{}

	mu        sync.Mutex
	current   guest.Advert
	gone      withdrawal
	goneUntil time.Time
	timer     *time.Timer
	last, due time.Time
	initial   int
	retry     time.Duration
	stopped   bool
}

func startAdvertiser(server *Server, ns spec.Namespace, device namespace.Device, socket *socket, wanted guest.Advert) *advertiser {
	ctx, cancel := context.WithCancel(context.Background())
	a := &advertiser{
		server: server, ns: ns, device: device, socket: socket, cancel: cancel, done: make(chan struct{}),
		unicasts: rate.NewLimiter(unicastsPerSecond, unicastsPerSecond), current: wanted, initial: initialAdverts,
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.timer = time.AfterFunc(time.Hour, a.onTimer)
	go func() {
		defer close(a.done)
		panics.Restart(ctx, "the reader of router solicitations", func() { a.listen(ctx) })
	}()
	a.multicast()
	return a
}

func (a *advertiser) lifetime() time.Duration {
	return advertsPerLifetime * a.server.options.MaxInterval
}

func (a *advertiser) update(wanted guest.Advert) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if !equal(a.current, wanted) {
		a.gone, a.goneUntil = a.gone.after(a.current, wanted), time.Now().Add(a.lifetime())
		a.current, a.initial = wanted, initialAdverts
	} else if a.retry == 0 {
		return
	}
	a.multicast()
}

func (a *advertiser) stop(farewell bool) {
	a.fallSilent(farewell)
	a.cancel()
	a.socket.close()
	<-a.done
}

func (a *advertiser) fallSilent(farewell bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.stopped = true
	a.timer.Stop()
	if farewell {
		bare := guest.Advert{MAC: a.current.MAC, Managed: a.current.Managed, Other: a.current.Other}
		a.current, a.gone = bare, a.gone.after(a.current, bare)
		// The device may have gone first.
		_ = a.send(netip.IPv6LinkLocalAllNodes(), 0)
	}
}

func (a *advertiser) send(destination netip.Addr, lifetime time.Duration) error {
	packets, err := adverts(a.current, a.gone, lifetime)
	for _, packet := range packets {
		if err := a.socket.send(packet, addr.LinkLocal(a.current.MAC), destination); err != nil {
			return err
		}
	}
	return err
}

func (a *advertiser) onTimer() {
	defer a.server.counters.Recover(a.server.options.Logger)
	a.mu.Lock()
	defer a.mu.Unlock()
	if !a.stopped && !time.Now().Before(a.due) {
		a.multicast()
	}
}

func (a *advertiser) schedule(pause time.Duration) {
	a.due = time.Now().Add(pause)
	a.timer.Reset(pause)
}

// multicast advertises to everyone, and schedules the next time.
func (a *advertiser) multicast() {
	options := a.server.options
	// A panic is retried like any failure, or it would end the periodic adverts.
	if err := panics.Catch(func() error { return a.send(netip.IPv6LinkLocalAllNodes(), a.lifetime()) }); err != nil {
		// Usually the link-local address is not there yet.
		if a.retry = min(max(2*a.retry, firstRetry), lastRetry); a.retry == logRetry {
			options.Logger.Warn("cannot send router advertisements; retrying", "namespace", a.ns, "device", a.current.Device, "error", err)
		}
		a.schedule(a.retry)
		return
	}
	a.last, a.retry = time.Now(), 0
	pause := options.MinInterval + rand.N(options.MaxInterval-options.MinInterval+1)
	if a.initial = max(a.initial-1, 0); a.initial > 0 {
		pause = min(pause, initialGap)
	} else if a.last.After(a.goneUntil) {
		a.gone = withdrawal{}
	}
	a.schedule(pause)
}

func (a *advertiser) listen(ctx context.Context) {
	reads := a.server.reads.Tenant()
	buffer := make([]byte, maxSolicitation)
	for reads.Wait(ctx) {
		packet, source, hopLimit, err := a.socket.receive(buffer)
		if err != nil {
			return
		}
		a.handle(packet, source, hopLimit)
	}
}

func (a *advertiser) handle(packet []byte, source netip.Addr, hopLimit int) {
	counters := a.server.counters
	defer counters.Recover(a.server.options.Logger)
	if !isSolicitation(packet, source, hopLimit) {
		counters.Count(malformed)
		return
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	switch {
	case a.stopped:
	case source.IsLinkLocalUnicast() && a.unicasts.Allow() && a.send(source, a.lifetime()) == nil:
		counters.Count(answered)
	default:
		counters.Count(deferred)
		// While adverts fail, the retry is the answer.
		if earliest := a.last.Add(multicastGap); a.retry == 0 && earliest.Before(a.due) {
			a.schedule(time.Until(earliest))
		}
	}
}
