package socket

import (
	"context"
	"fmt"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"netagent/internal/panics"
)

// Poller calls its sockets' handlers in turn, so a busy socket delays another by one call at most.
// Its goroutine starts with the first socket. The zero Poller is ready for use.
type Poller struct {
	mu    sync.RWMutex
	epoll int
	// stop waits for the goroutine, and is nil before the first socket.
	stop    func()
	closed  bool
	sockets map[int32]*Socket
}

// Handler does a bounded amount of work on a readable socket, and never blocks. It returns false to have the socket
// pause for a moment, during which the kernel queues or drops what arrives.
type Handler func(socket *Socket, fd int) (carryOn bool)

const (
	pauseAtLimit = 5 * time.Millisecond
	// pauseAfterPanic keeps a handler that panics before it reads from filling the log.
	pauseAfterPanic = time.Second
)

// Socket is a descriptor that a Poller watches.
type Socket struct {
	poller *Poller
	ready  Handler
	// mu keeps Close from freeing the descriptor's number while it is in use.
	mu sync.RWMutex
	fd int
}

// prepare needs p.mu held.
func (p *Poller) prepare() error {
	if p.closed {
		return os.ErrClosed
	}
	if p.stop != nil {
		return nil
	}
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return fmt.Errorf("create a poller: %w", err)
	}
	if err := unix.SetNonblock(fd, true); err != nil {
		_ = unix.Close(fd)
		return fmt.Errorf("create a poller: %w", err)
	}
	p.epoll = fd
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { panics.Restart(ctx, "a poller", func() { p.run(ctx) }) })
	p.stop = func() {
		cancel()
		running.Wait()
	}
	p.sockets = map[int32]*Socket{}
	return nil
}

// Watch takes over a non-blocking descriptor, also when it fails.
func (p *Poller) Watch(fd int, ready Handler) (*Socket, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	err := p.prepare()
	if err == nil {
		err = p.control(unix.EPOLL_CTL_ADD, fd)
	}
	if err != nil {
		_ = unix.Close(fd)
		return nil, err
	}
	socket := &Socket{poller: p, ready: ready, fd: fd}
	p.sockets[int32(fd)] = socket
	return socket, nil
}

func (p *Poller) control(operation, fd int) error {
	if p.closed {
		return os.ErrClosed
	}
	return unix.EpollCtl(p.epoll, operation, fd, &unix.EpollEvent{Events: unix.EPOLLIN, Fd: int32(fd)})
}

func (p *Poller) serve(ready []unix.EpollEvent) {
	for _, event := range ready {
		p.mu.RLock()
		socket := p.sockets[event.Fd]
		p.mu.RUnlock()
		if socket != nil {
			socket.serve()
		}
	}
}

// Close waits for the handler that runs, and closes every socket, for good.
func (p *Poller) Close() {
	p.mu.Lock()
	stop, sockets := p.stop, p.sockets
	p.stop, p.sockets = nil, nil
	p.closed = true
	p.mu.Unlock()
	if stop != nil {
		stop()
		_ = unix.Close(p.epoll)
	}
	for _, socket := range sockets {
		socket.Close()
	}
}

func (s *Socket) serve() {
	s.Use(func(fd int) {
		var carryOn bool
		if panics.Log("a socket's handler", func() { carryOn = s.ready(s, fd) }) {
			s.pause(fd, pauseAfterPanic)
		} else if !carryOn {
			s.pause(fd, pauseAtLimit)
		}
	})
}

func (s *Socket) pause(fd int, duration time.Duration) {
	s.control(unix.EPOLL_CTL_DEL, fd)
	panics.AfterFunc(duration, "resuming a socket", func() { s.Use(func(fd int) { s.control(unix.EPOLL_CTL_ADD, fd) }) })
}

func (s *Socket) control(operation, fd int) {
	s.poller.mu.RLock()
	defer s.poller.mu.RUnlock()
	_ = s.poller.control(operation, fd)
}

// Use runs work on the descriptor, unless the socket is closed.
func (s *Socket) Use(work func(fd int)) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	if s.fd >= 0 {
		work(s.fd)
	}
}

// Close waits for the socket's handler, so that handler must not call it.
func (s *Socket) Close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.fd < 0 {
		return
	}
	s.poller.mu.Lock()
	delete(s.poller.sockets, int32(s.fd))
	// Closing alone would not do: the socket has other descriptors, in this process or in the daemon.
	_ = s.poller.control(unix.EPOLL_CTL_DEL, s.fd)
	s.poller.mu.Unlock()
	_ = unix.Close(s.fd)
	s.fd = -1
}
