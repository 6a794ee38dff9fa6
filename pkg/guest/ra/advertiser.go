package ra

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"reflect"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"netagent/internal/addr"
	"netagent/internal/panics"
	"netagent/internal/retry"
	"netagent/pkg/guest"
	"netagent/pkg/guest/budget"
	"netagent/pkg/guest/socket"
	"netagent/pkg/neutron"
)

const (
	// multicastGap is the least time between adverts that solicitations cause for everyone (RFC 4861, section 10).
	multicastGap = 3 * time.Second
	// After a start or a change, initialAdverts go out initialGap apart: the first may be lost on a new port.
	initialAdverts = 3
	initialGap     = 4 * time.Second
	// failuresBeforeWarning outlast duplicate address detection.
	failuresBeforeWarning = 8
	// maxSolicitation is ample: a real one has 16 bytes, or 24 with a nonce.
	maxSolicitation = 256
)

// backoff follows an advert that cannot be sent.
var backoff = retry.Backoff{First: 50 * time.Millisecond, Max: 16 * time.Second}

// advertiser serves one life of one device.
type advertiser struct {
	server      *Server
	ns          socket.Namespace
	deviceIndex int
	reads       *budget.Rate
	unicasts    *budget.Rate

	mu        sync.Mutex
	socket    *socket.Socket
	current   guest.Advert
	gone      withdrawal
	goneUntil time.Time
	timer     *time.Timer
	// last is zero until an advert has gone to everyone.
	last, due time.Time
	initial   int
	failures  int
	stopped   bool
}

// start leaves the first advert to update.
func (s *Server) start(ns socket.Namespace, device socket.Device, wanted guest.Advert) (*advertiser, error) {
	fd, err := ns.Listen(socket.Binding{Kind: socket.ICMPv6, DeviceIndex: device.Index})
	if err != nil {
		return nil, err
	}
	router := neutron.ID(strings.TrimPrefix(fmt.Sprint(ns), "qrouter-"))
	a := &advertiser{
		server: s, ns: ns, deviceIndex: device.Index, current: wanted, initial: initialAdverts,
		reads: s.reads.Tenant(nil), unicasts: s.unicasts.Tenant(s.counters.Blame("router", router)),
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.socket, err = s.poller.Watch(fd, a.read)
	if err != nil {
		return nil, err
	}
	a.timer = time.AfterFunc(time.Hour, a.onTimer)
	return a, nil
}

func (a *advertiser) lifetime() time.Duration {
	return advertsPerLifetime * a.server.options.MaxInterval
}

func (a *advertiser) update(wanted guest.Advert) {
	a.mu.Lock()
	defer a.mu.Unlock()
	changed := !reflect.DeepEqual(a.current, wanted)
	if changed {
		a.gone = a.gone.after(a.current, wanted)
		a.goneUntil = time.Now().Add(a.lifetime())
		a.current = wanted
		a.initial = initialAdverts
	}
	if !a.stopped && (changed || a.failures > 0 || a.last.IsZero()) {
		a.multicast()
	}
}

// Close falls silent.
func (a *advertiser) Close() {
	a.mu.Lock()
	a.stopped = true
	a.timer.Stop()
	a.mu.Unlock()
	a.socket.Close()
}

// withdraw says farewell, and closes.
func (a *advertiser) withdraw() {
	defer a.Close()
	a.mu.Lock()
	defer a.mu.Unlock()
	a.stopped = true
	bare := guest.Advert{MAC: a.current.MAC, Managed: a.current.Managed, Other: a.current.Other}
	a.gone = a.gone.after(a.current, bare)
	a.current = bare
	// The device may have gone first.
	_ = a.sendToAll(0)
}

func (a *advertiser) sendToAll(lifetime time.Duration) (err error) {
	a.socket.Use(func(fd int) { err = a.send(fd, netip.IPv6LinkLocalAllNodes(), lifetime) })
	return err
}

// send never waits. It fails while the device lacks the source address, as on an HA standby.
func (a *advertiser) send(fd int, destination netip.Addr, lifetime time.Duration) error {
	from := unix.PktInfo6(&unix.Inet6Pktinfo{Addr: addr.LinkLocal(a.current.MAC).As16(), Ifindex: uint32(a.deviceIndex)})
	to := socket.Sockaddr(netip.AddrPortFrom(destination, 0), a.deviceIndex)
	packets, err := adverts(a.current, a.gone, lifetime)
	for _, packet := range packets {
		if err := unix.Sendmsg(fd, packet, from, to, 0); err != nil {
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
	if err := panics.Catch(func() error { return a.sendToAll(a.lifetime()) }); err != nil {
		// Usually the link-local address is not there yet.
		a.failures++
		if a.failures == failuresBeforeWarning {
			options.Logger.Warn("cannot send router advertisements; retrying", "namespace", a.ns, "device", a.current.Device, "error", err)
		}
		a.schedule(backoff.After(a.failures))
		return
	}
	a.last = time.Now()
	a.failures = 0
	pause := options.MinInterval + rand.N(options.MaxInterval-options.MinInterval+1)
	a.initial = max(a.initial-1, 0)
	if a.initial > 0 {
		pause = min(pause, initialGap)
	} else if a.last.After(a.goneUntil) {
		a.gone = withdrawal{}
	}
	a.schedule(pause)
}

func (a *advertiser) read(_ *socket.Socket, fd int) bool {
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

func (a *advertiser) handle(fd int, packet []byte, source netip.Addr, hopLimit int) {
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
	case source.IsLinkLocalUnicast() && a.unicasts.AllowGuest(source) && a.send(fd, source, a.lifetime()) == nil:
		counters.Count(answered)
	default:
		counters.Count(deferred)
		// While adverts fail, the retry is the answer.
		if earliest := a.last.Add(multicastGap); a.failures == 0 && earliest.Before(a.due) {
			a.schedule(time.Until(earliest))
		}
	}
}
