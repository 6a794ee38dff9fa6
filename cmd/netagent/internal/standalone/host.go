package standalone

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"netagent/pkg/netutil/bridges"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// impliedUplinkSubnet is link-local, so that it is in the way of no network that the host or a guest wants to reach.
var impliedUplinkSubnet = netip.MustParsePrefix("169.254.32.0/24")

// hostEntry is how a network is tied to the host's own devices.
type hostEntry struct{ bridge, uplink located[string] }

func readHostEntry(o object) hostEntry {
	return hostEntry{optional(o, "bridge", parseDevice), optional(o, "uplink", parseDevice)}
}

func parseDevice(text string) (string, error) {
	// The kernel has settings under the last two names, and so no such devices.
	if !bridges.DeviceName.MatchString(text) || slices.Contains([]string{"lo", "all", "default"}, text) {
		return "", fmt.Errorf("%.64q is not a network device's name: up to 15 letters, digits, dots, hyphens and underscores", text)
	}
	return text, nil
}

func (n *network) bridge() string { return n.host.bridge.or(bridges.DefaultName(string(n.id))) }

func (b *builder) reserveBridge(n *network) {
	line, taken := b.devices[n.bridge()]
	switch {
	case taken && n.host.bridge.set():
		b.fail(n.host.bridge.line, "the bridge %s is that of the network on line %d already", n.bridge(), line)
	case n.host.uplink.set() && n.host.bridge.set():
		b.fail(n.host.uplink.line, "give bridge to put the network on the LAN, or uplink to put it behind the host's address, not both")
	case n.host.uplink.set() && !n.external:
		b.fail(n.host.uplink.line, "a network with an uplink needs `router:external: true`")
	}
	b.reserveDevice(n.bridge(), n.line)
}

// addUplinkSubnet implies the subnet of a network with an uplink, if need be, and gives the host its gateway_ip.
func (b *builder) addUplinkSubnet(n *network) {
	line := n.host.uplink.line
	if line == 0 {
		return
	}
	if len(n.subnets) == 0 {
		b.addSubnet(subnetEntry{
			entry: entry{line: line}, network: located[string]{string(n.id), line},
			cidr: located[netip.Prefix]{impliedUplinkSubnet, line}, dhcp: located[bool]{false, line},
		})
	}
	s := n.subnets[len(n.subnets)-1]
	if len(n.subnets) > 1 || !s.GatewayIP.Is4() {
		b.fail(s.line, "a network with an uplink has one subnet, of IPv4 and with a gateway_ip for the host")
	}
	s.taken[s.GatewayIP] = line
	for _, other := range b.networks.all {
		if other.host.uplink.set() && other != n && len(other.subnets) > 0 && other.subnets[0].CIDR.Overlaps(s.CIDR) {
			b.fail(s.line, "%s overlaps the subnet of the network %s, which has an uplink too; give each a subnet of its own", s.CIDR, other.identity)
		}
	}
}

// openedPorts are the forwarded ports of each device of the host, with the line of each.
type openedPorts map[string][]located[bridges.Forward]

// hostNetworks comes last, when all addresses are known.
func (b *builder) hostNetworks() (networks []bridges.Network) {
	opened := openedPorts{}
	each(b.checker, b.networks.all, func(n *network) {
		described := bridges.Network{
			ID: string(n.id), Name: cmp.Or(n.name, string(n.id)), Bridge: n.bridge(), Named: n.host.bridge.set(), External: n.external, MTU: n.MTU,
		}
		for _, s := range n.subnets {
			described.Subnets = append(described.Subnets, s.CIDR)
		}
		for _, p := range n.ports {
			if p.DeviceOwner == neutron.OwnerRouterInterface {
				described.Routers = append(described.Routers, p.MAC)
			}
		}
		if n.host.uplink.set() {
			described.Uplink = b.uplink(n, opened)
		}
		networks = append(networks, described)
	})
	return networks
}

func (b *builder) uplink(n *network, opened openedPorts) *bridges.Uplink {
	s := n.subnets[0]
	uplink := &bridges.Uplink{Device: n.host.uplink.value, Gateway: netip.PrefixFrom(s.GatewayIP, s.CIDR.Bits())}
	for _, r := range b.routers.all {
		if r.gateway == nil || r.gateway.network != n || !r.up {
			continue
		}
		if !r.snat {
			b.fail(r.line, "the router %s needs enable_snat, as the host has no route to the networks behind it", r.identity)
		}
		uplink.Forwards = append(uplink.Forwards, b.open(opened, uplink.Device, r.gateway, r.forwardings)...)
	}
	for _, f := range b.floatingIPs.all {
		served := func(r *router) bool {
			return r.up && slices.ContainsFunc(r.forwardingIPs, func(floating neutron.FloatingIP) bool { return floating.ID == f.id })
		}
		if f.own.network == n && len(f.entry.forwardings) > 0 && slices.ContainsFunc(b.routers.all, served) {
			uplink.Forwards = append(uplink.Forwards, b.open(opened, uplink.Device, f.own, f.entry.forwardings)...)
		}
	}
	return uplink
}

// open leads ports of a device of the host to the port that has these forwardings.
func (b *builder) open(opened openedPorts, device string, to *port, entries []forwardingEntry) (forwards []bridges.Forward) {
	const maxOpened = 4096
	each(b.checker, entries, func(e forwardingEntry) {
		for _, other := range opened[device] {
			if ports := other.value.Ports; other.value.Protocol == e.protocol && ports.First <= e.external.Last && e.external.First <= ports.Last {
				b.fail(e.line, "this port of %s is forwarded on line %d already", device, other.line)
			}
		}
		if len(opened[device]) == maxOpened {
			b.fail(e.line, "an uplink has at most %d port forwardings", maxOpened)
		}
		forward := bridges.Forward{Protocol: e.protocol, Ports: spec.Ports(e.external), To: to.FixedIPs[0].Address}
		opened[device] = append(opened[device], located[bridges.Forward]{forward, e.line})
		forwards = append(forwards, forward)
	})
	return forwards
}

// HostNetworks lists the networks as the host must know them. The caller must not change the result.
func (s *Server) HostNetworks() (networks []bridges.Network) {
	for _, wiring := range s.current().wiring {
		networks = append(networks, wiring.Host)
	}
	return networks
}
