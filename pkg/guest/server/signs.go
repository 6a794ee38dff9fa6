package server

import (
	"bytes"
	"encoding/binary"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"netagent/internal/panics"
	"netagent/pkg/guest/link"
)

// signWatch reads an inotify descriptor, to which the agent adds the watches.
type signWatch struct {
	fd   int
	heed func(link.Sign)

	mu     sync.Mutex
	buffer [4096]byte
}

func watchSigns(fd int, heed func(link.Sign)) *signWatch {
	w := &signWatch{fd: fd, heed: heed}
	go panics.Log("the watch for stock agents", func() {
		if raw, err := os.NewFile(uintptr(fd), "inotify").SyscallConn(); err == nil {
			_ = raw.Read(func(uintptr) bool { w.catchUp(); return false })
		}
	})
	return w
}

// catchUp returns when all that has happened so far is heeded.
func (w *signWatch) catchUp() {
	const nameLengthAt = 12
	w.mu.Lock()
	defer w.mu.Unlock()
	for {
		n, err := unix.Read(w.fd, w.buffer[:])
		if err != nil || n == 0 {
			return
		}
		for events := w.buffer[:n]; len(events) > 0; {
			end := unix.SizeofInotifyEvent + int(binary.NativeEndian.Uint32(events[nameLengthAt:]))
			name := bytes.TrimRight(events[unix.SizeofInotifyEvent:end], "\x00")
			w.heed(link.Sign{Watch: int32(binary.NativeEndian.Uint32(events)), Name: string(name)})
			events = events[end:]
		}
	}
}
