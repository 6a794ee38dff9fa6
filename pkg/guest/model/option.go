package model

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"strconv"
	"strings"

	"netagent/pkg/neutron"
)

const (
	maxValue4     = 255
	maxOptionName = 128
	maxOptionText = 1024
	// dnsmasq reads 1,024 bytes at a time, and takes the rest of a longer line for a line of its own. This leaves
	// room for the tag of a port or subnet.
	maxDnsmasqText = 950
)

// The tags that a request can set.
const (
	// TagIPXE is set by a DHCPv4 request with option 175.
	TagIPXE = "ipxe"
	// TagIPXE6 is set by the user class iPXE, in both families.
	TagIPXE6 = "ipxe6"
)

// Option is a DHCP option with a checked value.
type Option struct {
	Code uint16
	IPv6 bool
	// Conditions must all hold for the option to apply.
	Conditions []Condition
	value      value
}

// Condition asks that a request has, or lacks, one of dnsmasq's tags.
type Condition struct {
	Tag    string
	Absent bool
}

// Suppressed reports whether the option has no value, and so only keeps a more general one from being sent.
func (o *Option) Suppressed() bool { return o.value.text == "" }

// IsText reports whether the value is plain text.
func (o *Option) IsText() bool { return o.value.isText }

// Self holds the server's addresses. In a list of addresses, 0.0.0.0, :: and fd00:: stand for Address, and fe80::
// for LinkLocal.
type Self struct{ Address, LinkLocal netip.Addr }

var (
	ownUniqueLocal = netip.MustParseAddr("fd00::")
	ownLinkLocal   = netip.MustParseAddr("fe80::")
)

// AppendWire appends the value as it goes into a packet, without code and length.
func (o *Option) AppendWire(packet []byte, self Self) []byte {
	for _, address := range o.value.addresses {
		switch {
		case address.IsUnspecified() || address == ownUniqueLocal:
			address = self.Address
		case address == ownLinkLocal:
			address = self.LinkLocal
		}
		if !address.IsValid() {
			continue
		}
		if o.IPv6 && o.Code == codeNTPServer6 {
			kind := uint16(ntpUnicast)
			if address.IsMulticast() {
				kind = ntpMulticast
			}
			packet = append(binary.BigEndian.AppendUint16(packet, kind), 0, 16)
		}
		packet = append(packet, address.AsSlice()...)
	}
	return append(packet, o.value.wire...)
}

// Dnsmasq returns the option as the rest of a line of dnsmasq's opts file, after "tag:port-ID," or "tag:subnet-ID,",
// or as the value of --dhcp-option-force. It fails only for a subnet's option that is too long for dnsmasq.
func (o *Option) Dnsmasq() (string, error) {
	var fields []string
	for _, condition := range o.Conditions {
		if condition.Absent {
			fields = append(fields, "tag:!"+condition.Tag)
		} else {
			fields = append(fields, "tag:"+condition.Tag)
		}
	}
	code := strconv.Itoa(int(o.Code))
	if o.IPv6 {
		code = "option6:" + code
	}
	fields = append(fields, code)
	if !o.Suppressed() {
		fields = append(fields, o.value.text)
	}
	line := strings.Join(fields, ",")
	if len(line) > maxDnsmasqText || !o.IPv6 && len(o.value.wire)+4*len(o.value.addresses) > maxValue4 {
		return "", fmt.Errorf("the value of option %s is too long", code)
	}
	return line, nil
}

// Even in quotes, dnsmasq drops such a letter as a number's size, and can crash on the empty value that is left.
var sizeSuffixAlone = regexp.MustCompile(`^"-*[si]"$`)

// ParseOption reads one of a port's extra_dhcp_opts, other than its client id, as dnsmasq would.
func ParseOption(given neutron.DHCPOption) (option Option, err error) {
	name, text := firstLine(given.Name), firstLine(given.Value)
	if len(name) > maxOptionName || len(text) > maxOptionText {
		return Option{}, errors.New("it is too long")
	}
	if given.IPVersion != 4 && given.IPVersion != 6 {
		return Option{}, fmt.Errorf("%d is not an IP version", given.IPVersion)
	}
	option.IPv6 = given.IPVersion == 6
	fields := strings.Split(name, ",")
	for _, field := range fields[:len(fields)-1] {
		tag, isTag := strings.CutPrefix(strings.TrimSpace(field), "tag:")
		tag, absent := strings.CutPrefix(tag, "!")
		if !isTag || tag == "" || !plainWord(tag) {
			return Option{}, errors.New("only tag:NAME and tag:!NAME may come before an option's name")
		}
		option.Conditions = append(option.Conditions, Condition{tag, absent})
	}
	known, err := findOption(strings.TrimSpace(fields[len(fields)-1]), option.IPv6)
	if err != nil {
		return Option{}, err
	}
	option.Code = known.code
	option.value, err = parseValue(text, known, option.IPv6)
	if err != nil {
		return Option{}, err
	}
	if option.holdsRoutes() && option.value.routes == nil && len(option.value.wire) > 0 {
		option.value.routes = decodeRoutes(option.value.wire)
	}
	if sizeSuffixAlone.MatchString(option.value.text) {
		return Option{}, errors.New("dnsmasq would read its value as a number without digits")
	}
	if _, err := option.Dnsmasq(); err != nil {
		return Option{}, err
	}
	return option, nil
}

func firstLine(text string) string {
	line, _, _ := strings.Cut(text, "\n")
	return line
}
