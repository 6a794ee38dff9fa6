// Package namespace makes, enters and reads named network namespaces.
//
// Importing it locks the main goroutine to the main thread, which then never enters a namespace.
package namespace

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"

	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	"netagent/internal/panics"
	"netagent/pkg/netutil/spec"
)

// Dir is where `ip netns` keeps the names.
const Dir = "/run/netns"

// The main thread's namespace is the one that /proc/self shows, so no Do may ever borrow that thread.
func init() { runtime.LockOSThread() }

// List lists the host's named namespaces.
func List() ([]spec.Namespace, error) {
	entries, err := os.ReadDir(Dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("list namespaces: %w", err)
	}
	names := make([]spec.Namespace, len(entries))
	for i, entry := range entries {
		names[i] = spec.Namespace(entry.Name())
	}
	return names, nil
}

// Path returns the file on which the namespace is mounted.
func Path(ns spec.Namespace) string { return filepath.Join(Dir, string(ns)) }

// Open returns an error that matches fs.ErrNotExist if the namespace is missing.
func Open(ns spec.Namespace) (netns.NsHandle, error) {
	if name := string(ns); !filepath.IsLocal(name) || filepath.Base(name) != name {
		return netns.None(), fmt.Errorf("%q is not a namespace's name", name)
	}
	handle, err := netns.GetFromPath(Path(ns))
	if err != nil {
		return netns.None(), fmt.Errorf("open namespace %s: %w", ns, err)
	}
	// A crash between making the file and mounting the namespace on it leaves a plain file.
	var filesystem unix.Statfs_t
	if err := unix.Fstatfs(int(handle), &filesystem); err == nil && filesystem.Type != unix.NSFS_MAGIC {
		_ = handle.Close()
		return netns.None(), fmt.Errorf("open namespace %s: nothing is mounted there: %w", ns, fs.ErrNotExist)
	}
	return handle, nil
}

// Do runs work inside the namespace. Use it only to open a socket, touch a sysctl or fork: a goroutine that work
// starts runs outside. A panic in work comes back as an error. The error matches fs.ErrNotExist if the namespace is
// missing.
func Do(ns spec.Namespace, work func() error) error {
	target, err := Open(ns)
	if err != nil {
		return err
	}
	defer target.Close()
	return onBorrowedThread(func() error {
		if err := netns.Set(target); err != nil {
			return fmt.Errorf("enter namespace %s: %w", ns, err)
		}
		return work()
	})
}

// onBorrowedThread runs work on a thread whose network namespace it may change, and returns its panic as an error.
func onBorrowedThread(work func() error) error {
	done := make(chan error, 1)
	go func() {
		err := errors.New("the work in a namespace ended its goroutine")
		defer func() { done <- err }()
		err = onThisThread(work)
	}()
	return <-done
}

// onThisThread leaves the thread locked unless it is home again, so that a stray thread ends with its goroutine.
func onThisThread(work func() error) error {
	runtime.LockOSThread()
	home, err := netns.GetFromPath("/proc/thread-self/ns/net")
	if err != nil {
		runtime.UnlockOSThread()
		return fmt.Errorf("open own namespace: %w", err)
	}
	defer home.Close()
	err = panics.Catch(work)
	if netns.Set(home) == nil {
		runtime.UnlockOSThread()
	}
	return err
}

// Dial connects from inside the namespace. The thread is held until the connection stands, so bound both the time
// and the number of TCP dials.
func Dial(ctx context.Context, ns spec.Namespace, network string, to netip.AddrPort) (conn net.Conn, err error) {
	err = Do(ns, func() error {
		conn, err = new(net.Dialer).DialContext(ctx, network, to.String())
		return err
	})
	return conn, err
}

// Device identifies one life of a device. It changes when the device or its namespace is made anew, which is when
// a server must open its sockets again.
type Device struct {
	// NamespaceCookie is never reused within a boot.
	NamespaceCookie uint64
	Index           int
}

// FindDevice looks a device up by name. The error matches fs.ErrNotExist if it or the namespace is missing.
func FindDevice(ns spec.Namespace, name string) (device Device, err error) {
	request, err := unix.NewIfreq(name)
	if err != nil {
		return device, fmt.Errorf("device name %q: %w", name, err)
	}
	err = Do(ns, func() error {
		socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return err
		}
		defer unix.Close(socket)
		if err := unix.IoctlIfreq(socket, unix.SIOCGIFINDEX, request); errors.Is(err, unix.ENODEV) {
			return fs.ErrNotExist
		} else if err != nil {
			return err
		}
		device.Index = int(request.Uint32())
		device.NamespaceCookie, err = unix.GetsockoptUint64(socket, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE)
		return err
	})
	if err != nil {
		return Device{}, fmt.Errorf("find %s in %s: %w", name, ns, err)
	}
	return device, nil
}

// DoInScratch is Do for a new, nameless namespace, which ends with what work started in it.
func DoInScratch(work func() error) error {
	return onBorrowedThread(func() error {
		if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
			return fmt.Errorf("make a scratch namespace: %w", err)
		}
		return work()
	})
}

// IgnoreMissing drops an error that says only that a namespace, a device or a setting is missing.
func IgnoreMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}
