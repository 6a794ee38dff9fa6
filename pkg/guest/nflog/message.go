package nflog

import (
	"encoding/binary"
	"iter"
	"time"

	"golang.org/x/sys/unix"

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

func aligned(length int) int { return (length + unix.NLA_ALIGNTO - 1) &^ (unix.NLA_ALIGNTO - 1) }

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
		datagram = datagram[min(aligned(int(length)), len(datagram)):]
	}
	return packets
}

func attributes(list []byte) iter.Seq2[uint16, []byte] {
	return func(yield func(uint16, []byte) bool) {
		for len(list) >= unix.SizeofNlAttr {
			length, kind := int(binary.NativeEndian.Uint16(list)), binary.NativeEndian.Uint16(list[2:])
			if length < unix.SizeofNlAttr || length > len(list) || !yield(kind, list[unix.SizeofNlAttr:length]) {
				return
			}
			list = list[min(aligned(length), len(list)):]
		}
	}
}

func parseMessage(body []byte) (packet guest.LoggedPacket) {
	for kind, value := range attributes(body) {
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
