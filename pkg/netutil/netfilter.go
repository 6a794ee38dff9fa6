package netutil

import (
	"encoding/binary"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

// netfilterSocket speaks to one namespace's nftables and conntrack.
type netfilterSocket struct{ handle *nl.SocketHandle }

func openNetfilter(ns spec.Namespace) (netfilterSocket, error) {
	handle := &nl.SocketHandle{}
	err := namespace.Do(ns, func() (err error) {
		handle.Socket, err = nl.Subscribe(unix.NETLINK_NETFILTER)
		return err
	})
	if err != nil {
		return netfilterSocket{}, err
	}
	timeout := unix.NsecToTimeval(namespace.NetlinkTimeout.Nanoseconds())
	_ = handle.Socket.SetReceiveTimeout(&timeout) // it only notes the value
	return netfilterSocket{handle}, nil
}

func (s netfilterSocket) close() { s.handle.Close() }

func (s netfilterSocket) request(subsystem, message, flags int, family uint8) *nl.NetlinkRequest {
	request := nl.NewNetlinkRequest(subsystem<<8|message, flags)
	request.Sockets = map[int]*nl.SocketHandle{unix.NETLINK_NETFILTER: s.handle}
	request.AddData(&nl.Nfgenmsg{NfgenFamily: family, Version: nl.NFNETLINK_V0})
	return request
}

// netfilterAttribute returns the payload of the attribute at a path of nested ones, or nil.
func netfilterAttribute(attributes []byte, kind uint16, inner ...uint16) []byte {
	for len(attributes) >= unix.SizeofNlAttr {
		length := int(binary.NativeEndian.Uint16(attributes))
		if length < unix.SizeofNlAttr || length > len(attributes) {
			break
		}
		if binary.NativeEndian.Uint16(attributes[2:])&nl.NLA_TYPE_MASK == kind {
			if len(inner) > 0 {
				return netfilterAttribute(attributes[unix.SizeofNlAttr:length], inner[0], inner[1:]...)
			}
			return attributes[unix.SizeofNlAttr:length]
		}
		attributes = attributes[min((length+3)&^3, len(attributes)):]
	}
	return nil
}
