package metadata

import (
	"unsafe"

	"golang.org/x/sys/unix"

	"netagent/pkg/guest/socket"
	"netagent/pkg/neutron"
)

// SaveSYNFrame is the value of TCP_SAVE_SYN with which a listener keeps each SYN from its Ethernet header on.
const SaveSYNFrame = 2

// senderOf returns the source MAC of the frame that opened a connection, or nil if the listener keeps no frames. It is
// zero for a connection by a SYN cookie, which a guest could bring about in order to hide.
func senderOf(listener int, conn *socket.Conn) *neutron.MAC {
	if saves, _ := unix.GetsockoptInt(listener, unix.IPPROTO_TCP, unix.TCP_SAVE_SYN); saves != SaveSYNFrame {
		return nil
	}
	var frame [512]byte
	if raw, err := conn.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			size := uint32(len(frame))
			_, _, _ = unix.Syscall6(unix.SYS_GETSOCKOPT, fd, unix.IPPROTO_TCP, unix.TCP_SAVED_SYN,
				uintptr(unsafe.Pointer(&frame)), uintptr(unsafe.Pointer(&size)), 0)
		})
	}
	const atSource = 6
	return new(neutron.MAC(frame[atSource:]))
}
