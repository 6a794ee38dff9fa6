package netutil

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"

	"github.com/mdlayher/socket"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

var noticeGroups = []int{
	unix.RTNLGRP_LINK, unix.RTNLGRP_NEIGH, unix.RTNLGRP_TC,
	unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV4_ROUTE, unix.RTNLGRP_IPV4_RULE, unix.RTNLGRP_IPV4_NETCONF,
	unix.RTNLGRP_IPV6_IFADDR, unix.RTNLGRP_IPV6_ROUTE, unix.RTNLGRP_IPV6_RULE, unix.RTNLGRP_IPV6_NETCONF,
}

// noticeBacklog is kernel memory that is only used while notices wait. Past it, all namespaces are compared.
const noticeBacklog = 4 << 20

const typeOffset, senderOffset = 4, 12 // in struct nlmsghdr

// trafficFilter drops in the kernel the neighbour notices that no process asked for, so that tenants' ARP and NDP
// never wake us.
func trafficFilter() []bpf.Instruction {
	return []bpf.Instruction{
		bpf.LoadAbsolute{Off: typeOffset, Size: 2},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: asLoaded(unix.RTM_NEWNEIGH), SkipTrue: 2},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: asLoaded(unix.RTM_DELNEIGH), SkipTrue: 1},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: asLoaded(unix.RTM_GETNEIGH), SkipFalse: 3},
		bpf.LoadAbsolute{Off: senderOffset, Size: 4},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: 0, SkipFalse: 1},
		bpf.RetConstant{Val: 0},
		bpf.RetConstant{Val: ^uint32(0)},
	}
}

// asLoaded turns a message type into what BPF reads: it loads in network order, and netlink is in the host's.
func asLoaded(kind uint16) uint32 {
	return uint32(nl.Swap16(kind))
}

// openNotices opens one socket that hears all namespaces. It lives on the host, and so keeps none of them alive.
func openNotices(protocol int, filter []bpf.Instruction, groups ...int) (*socket.Conn, error) {
	program, err := bpf.Assemble(filter)
	if err != nil {
		return nil, err
	}
	conn, err := socket.Socket(unix.AF_NETLINK, unix.SOCK_RAW, protocol, "netlink", nil)
	if err != nil {
		return nil, err
	}
	_ = conn.SetReadBuffer(noticeBacklog) // a smaller one only overflows sooner
	err = errors.Join(conn.SetBPF(program), conn.Bind(&unix.SockaddrNetlink{Family: unix.AF_NETLINK}),
		conn.SetsockoptInt(unix.SOL_NETLINK, unix.NETLINK_LISTEN_ALL_NSID, 1))
	for _, group := range groups {
		err = errors.Join(err, conn.SetsockoptInt(unix.SOL_NETLINK, unix.NETLINK_ADD_MEMBERSHIP, group))
	}
	if err != nil {
		_ = conn.Close()
		return nil, err
	}
	return conn, nil
}

// readNotices hands on each message with its namespace's id, which is -1 for the host, and closes the socket in the
// end. It calls missed at the start, and whenever messages were lost.
func readNotices(ctx context.Context, conn *socket.Conn, missed func(), notice func(id int, message []byte)) error {
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	missed()
	// A longer notice is cut, which is harmless: all that is read here comes early in it.
	data := make([]byte, 4096)
	control := make([]byte, unix.CmsgSpace(4))
	for {
		// A context that can end would cost a goroutine for each notice.
		length, controlLength, _, _, err := conn.Recvmsg(context.Background(), data, control, 0)
		switch {
		case errors.Is(err, unix.ENOBUFS):
			missed()
		case err != nil:
			return fmt.Errorf("read the kernel's notices: %w", err)
		case controlLength >= unix.CmsgLen(4):
			notice(int(int32(binary.NativeEndian.Uint32(control[unix.CmsgLen(0):]))), data[:length])
		default:
			notice(-1, data[:length])
		}
	}
}

func (h *Host) followKernel(ctx context.Context) error {
	conn, err := openNotices(unix.NETLINK_ROUTE, trafficFilter(), noticeGroups...)
	if err != nil {
		return fmt.Errorf("listen for the kernel's notices: %w", err)
	}
	return readNotices(ctx, conn, h.watcher.markAllDirty, func(id int, message []byte) {
		if len(message) >= unix.SizeofNlMsghdr+unix.SizeofNdMsg { // no notice of ours is shorter
			h.watcher.notice(id, binary.NativeEndian.Uint16(message[typeOffset:]), message[unix.SizeofNlMsghdr:])
		}
	})
}

// notice takes a message from the namespace with this id. The host's own has none.
func (w *watcher) notice(id int, kind uint16, body []byte) {
	w.mu.Lock()
	defer w.mu.Unlock()
	rec := w.byID[id]
	if rec == nil {
		if suffix, ours := deviceSuffix(linkNameIn(kind, body)); ours {
			w.markDirty(w.byPort[suffix])
		}
		return
	}
	if kind == unix.RTM_NEWADDR || kind == unix.RTM_DELADDR {
		rec.wakeAddressWatches(body)
	}
	const tableOffset, protocolOffset, stateOffset = 4, 5, 8 // in struct rtmsg and struct ndmsg
	isRoute := kind == unix.RTM_NEWROUTE || kind == unix.RTM_DELROUTE
	switch {
	case isRoute && (body[protocolOffset] == unix.RTPROT_RA || body[tableOffset] == unix.RT_TABLE_LOCAL):
		return // no comparison looks at these
	case rec.takeExpected(kind, body):
		return
	case kind == unix.RTM_NEWNEIGH || kind == unix.RTM_DELNEIGH:
		// A deleted entry no longer says that it was permanent. The DHCP server's passing entries never are.
		state := binary.NativeEndian.Uint16(body[stateOffset:])
		permanent := state&unix.NUD_PERMANENT != 0
		asked := state == unix.NUD_PROBE // by package nud
		if asked || !permanent && rec.plan != nil && len(rec.plan.Neighbours) == 0 {
			return
		}
	}
	w.markDirty(rec)
}

// linkNameIn returns the device that a link notice is about, and "" for other notices.
func linkNameIn(kind uint16, body []byte) string {
	if kind != unix.RTM_NEWLINK && kind != unix.RTM_DELLINK || len(body) < unix.SizeofIfInfomsg {
		return ""
	}
	// The kernel puts the name first.
	attribute := body[unix.SizeofIfInfomsg:]
	if len(attribute) < unix.SizeofRtAttr || binary.NativeEndian.Uint16(attribute[2:]) != unix.IFLA_IFNAME {
		return ""
	}
	return unix.ByteSliceToString(attribute[unix.SizeofRtAttr:])
}

// followNames notices a namespace that loses its name. The kernel says nothing of that while a socket keeps it alive.
func (h *Host) followNames(ctx context.Context) error {
	if err := os.MkdirAll(namespace.Dir, 0o755); err != nil {
		return err
	}
	descriptor, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err == nil {
		events := os.NewFile(uintptr(descriptor), namespace.Dir)
		defer events.Close()
		_, err = unix.InotifyAddWatch(descriptor, namespace.Dir, unix.IN_DELETE|unix.IN_MOVED_FROM)
		if err == nil {
			defer context.AfterFunc(ctx, func() { _ = events.Close() })()
			return h.readNameEvents(events)
		}
	}
	// Other programs can use up inotify's quota, and that must not take the routers down.
	h.log.Warn("a deleted namespace will be noticed only by the slow sweep", "error", err)
	return nil
}

func (h *Host) readNameEvents(events *os.File) error {
	const maskOffset, lengthOffset = 4, 12 // in struct inotify_event
	for buffer := make([]byte, 4096); ; {
		length, err := events.Read(buffer)
		if err != nil {
			return fmt.Errorf("watch %s: %w", namespace.Dir, err)
		}
		for rest := buffer[:length]; len(rest) >= unix.SizeofInotifyEvent; {
			end := unix.SizeofInotifyEvent + int(binary.NativeEndian.Uint32(rest[lengthOffset:]))
			if binary.NativeEndian.Uint32(rest[maskOffset:])&unix.IN_Q_OVERFLOW != 0 {
				h.watcher.markAllDirty()
			}
			h.watcher.markNamespaceDirty(spec.Namespace(unix.ByteSliceToString(rest[unix.SizeofInotifyEvent:end])))
			rest = rest[end:]
		}
	}
}
