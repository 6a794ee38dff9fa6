package kit

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"testing"
	"time"

	"golang.org/x/net/icmp"
	"golang.org/x/net/ipv4"
)

const pingInterval = 25 * time.Millisecond

// Pings is a probe: one echo request is answered within a second.
func (p Place) Pings(address netip.Addr) error {
	_, err := p.Try("ping -n -c1 -W1 %s", address)
	return err
}

// AwaitPing waits until an address answers.
func (p Place) AwaitPing(t testing.TB, address netip.Addr) {
	t.Helper()
	Await(t, address.String()+" answers", func() error { return p.Pings(address) })
}

// Pinger sends echo requests at a steady rate and knows the fate of each. ping(8) cannot tell lost from in flight.
type Pinger struct {
	to netip.Addr

	mu       sync.Mutex
	sent     []time.Time
	answered map[int]bool
}

// Watch waits until an IPv4 address answers, and then pings it until the test ends.
func (p Place) Watch(t testing.TB, address netip.Addr) *Pinger {
	t.Helper()
	p.AwaitPing(t, address)
	conn, err := Open(p, func() (*net.IPConn, error) { return net.ListenIP("ip4:icmp", nil) })
	Check(t, err)
	Check(t, conn.SetReadBuffer(1<<20))
	pinger := &Pinger{to: address, answered: map[int]bool{}}
	// A raw socket sees the replies to every pinger of its namespace.
	mark := time.Now().String()
	var running sync.WaitGroup
	running.Go(func() { pinger.send(t.Context(), conn, mark) })
	running.Go(func() { pinger.receive(conn, mark) })
	t.Cleanup(func() {
		conn.Close()
		running.Wait()
	})
	return pinger
}

func (p *Pinger) send(ctx context.Context, conn *net.IPConn, mark string) {
	ticker := time.NewTicker(pingInterval)
	defer ticker.Stop()
	for n := 0; ctx.Err() == nil; n++ {
		p.mu.Lock()
		p.sent = append(p.sent, time.Now())
		p.mu.Unlock()
		// The number runs on into the identifier, so that a long watch does not wrap.
		echo := icmp.Message{Type: ipv4.ICMPTypeEcho, Body: &icmp.Echo{ID: n >> 16, Seq: n & 0xffff, Data: []byte(mark)}}
		if packet, err := echo.Marshal(nil); err == nil {
			_, _ = conn.WriteTo(packet, &net.IPAddr{IP: p.to.AsSlice()}) // an error counts as a loss
		}
		<-ticker.C
	}
}

func (p *Pinger) receive(conn *net.IPConn, mark string) {
	buffer := make([]byte, 1500)
	for {
		n, _, err := conn.ReadFrom(buffer)
		if errors.Is(err, net.ErrClosed) {
			return
		}
		message, err := icmp.ParseMessage(ipv4.ICMPTypeEchoReply.Protocol(), buffer[:n])
		if err != nil || message.Type != ipv4.ICMPTypeEchoReply {
			continue
		}
		if echo, ok := message.Body.(*icmp.Echo); ok && string(echo.Data) == mark {
			p.mu.Lock()
			p.answered[echo.ID<<16|echo.Seq] = true
			p.mu.Unlock()
		}
	}
}

// Loss is what became of the pings of a period.
type Loss struct {
	Sent, Lost int
	// Outage is the longest time from a lost ping to the next one that was answered, and Began the start of that time.
	Outage time.Duration
	Began  time.Time
}

// Loss accounts for all pings sent so far. It first waits for the answers to later ones, so that none is in flight.
func (p *Pinger) Loss(t testing.TB) Loss {
	t.Helper()
	p.mu.Lock()
	loss := Loss{Sent: len(p.sent)}
	p.mu.Unlock()
	Await(t, p.to.String()+" answers still", func() error {
		p.mu.Lock()
		defer p.mu.Unlock()
		if last := len(p.sent) - 2; last < loss.Sent+10 || !p.answered[last] {
			return errors.New("no reply")
		}
		return nil
	})
	p.mu.Lock()
	defer p.mu.Unlock()
	for first := 0; first < loss.Sent; first++ {
		next := first
		for !p.answered[next] {
			next++
		}
		loss.Lost += next - first
		if outage := p.sent[next].Sub(p.sent[first]); outage > loss.Outage {
			loss.Outage, loss.Began = outage, p.sent[first]
		}
		first = next
	}
	return loss
}

// NoneLost fails the test if any ping so far was lost.
func (p *Pinger) NoneLost(t testing.TB, during string) {
	t.Helper()
	loss := p.Loss(t)
	if loss.Lost > 0 {
		t.Fatalf("%s: %d of %d pings to %s lost; the longest gap was %s from %s",
			during, loss.Lost, loss.Sent, p.to, loss.Outage, loss.Began.Format(time.StampMilli))
	}
	t.Logf("%s: none of %d pings to %s lost", during, loss.Sent, p.to)
}
