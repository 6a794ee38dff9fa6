package socket

import (
	"context"
	"os"
	"runtime"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A quiet Poller waits in the runtime's own poller, which takes no thread and wakes no other. A busy one waits in the
// kernel, which saves the scheduler's work for each packet, but has woken the runtime's monitor thread.
const (
	// It is busy after busyRounds rounds that were at most busyGap apart.
	busyRounds = 32
	busyGap    = 2 * time.Millisecond
	// It is quiet after quietAfter without an event, and yields as often. The monitor takes the processor from a goroutine
	// that has had it for 10 ms, and then looks again fifty times a millisecond.
	quietAfter = 8 * time.Millisecond
)

type events [64]unix.EpollEvent

func (p *Poller) run(ctx context.Context) {
	var found events
	for ctx.Err() == nil {
		p.whileQuiet(ctx, &found)
		p.whileBusy(ctx, &found)
	}
}

// whileQuiet lends the runtime a copy of the descriptor, so that its poller hears nothing of a busy stretch.
func (p *Poller) whileQuiet(ctx context.Context, found *events) {
	fd, err := unix.FcntlInt(uintptr(p.epoll), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return // out of descriptors
	}
	file := os.NewFile(uintptr(fd), "a poller")
	defer file.Close()
	defer context.AfterFunc(ctx, func() { _ = file.SetReadDeadline(time.Now()) })()
	raw, err := file.SyscallConn()
	if err != nil {
		return
	}
	var ready int
	look := func(fd uintptr) bool {
		n, _, _ := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, fd, uintptr(unsafe.Pointer(found)), uintptr(len(found)), 0, 0, 0)
		ready = int(n)
		return ready != 0
	}
	var last time.Time
	for rounds := 0; rounds < busyRounds && raw.Read(look) == nil; rounds++ {
		now := time.Now()
		if now.Sub(last) > busyGap {
			rounds = 0
		}
		last = now
		p.serve(found[:max(ready, 0)])
	}
}

func (p *Poller) whileBusy(ctx context.Context, found *events) {
	for yielded := time.Now(); ctx.Err() == nil; {
		if now := time.Now(); now.Sub(yielded) > quietAfter {
			runtime.Gosched()
			yielded = now
		}
		ready, err := unix.EpollWait(p.epoll, found[:], int(quietAfter.Milliseconds()))
		if err == nil && ready == 0 {
			return
		}
		p.serve(found[:max(ready, 0)])
	}
}
