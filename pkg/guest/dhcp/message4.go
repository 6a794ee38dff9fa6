package dhcp

import (
	"bytes"
	"encoding/binary"
	"net/netip"

	"github.com/insomniacslk/dhcp/dhcpv4"

	"netagent/pkg/guest/model"
	"netagent/pkg/neutron"
)

// The offsets of the fixed fields (RFC 2131, figure 1).
const (
	atOp, atHardwareType, atHardwareLength        = 0, 1, 2
	atSeconds, atFlags                            = 8, 10
	atClientIP, atYourIP, atNextServer, atRelayIP = 12, 16, 20, 24
	atHardware, atServerName, atFile              = 28, 44, 108
	atCookie, atOptions                           = 236, 240
)

const (
	ethernet      = 1
	broadcastFlag = 0x80
	// Every client takes an IP packet of minPacket4 bytes, and old relays drop a message under minMessage4.
	minPacket4, minMessage4 = 576, 300
	headers4                = 20 + 8
	maxOptionLength         = 255
	optionHead              = 2
)

// The codes of options (RFC 2132), as bytes for the encoder.
const (
	optNetmask         = 1
	optHostname        = 12
	optDomain          = 15
	optBroadcast       = 28
	optRequestedIP     = 50
	optLeaseTime       = 51
	optOverload        = 52
	optMessageType     = 53
	optServerID        = 54
	optRequestList     = 55
	optMessage         = 56
	optMaxSize         = 57
	optClientID        = 61
	optUserClass       = 77
	optFQDN            = 81
	optRelayInfo       = 82
	optSubnetSelect    = 118
	optIPXE            = 175
	optEnd             = 255
	relayLinkSelect    = 5  // RFC 3527
	relayServerID      = 11 // RFC 5107
	overloadFile       = 1
	overloadServerName = 2
)

var cookie = []byte{99, 130, 83, 99}

// request4 is a client's message. Its options stay bytes: a client's domain names are never decoded.
type request4 struct {
	header  []byte
	options dhcpv4.Options
	// kind is MessageTypeNone for BOOTP.
	kind dhcpv4.MessageType
	// mac is zero if the hardware is not Ethernet.
	mac neutron.MAC
	// clientIP and relayIP are invalid where the header has 0.0.0.0.
	clientIP, relayIP netip.Addr
}

func parseRequest4(packet []byte) (r request4, ok bool) {
	if len(packet) < atOptions || packet[atOp] != byte(dhcpv4.OpcodeBootRequest) ||
		packet[atHardwareLength] > atServerName-atHardware || !bytes.Equal(packet[atCookie:atOptions], cookie) {
		return r, false
	}
	r.header = packet[:atOptions]
	r.options = dhcpv4.Options{}
	if r.options.FromBytes(packet[atOptions:]) != nil {
		return r, false
	}
	if overload := r.options[optOverload]; len(overload) == 1 {
		if overload[0]&overloadFile != 0 && r.options.FromBytes(packet[atFile:atCookie]) != nil ||
			overload[0]&overloadServerName != 0 && r.options.FromBytes(packet[atServerName:atFile]) != nil {
			return r, false
		}
	}
	if kind, given := r.options[optMessageType]; given {
		if len(kind) != 1 || kind[0] == 0 {
			return r, false
		}
		r.kind = dhcpv4.MessageType(kind[0])
	}
	if packet[atHardwareType] == ethernet && int(packet[atHardwareLength]) == len(r.mac) {
		r.mac = neutron.MAC(packet[atHardware:])
	}
	r.clientIP, r.relayIP = address4(packet[atClientIP:][:4]), address4(packet[atRelayIP:][:4])
	return r, true
}

// address4 is invalid for 0.0.0.0 and for any other length than four.
func address4(data []byte) netip.Addr {
	if len(data) != 4 || binary.BigEndian.Uint32(data) == 0 {
		return netip.Addr{}
	}
	return netip.AddrFrom4([4]byte(data))
}

// relayAddress returns an address among the relay's sub-options.
func (r *request4) relayAddress(code byte) netip.Addr {
	if !r.relayIP.IsValid() {
		return netip.Addr{}
	}
	inner := dhcpv4.Options{}
	if inner.FromBytes(r.options[optRelayInfo]) != nil {
		return netip.Addr{}
	}
	return address4(inner[code])
}

// writer4 builds a reply within the client's size limit, which the library's encoder would ignore. Options that
// find no room move to the header's file and sname fields (RFC 2131, section 4.1), or else are left out.
type writer4 struct {
	message []byte
	// areas are the options field, file and sname. Each one's capacity is its room, less a byte for the end option.
	areas [3][]byte
	// trailer is the relay's information, which must be the last option (RFC 3046).
	trailer []byte
	// reserved is room in the options field that is kept for later.
	reserved int
}

// newWriter4 writes into buffer, which must have room for maxPacket bytes.
func newWriter4(buffer []byte, r *request4, limit int) writer4 {
	const closing = 3 + 1 // the overload option and the end
	w := writer4{message: buffer[:limit]}
	clear(w.message)
	copy(w.message, r.header[:atYourIP])
	copy(w.message[atRelayIP:], r.header[atRelayIP:atServerName])
	copy(w.message[atCookie:], cookie)
	clear(w.message[atSeconds:atFlags])
	w.message[atOp] = byte(dhcpv4.OpcodeBootReply)
	if info := r.options[optRelayInfo]; len(info) > 0 && len(info) <= maxOptionLength && limit >= minPacket4-headers4 {
		w.trailer = append([]byte{optRelayInfo, byte(len(info))}, info...)
	}
	w.areas[0] = w.message[atOptions : atOptions : limit-closing-len(w.trailer)]
	// Only a client that lists its wishes is new enough to look for options in the header.
	if _, modern := r.options[optRequestList]; modern {
		w.areas[overloadFile] = w.message[atFile : atFile : atCookie-1]
		w.areas[overloadServerName] = w.message[atServerName : atServerName : atFile-1]
	}
	return w
}

func (w *writer4) setAddress(at int, address netip.Addr) {
	clear(w.message[at:][:4])
	copy(w.message[at:][:4], address.AsSlice())
}

// setText fills file or sname, if the text fits. Call it before any option may have moved there.
func (w *writer4) setText(area int, text []byte) bool {
	field := w.message[atFile:atCookie]
	if area == overloadServerName {
		field = w.message[atServerName:atFile]
	}
	if len(text) >= len(field) {
		return false
	}
	copy(field, text)
	w.areas[area] = nil
	return true
}

func (w *writer4) put(code byte, data []byte) {
	if len(data) > maxOptionLength {
		w.putLong(code, data)
		return
	}
	for area := range w.areas {
		if w.room(area) >= len(data) {
			w.putIn(area, code, data)
			return
		}
	}
}

// room is the length of the longest value that an area still takes.
func (w *writer4) room(area int) int {
	free := cap(w.areas[area]) - len(w.areas[area]) - optionHead
	if area == 0 {
		free -= w.reserved
	}
	return min(free, maxOptionLength)
}

func (w *writer4) putIn(area int, code byte, data []byte) {
	w.areas[area] = append(append(w.areas[area], code, byte(len(data))), data...)
}

// putRoutes writes as many routes as find room, or none if the essential ones do not. It cuts only between routes,
// because systemd-networkd reads each piece by itself, where RFC 3396 would have it join them.
func (w *writer4) putRoutes(code byte, routes model.Routes) {
	var scratch [maxOptionLength]byte
	for area := range w.areas {
		for {
			piece, rest := routes.Cut(w.room(area))
			if piece.Len() == 0 || rest.EssentialSize() > 0 {
				break
			}
			w.putIn(area, code, piece.AppendWire(scratch[:0]))
			routes = rest
		}
	}
}

// putLong writes an option in pieces, which the client joins (RFC 3396), or not at all.
func (w *writer4) putLong(code byte, data []byte) {
	before := w.areas
	for i := range w.areas {
		for len(data) > 0 && w.room(i) > 0 {
			size := min(len(data), w.room(i))
			w.putIn(i, code, data[:size])
			data = data[size:]
		}
	}
	if len(data) > 0 {
		for i, area := range w.areas {
			clear(area[len(before[i]):])
		}
		w.areas = before
	}
}

func (w *writer4) putAddress(code byte, address netip.Addr) {
	data := address.As4()
	w.put(code, data[:])
}

func (w *writer4) putNumber(code byte, number uint32) {
	var data [4]byte
	binary.BigEndian.PutUint32(data[:], number)
	w.put(code, data[:])
}

func (w *writer4) finish() []byte {
	var overload byte
	for _, area := range []byte{overloadFile, overloadServerName} {
		if used := len(w.areas[area]); used > 0 {
			overload |= area
			start := atFile
			if area == overloadServerName {
				start = atServerName
			}
			w.message[start+used] = optEnd
		}
	}
	message := w.message[:atOptions+len(w.areas[0])]
	if overload != 0 {
		message = append(message, optOverload, 1, overload)
	}
	message = append(append(message, w.trailer...), optEnd)
	return w.message[:max(len(message), minMessage4)]
}
