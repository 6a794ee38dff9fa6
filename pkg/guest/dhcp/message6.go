package dhcp

import (
	"encoding/binary"
	"net/netip"
	"slices"

	"github.com/insomniacslk/dhcp/dhcpv6"
)

const (
	minPacket6 = 1280
	headers6   = 40 + 8
	// The limits on a request. RFC 8415 allows eight relays and a DUID of 130 bytes.
	maxRelays, maxDUID, maxAssociations, maxAddresses = 8, 130, 8, 32

	clientHeader      = 4
	relayHeader       = 34
	optionHeader6     = 4
	associationHeader = 12
	addressLength6    = 24
)

// options6 holds options as bytes. The library's own parsers expand compressed domain names at a cost that one
// packet can make cubic, so none of them is used.
type options6 dhcpv6.Options

func parseOptions6(data []byte) (options6, bool) {
	var options dhcpv6.Options
	err := options.FromBytesWithParser(data, func(code dhcpv6.OptionCode, data []byte) (dhcpv6.Option, error) {
		return &dhcpv6.OptionGeneric{OptionCode: code, OptionData: data}, nil
	})
	return options6(options), err == nil
}

func (o options6) get(code dhcpv6.OptionCode) ([]byte, bool) {
	if option := dhcpv6.Options(o).GetOne(code); option != nil {
		return option.ToBytes(), true
	}
	return nil, false
}

// relay6 is one relay's wrapping of a request.
type relay6 struct {
	header  []byte
	options options6
}

func (r relay6) link() netip.Addr { return netip.AddrFrom16([16]byte(r.header[2:])) }
func (r relay6) peer() netip.Addr { return netip.AddrFrom16([16]byte(r.header[18:])) }

// association is an IA_NA, with the addresses that the client names in it.
type association struct {
	id        []byte
	addresses []netip.Addr
}

type request6 struct {
	// relays are in order from the server to the client.
	relays       []relay6
	kind         dhcpv6.MessageType
	transaction  []byte
	options      options6
	duid         []byte
	associations []association
}

func parseRequest6(packet []byte) (r request6, ok bool) {
	for len(packet) > 0 && dhcpv6.MessageType(packet[0]) == dhcpv6.MessageTypeRelayForward {
		if len(packet) < relayHeader || len(r.relays) == maxRelays {
			return r, false
		}
		relay := relay6{header: packet[:relayHeader]}
		relay.options, ok = parseOptions6(packet[relayHeader:])
		if !ok {
			return r, false
		}
		r.relays = append(r.relays, relay)
		packet, _ = relay.options.get(dhcpv6.OptionRelayMsg)
	}
	if len(packet) < clientHeader {
		return r, false
	}
	r.kind = dhcpv6.MessageType(packet[0])
	r.transaction = packet[1:clientHeader]
	r.options, ok = parseOptions6(packet[clientHeader:])
	if !ok {
		return r, false
	}
	r.duid, _ = r.options.get(dhcpv6.OptionClientID)
	if len(r.duid) > maxDUID || len(r.duid) == 0 && r.kind != dhcpv6.MessageTypeInformationRequest {
		return r, false
	}
	named := 0
	for _, option := range dhcpv6.Options(r.options).Get(dhcpv6.OptionIANA) {
		parsed, ok := parseAssociation(option.ToBytes())
		named += len(parsed.addresses)
		if !ok || named > maxAddresses || len(r.associations) == maxAssociations {
			return r, false
		}
		r.associations = append(r.associations, parsed)
	}
	return r, true
}

func parseAssociation(data []byte) (parsed association, ok bool) {
	if len(data) < associationHeader {
		return parsed, false
	}
	parsed.id = data[:4]
	inner, ok := parseOptions6(data[associationHeader:])
	for _, option := range dhcpv6.Options(inner).Get(dhcpv6.OptionIAAddr) {
		data := option.ToBytes()
		if len(data) < addressLength6 {
			return parsed, false
		}
		if address := netip.AddrFrom16([16]byte(data)); !address.IsUnspecified() && !slices.Contains(parsed.addresses, address) {
			parsed.addresses = append(parsed.addresses, address)
		}
	}
	return parsed, ok
}

func appendOption6(message []byte, code dhcpv6.OptionCode, data []byte) []byte {
	message = binary.BigEndian.AppendUint16(message, uint16(code))
	return append(binary.BigEndian.AppendUint16(message, uint16(len(data))), data...)
}

// wrap addresses a message back through the relays by which its request came (RFC 8415, section 19.3).
func (r *request6) wrap(message []byte) []byte {
	for _, relay := range slices.Backward(r.relays) {
		wrapped := append([]byte{byte(dhcpv6.MessageTypeRelayReply)}, relay.header[1:]...)
		if id, given := relay.options.get(dhcpv6.OptionInterfaceID); given {
			wrapped = appendOption6(wrapped, dhcpv6.OptionInterfaceID, id)
		}
		message = appendOption6(wrapped, dhcpv6.OptionRelayMsg, message)
	}
	return message
}
