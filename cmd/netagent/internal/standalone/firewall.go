package standalone

import (
	"fmt"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"netagent/pkg/neutron"
)

// maxFirewallRules is for one policy. Every new flow meets each of them.
const maxFirewallRules = 10_000

type firewallPolicyEntry struct {
	entry
	// rules are the enabled ones.
	rules []neutron.FirewallRule
}

type firewallGroupEntry struct {
	entry
	up              located[bool]
	ingress, egress located[string]
	ports           []guardedEntry
}

// guardedEntry stands for routers' interfaces on a network. It names no subnet: a guest can send by any interface on
// its link, so a guard on some of them would guard nothing.
type guardedEntry struct{ network, router located[string] }

func readFirewallPolicy(o object) firewallPolicyEntry {
	const keys = "name description enabled action protocol ip_version source_ip_address destination_ip_address source_port destination_port"
	rules := objects(o, "firewall_rules", "a firewall rule", keys, readFirewallRule)
	if len(rules) > maxFirewallRules {
		o.fail(o.line, "a firewall policy has at most %d rules", maxFirewallRules)
	}
	return firewallPolicyEntry{readEntry(o), slices.Concat(rules...)}
}

// readFirewallRule returns no rule for one that is off. One that tells no IP version is for both, so that a rule
// which denies is not passed by over IPv6.
func readFirewallRule(o object) (rules []neutron.FirewallRule) {
	optional(o, "name", parseName)
	optional(o, "description", parseText)
	rule := neutron.FirewallRule{
		Action:           required(o, "action", parseChoice(neutron.FirewallAllow, neutron.FirewallDeny, neutron.FirewallReject)).value,
		Protocol:         optional(o, "protocol", parseProtocol).value,
		Source:           optional(o, "source_ip_address", parseAddressOrPrefix).value,
		Destination:      optional(o, "destination_ip_address", parseAddressOrPrefix).value,
		SourcePorts:      optional(o, "source_port", parsePortRange).value,
		DestinationPorts: optional(o, "destination_port", parsePortRange).value,
	}
	for _, key := range []string{"protocol", "source_ip_address", "destination_ip_address", "source_port", "destination_port"} {
		// A value that was forgotten, or that a "#" has made a comment of, would widen the rule.
		if node := o.values[key]; node != nil && isNull(node) && resolve(node).Value == "" {
			o.fail(node.Line, "%s has no value; to match all, leave it out", key)
		}
	}
	if !hasPorts(rule.Protocol) && (o.has("source_port") || o.has("destination_port")) {
		o.fail(o.line, "a firewall rule with ports needs the protocol tcp or udp")
	}
	version := optional(o, "ip_version", parseIPVersion)
	for _, candidate := range []int{4, 6} {
		own := rule
		own.IPv6 = candidate == 6
		fits := func(prefix netip.Prefix) bool { return !prefix.IsValid() || prefix.Addr().Is6() == own.IPv6 }
		if own.IPv6 && own.Protocol == unix.IPPROTO_ICMP {
			own.Protocol = unix.IPPROTO_ICMPV6
		}
		if version.or(candidate) == candidate && fits(own.Source) && fits(own.Destination) {
			rules = append(rules, own)
		}
	}
	if len(rules) == 0 {
		o.fail(o.line, "the addresses and the ip_version of this firewall rule are not of one IP version")
	}
	if !optional(o, "enabled", parseBool).or(true) {
		return nil
	}
	return rules
}

func readFirewallGroup(o object) firewallGroupEntry {
	if !o.has("ports") {
		o.fail(o.line, "a firewall group needs ports")
	}
	return firewallGroupEntry{
		entry:   readEntry(o),
		up:      optional(o, "admin_state_up", parseBool),
		ingress: optional(o, "ingress_firewall_policy", parseName),
		egress:  optional(o, "egress_firewall_policy", parseName),
		ports: objects(o, "ports", "a firewall group's port", "network router", func(o object) guardedEntry {
			return guardedEntry{required(o, "network", parseName), optional(o, "router", parseName)}
		}),
	}
}

func (b *builder) addFirewallPolicy(e firewallPolicyEntry) {
	self := b.firewallPolicies.add(b, e.entry, "", &e.rules)
	for i := range e.rules {
		e.rules[i].ID = deriveID("firewall rule", string(self.id), fmt.Sprint(i))
	}
}

func (b *builder) firewallRules(policy located[string]) []neutron.FirewallRule {
	if !policy.set() {
		return nil
	}
	if rules := b.firewallPolicies.find(b.checker, policy); rules != nil {
		return *rules
	}
	return nil
}

func (b *builder) addFirewallGroup(e firewallGroupEntry) {
	group := &neutron.FirewallGroup{
		Name: e.name.value, ProjectID: defaultProject, AdminStateUp: e.up.or(true), Status: neutron.FirewallActive,
		Ingress: b.firewallRules(e.ingress), Egress: b.firewallRules(e.egress),
	}
	group.ID = b.firewallGroups.add(b, e.entry, "", group).id
	each(b.checker, e.ports, func(guarded guardedEntry) { b.guard(group, guarded) })
	slices.Sort(group.Ports)
}

func (b *builder) guard(group *neutron.FirewallGroup, e guardedEntry) {
	n := b.networks.find(b.checker, e.network)
	var only *router
	if e.router.set() {
		only = b.routers.find(b.checker, e.router)
	}
	if b.fault != nil {
		return
	}
	before := len(group.Ports)
	for _, p := range n.ports {
		if !p.IsRouterInterface() || only != nil && p.DeviceID != string(only.id) {
			continue
		}
		if p.guardedOn != 0 {
			b.fail(e.network.line, "this interface is in the firewall group on line %d already", p.guardedOn)
		}
		p.guardedOn = e.network.line
		group.Ports = append(group.Ports, p.id)
		b.routers.byKey[p.DeviceID].value.objects[group.ID] = guard{group}
	}
	if len(group.Ports) == before {
		b.fail(e.network.line, "no such router has an interface on the network %s, so nothing would be filtered", n.identity)
	}
}
