package listen

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"netagent/pkg/guest"
)

// From linux/netfilter/nfnetlink_log.h.
const (
	nfulnlMsgConfig = 1

	nfulaCfgCmd, nfulaCfgMode, nfulaCfgNlbufsiz, nfulaCfgTimeout, nfulaCfgFlags = 1, 2, 3, 4, 6

	nfulnlCfgCmdBind, nfulnlCopyPacket, nfulnlCfgFSeq = 1, 2, 1
)

const (
	// loggedBytes of a packet hold its headers.
	loggedBytes = 160
	// logDelay, in hundredths of a second, lets the kernel gather packets for one wake-up.
	logDelay = 10
	// logBuffer holds about 4,000 packets while nobody reads. The kernel doubles it, and spends it only then.
	logBuffer = 512 << 10
)

// setUpLog makes the socket the reader of guest.LogGroup, for as long as any process holds it.
func setUpLog(fd int) error {
	err := errors.Join(
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, logBuffer),
		// The packets' numbers tell of an overflow.
		unix.SetsockoptInt(fd, unix.SOL_NETLINK, unix.NETLINK_NO_ENOBUFS, 1),
	)
	if err != nil {
		return err
	}
	request := nl.NewNetlinkRequest(unix.NFNL_SUBSYS_ULOG<<8|nfulnlMsgConfig, 0)
	request.AddData(&nl.Nfgenmsg{Version: unix.NFNETLINK_V0, ResId: nl.Swap16(guest.LogGroup)})
	request.AddData(nl.NewRtAttr(nfulaCfgCmd, []byte{nfulnlCfgCmdBind}))
	request.AddData(nl.NewRtAttr(nfulaCfgMode, append(nl.BEUint32Attr(loggedBytes), nfulnlCopyPacket, 0)))
	request.AddData(nl.NewRtAttr(nfulaCfgNlbufsiz, nl.BEUint32Attr(guest.LogDatagramBytes)))
	request.AddData(nl.NewRtAttr(nfulaCfgTimeout, nl.BEUint32Attr(logDelay)))
	request.AddData(nl.NewRtAttr(nfulaCfgFlags, nl.BEUint16Attr(nfulnlCfgFSeq)))
	if err := unix.Sendto(fd, request.Serialize(), 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}); err != nil {
		return err
	}
	// A refusal is there at once. Anything else is a packet, which stays for the reader.
	var answer [unix.SizeofNlMsghdr + 4]byte
	n, _, err := unix.Recvfrom(fd, answer[:], unix.MSG_PEEK)
	const typeAt = 4
	if err != nil || n < len(answer) || binary.NativeEndian.Uint16(answer[typeAt:]) != unix.NLMSG_ERROR {
		return nil //nolint:nilerr // nothing waits
	}
	refusal := unix.Errno(-int32(binary.NativeEndian.Uint32(answer[unix.SizeofNlMsghdr:])))
	if refusal == unix.EPERM {
		return fmt.Errorf("another program reads NFLOG group %d: %w", guest.LogGroup, unix.EADDRINUSE)
	}
	return fmt.Errorf("the kernel may lack nfnetlink_log: %w", refusal)
}
