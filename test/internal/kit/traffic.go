package kit

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"time"
)

// MirrorPort is where Mirror listens.
const MirrorPort = 7000

// Mirror serves TCP until the test ends: it tells each client the address that it came from, and then echoes.
func (p Place) Mirror(t testing.TB) {
	t.Helper()
	listener, err := Open(p, func() (net.Listener, error) { return net.Listen("tcp", fmt.Sprintf(":%d", MirrorPort)) })
	Check(t, err)
	var running sync.WaitGroup
	t.Cleanup(func() {
		listener.Close()
		running.Wait()
	})
	running.Go(func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			running.Go(func() {
				defer conn.Close()
				defer context.AfterFunc(t.Context(), func() { conn.Close() })()
				fmt.Fprintln(conn, conn.RemoteAddr().(*net.TCPAddr).AddrPort().Addr().Unmap())
				_, _ = io.Copy(conn, conn)
			})
		}
	})
}

// greet connects to a mirror, and returns the source address that the mirror saw.
func (p Place) greet(mirror netip.AddrPort) (net.Conn, string, error) {
	conn, err := p.Dial("tcp", mirror)
	if err != nil {
		return nil, "", err
	}
	_ = conn.SetDeadline(time.Now().Add(time.Second))
	line, err := bufio.NewReader(conn).ReadString('\n')
	if err != nil {
		conn.Close()
		return nil, "", err
	}
	return conn, strings.TrimSpace(line), nil
}

// Reaches is a probe: a mirror answers, and sees the place under the source address.
func (p Place) Reaches(mirror netip.AddrPort, source netip.Addr) error {
	conn, seen, err := p.greet(mirror)
	if err != nil {
		return err
	}
	conn.Close()
	return Expect(seen, source.String())
}

// AwaitReach waits until the mirror at an address sees the place under the source address.
func (p Place) AwaitReach(t testing.TB, mirror, source netip.Addr) {
	t.Helper()
	Await(t, fmt.Sprintf("%s is reached from %s", mirror, source), func() error {
		return p.Reaches(netip.AddrPortFrom(mirror, MirrorPort), source)
	})
}

// Flow opens one TCP connection to a mirror and keeps it busy. Calling uncut ends it, and fails the test unless every
// byte came back, up to the last, which is sent then.
func (p Place) Flow(t testing.TB, mirror netip.Addr) (uncut func()) {
	t.Helper()
	var conn net.Conn
	Await(t, "a connection to "+mirror.String(), func() (err error) {
		conn, _, err = p.greet(netip.AddrPortFrom(mirror, MirrorPort))
		return err
	})
	t.Cleanup(func() { conn.Close() })
	exchange := func(n int) error {
		sent := fmt.Sprintf("%0500d", n)
		back := make([]byte, len(sent))
		_ = conn.SetDeadline(time.Now().Add(awaitTimeout))
		if _, err := io.WriteString(conn, sent); err != nil {
			return err
		}
		if _, err := io.ReadFull(conn, back); err != nil {
			return err
		}
		return Expect(string(back), sent)
	}
	Check(t, exchange(0))
	ctx, stop := context.WithCancel(t.Context())
	result := make(chan error, 1)
	go func() {
		var err error
		for n, last := 1, false; err == nil && !last; n++ {
			time.Sleep(50 * time.Millisecond)
			last = ctx.Err() != nil
			err = exchange(n)
		}
		result <- err
	}()
	return func() {
		t.Helper()
		stop()
		if err := <-result; err != nil {
			t.Errorf("the TCP connection to %s was cut: %v", mirror, err)
		}
	}
}
