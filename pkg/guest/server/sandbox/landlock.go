package sandbox

import (
	"github.com/landlock-lsm/go-landlock/landlock"
	llsyscall "github.com/landlock-lsm/go-landlock/landlock/syscall"
)

// enterLandlock denies as much as this kernel's Landlock can, and reports whether there is one.
func enterLandlock() (bool, error) {
	if !hasLandlock() {
		return false, nil
	}
	denied := landlock.Config{
		HandledAccessFS: landlock.V11.HandledAccessFS,
		// Upstream DNS connects its sockets. Denying UDP's bind would also deny the port that a connect picks.
		HandledAccessNet: llsyscall.AccessNetBindTCP,
		Scoped:           landlock.V11.Scoped,
	}
	err := denied.BestEffort().Restrict()
	return err == nil, err
}

// Landlock may be left out of the kernel, off since boot, or hidden by a container's own filter.
func hasLandlock() bool {
	_, err := llsyscall.LandlockGetABIVersion()
	return err == nil
}
