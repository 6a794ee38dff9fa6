package namespace

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"sync"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"netagent/pkg/netutil/spec"
)

var (
	namespaceDirMu sync.Mutex
	propagation    uintptr = unix.MS_SHARED
)

// LeaveUnshared is for a container that does not share the directory with its host. Making it a shared mount in there
// would change nothing, and hide that fault from a later check.
func LeaveUnshared() {
	namespaceDirMu.Lock()
	defer namespaceDirMu.Unlock()
	propagation = unix.MS_SLAVE // which leaves a mount that is not shared as it is
}

// shareNamespaceDir makes the directory a shared mount, as `ip netns add` does. Otherwise a process with mounts of
// its own would keep deleted namespaces alive, and would not see new ones. Even unshared it must be a mount point, or
// that command would mount each namespace a second time, and none could be deleted.
func shareNamespaceDir() error {
	namespaceDirMu.Lock()
	defer namespaceDirMu.Unlock()
	if err := os.MkdirAll(Dir, 0o755); err != nil {
		return err
	}
	// Not recursive, which would cost a visit to every namespace each time.
	err := unix.Mount("", Dir, "none", propagation, "")
	if errors.Is(err, unix.EINVAL) { // not a mount point yet
		err = unix.Mount(Dir, Dir, "none", unix.MS_BIND|unix.MS_REC, "")
		if err == nil {
			err = unix.Mount("", Dir, "none", propagation|unix.MS_REC, "")
		}
	}
	if err != nil {
		return fmt.Errorf("make %s a shared mount: %w", Dir, err)
	}
	return nil
}

// Create is for a name that Open has found missing.
func Create(ns spec.Namespace) error {
	if err := shareNamespaceDir(); err != nil {
		return err
	}
	file, err := os.OpenFile(Path(ns), os.O_RDONLY|os.O_CREATE, 0)
	if err != nil {
		return err
	}
	_ = file.Close()
	err = onBorrowedThread(func() error {
		if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
			return err
		}
		return unix.Mount("/proc/thread-self/ns/net", Path(ns), "none", unix.MS_BIND, "")
	})
	if err != nil {
		_ = os.Remove(Path(ns))
	}
	return err
}

// Delete takes the name away. The namespace itself ends with its last socket and process.
func Delete(ns spec.Namespace) error {
	err := unix.Unmount(Path(ns), unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW)
	if err == nil || errors.Is(err, unix.EINVAL) {
		err = os.Remove(Path(ns))
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// ID returns the number by which the host's netlink notices name the namespace. Without one it sends none.
func ID(ns spec.Namespace) (int, error) {
	file, err := Open(ns)
	if err != nil {
		return 0, err
	}
	defer file.Close()
	id, err := netlink.GetNetNsIdByFd(int(file))
	if err == nil && id < 0 {
		const anyFreeID = -1
		err = netlink.SetNetNsIdByFd(int(file), anyFreeID)
		if err == nil || errors.Is(err, unix.EEXIST) {
			id, err = netlink.GetNetNsIdByFd(int(file))
		}
	}
	if err != nil {
		return 0, fmt.Errorf("number namespace %s: %w", ns, err)
	}
	return id, nil
}
