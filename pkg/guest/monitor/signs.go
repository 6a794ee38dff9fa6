package monitor

import (
	"fmt"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"

	"netagent/internal/retry"
	"netagent/pkg/guest/link"
)

// signs is the inotify descriptor by which the process sees a stock agent come, though it can open no file. A watch
// ends with its folder.
type signs struct {
	fault retry.Fault

	mu sync.Mutex
	// inotify is zero until it is needed.
	inotify int
}

// open needs s.mu held.
func (s *signs) open() error {
	if s.inotify != 0 {
		return nil
	}
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return fmt.Errorf("inotify: %w", err)
	}
	s.inotify = fd
	return nil
}

// file returns a descriptor for a new process. Without inotify, it is one that stays empty.
func (s *signs) file() (*os.File, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.open() != nil {
		return os.Open(os.DevNull)
	}
	fd, err := unix.FcntlInt(uintptr(s.inotify), unix.F_DUPFD_CLOEXEC, 0)
	return os.NewFile(uintptr(fd), "inotify"), err
}

// watch returns a sign for each file, or none if one of them cannot be watched.
func (s *signs) watch(files []string) (watched []link.Sign) {
	const changes = unix.IN_CREATE | unix.IN_CLOSE_WRITE | unix.IN_MOVED_TO | unix.IN_DELETE
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.open(); err != nil {
		s.fault.Note(err)
		return nil
	}
	for _, file := range files {
		watch, err := unix.InotifyAddWatch(s.inotify, filepath.Dir(file), changes|unix.IN_ONLYDIR)
		if err != nil {
			s.fault.Note(fmt.Errorf("watch %s: %w", filepath.Dir(file), err))
			return nil
		}
		watched = append(watched, link.Sign{Watch: int32(watch), Name: filepath.Base(file)})
	}
	return watched
}

func (s *signs) close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.inotify != 0 {
		link.CloseFDs(s.inotify)
		s.inotify = 0
	}
}
