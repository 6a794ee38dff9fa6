package nflog

import (
	"encoding/binary"
	"time"

	"golang.org/x/sys/unix"

	"netagent/internal/nlattr"
	"netagent/pkg/guest"
	"netagent/pkg/neutron"
)

// From linux/netfilter/nfnetlink_log.h.
const (
	packetMessage = unix.NFNL_SUBSYS_ULOG << 8

	nfulaTimestamp, nfulaPayload, nfulaPrefix, nfulaSeq, nfulaHWHeader = 3, 9, 10, 12, 16
)

const (
	nfgenmsgSize   = 4
	timestampSize  = 16
	ethernetHeader = 14
)

// parseDatagram keeps no reference to the datagram.
func parseDatagram(datagram []byte) (packets []guest.LoggedPacket) {
	for len(datagram) >= unix.SizeofNlMsghdr && len(packets) < guest.MaxLoggedPackets {
		length, kind := binary.NativeEndian.Uint32(datagram), binary.NativeEndian.Uint16(datagram[4:])
		if length < unix.SizeofNlMsghdr || length > uint32(len(datagram)) {
			break
		}
		if body := datagram[unix.SizeofNlMsghdr:length]; kind == packetMessage && len(body) >= nfgenmsgSize {
			packets = append(packets, parseMessage(body[nfgenmsgSize:]))
		}
		datagram = datagram[min(nlattr.Aligned(int(length)), len(datagram)):]
	}
	return packets
}

func parseMessage(body []byte) (packet guest.LoggedPacket) {
	for kind, value := range nlattr.All(body) {
		switch {
		case kind == nfulaPrefix:
			packet.LogTag = guest.ParseLogTag(unix.ByteSliceToString(value))
		case kind == nfulaSeq && len(value) == 4:
			packet.Sequence = binary.BigEndian.Uint32(value)
		case kind == nfulaTimestamp && len(value) == timestampSize:
			// Only the low halves, so that the year is one that JSON can carry.
			seconds, microseconds := binary.BigEndian.Uint32(value[4:]), binary.BigEndian.Uint32(value[12:])
			packet.Time = time.Unix(int64(seconds), int64(microseconds)*int64(time.Microsecond)).UTC()
		case kind == nfulaHWHeader && len(value) >= ethernetHeader:
			packet.Ethernet = &guest.EthernetHeader{
				Destination: neutron.MAC(value), Source: neutron.MAC(value[6:]), EtherType: binary.BigEndian.Uint16(value[12:]),
			}
		case kind == nfulaPayload:
			parseIP(value, &packet)
		}
	}
	return packet
}
