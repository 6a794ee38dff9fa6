package sandbox

import (
	"errors"
	"fmt"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
	"kernel.org/pub/linux/libs/security/libcap/psx"
)

// dropPrivileges uses psx, as credentials belong to a thread and syscall.AllThreadsSyscall refuses to work with cgo.
func dropPrivileges(uid, gid int) error {
	if err := emptyBoundingSet(); err != nil {
		return fmt.Errorf("empty the capability bounding set: %w", err)
	}
	if err := syscall.Setgroups(nil); err != nil {
		return fmt.Errorf("drop the supplementary groups: %w", err)
	}
	if err := syscall.Setresgid(gid, gid, gid); err != nil {
		return fmt.Errorf("become group %d: %w", gid, err)
	}
	if err := syscall.Setresuid(uid, uid, uid); err != nil {
		return fmt.Errorf("become user %d: %w", uid, err)
	}
	return dropPrivilegesAsIs()
}

// dropPrivilegesAsIs is the part that needs no capability.
func dropPrivilegesAsIs() error {
	if err := dropCapabilities(); err != nil {
		return fmt.Errorf("drop the capabilities: %w", err)
	}
	// This comes after the change of user, which resets the flag to fs.suid_dumpable.
	if err := unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0); err != nil {
		return fmt.Errorf("forbid dumps and tracing: %w", err)
	}
	if err := prctlOnAllThreads(unix.PR_SET_NO_NEW_PRIVS, 1); err != nil {
		return fmt.Errorf("set no_new_privs: %w", err)
	}
	return nil
}

// emptyBoundingSet goes on until the kernel knows no more capabilities: it may know more than this build.
func emptyBoundingSet() error {
	for capability := uintptr(0); ; capability++ {
		err := prctlOnAllThreads(unix.PR_CAPBSET_DROP, capability)
		if errors.Is(err, unix.EINVAL) && capability > 0 {
			return nil
		}
		if err != nil {
			return err
		}
	}
}

// dropCapabilities empties the effective, permitted and inheritable sets, and with them the ambient one. A change of
// user leaves the inheritable set, and under some securebits all four.
func dropCapabilities() error {
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var none [2]unix.CapUserData
	_, _, errno := psx.Syscall3(unix.SYS_CAPSET, uintptr(unsafe.Pointer(&header)), uintptr(unsafe.Pointer(&none)), 0)
	return asError(errno)
}

func prctlOnAllThreads(option, value uintptr) error {
	_, _, errno := psx.Syscall6(unix.SYS_PRCTL, option, value, 0, 0, 0, 0)
	return asError(errno)
}

func asError(errno syscall.Errno) error {
	if errno == 0 {
		return nil
	}
	return errno
}
