package dhcp

import (
	"math"
	"net/netip"
	"slices"
	"strings"
	"time"

	"netagent/pkg/guest/model"
	"netagent/pkg/neutron"
)

const (
	infinite = math.MaxUint32
	// minLease is dnsmasq's, so that a switch of back ends changes nothing.
	minLease = 120
	// maxPacket is the largest IP packet that is read or sent.
	maxPacket = 1500
)

// verdict is what a request was and how it ended, for the counters and for `explain`.
type verdict struct {
	result result
	// request names the message type.
	request string
	// mac is the port's if the port is known, else the client's if that is known.
	mac neutron.MAC
	// address is the one that was given, or the first of them.
	address netip.Addr
}

// findGuest tries the MAC before the client id, so that no id can lead a guest to another's port.
func (e *Endpoint) findGuest(mac neutron.MAC, clientID []byte) (*model.Host, result) {
	host := e.Network.ByMAC(mac)
	if host == nil && len(clientID) > 0 {
		host = e.Network.ByClientID(model.ClientID(clientID))
	}
	switch {
	case host == nil || !host.Guest():
		return nil, unknownClient
	case e.Answers != nil && !e.Answers(host.MAC):
		return host, notLocal
	}
	return host, ""
}

// onLink reports whether a subnet is on a client's link: that of the relay's subnet, or without a relay our own.
func onLink(subnet, relay *model.Subnet) bool {
	if relay == nil || relay.Local {
		return subnet.Local
	}
	return !subnet.Local && subnet.SegmentID == relay.SegmentID
}

// ownAddress returns our DHCP port's address in a subnet, or for another segment's subnet its first of that family.
func (e *Endpoint) ownAddress(subnet *model.Subnet) netip.Addr {
	if subnet.Local {
		return subnet.Self
	}
	for i := range e.Network.Subnets {
		if self := e.Network.Subnets[i].Self; self.BitLen() == subnet.CIDR.Addr().BitLen() {
			return self
		}
	}
	return netip.Addr{}
}

func (e *Endpoint) leaseSeconds() uint32 {
	if lease := e.Network.Settings.LeaseDuration; lease >= 0 {
		return uint32(min(max(lease/time.Second, minLease), infinite-1))
	}
	return infinite
}

// packetLimit is the largest IP packet that crosses the network in one piece, but no less than the family's floor.
func (e *Endpoint) packetLimit(floor int) int {
	if e.Network.MTU == 0 {
		return maxPacket
	}
	return min(max(e.Network.MTU, floor), maxPacket)
}

// audience picks the options that apply to one request.
type audience struct {
	network *model.Network
	// host is nil for a stranger that asks for options alone.
	host              *model.Host
	subnet            *model.Subnet
	ipv6, ipxe, ipxe6 bool
}

func (a *audience) has(tag string) bool {
	switch tag {
	case model.TagIPXE:
		return a.ipxe
	case model.TagIPXE6:
		return a.ipxe6
	case "dhcpv6":
		return a.ipv6
	case "known":
		return true
	}
	kind, id, _ := strings.Cut(tag, "-")
	return kind == "subnet" && neutron.ID(id) == a.subnet.ID || kind == "port" && neutron.ID(id) == a.host.PortID
}

func (a *audience) applies(option *model.Option) bool {
	return option.IPv6 == a.ipv6 &&
		!slices.ContainsFunc(option.Conditions, func(c model.Condition) bool { return a.has(c.Tag) == c.Absent })
}

// scopes lists the options from the most specific to the least.
func (a *audience) scopes() [3][]model.Option {
	return [3][]model.Option{a.host.Options(), a.subnet.Options, a.network.Options}
}

// find returns the option that wins for a code, or nil.
func (a *audience) find(code uint16) *model.Option {
	for _, options := range a.scopes() {
		for i := len(options) - 1; i >= 0; i-- {
			if options[i].Code == code && a.applies(&options[i]) {
				return &options[i]
			}
		}
	}
	return nil
}

// codes lists every code that may have a value, some more than once, for a client that does not say what it wants.
func (a *audience) codes(defaults ...uint16) []uint16 {
	for _, options := range a.scopes() {
		for i := range options {
			if options[i].IPv6 == a.ipv6 {
				defaults = append(defaults, options[i].Code)
			}
		}
	}
	return defaults
}
