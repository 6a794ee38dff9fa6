package model

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	"netagent/pkg/neutron"
)

// value is an option's value in both encodings. Each constructor makes both from typed data, so that text holds
// nothing of a tenant's but what it has quoted. The zero value is no value.
type value struct {
	// wire is empty for a list of addresses, in which the server may have to put its own.
	wire      []byte
	addresses []netip.Addr
	text      string
	isText    bool
	routes    *Routes
}

func joined[T any](items []T, format func(T) string) string {
	texts := make([]string, len(items))
	for i, item := range items {
		texts[i] = format(item)
	}
	return strings.Join(texts, ",")
}

var escapes = strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\t", `\t`, "\n", `\n`, "\b", `\b`, "\r", `\r`, "\x1b", `\e`)

// quote hides commas, digits and all else that dnsmasq would interpret.
func quote(text string) string { return `"` + escapes.Replace(text) + `"` }

func formatHex(data []byte) string { return strings.ReplaceAll(fmt.Sprintf("% x", data), " ", ":") }

func textValue(text string) value { return value{wire: []byte(text), text: quote(text), isText: true} }

// hexValue needs two bytes or more: dnsmasq reads a single one as a decimal number.
func hexValue(data []byte) value { return value{wire: data, text: formatHex(data)} }

func numberValue(number int64, size int) value {
	wire := binary.BigEndian.AppendUint32(nil, uint32(number))[4-size:]
	return value{wire: wire, text: strconv.Itoa(int(int32(number))) + string(" bs i"[size])}
}

func secondsValue(seconds uint32) value {
	return value{wire: binary.BigEndian.AppendUint32(nil, seconds), text: strconv.FormatUint(uint64(seconds), 10)}
}

func addressesValue(addresses []netip.Addr) value {
	return value{addresses: addresses, text: joined(addresses, func(address netip.Addr) string {
		if address.Is6() {
			return "[" + address.StringExpanded() + "]"
		}
		return address.String()
	})}
}

// routesValue encodes IPv4 routes as RFC 3442 does.
func routesValue(routes []neutron.Route) value {
	wire := appendRoutes(nil, routes)
	text := joined(routes, func(r neutron.Route) string { return r.Destination.Masked().String() + "," + r.NextHop.String() })
	if len(text) > 3*maxValue4 {
		// Hex is shorter, and keeps the longest option within one line of dnsmasq's.
		text = formatHex(wire)
	}
	return value{wire: wire, text: text, routes: rankRoutes(routes)}
}

// AppendName appends a valid domain name as labels, with the root's empty label (RFC 1035, section 3.1).
func AppendName(wire []byte, name string) []byte {
	for label := range strings.SplitSeq(name, ".") {
		wire = append(append(wire, byte(len(label))), label...)
	}
	return append(wire, 0)
}

// namesValue encodes names in full, each after the header that frame makes from its length.
func namesValue(names []string, frame func(wire []byte, length int) []byte) value {
	var wire []byte
	for _, name := range names {
		if frame != nil {
			wire = frame(wire, len(name)+2)
		}
		wire = AppendName(wire, name)
	}
	return value{wire: wire, text: joined(names, quote)}
}

// compressedNamesValue lets a name's tail point at an earlier name that is written out in full (RFC 3397).
func compressedNamesValue(names []string) value {
	const pointer = 0xc000
	var wire []byte
	tails := map[string]int{}
	for _, name := range names {
		labels, start := AppendName(nil, name), len(wire)
		shared := false
		for at := 0; labels[at] != 0 && !shared; at += 1 + int(labels[at]) {
			var earlier int
			earlier, shared = tails[string(labels[at:])]
			if shared {
				wire = binary.BigEndian.AppendUint16(append(wire, labels[:at]...), uint16(pointer|earlier))
			}
		}
		if !shared {
			wire = append(wire, labels...)
			for at := 0; labels[at] != 0; at += 1 + int(labels[at]) {
				tails[string(labels[at:])] = start + at
			}
		}
	}
	return value{wire: wire, text: joined(names, quote)}
}

func textListValue(texts []string) value {
	var wire []byte
	for _, text := range texts {
		wire = append(binary.BigEndian.AppendUint16(wire, uint16(len(text))), text...)
	}
	return value{wire: wire, text: joined(texts, quote)}
}

// withEncodingByte turns a value into one of option 120, whose first byte tells names from addresses (RFC 3361).
func (v value) withEncodingByte(encoding byte) value {
	parts := [][]byte{{encoding}, v.wire}
	for _, address := range v.addresses {
		parts = append(parts, address.AsSlice())
	}
	return value{wire: bytes.Join(parts, nil), text: v.text}
}
