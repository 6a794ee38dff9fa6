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
	mutex   sync.Mutex
	fd      int
	file    *os.File
	waiting map[int]chan struct{}
	reader  sync.WaitGroup
}

// watch returns a channel that is closed once a reader has closed the file. Call stop in any case.
func (w *readWatcher) watch(path string) (read <-chan struct{}, stop func(), err error) {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	if w.file == nil {
		if w.fd, err = unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK); err != nil {
			return nil, nil, fmt.Errorf("watch %s (see fs.inotify.max_user_instances): %w", path, err)
		}
		file := os.NewFile(uintptr(w.fd), "inotify")
		w.file, w.waiting = file, map[int]chan struct{}{}
		w.reader.Go(func() {
			panics.Restart(context.Background(), "the watch of dnsmasq's files", func() { w.dispatch(file) })
		})
	}
	watch, err := unix.InotifyAddWatch(w.fd, path, unix.IN_CLOSE_NOWRITE)
	if err != nil {
		return nil, nil, fmt.Errorf("watch %s: %w", path, err)
	}
	done := make(chan struct{})
	w.waiting[watch] = done
	return done, func() {
		w.mutex.Lock()
		defer w.mutex.Unlock()
		delete(w.waiting, watch)
		if w.file != nil {
			_, _ = unix.InotifyRmWatch(w.fd, uint32(watch))
		}
	}, nil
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
	w.mutex.Lock()
	defer w.mutex.Unlock()
	for event := events; len(event) > 0; event = event[unix.SizeofInotifyEvent:] {
		watch, mask := int(int32(binary.NativeEndian.Uint32(event))), binary.NativeEndian.Uint32(event[4:])
		if done := w.waiting[watch]; done != nil && mask&unix.IN_CLOSE_NOWRITE != 0 {
			close(done)
			delete(w.waiting, watch)
		}
	}
}

func (w *readWatcher) close() {
	w.mutex.Lock()
	if w.file != nil {
		_ = w.file.Close()
		w.file = nil
	}
	w.mutex.Unlock()
	w.reader.Wait()
}
