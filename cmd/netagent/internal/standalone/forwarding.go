package standalone

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"netagent/pkg/neutron"
)

// maxForwardings is for one address.
const maxForwardings = 1024

type forwardingEntry struct {
	line               int
	protocol           uint8
	external, internal neutron.PortRange
	port               located[string]
	address            located[netip.Addr]
}

func readForwardings(o object) []forwardingEntry {
	const keys = "description protocol external_port external_port_range internal_port internal_port_range internal_port_id internal_ip_address"
	forwardings := objects(o, "port_forwardings", "a port forwarding", keys, readForwarding)
	if len(forwardings) > maxForwardings {
		o.fail(forwardings[maxForwardings].line, "an address has at most %d port forwardings", maxForwardings)
	}
	return forwardings
}

func readForwarding(o object) forwardingEntry {
	optional(o, "description", parseText)
	ports := func(key string) neutron.PortRange {
		if !o.has(key + "_range") {
			return required(o, key, parsePortRange).value
		} else if o.has(key) {
			o.fail(o.line, "give %s or %[1]s_range, not both", key)
		}
		return optional(o, key+"_range", parsePortRange).value
	}
	f := forwardingEntry{
		line:     o.line,
		protocol: optional(o, "protocol", parseProtocol).or(unix.IPPROTO_TCP),
		external: ports("external_port"),
		internal: ports("internal_port"),
		port:     required(o, "internal_port_id", parseName),
		address:  optional(o, "internal_ip_address", parseAddress),
	}
	if !hasPorts(f.protocol) {
		o.fail(o.line, "a port forwarding is for tcp or udp")
	}
	if width := f.internal.Last - f.internal.First; width != 0 && width != f.external.Last-f.external.First {
		o.fail(o.line, "the internal ports must be one, or as many as the external ones")
	}
	return f
}

func hasPorts(protocol uint8) bool {
	return protocol == unix.IPPROTO_TCP || protocol == unix.IPPROTO_UDP
}

// forward gives a router the forwardings from one of its addresses on the external network.
func (b *builder) forward(r *router, from neutron.FloatingIP, entries []forwardingEntry) {
	r.forwardingIPs = append(r.forwardingIPs, from)
	for i, e := range entries {
		p, at := b.fixedIPv4(e.port, e.address)
		if p == nil {
			return
		}
		if !r.joins(p.subnets[at], r.gateway.network) {
			b.fail(e.port.line, "the router %s is not on %s, the subnet of the port %s", r.identity, p.subnets[at].CIDR, p.identity)
		}
		overlaps := func(other forwardingEntry) bool {
			return other.protocol == e.protocol && other.external.First <= e.external.Last && e.external.First <= other.external.Last
		}
		if first := slices.IndexFunc(entries[:i], overlaps); first >= 0 {
			b.fail(e.line, "this external port is forwarded on line %d already", entries[first].line)
		}
		id := deriveID("port forwarding", string(from.ID), fmt.Sprint(e.protocol, e.external))
		r.objects[id] = neutron.PortForwarding{
			ID: id, FloatingIPID: from.ID, FloatingAddress: from.Address, Protocol: e.protocol,
			ExternalPorts: e.external, InternalAddress: p.FixedIPs[at].Address, InternalPorts: e.internal,
		}
	}
}

// forwardFromFloatingIP takes the router that leads to the first forwarding's port.
func (b *builder) forwardFromFloatingIP(f *floatingIP) {
	forwardings := f.entry.forwardings
	p, at := b.fixedIPv4(forwardings[0].port, forwardings[0].address)
	if p == nil {
		return
	}
	if r := b.routerFor(f, p, p.subnets[at]); r != nil {
		b.forward(r, f.describe(r), forwardings)
	}
}

func (b *builder) forwardFromGateway(r *router) {
	if len(r.forwardings) == 0 {
		return
	}
	at := slices.IndexFunc(r.gateway.FixedIPs, func(fixed neutron.FixedIP) bool { return fixed.Address.Is4() })
	if at < 0 {
		b.fail(r.forwardings[0].line, "the gateway of the router %s has no IPv4 address to forward from", r.identity)
		return
	}
	b.forward(r, neutron.FloatingIP{ID: r.gateway.id, Address: r.gateway.FixedIPs[at].Address}, r.forwardings)
}

// fixedIPv4 finds a port, and the place of the given address in it, or else of its first of IPv4. After a fault it
// returns nil.
func (b *builder) fixedIPv4(reference located[string], address located[netip.Addr]) (_ *port, at int) {
	p := b.ports.find(b.checker, reference)
	if p == nil {
		return nil, 0
	}
	at = slices.IndexFunc(p.FixedIPs, func(fixed neutron.FixedIP) bool {
		return fixed.Address.Is4() && fixed.Address == cmp.Or(address.value, fixed.Address)
	})
	switch {
	case at >= 0:
		return p, at
	case address.set():
		b.fail(address.line, "%s is not an IPv4 address of the port %s", address.value, p.identity)
	default:
		b.fail(reference.line, "the port %s has no IPv4 address", p.identity)
	}
	return nil, 0
}
