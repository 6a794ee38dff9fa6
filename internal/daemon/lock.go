package daemon

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

// lockPatience covers a predecessor that has been killed and is still closing its files.
const lockPatience = time.Second

// lockStatePath keeps any other netagent off a state_path until this process ends. It takes a POSIX record lock,
// because that kind passes to no child, not even between fork and exec, and can name its holder.
func lockStatePath(statePath string) error {
	if err := os.MkdirAll(statePath, 0o755); err != nil {
		return fmt.Errorf("make state_path: %w", err)
	}
	path := filepath.Join(statePath, "netagent.lock")
	// A bare descriptor, which no finalizer closes.
	file, err := unix.Open(path, unix.O_RDWR|unix.O_CREAT|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return fmt.Errorf("open %s: %w", path, err)
	}
	for deadline := time.Now().Add(lockPatience); ; time.Sleep(5 * time.Millisecond) {
		lock := unix.Flock_t{Type: unix.F_WRLCK}
		switch err := unix.FcntlFlock(uintptr(file), unix.F_SETLK, &lock); {
		case err == nil:
			return nil
		case !errors.Is(err, unix.EAGAIN) && !errors.Is(err, unix.EACCES):
			return fmt.Errorf("lock %s: %w", path, err)
		case time.Now().After(deadline):
			_ = unix.FcntlFlock(uintptr(file), unix.F_GETLK, &lock)
			return fmt.Errorf("another netagent (process %d) runs on state_path %s", lock.Pid, statePath)
		}
	}
}
