package dhcp

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"net/netip"
	"slices"

	"github.com/insomniacslk/dhcp/dhcpv6"
	"github.com/insomniacslk/dhcp/iana"

	"netagent/internal/addr"
	"netagent/pkg/guest/model"
)

// minRefreshTime is IRT_MINIMUM of RFC 8415.
const minRefreshTime = 600

// writer6 builds a reply, and leaves out the options that would make it too large for one packet.
type writer6 struct {
	message []byte
	limit   int
}

func (w *writer6) put(code dhcpv6.OptionCode, data []byte) {
	if len(w.message)+optionHeader6+len(data) <= w.limit {
		w.message = appendOption6(w.message, code, data)
	}
}

func (x *exchange6) begin(kind dhcpv6.MessageType) writer6 {
	w := writer6{
		message: append([]byte{byte(kind)}, x.transaction...),
		limit:   x.packetLimit(minPacket6) - headers6 - len(x.wrap(nil)),
	}
	if len(x.duid) > 0 {
		w.put(dhcpv6.OptionClientID, x.duid)
	}
	w.put(dhcpv6.OptionServerID, x.serverID())
	return w
}

func (x *exchange6) finish(w *writer6, outcome verdict) reply6 {
	// The relays' own options may leave no room for the least reply.
	if w.limit < clientHeader+2*optionHeader6+len(x.duid)+len(x.serverID()) {
		return silence6(malformed)
	}
	return reply6{outcome, x.wrap(w.message)}
}

func statusOf(code iana.StatusCode) []byte {
	return (&dhcpv6.OptStatusCode{StatusCode: code, StatusMessage: code.String()}).ToBytes()
}

func (x *exchange6) encodeAssociation(asked association, assigned []netip.Addr) []byte {
	lease, renew, rebind := x.leaseSeconds(), uint32(infinite), uint32(infinite)
	if len(assigned) == 0 {
		renew, rebind = 0, 0
	} else if lease != infinite {
		renew, rebind = lease/2, lease/8*7
	}
	data := binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(slices.Clone(asked.id), renew), rebind)
	add := func(address netip.Addr, lifetime uint32) {
		preferredAndValid := binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(nil, lifetime), lifetime)
		data = appendOption6(data, dhcpv6.OptionIAAddr, append(address.AsSlice(), preferredAndValid...))
	}
	for _, address := range assigned {
		add(address, lease)
	}
	for _, address := range asked.addresses {
		// A lifetime of zero takes an address back (RFC 8415, section 18.3.4).
		if x.extending() && x.host.Address(address) == nil {
			add(address, 0)
		}
	}
	if len(assigned) == 0 {
		data = appendOption6(data, dhcpv6.OptionStatusCode, statusOf(iana.StatusNoAddrsAvail))
	}
	return data
}

// describe adds the options that the client asks for, in its order, or all of them if it sends no list.
func (x *exchange6) describe(w *writer6, subnet *model.Subnet) {
	userClass, _ := x.options.get(dhcpv6.OptionUserClass)
	client := audience{network: x.Network, host: x.host, subnet: subnet, ipv6: true, ipxe6: bytes.Contains(userClass, []byte("iPXE"))}
	linkLocal := addr.LinkLocal(x.own.MAC)
	self := model.Self{Address: cmp.Or(x.ownAddress(subnet), linkLocal), LinkLocal: linkLocal}

	var wishes []uint16
	if list, given := x.options.get(dhcpv6.OptionORO); given {
		for ; len(list) >= 2; list = list[2:] {
			wishes = append(wishes, binary.BigEndian.Uint16(list))
		}
	} else {
		wishes = client.codes(model.CodeDNSServer6)
	}
	stateless := x.kind == dhcpv6.MessageTypeInformationRequest
	if stateless {
		wishes = append(wishes, model.CodeRefreshTime6)
	}
	var sent []uint16
	for _, code := range wishes {
		if slices.Contains(sent, code) {
			continue
		}
		var data []byte
		switch option := client.find(code); {
		case option != nil:
			data = option.AppendWire(nil, self)
		case code == model.CodeDNSServer6:
			data = self.Address.AsSlice()
		case code == model.CodeRefreshTime6 && stateless:
			data = binary.BigEndian.AppendUint32(nil, max(x.leaseSeconds(), minRefreshTime))
		}
		if len(data) > 0 {
			w.put(dhcpv6.OptionCode(code), data)
			sent = append(sent, code)
		}
	}
}

func (x *exchange6) putFQDN(w *writer6, address model.Address) {
	flags := byte(fqdnServerUpdates)
	if asked, _ := x.options.get(dhcpv6.OptionFQDN); len(asked) > 0 {
		flags = fqdnFlags(asked[0])
	}
	w.put(dhcpv6.OptionFQDN, appendFQDN([]byte{flags}, x.Network.NameOf(address).FQDN))
}
