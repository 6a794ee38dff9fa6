// Package netutil makes network namespaces match a Plan: their ports, addresses, routes, firewall and limits.
// It knows Linux and Open vSwitch, and nothing of Neutron.
//
// Importing it locks the main goroutine to the main thread, which then never enters a namespace.
package netutil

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
)

const namespaceDir = "/run/netns"

// The main thread's namespace is the one that /proc/self shows, so no Do may ever borrow that thread.
func init() { runtime.LockOSThread() }

// Namespace is the name of a network namespace, as `ip netns` lists it.
type Namespace string

// Namespaces lists the host's named namespaces.
func Namespaces() ([]Namespace, error) {
	entries, err := os.ReadDir(namespaceDir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("list namespaces: %w", err)
	}
	names := make([]Namespace, len(entries))
	for i, entry := range entries {
		names[i] = Namespace(entry.Name())
	}
	return names, nil
}

func (n Namespace) path() string { return filepath.Join(namespaceDir, string(n)) }

// open returns an error that matches fs.ErrNotExist if the namespace is missing.
func (n Namespace) open() (netns.NsHandle, error) {
	if name := string(n); !filepath.IsLocal(name) || filepath.Base(name) != name {
		return netns.None(), fmt.Errorf("%q is not a namespace's name", name)
	}
	handle, err := netns.GetFromPath(n.path())
	if err != nil {
		return netns.None(), fmt.Errorf("open namespace %s: %w", n, err)
	}
	// A crash between making the file and mounting the namespace on it leaves a plain file.
	var filesystem unix.Statfs_t
	if err := unix.Fstatfs(int(handle), &filesystem); err == nil && filesystem.Type != unix.NSFS_MAGIC {
		_ = handle.Close()
		return netns.None(), fmt.Errorf("open namespace %s: nothing is mounted there: %w", n, fs.ErrNotExist)
	}
	return handle, nil
}

// Do runs work inside the namespace. Use it only to open a socket, touch a sysctl or fork: a goroutine that work
// starts runs outside. A panic in work comes back as an error. The error matches fs.ErrNotExist if the namespace is
// missing.
func (n Namespace) Do(work func() error) error {
	target, err := n.open()
	if err != nil {
		return err
	}
	defer target.Close()
	return onBorrowedThread(func() error {
		if err := netns.Set(target); err != nil {
			return fmt.Errorf("enter namespace %s: %w", n, err)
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
func (n Namespace) Dial(ctx context.Context, network string, to netip.AddrPort) (conn net.Conn, err error) {
	err = n.Do(func() error {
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

// Device looks a device up by name. The error matches fs.ErrNotExist if it or the namespace is missing.
func (n Namespace) Device(name string) (device Device, err error) {
	request, err := unix.NewIfreq(name)
	if err != nil {
		return device, fmt.Errorf("device name %q: %w", name, err)
	}
	err = n.Do(func() error {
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
		return Device{}, fmt.Errorf("find %s in %s: %w", name, n, err)
	}
	return device, nil
}

// LinkLocal returns the IPv6 link-local address that the kernel derives from a MAC (RFC 4291, appendix A).
func LinkLocal(mac [6]byte) netip.Addr {
	return netip.AddrFrom16([16]byte{
		0: 0xfe, 1: 0x80, 8: mac[0] ^ 0x02, 9: mac[1], 10: mac[2], 11: 0xff, 12: 0xfe, 13: mac[3], 14: mac[4], 15: mac[5],
	})
}

// MACOfLinkLocal is the inverse of LinkLocal. It reports false for an address that was not formed that way.
func MACOfLinkLocal(address netip.Addr) (mac [6]byte, ok bool) {
	a := address.As16()
	mac = [6]byte{a[8] ^ 0x02, a[9], a[10], a[13], a[14], a[15]}
	return mac, LinkLocal(mac) == address.WithZone("")
}
