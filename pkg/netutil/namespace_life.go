package netutil

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"sync"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

var namespaceDirMu sync.Mutex

// shareNamespaceDir makes the directory a shared mount, as `ip netns add` does. Otherwise a process with mounts of
// its own would keep deleted namespaces alive, and would not see new ones.
func shareNamespaceDir() error {
	namespaceDirMu.Lock()
	defer namespaceDirMu.Unlock()
	if err := os.MkdirAll(namespaceDir, 0o755); err != nil {
		return err
	}
	// Not recursive, which would cost a visit to every namespace each time.
	err := unix.Mount("", namespaceDir, "none", unix.MS_SHARED, "")
	if errors.Is(err, unix.EINVAL) { // not a mount point yet
		if err = unix.Mount(namespaceDir, namespaceDir, "none", unix.MS_BIND|unix.MS_REC, ""); err == nil {
			err = unix.Mount("", namespaceDir, "none", unix.MS_SHARED|unix.MS_REC, "")
		}
	}
	if err != nil {
		return fmt.Errorf("make %s a shared mount: %w", namespaceDir, err)
	}
	return nil
}

// create is for a name that open has found missing.
func (n Namespace) create() error {
	if err := shareNamespaceDir(); err != nil {
		return err
	}
	file, err := os.OpenFile(n.path(), os.O_RDONLY|os.O_CREATE, 0)
	if err != nil {
		return err
	}
	_ = file.Close()
	err = onBorrowedThread(func() error {
		if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
			return err
		}
		return unix.Mount("/proc/thread-self/ns/net", n.path(), "none", unix.MS_BIND, "")
	})
	if err != nil {
		_ = os.Remove(n.path())
	}
	return err
}

// delete takes the name away. The namespace itself ends with its last socket and process.
func (n Namespace) delete() error {
	err := unix.Unmount(n.path(), unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW)
	if err == nil || errors.Is(err, unix.EINVAL) {
		err = os.Remove(n.path())
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

func (n Namespace) routeHandle() (handle *netlink.Handle, err error) {
	err = n.Do(func() error {
		handle, err = newRouteHandle()
		return err
	})
	return handle, err
}

// id returns the number by which the host's netlink notices name the namespace. Without one it sends none.
func (n Namespace) id() (int, error) {
	file, err := n.open()
	if err != nil {
		return 0, err
	}
	defer file.Close()
	id, err := netlink.GetNetNsIdByFd(int(file))
	if err == nil && id < 0 {
		const anyFreeID = -1
		if err = netlink.SetNetNsIdByFd(int(file), anyFreeID); err == nil || errors.Is(err, unix.EEXIST) {
			id, err = netlink.GetNetNsIdByFd(int(file))
		}
	}
	if err != nil {
		return 0, fmt.Errorf("number namespace %s: %w", n, err)
	}
	return id, nil
}
