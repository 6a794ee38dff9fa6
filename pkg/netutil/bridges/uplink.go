package bridges

import (
	"errors"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"netagent/internal/addr"
	"netagent/pkg/netutil/firewall"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

// Forwarding is turned on for single devices, and by a value that marks it as our doing. When someone turns it on
// for the whole host, the kernel writes 1 over the mark, and so it is theirs.
const forwardsForUs = 2

func forwarding(device string, value int) spec.Sysctl {
	return spec.Sysctl{Path: "ipv4/conf/" + device + "/forwarding", Value: value}
}

func (p *pass) readForwarding(device string) int {
	value, _ := p.sysctls.Read(forwarding(device, 0).Path)
	return value
}

// judgeRouted refuses a subnet that would draw the host's own packets away from where they go now.
func (p *pass) judgeRouted(s *site) stance {
	if s.bridge != nil && (!isOwnBridge(s.bridge) || p.host.configuredUse(s.bridge) != "") {
		p.report(s, "it is not served, as it has an uplink and the bridge %s is not netagent's alone", s.Bridge)
		return refused
	}
	subnet := s.Uplink.Gateway.Masked()
	for _, link := range p.host.links {
		index := link.Attrs().Index
		if p.host.isGateway(index) {
			continue
		}
		clash := slices.ContainsFunc(p.host.ipv4(link), subnet.Overlaps) || slices.ContainsFunc(p.host.routes[index], func(route netlink.Route) bool {
			to := addr.FromIPNet(route.Dst)
			return subnet.Contains(addr.FromIP(route.Gw)) || subnet.Overlaps(to) && (to.Bits() >= subnet.Bits() || route.Gw == nil && to.Bits() > 1 && to != linkLocal)
		})
		if clash {
			p.report(s, "it is not served, as the host reaches %s by %s; a network with an uplink needs a subnet of its own, or none", subnet, link.Attrs().Name)
			return refused
		}
	}
	return routed
}

// hostPort is a port on which a program of the host listens.
type hostPort struct {
	protocol uint8
	port     uint16
}

func (f Forward) covers(port hostPort) bool {
	return f.Protocol == port.protocol && f.Ports.Admit(port.port)
}

func (p *pass) examineUplink(s *site) {
	device := p.host.byName[s.Uplink.Device]
	if device == nil {
		p.report(s, "there is no device %s for its uplink", s.Uplink.Device)
		return
	}
	own := p.host.ipv4(device)
	if master := p.host.byIndex[device.Attrs().MasterIndex]; master != nil && len(own) == 0 {
		p.report(s, "its uplink %s is a port of %s; write `uplink: %[2]s`", s.Uplink.Device, master.Attrs().Name)
	} else if len(own) == 0 {
		p.report(s, "its uplink %s has no IPv4 address", s.Uplink.Device)
	}
	for _, protocol := range []uint8{unix.IPPROTO_TCP, unix.IPPROTO_UDP} {
		if !slices.ContainsFunc(s.Uplink.Forwards, func(f Forward) bool { return f.Protocol == protocol }) {
			continue
		}
		listening, err := listeningPorts(protocol, own)
		p.fail("list the host's own sockets", err)
		for _, number := range listening {
			port := hostPort{protocol, number}
			if slices.ContainsFunc(s.Uplink.Forwards, func(f Forward) bool { return f.covers(port) }) {
				s.hostPorts = append(s.hostPorts, port)
				p.report(s, "%s port %d of %s is not forwarded, as the host itself listens there", firewall.ProtocolName(protocol), number, s.Uplink.Device)
			}
		}
	}
}

// listeningPorts lists, in order, the ports that take packets for one of these addresses.
func listeningPorts(protocol uint8, on []netip.Prefix) (ports []uint16, err error) {
	list, waiting := netlink.SocketDiagTCP, uint8(netlink.TCP_LISTEN)
	if protocol == unix.IPPROTO_UDP {
		list, waiting = netlink.SocketDiagUDP, netlink.TCP_CLOSE
	}
	for _, family := range []uint8{unix.AF_INET, unix.AF_INET6} {
		sockets, listErr := namespace.WholeDump(func() ([]*netlink.Socket, error) { return list(family) })
		err = errors.Join(err, listErr)
		for _, socket := range sockets {
			bound := addr.FromIP(socket.ID.Source)
			if socket.State == waiting && (bound.IsUnspecified() || hasAddress(on, bound)) {
				ports = append(ports, socket.ID.SourcePort)
			}
		}
	}
	slices.Sort(ports)
	return slices.Compact(ports), err
}

func hasAddress(held []netip.Prefix, address netip.Addr) bool {
	return slices.ContainsFunc(held, func(prefix netip.Prefix) bool { return prefix.Addr() == address })
}

func (p *pass) reconcileUplinks() {
	var routedSites []*site
	forwards := map[string]bool{}
	for _, s := range p.sites {
		if s.stance == routed && s.bridge != nil {
			routedSites = append(routedSites, s)
			forwards[s.Bridge] = true
			forwards[s.Uplink.Device] = true
		}
	}
	var subnets []netip.Prefix
	for _, link := range p.host.links {
		name := link.Attrs().Name
		if !forwards[name] && !isOwnPort(link) && p.readForwarding(name) == forwardsForUs {
			p.set(forwarding(name, 0))
		}
		if p.host.isGateway(link.Attrs().Index) {
			subnets = append(subnets, p.host.ipv4(link)...)
			if !forwards[name] {
				p.closeGateway(link)
			}
		}
	}
	changed, ok := p.writeRules(&p.keeper.uplinkChains, p.uplinkRules(routedSites))
	for _, s := range routedSites {
		if ok {
			p.openGateway(s)
		} else if s.bridge.Attrs().Alias != gatewayAlias {
			p.seal(s.bridge, true)
		}
	}
	if changed && p.write {
		_, err := netlink.ConntrackDeleteFilters(netlink.ConntrackTable, unix.AF_INET, staleFlows{p.host, subnets, routedSites})
		if !errors.Is(err, netlink.ErrDumpInterrupted) {
			p.fail("end the flows of the former rules", err)
		}
	}
}

func (p *pass) openGateway(s *site) {
	bridge := s.bridge
	if bridge.Attrs().Alias != gatewayAlias && !p.do(spec.Changed(spec.KindLink, s.Bridge+" as a gateway"), func() error {
		return errors.Join(pinMAC(bridge), netlink.LinkSetAlias(bridge, gatewayAlias))
	}) {
		return
	}
	p.set(spec.DisableIPv6(s.Bridge))
	p.answerARP(bridge, true)
	p.unseal(bridge)
	p.reflect(bridge, len(s.Uplink.Forwards) > 0)
	held := p.host.ipv4(bridge)
	p.removeAddresses(bridge, slices.DeleteFunc(slices.Clone(held), func(prefix netip.Prefix) bool { return prefix == s.Uplink.Gateway }))
	if !slices.Contains(held, s.Uplink.Gateway) {
		p.do(spec.Added(spec.KindAddress, s.Uplink.Gateway.String()+" on "+s.Bridge), func() error {
			return netlink.AddrReplace(bridge, &netlink.Addr{IPNet: addr.IPNet(s.Uplink.Gateway)})
		})
	}
	for _, device := range []string{s.Bridge, s.Uplink.Device} {
		if p.readForwarding(device) == 0 {
			p.set(forwarding(device, forwardsForUs))
		}
	}
}

// reflect lets a router's packet to a forwarded port return to that router. Under br_netfilter it is bridged, not routed.
func (p *pass) reflect(bridge netlink.Link, on bool) {
	for _, port := range p.host.ports[bridge.Attrs().Index] {
		if !isOwnPort(port) {
			continue
		}
		// A port whose flags cannot be read has just left.
		if flags, err := netlink.LinkGetProtinfo(port); err == nil && flags.Hairpin != on {
			p.do(spec.Changed(spec.KindPort, "hairpin mode of "+port.Attrs().Name), func() error { return netlink.LinkSetHairpin(port, on) })
		}
	}
}

// closeGateway seals the bridge, since its rules are about to go while ports may stay.
func (p *pass) closeGateway(bridge netlink.Link) {
	if p.write {
		changes := len(p.changes)
		p.seal(bridge, true)
		p.answerARP(bridge, false)
		p.reflect(bridge, false)
		p.fail("unmark "+bridge.Attrs().Name, netlink.LinkSetAlias(bridge, ownAlias))
		p.changes = p.changes[:changes]
	}
	p.removeAddresses(bridge, p.host.ipv4(bridge))
}

func (p *pass) removeAddresses(bridge netlink.Link, prefixes []netip.Prefix) {
	// Backwards, as the first address of a subnet takes the later ones with it.
	for _, prefix := range slices.Backward(prefixes) {
		p.do(spec.Removed(spec.KindAddress, prefix.String()+" on "+bridge.Attrs().Name), func() error {
			return netlink.AddrDel(bridge, &netlink.Addr{IPNet: addr.IPNet(prefix)})
		})
	}
}

// staleFlows selects the host's flows that the rules would now treat otherwise. Only a flow's first packet meets them.
type staleFlows struct {
	host *view
	// former are the subnets that had an uplink.
	former []netip.Prefix
	sites  []*site
}

func (f staleFlows) MatchConntrackFlow(flow *netlink.ConntrackFlow) bool {
	source, destination, answerer := addr.FromIP(flow.Forward.SrcIP), addr.FromIP(flow.Forward.DstIP), addr.FromIP(flow.Reverse.SrcIP)
	port := hostPort{flow.Forward.Protocol, flow.Forward.DstPort}
	for _, s := range f.sites {
		at := slices.IndexFunc(s.Uplink.Forwards, func(forward Forward) bool { return forward.covers(port) })
		device := f.host.byName[s.Uplink.Device]
		if at >= 0 && device != nil && hasAddress(f.host.ipv4(device), destination) {
			if answerer == destination { // a sender that began before the port was forwarded
				return port.protocol == unix.IPPROTO_UDP && !slices.Contains(s.hostPorts, port)
			}
			return answerer != s.Uplink.Forwards[at].To
		}
	}
	wasRouted := func(address netip.Addr) bool {
		return slices.ContainsFunc(f.former, func(subnet netip.Prefix) bool { return subnet.Contains(address) })
	}
	if answerer != destination {
		return wasRouted(answerer)
	}
	if slices.ContainsFunc(f.sites, func(s *site) bool { return s.Uplink.Gateway.Contains(source) }) {
		// One that went out untranslated, while the rules were missing.
		return addr.FromIP(flow.Reverse.DstIP) == source && !wasRouted(destination)
	}
	return wasRouted(source)
}
