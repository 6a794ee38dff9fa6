package claim

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"netagent/internal/wait"
)

// lockTimeout covers a predecessor that has been killed and is still closing its files.
const lockTimeout = time.Second

// lockPlace is one byte of a file.
type lockPlace struct {
	path          string
	directoryMode fs.FileMode
	offset        int64
}

func (p lockPlace) record(kind int16) *unix.Flock_t {
	return &unix.Flock_t{Type: kind, Start: p.offset, Len: 1}
}

// open gives a new file to the owner of its directory, as whom another role's daemon may run without capabilities.
func (p lockPlace) open() (int, error) {
	if err := os.MkdirAll(filepath.Dir(p.path), p.directoryMode); err != nil {
		return 0, err
	}
	const flags = unix.O_RDWR | unix.O_NOFOLLOW | unix.O_CLOEXEC
	file, err := unix.Open(p.path, flags|unix.O_CREAT|unix.O_EXCL, 0o600)
	var directory unix.Stat_t
	if err == nil && unix.Stat(filepath.Dir(p.path), &directory) == nil {
		_ = unix.Fchown(file, int(directory.Uid), int(directory.Gid))
	} else if errors.Is(err, unix.EEXIST) {
		file, err = unix.Open(p.path, flags, 0)
	}
	if err != nil {
		return 0, fmt.Errorf("open %s: %w", p.path, err)
	}
	return file, nil
}

// heldLock has a bare descriptor, which no finalizer closes. Closing any would end all our locks on the file.
type heldLock struct {
	file  uintptr
	place lockPlace
}

// lock takes a POSIX record lock, because that kind passes to no child, not even between fork and exec, and can name
// its holder.
func lock(place lockPlace, what string) (heldLock, error) {
	file, err := place.open()
	if err != nil {
		return heldLock{}, err
	}
	for began := time.Now(); ; time.Sleep(5 * time.Millisecond) {
		record := place.record(unix.F_WRLCK)
		err := unix.FcntlFlock(uintptr(file), unix.F_SETLK, record)
		if err == nil {
			return heldLock{uintptr(file), place}, nil
		} else if !errors.Is(err, unix.EAGAIN) && !errors.Is(err, unix.EACCES) {
			return heldLock{}, fmt.Errorf("lock %s: %w", place.path, err)
		}
		timeout := lockTimeout
		if unix.FcntlFlock(uintptr(file), unix.F_GETLK, record) == nil && record.Type != unix.F_WRLCK {
			timeout += wait.ExitGrace + lockTimeout
		}
		if time.Since(began) > timeout {
			return heldLock{}, fmt.Errorf("another netagent (%s) runs %s", holder(record), what)
		}
	}
}

func holder(record *unix.Flock_t) string {
	if record.Pid == 0 {
		return "in another PID namespace"
	}
	return fmt.Sprint("process ", record.Pid)
}
