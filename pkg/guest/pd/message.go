package pd

import (
	"bytes"
	"encoding/binary"
	"errors"
	"net/netip"
	"time"

	"github.com/google/uuid"
	"github.com/insomniacslk/dhcp/dhcpv6"
	"github.com/insomniacslk/dhcp/iana"

	"netagent/internal/addr"
	"netagent/pkg/neutron"
)

const (
	// subnetBits is the only length that SLAAC works with. Of a shorter delegation the first /64 is used.
	subnetBits = 64
	maxElapsed = 0xffff * 10 * time.Millisecond

	headerLength, optionHeaderLength, iaHeaderLength, prefixHeaderLength = 4, 4, 12, 25
)

// iaid and clientID are what the stock agent's dibbler sends, so a server knows the subnet after a takeover.
var iaid = [4]byte{3: 1}

func clientID(vendorPEN uint32, subnet neutron.ID) dhcpv6.DUID {
	id := uuid.MustParse(string(subnet))
	return &dhcpv6.DUIDEN{EnterpriseNumber: vendorPEN, EnterpriseIdentifier: id[:]}
}

// question is a client's message.
type question struct {
	kind   dhcpv6.MessageType
	server []byte
	// prefix may be zero, which asks for any /64.
	prefix netip.Prefix
}

func (q question) encode(id dhcpv6.TransactionID, client dhcpv6.DUID, elapsed time.Duration) []byte {
	prefix := q.prefix
	if !prefix.IsValid() {
		prefix = netip.PrefixFrom(netip.IPv6Unspecified(), subnetBits)
	}
	association := &dhcpv6.OptIAPD{IaId: iaid}
	association.Options.Add(&dhcpv6.OptIAPrefix{Prefix: addr.IPNet(prefix)})
	message := dhcpv6.Message{MessageType: q.kind, TransactionID: id}
	message.AddOption(dhcpv6.OptClientID(client))
	if q.server != nil {
		message.AddOption(&dhcpv6.OptionGeneric{OptionCode: dhcpv6.OptionServerID, OptionData: q.server})
	}
	message.AddOption(dhcpv6.OptElapsedTime(min(elapsed, maxElapsed)))
	message.AddOption(association)
	return message.ToBytes()
}

// answer is what we use of a server's Advertise or Reply.
type answer struct {
	kind           dhcpv6.MessageType
	id             dhcpv6.TransactionID
	client, server []byte
	preference     uint8
	// status is the message's, and associationStatus that of our IA_PD.
	status, associationStatus iana.StatusCode
	renew, rebind             time.Duration
	prefixes                  []offeredPrefix
}

type offeredPrefix struct {
	prefix           netip.Prefix
	preferred, valid time.Duration
}

// eachOption splits options without decoding them. The library's decoders expand compressed domain names, at a cost
// that a forged packet can make cubic, and its splitter reads on into an option that is cut short.
func eachOption(data []byte, visit func(code dhcpv6.OptionCode, value []byte) error) error {
	for len(data) >= optionHeaderLength {
		end := optionHeaderLength + int(binary.BigEndian.Uint16(data[2:]))
		if end > len(data) {
			break
		}
		if err := visit(dhcpv6.OptionCode(binary.BigEndian.Uint16(data)), data[optionHeaderLength:end]); err != nil {
			return err
		}
		data = data[end:]
	}
	if len(data) > 0 {
		return errMalformed
	}
	return nil
}

var errMalformed = errors.New("malformed DHCPv6 message")

func parseAnswer(packet []byte) (a answer, err error) {
	if len(packet) < headerLength {
		return a, errMalformed
	}
	a.kind = dhcpv6.MessageType(packet[0])
	a.id = dhcpv6.TransactionID(packet[1:headerLength])
	err = eachOption(packet[headerLength:], func(code dhcpv6.OptionCode, value []byte) error {
		switch {
		case code == dhcpv6.OptionClientID:
			a.client = bytes.Clone(value)
		case code == dhcpv6.OptionServerID:
			a.server = bytes.Clone(value)
		case code == dhcpv6.OptionPreference && len(value) == 1:
			a.preference = value[0]
		case code == dhcpv6.OptionStatusCode && len(value) >= 2:
			a.status = iana.StatusCode(binary.BigEndian.Uint16(value))
		case code == dhcpv6.OptionIAPD && len(value) >= iaHeaderLength && [4]byte(value) == iaid:
			return a.parseAssociation(value)
		}
		return nil
	})
	if err != nil || len(a.server) == 0 {
		return answer{}, errMalformed
	}
	return a, nil
}

func seconds(field []byte) time.Duration {
	return time.Duration(binary.BigEndian.Uint32(field)) * time.Second
}

func (a *answer) parseAssociation(association []byte) error {
	a.renew, a.rebind = seconds(association[4:]), seconds(association[8:])
	if a.rebind != 0 && a.renew > a.rebind {
		return errMalformed
	}
	return eachOption(association[iaHeaderLength:], func(code dhcpv6.OptionCode, value []byte) error {
		switch {
		case code == dhcpv6.OptionStatusCode && len(value) >= 2:
			a.associationStatus = iana.StatusCode(binary.BigEndian.Uint16(value))
		case code == dhcpv6.OptionIAPrefix && len(value) >= prefixHeaderLength:
			prefix := netip.PrefixFrom(netip.AddrFrom16([16]byte(value[9:])), int(value[8])).Masked()
			offered := offeredPrefix{prefix, seconds(value), seconds(value[4:])}
			if prefix.Addr().IsGlobalUnicast() && prefix.Bits() <= subnetBits && offered.preferred <= offered.valid {
				a.prefixes = append(a.prefixes, offered)
			}
		}
		return nil
	})
}

// lease is a delegation. After a restart only its prefix is known.
type lease struct {
	prefix                netip.Prefix
	server                []byte
	renew, rebind, expiry time.Time
}

func (l lease) subnet() netip.Prefix {
	if !l.prefix.IsValid() {
		return netip.Prefix{}
	}
	return netip.PrefixFrom(l.prefix.Addr(), subnetBits)
}

// lease picks a prefix from the answer: the one that is held, unless it is being phased out for another.
func (a answer) lease(held netip.Prefix, now time.Time) (lease, bool) {
	var best offeredPrefix
	rank := func(p offeredPrefix) (rank int) {
		if p.preferred > 0 {
			rank += 2
		}
		if p.prefix.Overlaps(held) {
			rank++
		}
		return rank
	}
	for _, offered := range a.prefixes {
		if offered.valid > 0 && (best.valid == 0 || rank(offered) > rank(best)) {
			best = offered
		}
	}
	if best.valid == 0 || a.status != iana.StatusSuccess || a.associationStatus != iana.StatusSuccess {
		return lease{}, false
	}
	// A server may leave the times to the client (section 14.2), and must not make it spin or miss the expiry.
	span := best.preferred
	if span == 0 {
		span = best.valid
	}
	renew, rebind := a.renew, a.rebind
	if rebind == 0 || rebind >= best.valid {
		rebind = span / 5 * 4
	}
	if renew == 0 || renew > rebind {
		renew = min(span/2, rebind)
	}
	return lease{best.prefix, a.server, now.Add(max(renew, time.Second)), now.Add(max(rebind, time.Second)), now.Add(best.valid)}, true
}

// revokes reports whether the server has ended a prefix's life.
func (a answer) revokes(held netip.Prefix) bool {
	for _, offered := range a.prefixes {
		if offered.valid == 0 && offered.prefix.Overlaps(held) {
			return true
		}
	}
	return false
}
