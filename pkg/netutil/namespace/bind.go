package namespace

import (
	"fmt"
	"runtime"

	"golang.org/x/sys/unix"
)

// Bind shows a file or a folder, with all that is mounted below it, in the place of another.
type Bind struct{ Source, Target string }

// BindForChildren makes the binds, in their order, where only the programs that the calling thread starts see them.
// Call it within Do. The thread then ends with that work, since it has left the host's mounts for good.
func BindForChildren(binds []Bind) error {
	if len(binds) == 0 {
		return nil
	}
	runtime.LockOSThread()
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return fmt.Errorf("make a mount namespace: %w", err)
	}
	// The host's unmounts still arrive, so that no deleted network namespace is kept alive.
	if err := unix.Mount("", "/", "", unix.MS_SLAVE|unix.MS_REC, ""); err != nil {
		return fmt.Errorf("keep mounts from the host: %w", err)
	}
	for _, bind := range binds {
		if err := unix.Mount(bind.Source, bind.Target, "", unix.MS_BIND|unix.MS_REC, ""); err != nil {
			return fmt.Errorf("bind %s over %s: %w", bind.Source, bind.Target, err)
		}
	}
	return nil
}
