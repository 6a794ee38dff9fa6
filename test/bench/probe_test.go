//go:build e2e

package bench

import (
	"context"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"
	"testing"
	"time"

	"golang.org/x/net/icmp"
	"golang.org/x/net/ipv4"
	"golang.org/x/sync/errgroup"

	"netagent/test/bench/figures"
	"netagent/test/internal/kit"
)

// probe sends numbered requests, and knows their answers. It builds its own packets, so that no process start is timed.
type probe struct {
	socket *os.File
	// first is random, so that no probe takes another's answers for its own.
	first   uint32
	request func(number uint32) []byte
	answer  func(packet []byte) (number uint32, ok bool)
}

// openSocket returns a raw socket of a place, after attach has bound or connected it there.
func openSocket(t testing.TB, place kit.Place, family, protocol int, attach func(fd int) error) *os.File {
	t.Helper()
	socket, err := kit.Open(place, func() (*os.File, error) {
		fd, err := syscall.Socket(family, syscall.SOCK_RAW|syscall.SOCK_NONBLOCK|syscall.SOCK_CLOEXEC, protocol)
		if err != nil {
			return nil, err
		}
		return os.NewFile(uintptr(fd), "probe"), attach(fd)
	})
	t.Cleanup(func() { socket.Close() })
	kit.Check(t, err)
	return socket
}

// pingProbe pings a floating IP from outside. Each ping is a new flow, and so needs the NAT rule.
func pingProbe(t testing.TB, address netip.Addr) probe {
	t.Helper()
	// The guest's answer has passed one router. The router's own would have passed none.
	const guestsTTL = 63
	return probe{
		socket: openSocket(t, kit.Outside, syscall.AF_INET, syscall.IPPROTO_ICMP, func(fd int) error {
			return syscall.Connect(fd, &syscall.SockaddrInet4{Addr: address.As4()})
		}),
		first: rand.Uint32(),
		request: func(number uint32) []byte {
			echo := icmp.Message{Type: ipv4.ICMPTypeEcho, Body: &icmp.Echo{ID: int(number & 0xffff), Seq: int(number >> 16)}}
			packet, _ := echo.Marshal(nil) // an echo always has a form
			return packet
		},
		answer: func(packet []byte) (uint32, bool) {
			header, err := ipv4.ParseHeader(packet)
			if err != nil || header.TTL != guestsTTL {
				return 0, false
			}
			message, err := icmp.ParseMessage(syscall.IPPROTO_ICMP, packet[header.Len:])
			if err != nil || message.Type != ipv4.ICMPTypeEchoReply {
				return 0, false
			}
			echo := message.Body.(*icmp.Echo)
			return uint32(echo.Seq<<16 | echo.ID), true
		},
	}
}

// fate is what became of a request. The time of the answer is zero if there was none.
type fate struct{ sent, answered time.Time }

func (f fate) lost() bool { return f.answered.IsZero() }

// ask sends at a steady pace until enough says so, and then closes the socket.
func (p probe) ask(ctx context.Context, every time.Duration, enough func([]fate) bool) ([]fate, error) {
	defer p.socket.Close()
	var fates []fate
	packet := make([]byte, 2048)
	for due := time.Now(); !enough(fates); {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		if now := time.Now(); !now.Before(due) {
			request := p.request(p.first + uint32(len(fates)))
			fates = append(fates, fate{sent: now})
			due = now.Add(every)
			// A request that cannot be sent is lost like any other.
			_ = p.socket.SetDeadline(due)
			_, _ = p.socket.Write(request)
		}
		length, err := p.socket.Read(packet)
		if errors.Is(err, os.ErrClosed) {
			return nil, err
		}
		if number, ok := p.answer(packet[:length]); ok && number-p.first < uint32(len(fates)) && fates[number-p.first].lost() {
			fates[number-p.first].answered = time.Now()
		}
	}
	return fates, nil
}

// firstAnswers asks with all probes at once, and returns when each was first answered.
func firstAnswers(t testing.TB, every, within time.Duration, probes ...probe) []time.Time {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), within)
	defer cancel()
	answered := func(f fate) bool { return !f.lost() }
	times := make([]time.Time, len(probes))
	var asking errgroup.Group
	for n, p := range probes {
		asking.Go(func() error {
			fates, err := p.ask(ctx, every, func(fates []fate) bool { return slices.ContainsFunc(fates, answered) })
			if err == nil {
				times[n] = fates[slices.IndexFunc(fates, answered)].answered
			}
			return err
		})
	}
	if err := asking.Wait(); err != nil {
		t.Fatalf("no answer within %s: %v", within, err)
	}
	return times
}

func (p probe) firstAnswer(t testing.TB) time.Time {
	t.Helper()
	return firstAnswers(t, 10*time.Millisecond, 2*time.Minute, p)[0]
}

// latency is the time from now until the first answer.
func (p probe) latency(t testing.TB) time.Duration {
	t.Helper()
	began := time.Now()
	return p.firstAnswer(t).Sub(began)
}

// outage is what the requests of a period met.
type outage struct {
	sent, lost int
	// gap is the longest time from a lost request to the next that was answered, and so zero only if none was lost.
	gap, slowest time.Duration
}

// add accounts for the first count requests. Some later one must have been answered.
func (o *outage) add(fates []fate, count int) {
	o.sent += count
	var next time.Time
	for n, f := range slices.Backward(fates) {
		if !f.lost() {
			next = f.sent
		}
		switch {
		case n >= count:
		case f.lost():
			o.lost++
			o.gap = max(o.gap, next.Sub(f.sent))
		default:
			o.slowest = max(o.slowest, f.answered.Sub(f.sent))
		}
	}
}

// watch asks with the probes until end is called. They then go on until a request of a second later is answered, so
// that none of the period is still on its way.
func watch(t testing.TB, every time.Duration, probes ...probe) (end func() outage) {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	period, endPeriod := context.WithCancel(ctx)
	t.Cleanup(endPeriod)
	fates, counts := make([][]fate, len(probes)), make([]int, len(probes))
	var asking errgroup.Group
	for n, p := range probes {
		asking.Go(func() (err error) {
			fates[n], err = p.ask(ctx, every, func(fates []fate) bool {
				if period.Err() == nil {
					counts[n] = len(fates)
				}
				later := fates[min(len(fates), counts[n]+int(time.Second/every)):]
				return slices.ContainsFunc(later, func(f fate) bool { return !f.lost() })
			})
			return err
		})
	}
	return func() (met outage) {
		t.Helper()
		endPeriod()
		defer time.AfterFunc(2*time.Minute, cancel).Stop()
		if err := asking.Wait(); err != nil {
			t.Fatalf("the answers did not come back: %v", err)
		}
		for n := range probes {
			met.add(fates[n], counts[n])
		}
		return met
	}
}

// gapPace is the pace of requests while a gap is measured.
const gapPace = 10 * time.Millisecond

func (s sheet) recordOutage(t testing.TB, gap figures.Figure, requests string, met outage) {
	t.Helper()
	t.Logf("%d %s were sent", met.sent, requests)
	s.recordTime(t, gap, met.gap)
	s.record(t, figures.Figure{Title: "Warm restart, lost " + requests}, float64(met.lost))
	s.recordTime(t, figures.Figure{Title: "Warm restart, slowest answer to " + requests, Unit: "ms"}, met.slowest)
}

// packetSocket sends and hears a device's IPv4 frames.
func packetSocket(t testing.TB, place kit.Place, device string) *os.File {
	t.Helper()
	return openSocket(t, place, syscall.AF_PACKET, 0, func(fd int) error {
		link, err := net.InterfaceByName(device)
		if err != nil {
			return err
		}
		protocol := binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, syscall.ETH_P_IP))
		return syscall.Bind(fd, &syscall.SockaddrLinklayer{Protocol: protocol, Ifindex: link.Index})
	})
}

// holds tells whether a namespace has all the addresses. It starts no process, and so costs little.
func holds(place kit.Place, addresses ...netip.Addr) bool {
	present, _ := kit.Open(place, net.InterfaceAddrs) // a namespace that is not there yet has none
	held := map[netip.Addr]bool{}
	for _, each := range present {
		address, _ := netip.AddrFromSlice(each.(*net.IPNet).IP)
		held[address.Unmap()] = true
	}
	return !slices.ContainsFunc(addresses, func(address netip.Addr) bool { return !held[address] })
}
