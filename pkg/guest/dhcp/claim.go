package dhcp

import (
	"cmp"

	"github.com/insomniacslk/dhcp/dhcpv4"

	"netagent/pkg/guest"
	"netagent/pkg/neutron"
)

// claim tells of a request that bears on a dynamic lease. A machine that has none yet is answered when it asks again.
func (e *Endpoint) claim(packet []byte, outcome result) {
	request, ok := parseRequest4(packet)
	if !ok || request.mac == (neutron.MAC{}) || request.relayIP.IsValid() {
		return
	}
	claim := guest.Claim{MAC: request.mac, Address: cmp.Or(address4(request.options[optRequestedIP]), request.clientIP)}
	// A REQUEST with a server's id answers an offer, which a stranger cannot have had from us.
	asks := request.kind == dhcpv4.MessageTypeDiscover || request.kind == dhcpv4.MessageTypeRequest && request.options[optServerID] == nil
	switch {
	case outcome == offered, outcome == unknownClient && asks:
		claim.Kind = guest.Seeks
	case outcome == acked:
		claim.Kind = guest.Holds
	case outcome == declined:
		claim.Kind = guest.Declines
	default:
		return
	}
	if name := request.hostname(); len(name) <= guest.MaxClaimedName {
		claim.Hostname = string(name)
	}
	e.Claimed(claim, outcome != unknownClient)
}

// hostname prefers the option of that name to the FQDN option (RFC 4702), of which it takes the first label.
func (r *request4) hostname() []byte {
	const atName, wireFormat = 3, 0x04
	fqdn := r.options[optFQDN]
	if name := r.options[optHostname]; len(name) > 0 || len(fqdn) <= atName {
		return name
	}
	name := fqdn[atName:]
	if fqdn[0]&wireFormat != 0 {
		return name[1:min(1+int(name[0]), len(name))]
	}
	return name
}
