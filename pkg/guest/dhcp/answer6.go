package dhcp

import (
	"bytes"
	"net/netip"
	"slices"

	"github.com/insomniacslk/dhcp/dhcpv6"
	"github.com/insomniacslk/dhcp/iana"

	"netagent/internal/addr"
	"netagent/pkg/guest/model"
	"netagent/pkg/neutron"
)

// reply6 has no message where the answer is silence.
type reply6 struct {
	verdict
	message []byte
}

// exchange6 is one request on its way to an answer.
type exchange6 struct {
	*Endpoint
	*request6
	own, host *model.Host
	// relay is the subnet for which a relay asks, or nil.
	relay *model.Subnet
	// leased are the port's addresses that DHCPv6 hands out on the client's link.
	leased []netip.Addr
}

// relayedMAC returns the client's MAC as the relay next to it tells it (RFC 6939), or as its address does.
func (r *request6) relayedMAC() neutron.MAC {
	relay := r.relays[len(r.relays)-1]
	if given, _ := relay.options.get(dhcpv6.OptionClientLinkLayerAddr); len(given) == 8 && given[0] == 0 && given[1] == ethernet {
		return neutron.MAC(given[2:])
	}
	if mac, ok := addr.MACOfLinkLocal(relay.peer()); ok {
		return mac
	}
	return neutron.MAC{}
}

// answer6 decides on a DHCPv6 request from the client with a MAC, which is zero if it is unknown.
func answer6(endpoint *Endpoint, request *request6, mac neutron.MAC) reply6 {
	x := exchange6{Endpoint: endpoint, request6: request, own: endpoint.Network.Own()}
	reply := x.answer(mac)
	reply.request = request.kind.String()
	reply.mac = mac
	if x.host != nil {
		reply.mac = x.host.MAC
	}
	return reply
}

func silence6(why result) reply6 { return reply6{verdict: verdict{result: why}} }

// serverID needs nothing saved. A dnsmasq on this port made its DUID from the same MAC and the time of its start
// (DUID-LLT), and we go by that one with the clients that still know it.
func (x *exchange6) serverID() []byte {
	const timeLength = 4
	chosen, _ := x.options.get(dhcpv6.OptionServerID)
	rest, timed := bytes.CutPrefix(chosen, []byte{0, byte(dhcpv6.DUID_LLT), 0, ethernet})
	if timed && len(rest) > timeLength && bytes.Equal(rest[timeLength:], x.own.MAC[:]) {
		return chosen
	}
	return x.own.ServerDUID()
}

// screen applies the rules on which messages name a server (RFC 8415, section 16).
func (x *exchange6) screen() result {
	chosen, named := x.options.get(dhcpv6.OptionServerID)
	var valid bool
	switch x.kind {
	case dhcpv6.MessageTypeSolicit, dhcpv6.MessageTypeConfirm, dhcpv6.MessageTypeRebind:
		valid = !named
	case dhcpv6.MessageTypeRequest, dhcpv6.MessageTypeRenew, dhcpv6.MessageTypeRelease, dhcpv6.MessageTypeDecline:
		valid = named
	case dhcpv6.MessageTypeInformationRequest:
		valid = len(x.associations) == 0
	}
	if !valid || x.own == nil {
		return ignored
	}
	if named && !bytes.Equal(chosen, x.serverID()) {
		return otherServer
	}
	return ""
}

func (x *exchange6) answer(mac neutron.MAC) reply6 {
	var refusal result
	x.host, refusal = x.findGuest(mac, x.duid)
	// INFORMATION-REQUEST asks for no address, so a machine without a port may send it too.
	if refusal != "" && (x.kind != dhcpv6.MessageTypeInformationRequest || x.Answers != nil) {
		return silence6(refusal)
	}
	refusal = x.screen()
	if refusal != "" {
		return silence6(refusal)
	}
	// A layer 2 relay gives no link address, and leaves that to the next one (RFC 6221).
	for _, relay := range slices.Backward(x.relays) {
		if link := relay.link(); link.IsGlobalUnicast() {
			x.relay = x.Network.SubnetContaining(link)
			if x.relay == nil {
				return silence6(noAddress)
			}
			break
		}
	}
	if x.kind == dhcpv6.MessageTypeInformationRequest {
		return x.inform()
	}
	for _, address := range x.host.Addresses {
		if subnet := x.Network.SubnetOf(address); x.reaches(subnet) && subnet.Leases() && len(x.leased) < maxAddresses {
			x.leased = append(x.leased, address.IP)
		}
	}
	if len(x.leased) == 0 {
		return silence6(noAddress)
	}
	switch x.kind {
	case dhcpv6.MessageTypeConfirm:
		return x.confirm()
	case dhcpv6.MessageTypeRelease:
		return x.status(released, iana.StatusSuccess)
	case dhcpv6.MessageTypeDecline:
		return x.status(declined, iana.StatusSuccess)
	default:
		return x.grant()
	}
}

func (x *exchange6) reaches(subnet *model.Subnet) bool {
	return subnet.Served() && subnet.CIDR.Addr().Is6() && onLink(subnet, x.relay)
}

func (x *exchange6) inform() reply6 {
	var subnet *model.Subnet
	for i := range slices.Backward(x.Network.Subnets) {
		candidate := &x.Network.Subnets[i]
		inside := func(a model.Address) bool { return x.Network.SubnetOf(a) == candidate }
		if x.reaches(candidate) && (subnet == nil || x.host != nil && slices.ContainsFunc(x.host.Addresses, inside)) {
			subnet = candidate
		}
	}
	if subnet == nil {
		return silence6(noAddress)
	}
	w := x.begin(dhcpv6.MessageTypeReply)
	x.describe(&w, subnet)
	return x.finish(&w, verdict{result: informed})
}

// foreign reports whether the client names an address that is not its port's.
func (x *exchange6) foreign() bool {
	return slices.ContainsFunc(x.associations, func(a association) bool {
		return slices.ContainsFunc(a.addresses, func(ip netip.Addr) bool { return x.host.Address(ip) == nil })
	})
}

func (x *exchange6) confirm() reply6 {
	switch {
	case !slices.ContainsFunc(x.associations, func(a association) bool { return len(a.addresses) > 0 }):
		return silence6(ignored)
	case !x.foreign():
		return x.status(replied, iana.StatusSuccess)
	case x.Unconfirmed:
		return silence6(unconfirmed)
	}
	return x.status(notOnLink, iana.StatusNotOnLink)
}

func (x *exchange6) status(outcome result, code iana.StatusCode) reply6 {
	w := x.begin(dhcpv6.MessageTypeReply)
	w.put(dhcpv6.OptionStatusCode, statusOf(code))
	return x.finish(&w, verdict{result: outcome})
}

func (x *exchange6) extending() bool {
	return x.kind == dhcpv6.MessageTypeRenew || x.kind == dhcpv6.MessageTypeRebind
}

// assign shares the port's addresses among the client's associations. Each keeps those that it names, and one that
// has none gets a free one. The rest go to the first, except on a renewal, which may not name all associations.
func (x *exchange6) assign() [][]netip.Addr {
	free, assigned := slices.Clone(x.leased), make([][]netip.Addr, len(x.associations))
	for i, association := range x.associations {
		for _, address := range association.addresses {
			if at := slices.Index(free, address); at >= 0 {
				assigned[i] = append(assigned[i], address)
				free = slices.Delete(free, at, at+1)
			}
		}
	}
	for i := range assigned {
		if assigned[i] == nil && len(free) > 0 {
			assigned[i] = []netip.Addr{free[0]}
			free = free[1:]
		}
	}
	if !x.extending() {
		assigned[0] = append(assigned[0], free...)
	}
	return assigned
}

// grant answers SOLICIT, REQUEST, RENEW and REBIND.
func (x *exchange6) grant() reply6 {
	if len(x.associations) == 0 {
		return silence6(ignored)
	}
	if x.Unconfirmed && x.kind != dhcpv6.MessageTypeSolicit && x.foreign() {
		return silence6(unconfirmed)
	}
	kind, outcome := dhcpv6.MessageTypeReply, replied
	_, rapid := x.options.get(dhcpv6.OptionRapidCommit)
	if x.kind == dhcpv6.MessageTypeSolicit && !rapid {
		kind, outcome = dhcpv6.MessageTypeAdvertise, advertised
	}
	w := x.begin(kind)
	if x.kind == dhcpv6.MessageTypeSolicit && rapid {
		w.put(dhcpv6.OptionRapidCommit, nil)
	}
	assigned := x.assign()
	for i, association := range x.associations {
		w.put(dhcpv6.OptionIANA, x.encodeAssociation(association, assigned[i]))
	}
	first := *x.host.Address(slices.Concat(assigned...)[0])
	x.describe(&w, x.Network.SubnetOf(first))
	x.putFQDN(&w, first)
	return x.finish(&w, verdict{result: outcome, address: first.IP})
}
