package socket

import (
	"context"
	"errors"
	"math/rand/v2"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func TestAHandlersPanicEndsNeitherThePollerNorItsSocket(t *testing.T) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		t.Fatal(err)
	}
	defer unix.Close(pair[1])
	if _, err := unix.Write(pair[1], []byte{1}); err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	var poller Poller
	calls := 0
	_, err = poller.Watch(pair[0], func(*Socket, int) bool {
		calls++
		if calls == 1 {
			panic("boom")
		}
		cancel()
		return false
	})
	if err != nil {
		t.Fatal(err)
	}
	<-ctx.Done()
	poller.Close()
	if calls < 2 {
		t.Errorf("the handler had %d calls", calls)
	}
}

func TestNoDatagramIsMissedBetweenBusyAndQuiet(t *testing.T) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err := errors.Join(err, unix.SetNonblock(pair[0], true)); err != nil {
		t.Fatal(err)
	}
	defer unix.Close(pair[1])
	var poller Poller
	defer poller.Close()
	heard := make(chan struct{}, 1)
	_, err = poller.Watch(pair[0], func(_ *Socket, fd int) bool {
		if new(Received).Read(fd, make([]byte, 1), nil) == nil {
			heard <- struct{}{}
		}
		return true
	})
	if err != nil {
		t.Fatal(err)
	}
	random := rand.New(rand.NewPCG(1, 2))
	for range 30 {
		for range random.IntN(3 * busyRounds) {
			if _, err := unix.Write(pair[1], []byte{1}); err != nil {
				t.Fatal(err)
			}
			select {
			case <-heard:
			case <-time.After(time.Minute):
				t.Fatal("a datagram is not read")
			}
		}
		time.Sleep(time.Duration(random.Int64N(int64(2 * quietAfter))))
	}
}
