package trace

import (
	"net/netip"
	"strings"

	"netagent/pkg/netutil/spec"
)

// maxDepth is the kernel's limit on jumps, and ends a loop that it would have refused.
const maxDepth = 16

func chainsOf(firewall spec.Firewall, ipv6 bool) map[spec.ChainKey][]spec.FirewallRule {
	rules := firewall.IPv4
	if ipv6 {
		rules = firewall.IPv6
	}
	chains := map[spec.ChainKey][]spec.FirewallRule{}
	for _, rule := range rules {
		key := rule.Table.Chain(rule.Chain)
		chains[key] = append(chains[key], rule)
	}
	return chains
}

// cross follows the layout that spec.Firewall describes, and returns the chain that gave a verdict, if one did.
func (w *walker) cross(hook Hook, table spec.Table) string {
	entered := []string{string(hook)}
	switch {
	case table == spec.Filter && hook == Forward:
		entered = []string{"local", string(hook)}
	case table == spec.NAT && hook == Postrouting:
		entered = []string{string(hook), "snat"}
	}
	for _, chain := range entered {
		if w.runChain(table, chain, 0) {
			return chain
		}
	}
	return ""
}

// runChain reports whether a rule ended the packet's way through the table.
func (w *walker) runChain(table spec.Table, chain string, depth int) (ended bool) {
	if depth > maxDepth {
		return false
	}
	for _, rule := range w.chains[table.Chain(chain)] {
		if !matches(rule.Match, w.packet) {
			continue
		}
		w.Matched = append(w.Matched, rule)
		switch target := rule.Target.(type) {
		case spec.Return:
			return false
		case spec.Goto:
			return w.runChain(table, target.Chain, depth+1)
		case spec.Jump:
			ended = w.runChain(table, target.Chain, depth+1)
		default:
			ended = w.act(rule)
		}
		if ended {
			return true
		}
	}
	return false
}

// act reports whether the rule's target is a verdict.
func (w *walker) act(rule spec.FirewallRule) bool {
	packet := &w.packet
	switch target := rule.Target.(type) {
	case spec.Accept:
	case spec.Drop:
		w.Fate = Dropped
	case spec.Reject:
		w.Fate = Rejected
	case spec.SNAT:
		packet.SNATed = true
		packet.Source = netip.AddrPortFrom(target.To, packet.Source.Port())
	case spec.DNAT:
		packet.DNATed = true
		packet.Destination = netip.AddrPortFrom(target.To, mappedPort(packet.Destination.Port(), rule.Match.Ports, target.Ports))
	case spec.Redirect:
		w.Fate = Delivered
		packet.DNATed = true
		packet.Destination = netip.AddrPortFrom(w.addressOf(packet.In, packet.Destination.Addr()), target.Port)
	default:
		packet.mark(target)
		return false
	}
	return true
}

func (p *Packet) mark(target spec.Target) {
	switch target := target.(type) {
	case spec.SetMark:
		p.Mark = p.Mark&^target.Mask | target.Value&target.Mask
	case spec.SaveMark:
		p.ConnMark = p.ConnMark&^target.Mask | p.Mark&target.Mask
	case spec.RestoreMark:
		p.Mark = p.Mark&^target.Mask | p.ConnMark&target.Mask
	case spec.NoTrack:
		p.Untracked = true
	}
}

func mappedPort(port uint16, from, to spec.Ports) uint16 {
	switch {
	case to.First == 0:
		return port
	case to.Last <= to.First || from.First == 0:
		return to.First
	}
	return to.First + (port-from.First)%(to.Last-to.First+1)
}

// addressOf returns a device's first address in the family of another, or else that one.
func (w *walker) addressOf(device string, other netip.Addr) netip.Addr {
	for _, link := range w.plan.Links {
		for _, address := range link.Addresses {
			if link.Name == device && address.Addr().Is6() == other.Is6() {
				return address.Addr()
			}
		}
	}
	return other
}

// matches takes a limit for not reached, as one packet does not reach it.
func matches(m spec.Match, p Packet) bool {
	return inPrefix(m.Source, p.Source.Addr()) && inPrefix(m.Destination, p.Destination.Addr()) &&
		(m.In == "" || NamesDevice(m.In, p.In)) && (m.NotIn == "" || !NamesDevice(m.NotIn, p.In)) &&
		(m.Out == "" || NamesDevice(m.Out, p.Out)) && (m.NotOut == "" || !NamesDevice(m.NotOut, p.Out)) &&
		(m.Protocol == 0 || m.Protocol == p.Protocol) &&
		m.Ports.Admit(p.Destination.Port()) && m.SourcePorts.Admit(p.Source.Port()) &&
		marked(m.Mark, m.NotMark, p.Mark) && marked(m.ConnMark, m.NotConnMark, p.ConnMark) &&
		(!m.DNATed || p.DNATed) && (!m.NotDNATed || !p.DNATed) &&
		(m.States == 0 || m.States&p.State() != 0) && (!m.FirstPacket || p.State() == spec.StateNew) &&
		(m.IPsec == "" || m.IPsec == p.IPsec)
}

func inPrefix(prefix netip.Prefix, address netip.Addr) bool {
	return !prefix.IsValid() || prefix.Contains(address)
}

func marked(with, without spec.Mark, mark uint32) bool {
	return mark&with.Mask == with.Value&with.Mask && (without.Mask == 0 || mark&without.Mask != without.Value&without.Mask)
}

// NamesDevice is iptables' test of a device's name, in which a last "+" matches any ending.
func NamesDevice(pattern, device string) bool {
	if start, open := strings.CutSuffix(pattern, "+"); open {
		return strings.HasPrefix(device, start)
	}
	return pattern == device
}
