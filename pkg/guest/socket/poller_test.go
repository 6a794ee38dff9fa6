package socket

import (
	"context"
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
