package namespace

import (
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"netagent/pkg/netutil/spec"
)

// Netfilter speaks to one namespace's nftables and conntrack.
type Netfilter struct{ handle *nl.SocketHandle }

// OpenNetfilter fails with an error that matches fs.ErrNotExist if the namespace is missing.
func OpenNetfilter(ns spec.Namespace) (Netfilter, error) {
	handle := &nl.SocketHandle{}
	err := Do(ns, func() (err error) {
		handle.Socket, err = nl.Subscribe(unix.NETLINK_NETFILTER)
		return err
	})
	if err != nil {
		return Netfilter{}, err
	}
	timeout := unix.NsecToTimeval(NetlinkTimeout.Nanoseconds())
	_ = handle.Socket.SetReceiveTimeout(&timeout) // it only notes the value
	return Netfilter{handle}, nil
}

// Close closes the socket.
func (s Netfilter) Close() { s.handle.Close() }

// Request prepares a message to be sent on this socket.
func (s Netfilter) Request(subsystem, message, flags int, family uint8) *nl.NetlinkRequest {
	request := nl.NewNetlinkRequest(subsystem<<8|message, flags)
	request.Sockets = map[int]*nl.SocketHandle{unix.NETLINK_NETFILTER: s.handle}
	request.AddData(&nl.Nfgenmsg{NfgenFamily: family, Version: nl.NFNETLINK_V0})
	return request
}

// Cookie identifies the socket's namespace, and is never reused within a boot.
func (s Netfilter) Cookie() (uint64, error) {
	return unix.GetsockoptUint64(s.handle.Socket.GetFd(), unix.SOL_SOCKET, unix.SO_NETNS_COOKIE)
}
