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

// lockFile is a bare descriptor, which no finalizer closes.
type lockFile int

// lock takes a POSIX record lock, because that kind passes to no child, not even between fork and exec, and can name
// its holder.
func lock(path string, directoryMode fs.FileMode, what string) (lockFile, error) {
	if err := os.MkdirAll(filepath.Dir(path), directoryMode); err != nil {
		return 0, err
	}
	file, err := unix.Open(path, unix.O_RDWR|unix.O_CREAT|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return 0, fmt.Errorf("open %s: %w", path, err)
	}
	for began := time.Now(); ; time.Sleep(5 * time.Millisecond) {
		record := unix.Flock_t{Type: unix.F_WRLCK}
		err := unix.FcntlFlock(uintptr(file), unix.F_SETLK, &record)
		if err == nil {
			return lockFile(file), nil
		} else if !errors.Is(err, unix.EAGAIN) && !errors.Is(err, unix.EACCES) {
			return 0, fmt.Errorf("lock %s: %w", path, err)
		}
		timeout := lockTimeout
		if unix.FcntlFlock(uintptr(file), unix.F_GETLK, &record) == nil && record.Type != unix.F_WRLCK {
			timeout += wait.ExitGrace + lockTimeout
		}
		if time.Since(began) > timeout {
			return 0, fmt.Errorf("another netagent (process %d) runs %s", record.Pid, what)
		}
	}
}
