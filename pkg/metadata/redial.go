package metadata

import (
	"context"
	"errors"
	"io/fs"
	"net"
	"sync"
	"syscall"
	"time"

	"netagent/internal/wait"
)

// redialer has requests wait through a restart of the process that serves the socket. One that has never answered, or
// has been missed for connectGrace, is not waited for.
type redialer struct {
	path string

	mu          sync.Mutex
	hasAnswered bool
	// missedAt is the time of the first failure since the last success.
	missedAt time.Time
}

func (r *redialer) dial(ctx context.Context, _, _ string) (net.Conn, error) {
	for {
		conn, err := new(net.Dialer).DialContext(ctx, "unix", r.path)
		if !r.mayReturn(err) {
			return conn, err
		}
		wait.For(ctx, connectInterval)
		if ctx.Err() != nil {
			return nil, err
		}
	}
}

// mayReturn takes the result of a dial.
func (r *redialer) mayReturn(err error) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case err == nil:
		r.hasAnswered = true
		r.missedAt = time.Time{}
		return false
	case !r.hasAnswered, !errors.Is(err, syscall.ECONNREFUSED) && !errors.Is(err, fs.ErrNotExist):
		return false
	case r.missedAt.IsZero():
		r.missedAt = time.Now()
	}
	return time.Since(r.missedAt) < connectGrace
}
