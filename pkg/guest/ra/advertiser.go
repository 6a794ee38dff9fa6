package ra

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"reflect"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"netagent/internal/addr"
	"netagent/internal/panics"
	"netagent/internal/retry"
	"netagent/pkg/guest"
	"netagent/pkg/guest/budget"
	"netagent/pkg/guest/socket"
)

const (
	// multicastGap is the least time between adverts that solicitations cause for everyone (RFC 4861, section 10).
	multicastGap = 3 * time.Second
	// After a start or a change, initialAdverts go out initialGap apart: the first may be lost on a new port.
	initialAdverts = 3
	initialGap     = 4 * time.Second
	// lookInterval is how often a standby looks for its address.
	lookInterval = 3500 * time.Millisecond
	// failuresBeforeWarning outlast duplicate address detection.
	failuresBeforeWarning = 8
	// maxSolicitation is ample: a real one has 16 bytes, or 24 with a nonce.
	maxSolicitation = 256
	// msgProbe is the kernel's MSG_PROBE: a packet's source and route are checked, and nothing is sent.
	msgProbe = 0x10
)

// backoff follows an advert that cannot be sent.
var backoff = retry.Backoff{First: 50 * time.Millisecond, Max: lookInterval}

// Advertiser serves one life of one device.
type Advertiser struct {
	server      *Server
	deviceIndex int
	reads       *budget.Rate
	unicasts    *budget.Rate
	socket      *socket.Socket

	// mu is taken while the socket is in use, and never the other way round.
	mu        sync.Mutex
	current   guest.Adverts
	gone      withdrawal
	goneUntil time.Time
	timer     *time.Timer
	last, due time.Time
	initial   int
	failures  int
	// dormant marks a standby that lacked its address at the last look.
	dormant   bool
	withdrawn bool
}

// Start takes over one ICMPv6 socket, also when it fails, and sends the first advert. A standby begins by itself
// once its device has the link-local address.
func (s *Server) Start(wanted guest.Adverts, sockets []socket.Bound) (*Advertiser, error) {
	if len(sockets) != 1 {
		socket.Close(sockets...)
		return nil, fmt.Errorf("advertise on %s: need one socket, not %d", wanted.Device, len(sockets))
	}
	wanted.Advert = normalised(wanted.Advert)
	a := &Advertiser{
		server: s, deviceIndex: sockets[0].DeviceIndex, current: wanted, initial: initialAdverts,
		reads: s.reads.Tenant(nil), unicasts: s.unicasts.Tenant(s.counters.Blame("router", wanted.Router)),
	}
	if err := a.watch(sockets[0].FD); err != nil {
		return nil, fmt.Errorf("advertise on %s: %w", wanted.Device, err)
	}
	a.use(a.advance)
	return a, nil
}

func (a *Advertiser) watch(fd int) (err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.socket, err = a.server.poller.Watch(fd, a.read)
	if err != nil {
		return err
	}
	a.timer = time.AfterFunc(time.Hour, a.onTimer)
	return nil
}

// use runs work with mu held, unless the advertiser has ended.
func (a *Advertiser) use(work func(fd int)) {
	a.socket.Use(func(fd int) {
		a.mu.Lock()
		defer a.mu.Unlock()
		if !a.withdrawn {
			work(fd)
		}
	})
}

func (a *Advertiser) lifetime() time.Duration {
	return advertsPerLifetime * a.server.options.MaxInterval
}

// Update sends at once if the advert has changed, or if a standby has become active. No change sends nothing.
func (a *Advertiser) Update(wanted guest.Adverts) {
	wanted.Advert = normalised(wanted.Advert)
	a.use(func(fd int) {
		changed := !reflect.DeepEqual(a.current.Advert, wanted.Advert)
		if changed {
			a.gone = a.gone.after(a.current.Advert, wanted.Advert)
			a.goneUntil = time.Now().Add(a.lifetime())
		}
		promoted := a.current.Standby && !wanted.Standby
		if changed || promoted || a.failures > 0 {
			a.beginAnew()
		}
		a.current = wanted
		a.advance(fd)
	})
}

// Close falls silent, and leaves the guests their routes: another host or process may be serving the router.
func (a *Advertiser) Close() {
	a.socket.Close()
	a.timer.Stop()
}

// Withdraw tells the guests that the router has gone, and closes. It is heard only if the device is still there.
func (a *Advertiser) Withdraw() {
	defer a.Close()
	a.use(func(fd int) {
		a.withdrawn = true
		bare := guest.Advert{MAC: a.current.MAC, Managed: a.current.Managed, Other: a.current.Other}
		a.gone = a.gone.after(a.current.Advert, bare)
		a.current.Advert = bare
		_ = a.send(fd, netip.IPv6LinkLocalAllNodes(), 0)
	})
}

func (a *Advertiser) send(fd int, destination netip.Addr, lifetime time.Duration) error {
	packets, err := adverts(a.current.Advert, a.gone, lifetime)
	for _, packet := range packets {
		if err := a.sendPacket(fd, packet, destination, 0); err != nil {
			return err
		}
	}
	return err
}

// sendPacket never waits. It fails while the device lacks the source address.
func (a *Advertiser) sendPacket(fd int, packet []byte, destination netip.Addr, flags int) error {
	from := unix.PktInfo6(&unix.Inet6Pktinfo{Addr: addr.LinkLocal(a.current.MAC).As16(), Ifindex: uint32(a.deviceIndex)})
	return unix.Sendmsg(fd, packet, from, socket.Sockaddr(netip.AddrPortFrom(destination, 0), a.deviceIndex), flags)
}

func (a *Advertiser) canSend(fd int) bool {
	var header [8]byte
	return a.sendPacket(fd, header[:], netip.IPv6LinkLocalAllNodes(), msgProbe) == nil
}

func (a *Advertiser) onTimer() {
	defer a.server.counters.Recover(a.server.options.Logger)
	a.use(a.advance)
}

// beginAnew makes the initial adverts due.
func (a *Advertiser) beginAnew() {
	a.initial = initialAdverts
	a.due = time.Time{}
}

// advance sends what is due, and sets the timer.
func (a *Advertiser) advance(fd int) {
	a.dormant = a.current.Standby && !a.canSend(fd)
	if a.dormant {
		a.failures = 0
		a.beginAnew()
		a.timer.Reset(untilNextLook())
		return
	}
	if !time.Now().Before(a.due) {
		a.due = time.Now().Add(a.multicast(fd))
	}
	pause := time.Until(a.due)
	if a.current.Standby {
		// The address may go and come again with no Update.
		pause = min(pause, untilNextLook())
	}
	a.timer.Reset(pause)
}

// untilNextLook has all standbys look at the same moment, since waking the process costs more than a look.
func untilNextLook() time.Duration {
	return lookInterval - time.Duration(time.Now().UnixNano())%lookInterval
}

// multicast advertises to everyone, and returns the pause until the next time.
func (a *Advertiser) multicast(fd int) time.Duration {
	options := a.server.options
	// A panic is retried like any failure, or it would end the periodic adverts.
	if err := panics.Catch(func() error { return a.send(fd, netip.IPv6LinkLocalAllNodes(), a.lifetime()) }); err != nil {
		// Usually the link-local address is not there yet.
		a.failures++
		a.initial = initialAdverts
		if a.failures == failuresBeforeWarning {
			options.Logger.Warn("cannot send router advertisements; retrying", "router", a.current.Router, "device", a.current.Device, "error", err)
		}
		return backoff.After(a.failures)
	}
	a.last = time.Now()
	a.failures = 0
	pause := options.MinInterval + rand.N(options.MaxInterval-options.MinInterval+1)
	a.initial = max(a.initial-1, 0)
	if a.initial > 0 {
		return min(pause, initialGap)
	}
	if a.last.After(a.goneUntil) {
		a.gone = withdrawal{}
	}
	return pause
}

func (a *Advertiser) read(_ *socket.Socket, fd int) bool {
	if !a.reads.Allow() {
		return false
	}
	var control [32]byte
	buffer := a.server.buffer[:]
	n, controlLength, flags, from, err := unix.Recvmsg(fd, buffer, control[:], 0)
	sender, isIPv6 := from.(*unix.SockaddrInet6)
	switch {
	case errors.Is(err, unix.EAGAIN):
	case err != nil || !isIPv6 || flags&unix.MSG_TRUNC != 0 || controlLength < unix.CmsgLen(4):
		a.server.counters.Count(malformed)
	default:
		hopLimit := int(binary.NativeEndian.Uint32(control[unix.CmsgLen(0):]))
		a.handle(fd, buffer[:n], netip.AddrFrom16(sender.Addr), hopLimit)
	}
	return true
}

func (a *Advertiser) handle(fd int, packet []byte, source netip.Addr, hopLimit int) {
	counters := a.server.counters
	defer counters.Recover(a.server.options.Logger)
	if !isSolicitation(packet, source, hopLimit) {
		counters.Count(malformed)
		return
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.withdrawn {
		return
	}
	if a.current.Standby {
		a.advance(fd)
	}
	switch {
	case a.dormant:
	case source.IsLinkLocalUnicast() && a.unicasts.AllowGuest(source) && a.send(fd, source, a.lifetime()) == nil:
		counters.Count(answered)
	default:
		counters.Count(deferred)
		// While adverts fail, the retry is the answer.
		if earliest := a.last.Add(multicastGap); a.failures == 0 && earliest.Before(a.due) {
			a.due = earliest
			a.advance(fd)
		}
	}
}
