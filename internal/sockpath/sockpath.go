// Package sockpath reaches Unix sockets whose paths may pass the kernel's limit of 107 bytes.
package sockpath

import (
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// Longest is that limit.
const Longest = len(unix.RawSockaddrUnix{}.Path) - 1

// Use calls bindOrDial with a short name for path, which holds until it returns.
func Use[T any](path string, bindOrDial func(short string) (T, error)) (opened T, err error) {
	directory, err := os.OpenFile(filepath.Dir(path), unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return opened, err
	}
	defer directory.Close()
	opened, err = bindOrDial(fmt.Sprintf("/proc/self/fd/%d/%s", directory.Fd(), filepath.Base(path)))
	if err != nil {
		err = fmt.Errorf("%s: %w", path, err)
	}
	return opened, err
}
