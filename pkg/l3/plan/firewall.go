package plan

import (
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"netagent/internal/addr"
	"netagent/pkg/guest"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// A packet's mark holds where it came in, in the low half, and its address scope, in the high half.
const (
	ingressMask uint32 = 0x0000ffff
	scopeMask   uint32 = 0xffff0000

	// NoScopeMark is the mark of networks without an address scope. Scopes take those above it.
	NoScopeMark uint32 = 1024 << 16
	// ScopeMarkStep lies between two scopes' marks.
	ScopeMarkStep uint32 = 1 << 16

	scopeChain = "scope"

	// spareRules is room for the few rules that follow the many, which would otherwise have them all copied.
	spareRules = 16
)

// unscopedFlow matches a connection that has no scope saved yet.
var unscopedFlow = spec.Mark{Mask: scopeMask}

// Rule is shorthand for a firewall rule.
func Rule(table spec.Table, chain string, match spec.Match, target spec.Target) spec.FirewallRule {
	return spec.FirewallRule{Table: table, Chain: chain, Match: match, Target: target}
}

// Jump is an unconditional jump.
func Jump(table spec.Table, from, to string) spec.FirewallRule {
	return Rule(table, from, spec.Match{}, spec.Jump{Chain: to})
}

func baseFirewall() spec.Firewall {
	scopes := []spec.FirewallRule{
		Jump(spec.Filter, "FORWARD", scopeChain),
		Jump(spec.Mangle, "PREROUTING", scopeChain),
		Rule(spec.Mangle, "PREROUTING", spec.Match{NotConnMark: unscopedFlow}, spec.RestoreMark{Mask: scopeMask}),
	}
	return spec.Firewall{
		Prefix: ChainPrefix,
		IPv4: slices.Concat([]spec.FirewallRule{Jump(spec.Mangle, "PREROUTING", "mark")}, scopes, []spec.FirewallRule{
			Jump(spec.Mangle, "PREROUTING", "floatingip"),
			Rule(spec.Mangle, "float-snat", spec.Match{ConnMark: unscopedFlow}, spec.SaveMark{Mask: scopeMask}),
			Jump(spec.NAT, "snat", "float-snat"),
		}),
		IPv6: scopes,
	}
}

// Scopes lists the address scopes that a router's plan needs marks for.
func Scopes(router *neutron.Router) []neutron.ID {
	var scopes []neutron.ID
	for _, port := range ScopedPorts(router) {
		scopes = append(scopes, port.AddressScopes.IPv4, port.AddressScopes.IPv6)
	}
	for _, floating := range router.FloatingIPs {
		if !slices.Contains(scopes, floating.FixedScope) {
			scopes = append(scopes, floating.FixedScope)
		}
	}
	scopes = slices.DeleteFunc(scopes, func(scope neutron.ID) bool { return scope == "" })
	slices.Sort(scopes)
	return slices.Compact(scopes)
}

// ScopedPorts gives the port behind each device that may have a scope's mark.
func ScopedPorts(router *neutron.Router) map[string]*neutron.RouterPort {
	ports := map[string]*neutron.RouterPort{}
	for i, port := range router.Interfaces {
		ports[port.ID.Device("qr-")] = &router.Interfaces[i]
	}
	for i, port := range router.SNATInterfaces {
		ports[port.ID.Device("sg-")] = &router.SNATInterfaces[i]
	}
	if port := router.GatewayPort; port != nil {
		ports[port.ID.Device("qg-")] = port
		ports[RFPDevice(router.ID)] = port
	}
	return ports
}

func (b *builder) scopeMark(scope neutron.ID) spec.Mark {
	if scope == "" {
		return spec.Mark{Value: NoScopeMark, Mask: scopeMask}
	}
	return spec.Mark{Value: b.ScopeMarks[scope], Mask: scopeMask}
}

// scope marks what enters by a device, and lets only packets of the same scope leave by it. It does so in both
// families, whichever addresses the port has: a link-local one is enough to route by. IPv4 of any scope may leave by a
// device that translates it.
func (b *builder) scope(ns *spec.Plan, device string, port *neutron.RouterPort, translates bool) {
	firewall := &ns.Firewall
	ipv4 := b.scopeMark(port.AddressScopes.IPv4)
	ipv6 := b.scopeMark(port.AddressScopes.IPv6)
	firewall.IPv4 = append(firewall.IPv4, Rule(spec.Mangle, scopeChain, spec.Match{In: device}, spec.SetMark(ipv4)))
	if !translates {
		// Floating IPs and port forwardings are open to every scope, and so are their answers.
		foreign := spec.Match{Out: device, NotMark: ipv4, NotDNATed: b.hasSeveralIPv4Scopes}
		firewall.IPv4 = append(firewall.IPv4, Rule(spec.Filter, scopeChain, foreign, spec.Drop{}))
	}
	firewall.IPv6 = append(firewall.IPv6,
		Rule(spec.Mangle, scopeChain, spec.Match{In: device}, spec.SetMark(ipv6)),
		Rule(spec.Filter, scopeChain, spec.Match{Out: device, NotMark: ipv6}, spec.Drop{}))
	if slices.ContainsFunc(port.FixedIPs, func(fixed neutron.FixedIP) bool { return fixed.Address.Is6() }) {
		b.withIPv6[ns] = true
	}
}

// severalIPv4Scopes counts no scope as one.
func severalIPv4Scopes(router *neutron.Router) bool {
	scopes := map[neutron.ID]bool{}
	for _, port := range ScopedPorts(router) {
		scopes[port.AddressScopes.IPv4] = true
	}
	return len(scopes) > 1
}

// outerScope is scope for a device that leads to the external network.
func (b *builder) outerScope(ns *spec.Plan, device string) {
	gateway := b.router.GatewayPort
	rules := &ns.Firewall.IPv6
	b.scope(ns, device, gateway, b.router.EnableSNAT && b.plan.Egress.SNATAddress.IsValid())
	// A delegated subnet can have no scope, yet its prefix belongs to the external network that delegated it.
	for _, port := range Interfaces(b.router) {
		inner, outer := b.scopeMark(port.AddressScopes.IPv6), b.scopeMark(gateway.AddressScopes.IPv6)
		for _, subnet := range port.Subnets {
			if subnet.Delegated() && !awaitsDelegation(subnet.CIDR) && inner != outer {
				*rules = append(*rules,
					Rule(spec.Mangle, scopeChain, spec.Match{Destination: subnet.CIDR, In: device}, spec.SetMark(inner)),
					Rule(spec.Mangle, "FORWARD", spec.Match{Source: subnet.CIDR, Out: device, Mark: inner}, spec.SetMark(outer)))
			}
		}
	}
}

// untranslated lets traffic between inner ports pass as it is, unless it was sent to a floating IP.
func untranslated(outerDevice string) spec.FirewallRule {
	return Rule(spec.NAT, "POSTROUTING", spec.Match{NotOut: outerDevice, NotDNATed: true}, spec.Accept{})
}

// translate adds the gateway's source NAT.
func (b *builder) translate(ns *spec.Plan, gateway spec.Link) {
	port := b.router.GatewayPort
	device := gateway.Name
	rules := &ns.Firewall.IPv4
	*rules = append(*rules, untranslated(device))
	address := b.plan.Egress.SNATAddress
	if !address.IsValid() {
		return
	}
	snat := spec.SNAT{To: address, RandomFully: b.RandomFully}
	if b.router.EnableSNAT {
		*rules = append(*rules,
			Rule(spec.Mangle, "POSTROUTING", spec.Match{Out: device, ConnMark: unscopedFlow}, spec.SaveMark{Mask: scopeMask}))
		if scope := port.AddressScopes.IPv4; scope != "" {
			*rules = append(*rules, Rule(spec.NAT, "snat", spec.Match{Out: device, ConnMark: b.scopeMark(scope)}, spec.Accept{}))
		}
		*rules = append(*rules, Rule(spec.NAT, "snat", spec.Match{Out: device}, snat))
	}
	// Hairpin: without it, the answer to a neighbour that used a floating IP would bypass the router.
	fromOutside := spec.Mark{Value: b.ExternalIngressMark, Mask: ingressMask}
	*rules = append(*rules,
		Rule(spec.Mangle, "mark", spec.Match{In: device}, spec.SetMark(fromOutside)),
		Rule(spec.NAT, "snat", spec.Match{NotMark: fromOutside, DNATed: true}, snat))
}

// floatingIPs translates floating IPs. With a FIP link, only what comes in by it is translated: the rest goes out
// and comes back.
func (b *builder) floatingIPs(ns *spec.Plan, floatingIPs []neutron.FloatingIP, rfpDevice string) {
	if len(b.plan.FloatingIPs) == 0 { // a copy of a long list would be a tenth of what a change allocates
		b.plan.FloatingIPs = slices.Clip(floatingIPs)
	} else {
		b.plan.FloatingIPs = append(b.plan.FloatingIPs, floatingIPs...)
	}
	rules := &ns.Firewall.IPv4
	outerScope := b.router.GatewayPort.AddressScopes.IPv4
	usualRules := 2
	if rfpDevice == "" {
		usualRules++
	}
	*rules = slices.Grow(*rules, usualRules*len(floatingIPs)+spareRules)
	crossing := false
	for _, floating := range floatingIPs {
		inbound := spec.Match{Destination: addr.Single(floating.Address), In: rfpDevice}
		outbound := spec.Match{Source: addr.Single(floating.FixedAddress)}
		toMachine := spec.Target(spec.DNAT{To: floating.FixedAddress})
		*rules = append(*rules,
			Rule(spec.NAT, "PREROUTING", inbound, toMachine),
			Rule(spec.NAT, "float-snat", outbound, spec.SNAT{To: floating.Address, RandomFully: b.RandomFully}))
		if rfpDevice == "" {
			*rules = append(*rules, Rule(spec.NAT, "OUTPUT", inbound, toMachine))
		}
		if floating.FixedScope != outerScope {
			crossing = true
			*rules = append(*rules,
				Rule(spec.Mangle, "floatingip", inbound, spec.SetMark(b.scopeMark(floating.FixedScope))),
				Rule(spec.Mangle, "FORWARD", outbound, spec.Jump{Chain: "float-snat"}))
		}
	}
	if !crossing {
		return
	}
	// A floating IP lets its machine into the outer scope, by every device that is in it.
	outerMark := spec.SetMark(b.scopeMark(outerScope))
	for _, rule := range *rules {
		if rule.Table == spec.Mangle && rule.Chain == scopeChain && rule.Target == outerMark {
			*rules = append(*rules, Rule(spec.Mangle, "float-snat", spec.Match{Out: rule.Match.In}, outerMark))
		}
	}
}

// metadata sends guests' metadata requests, and nothing else, to the listener.
func (b *builder) metadata(ns *spec.Plan) {
	if b.MetadataPort == 0 {
		return
	}
	allowed := spec.Mark{Value: b.MetadataAccessMark, Mask: ingressMask}
	rules := func(address netip.Addr) []spec.FirewallRule {
		request := spec.Match{Destination: addr.Single(address), In: "qr-+", Protocol: unix.IPPROTO_TCP, Ports: spec.Ports{First: 80, Last: 80}}
		listener := spec.Match{Protocol: unix.IPPROTO_TCP, Ports: spec.Ports{First: b.MetadataPort, Last: b.MetadataPort}}
		return []spec.FirewallRule{
			Rule(spec.Mangle, "PREROUTING", request, spec.SetMark(allowed)),
			Rule(spec.NAT, "PREROUTING", request, spec.Redirect{Port: b.MetadataPort}),
			Rule(spec.Filter, "INPUT", spec.Match{Mark: allowed}, spec.Accept{}),
			Rule(spec.Filter, "INPUT", listener, spec.Drop{}),
		}
	}
	ns.Firewall.IPv4 = append(ns.Firewall.IPv4, rules(guest.MetadataIPv4)...)
	ns.Firewall.IPv6 = append(ns.Firewall.IPv6, rules(guest.MetadataIPv6)...)
}
