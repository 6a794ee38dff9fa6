// Package link carries calls, in both directions, between the agent and the guest-services process. A call has a name,
// a JSON body, and perhaps descriptors.
package link

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"netagent/internal/panics"
)

// writeTimeout is how long the other side may leave a message unread before the link counts as lost.
const writeTimeout = 20 * time.Second

// ErrClosed is matched by the error of a call whose link is lost. The call may or may not have been carried out.
var ErrClosed = errors.New("the link is closed")

// Limits bound what the other side can make this one hold.
type Limits struct{ MessageBytes, Calls int }

// Conn is one end of a link. It is safe for concurrent use.
type Conn struct {
	socket *net.UnixConn
	life   context.Context
	end    context.CancelCauseFunc
	// writing is a lock that a context can give up on.
	writing chan struct{}

	mu      sync.Mutex
	lastID  uint32
	waiting map[uint32]chan frame
	// answering has the other side's calls that are under way.
	answering map[uint32]context.CancelFunc
}

// New takes a connected stream socket over. Nothing is read from it before Run.
func New(socket *net.UnixConn) *Conn {
	c := &Conn{socket: socket, writing: make(chan struct{}, 1), waiting: map[uint32]chan frame{}, answering: map[uint32]context.CancelFunc{}}
	c.life, c.end = context.WithCancelCause(context.Background())
	return c
}

// Pair returns a connected pair of sockets: one to use, and the descriptor of the other to pass on.
func Pair() (*net.UnixConn, int, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, -1, err
	}
	own, err := FromFD(pair[0])
	if err != nil {
		CloseFDs(pair[1])
	}
	return own, pair[1], err
}

// FromFD takes the descriptor of a connected Unix socket over.
func FromFD(fd int) (*net.UnixConn, error) {
	file := os.NewFile(uintptr(fd), "link")
	defer file.Close()
	conn, err := net.FileConn(file)
	if err != nil {
		return nil, err
	}
	socket, isUnix := conn.(*net.UnixConn)
	if !isUnix {
		return nil, errors.Join(errors.New("the descriptor is no Unix socket"), conn.Close())
	}
	return socket, nil
}

// Run answers calls, each in a goroutine of its own, until the link is lost. It returns the cause.
func (c *Conn) Run(handlers Handlers, limits Limits) error {
	reader := frameReader{from: c.socket, limit: limits.MessageBytes, control: make([]byte, unix.CmsgSpace(4*MaxFiles))}
	calls := make(chan struct{}, limits.Calls)
	c.close(panics.Catch(func() error {
		for {
			f, err := reader.read()
			switch {
			case err != nil:
				CloseFDs(f.fds...)
				return err
			case f.kind == cancelFrame:
				CloseFDs(f.fds...)
				c.cancel(f.id)
			case f.kind != callFrame:
				c.deliver(f)
			case len(calls) == cap(calls):
				CloseFDs(f.fds...)
				_ = c.send(c.life, failure(f, errors.New("too many calls are under way")))
			default:
				calls <- struct{}{}
				ctx := c.begin(f.id)
				go func() {
					defer func() { <-calls }()
					answer := handlers.answer(ctx, f)
					c.cancel(f.id)
					defer CloseFDs(answer.fds...)
					_ = c.send(c.life, answer)
				}()
			}
		}
	}))
	return context.Cause(c.life)
}

func (c *Conn) begin(id uint32) context.Context {
	c.cancel(id)
	ctx, cancel := context.WithCancel(c.life)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.answering[id] = cancel
	return ctx
}

func (c *Conn) cancel(id uint32) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if cancel := c.answering[id]; cancel != nil {
		cancel()
		delete(c.answering, id)
	}
}

// Close ends the link, and with it every call and the context of every handler.
func (c *Conn) Close() { c.close(net.ErrClosed) }

func (c *Conn) close(cause error) {
	c.end(fmt.Errorf("%w: %w", ErrClosed, cause))
	_ = c.socket.Close()
}

// Lost reports whether the link has ended.
func (c *Conn) Lost() bool { return c.life.Err() != nil }

// Life ends with the link.
func (c *Conn) Life() context.Context { return c.life }

func (c *Conn) send(ctx context.Context, f frame) error {
	select {
	case c.writing <- struct{}{}:
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	defer func() { <-c.writing }()
	if c.Lost() {
		// The socket may still be open, and a handler that the end cut short must not seem to have finished.
		return context.Cause(c.life)
	}
	_ = c.socket.SetWriteDeadline(time.Now().Add(writeTimeout))
	if err := f.write(c.socket); err != nil {
		c.close(err)
		return context.Cause(c.life)
	}
	return nil
}

func (c *Conn) deliver(f frame) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if answered := c.waiting[f.id]; answered != nil {
		delete(c.waiting, f.id)
		answered <- f
	} else {
		CloseFDs(f.fds...)
	}
}

func (c *Conn) exchange(ctx context.Context, call frame) (frame, error) {
	answered := make(chan frame, 1)
	c.mu.Lock()
	c.lastID++
	call.id = c.lastID
	c.waiting[call.id] = answered
	c.mu.Unlock()

	err := c.send(ctx, call)
	if err == nil {
		select {
		case answer := <-answered:
			return answer, nil
		case <-ctx.Done():
			err = context.Cause(ctx)
			go func() { _ = c.send(c.life, frame{id: call.id, kind: cancelFrame}) }()
		case <-c.life.Done():
			err = context.Cause(c.life)
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.waiting, call.id)
	if len(answered) > 0 {
		return <-answered, nil
	}
	return frame{}, err
}
