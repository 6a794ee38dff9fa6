package socket

import (
	"context"
	"errors"
	"os"
	"time"

	"netagent/internal/panics"
)

// Reader is a socket with a goroutine of its own, for work that may block and so would hold up a Poller.
type Reader struct {
	file   *os.File
	cancel context.CancelFunc
	done   chan struct{}
}

// StartReader takes over a non-blocking descriptor, also when it fails. It runs loop, anew after a panic, until Close
// ends the context and closes the file.
func StartReader(fd int, name string, loop func(context.Context, *os.File)) (*Reader, error) {
	file := os.NewFile(uintptr(fd), name)
	// This fails if the runtime's poller has refused the descriptor.
	if err := file.SetDeadline(time.Time{}); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	ctx, cancel := context.WithCancel(context.Background())
	r := &Reader{file: file, cancel: cancel, done: make(chan struct{})}
	go func() {
		defer close(r.done)
		panics.Restart(ctx, name, func() { loop(ctx, file) })
	}()
	return r, nil
}

// Close waits for the loop to return.
func (r *Reader) Close() {
	r.cancel()
	_ = r.file.Close()
	<-r.done
}
