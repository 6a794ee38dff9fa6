package dhcp

import (
	"cmp"
	"encoding/binary"
	"net/netip"
	"slices"

	"github.com/insomniacslk/dhcp/dhcpv4"

	"netagent/pkg/guest/model"
	"netagent/pkg/neutron"
)

// route4 is how a reply reaches its client (RFC 2131, section 4.1).
type route4 uint8

const (
	byBroadcast route4 = iota
	// byMAC reaches a client on our link, which may not have its address yet.
	byMAC
	// byRouting reaches a client on another segment, or one that must answer ARP for its address.
	byRouting
	byRelay
)

// reply4 has no message where the answer is silence.
type reply4 struct {
	verdict
	message  []byte
	route    route4
	from, to netip.Addr
	// toMAC matters only on the route byMAC, where it is the MAC of the port that has the address.
	toMAC neutron.MAC
}

// exchange4 is one request on its way to an answer.
type exchange4 struct {
	*Endpoint
	request4
	// unicast requests were sent to one of our addresses.
	unicast bool
	buffer  []byte
	host    *model.Host
	// relay is the subnet for which a relay asks, or nil.
	relay *model.Subnet
}

// answer4 decides on a DHCPv4 request. The reply's message lies in buffer, which has room for maxPacket bytes.
func answer4(endpoint *Endpoint, packet []byte, unicast bool, buffer []byte) reply4 {
	request, ok := parseRequest4(packet)
	if !ok {
		return silence4(malformed)
	}
	x := exchange4{Endpoint: endpoint, request4: request, unicast: unicast, buffer: buffer}
	reply := x.answer()
	reply.request = "BOOTP"
	reply.mac = request.mac
	if request.kind != dhcpv4.MessageTypeNone {
		reply.request = request.kind.String()
	}
	if x.host != nil {
		reply.mac = x.host.MAC
	}
	return reply
}

func silence4(why result) reply4 { return reply4{verdict: verdict{result: why}} }

func (x *exchange4) answer() reply4 {
	var refusal result
	x.host, refusal = x.findGuest(x.mac, x.options[optClientID])
	// INFORM asks for no address, so a machine without a port may send it too.
	if refusal != "" && (x.kind != dhcpv4.MessageTypeInform || x.Answers != nil || x.distributed()) {
		return silence4(refusal)
	}
	if x.relayIP.IsValid() {
		if x.distributed() || !x.relayIP.IsGlobalUnicast() {
			return silence4(ignored)
		}
		link := cmp.Or(x.relayAddress(relayLinkSelect), address4(x.options[optSubnetSelect]), x.relayIP)
		x.relay = x.Network.SubnetContaining(link)
		if x.relay == nil {
			return silence4(noAddress)
		}
	}
	if chosen := address4(x.options[optServerID]); chosen.IsValid() && x.kind != dhcpv4.MessageTypeDiscover && !x.isOurs(chosen) {
		return silence4(otherServer)
	}
	switch x.kind {
	case dhcpv4.MessageTypeDiscover:
		return x.offer(dhcpv4.MessageTypeOffer, offered)
	case dhcpv4.MessageTypeNone:
		return x.offer(dhcpv4.MessageTypeNone, acked)
	case dhcpv4.MessageTypeRequest:
		return x.acknowledge()
	case dhcpv4.MessageTypeInform:
		return x.inform()
	case dhcpv4.MessageTypeRelease:
		return silence4(released)
	case dhcpv4.MessageTypeDecline:
		return silence4(declined)
	default:
		return silence4(ignored)
	}
}

func (x *exchange4) isOurs(serverID netip.Addr) bool {
	return slices.Contains(x.Gateways, serverID) || serverID == x.relayAddress(relayServerID) ||
		slices.ContainsFunc(x.Network.Subnets, func(s model.Subnet) bool { return s.Self == serverID })
}

// source returns our address for a subnet's clients. It is invalid if we cannot serve this client there.
func (x *exchange4) source(subnet *model.Subnet) netip.Addr {
	if !subnet.Served() || !subnet.CIDR.Addr().Is4() {
		return netip.Addr{}
	}
	if x.distributed() {
		if at := slices.IndexFunc(x.Gateways, subnet.CIDR.Contains); at >= 0 {
			return x.Gateways[at]
		}
		return netip.Addr{}
	}
	// A client of another segment renews without its relay.
	routed := x.relay == nil && x.unicast && subnet.CIDR.Contains(x.clientIP)
	if !routed && !onLink(subnet, x.relay) {
		return netip.Addr{}
	}
	return x.ownAddress(subnet)
}

// pick returns the wanted address if the client may have it here, else the port's last that it may have, or nil.
func (x *exchange4) pick(wanted netip.Addr) (picked *model.Address) {
	for i, address := range x.host.Addresses {
		if x.source(x.Network.SubnetOf(address)).IsValid() {
			picked = &x.host.Addresses[i]
			if address.IP == wanted {
				break
			}
		}
	}
	return picked
}

func (x *exchange4) offer(kind dhcpv4.MessageType, outcome result) reply4 {
	address := x.pick(cmp.Or(address4(x.options[optRequestedIP]), x.clientIP))
	if address == nil {
		return silence4(noAddress)
	}
	return x.grant(kind, outcome, x.Network.SubnetOf(*address), address)
}

// acknowledge answers a REQUEST in any of the client's states (RFC 2131, section 4.3.2).
func (x *exchange4) acknowledge() reply4 {
	wanted := cmp.Or(address4(x.options[optRequestedIP]), x.clientIP)
	if !wanted.IsValid() {
		return silence4(malformed)
	}
	address := x.pick(wanted)
	if address != nil && address.IP == wanted {
		return x.grant(dhcpv4.MessageTypeAck, acked, x.Network.SubnetOf(*address), address)
	}
	// An address of the port that is not served here may be another server's business.
	if address == nil || x.host.Address(wanted) != nil {
		return silence4(noAddress)
	}
	if x.Unconfirmed {
		return silence4(unconfirmed)
	}
	return x.refuse(x.Network.SubnetOf(*address))
}

func (x *exchange4) inform() reply4 {
	subnet := x.Network.SubnetContaining(x.clientIP)
	if !x.source(subnet).IsValid() {
		return silence4(noAddress)
	}
	var address *model.Address
	if x.host != nil {
		address = x.host.Address(x.clientIP)
	}
	return x.grant(dhcpv4.MessageTypeAck, informed, subnet, address)
}

// begin starts a reply with what every kind has.
func (x *exchange4) begin(kind dhcpv4.MessageType, from netip.Addr) writer4 {
	if kind == dhcpv4.MessageTypeNone {
		return newWriter4(x.buffer, &x.request4, minMessage4)
	}
	size := minPacket4
	if limit := x.options[optMaxSize]; len(limit) == 2 {
		size = min(max(size, int(binary.BigEndian.Uint16(limit))), x.packetLimit(minPacket4))
	}
	w := newWriter4(x.buffer, &x.request4, size-headers4)
	w.put(optMessageType, []byte{byte(kind)})
	w.putAddress(optServerID, cmp.Or(x.relayAddress(relayServerID), from))
	return w
}

// returnClientID follows RFC 6842.
func (x *exchange4) returnClientID(w *writer4) {
	if id := x.options[optClientID]; len(id) > 0 && x.kind != dhcpv4.MessageTypeNone {
		w.put(optClientID, id)
	}
}

func (x *exchange4) refuse(subnet *model.Subnet) reply4 {
	reply := reply4{verdict: verdict{result: nacked}, from: x.source(subnet)}
	w := x.begin(dhcpv4.MessageTypeNak, reply.from)
	x.returnClientID(&w)
	w.put(optMessage, []byte("wrong address"))
	w.setAddress(atClientIP, netip.Addr{})
	w.message[atFlags] |= broadcastFlag
	if x.relay != nil {
		reply.route, reply.to = byRelay, x.relayIP
	} else if !subnet.Local && !x.distributed() {
		// Our broadcast would not reach another segment.
		reply.route, reply.to = byRouting, x.clientIP
	}
	reply.message = w.finish()
	return reply
}

// grant builds an OFFER or ACK. The address is nil only for an INFORM from an address that is not the port's.
func (x *exchange4) grant(kind dhcpv4.MessageType, outcome result, subnet *model.Subnet, address *model.Address) reply4 {
	reply := reply4{verdict: verdict{result: outcome}, from: x.source(subnet), to: x.clientIP, toMAC: x.mac}
	w := x.begin(kind, reply.from)
	if outcome != informed {
		reply.address, reply.to = address.IP, address.IP
		w.setAddress(atYourIP, address.IP)
	}
	if kind == dhcpv4.MessageTypeOffer {
		w.setAddress(atClientIP, netip.Addr{})
	}
	if x.Network.Settings.BroadcastReply {
		w.message[atFlags] |= broadcastFlag
	}
	x.describe(&w, subnet, address, reply.from)

	configured := x.clientIP == reply.to
	switch {
	case x.relay != nil && outcome != informed:
		reply.route, reply.to = byRelay, x.relayIP
	case configured && !subnet.Local && !x.distributed():
		reply.route = byRouting
	case address == nil || x.mac != x.host.MAC:
		// Port security does not check a request's fields. Were an address's packet sent to a MAC that is not its
		// own, a guest could draw what is meant for a neighbour.
		if configured {
			reply.route = byRouting
		}
	case configured || w.message[atFlags]&broadcastFlag == 0:
		reply.route = byMAC
	}
	reply.message = w.finish()
	return reply
}
