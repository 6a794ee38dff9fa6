package dnsmasq

import (
	"context"
	"encoding/binary"
	"fmt"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"netagent/internal/panics"
)

// readWatcher tells when a file has been read, which is the only sign that dnsmasq gives of a reload. All networks
// share one inotify instance, since a user has few and each dnsmasq takes one.
type readWatcher struct {
	mu      sync.Mutex
	fd      int
	file    *os.File
	waiting map[int]chan struct{}
	reader  sync.WaitGroup
}

// fileRead is the next read of a file. Call stop in any case.
type fileRead struct {
	watcher *readWatcher
	path    string
	// done is closed once a reader has closed the file. It is nil before watch, and if that failed with err.
	done chan struct{}
	err  error
	id   int
}

func (r *fileRead) watch() {
	w := r.watcher
	w.mu.Lock()
	defer w.mu.Unlock()
	if err := w.open(); err != nil {
		r.err = fmt.Errorf("watch %s (see fs.inotify.max_user_instances): %w", r.path, err)
		return
	}
	id, err := unix.InotifyAddWatch(w.fd, r.path, unix.IN_CLOSE_NOWRITE)
	if err != nil {
		r.err = fmt.Errorf("watch %s: %w", r.path, err)
		return
	}
	r.id = id
	r.done = make(chan struct{})
	w.waiting[id] = r.done
}

func (r *fileRead) stop() {
	if r.done == nil {
		return
	}
	w := r.watcher
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.waiting, r.id)
	if w.file != nil {
		_, _ = unix.InotifyRmWatch(w.fd, uint32(r.id))
	}
}

// open needs mu.
func (w *readWatcher) open() error {
	if w.file != nil {
		return nil
	}
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return err
	}
	file := os.NewFile(uintptr(fd), "inotify")
	w.fd = fd
	w.file = file
	w.waiting = map[int]chan struct{}{}
	w.reader.Go(func() {
		panics.Restart(context.Background(), "the watch of dnsmasq's files", func() { w.dispatch(file) })
	})
	return nil
}

func (w *readWatcher) dispatch(file *os.File) {
	// The events of a watched file carry no name, so all have one size.
	events := make([]byte, 64*unix.SizeofInotifyEvent)
	for {
		n, err := file.Read(events)
		if err != nil {
			return
		}
		w.deliver(events[:n])
	}
}

func (w *readWatcher) deliver(events []byte) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for event := events; len(event) > 0; event = event[unix.SizeofInotifyEvent:] {
		watch := int(int32(binary.NativeEndian.Uint32(event)))
		mask := binary.NativeEndian.Uint32(event[4:])
		if done := w.waiting[watch]; done != nil && mask&unix.IN_CLOSE_NOWRITE != 0 {
			close(done)
			delete(w.waiting, watch)
		}
	}
}

func (w *readWatcher) close() {
	w.mu.Lock()
	if w.file != nil {
		_ = w.file.Close()
		w.file = nil
	}
	w.mu.Unlock()
	w.reader.Wait()
}
