// Package sniff opens packet sockets that see all that a device receives and sends. It reads nothing from them.
package sniff

import (
	"errors"
	"fmt"
	"io/fs"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

// Open calls prepare, to attach a filter, before the first frame can arrive. The socket does not block. The error matches
// fs.ErrNotExist if the device or the namespace is missing.
func Open(ns spec.Namespace, device string, prepare func(fd int) error) (int, error) {
	fd := -1
	// With protocol 0 the socket receives nothing until it is bound.
	err := namespace.Do(ns, func() (err error) {
		fd, err = unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
		return err
	})
	if err == nil {
		err = bind(fd, device, prepare)
		if err != nil {
			_ = unix.Close(fd)
		}
	}
	if err != nil {
		return -1, fmt.Errorf("listen on %s in %s: %w", device, ns, err)
	}
	return fd, nil
}

func bind(fd int, device string, prepare func(fd int) error) error {
	request, err := unix.NewIfreq(device)
	if err != nil {
		return err
	}
	if err := unix.IoctlIfreq(fd, unix.SIOCGIFINDEX, request); errors.Is(err, unix.ENODEV) {
		return fs.ErrNotExist
	} else if err != nil {
		return err
	}
	if err := prepare(fd); err != nil {
		return err
	}
	return unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: nl.Swap16(unix.ETH_P_ALL), Ifindex: int(request.Uint32())})
}

// Close closes many at once, since the kernel takes 15 ms for each.
func Close(fds []int) {
	const maxThreads = 512
	var closing errgroup.Group
	closing.SetLimit(maxThreads)
	for _, fd := range fds {
		closing.Go(func() error { return unix.Close(fd) })
	}
	_ = closing.Wait()
}
