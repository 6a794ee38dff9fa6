package fwaas

import (
	"fmt"
	"slices"

	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// endedMark is on the TCP connections that a change has forbidden. Address scopes have a connection mark's high half.
var endedMark = spec.Mark{Value: 0x8000, Mask: 0x8000}

// direction is as a port's subnet sees it.
type direction string

const (
	ingress direction = "ingress"
	egress  direction = "egress"
)

// directions are in the order in which a packet meets them.
var directions = []direction{egress, ingress}

func (d direction) rules(group *neutron.FirewallGroup) []neutron.FirewallRule {
	if d == ingress {
		return group.Ingress
	}
	return group.Egress
}

// crossing matches the packets that pass a guard in this direction.
func (d direction) crossing(guard plan.Guard) spec.Match {
	if d == ingress {
		return spec.Match{In: guard.Outer, Out: guard.Device}
	}
	return spec.Match{In: guard.Device, Out: guard.Outer}
}

func (d direction) chain(guard plan.Guard, kind string) string {
	if d == ingress {
		return "i" + kind + guard.Chains
	}
	return "o" + kind + guard.Chains
}

// policyChain has the stock agent's name.
func (d direction) policyChain(guard plan.Guard, ipv6 bool) string {
	if ipv6 {
		return d.chain(guard, "v6")
	}
	return d.chain(guard, "v4")
}

// verdictChain is each group's and direction's own, so that a log there knows which port gave the verdict.
func (d direction) verdictChain(guard plan.Guard, action neutron.FirewallAction) string {
	return d.chain(guard, string(action[:1])+"-")
}

// rulesOf returns one IP version's rules, to add to.
func rulesOf(ns *spec.Plan, ipv6 bool) *[]spec.FirewallRule {
	if ipv6 {
		return &ns.Firewall.IPv6
	}
	return &ns.Firewall.IPv4
}

func addChains(ns *spec.Plan, guards []plan.Guard) {
	for _, ipv6 := range []bool{false, true} {
		var added []spec.FirewallRule
		written := map[string]bool{}
		for _, d := range directions {
			for _, guard := range guards {
				chain := d.policyChain(guard, ipv6)
				added = append(added, plan.Rule(spec.Filter, "FORWARD", d.crossing(guard), spec.Jump{Chain: chain}))
				if !written[chain] {
					added = append(added, d.chains(guard, ipv6)...)
				}
				written[chain] = true
			}
		}
		// Right after the address scopes, and so ahead of any other extension's ACCEPT.
		rules := rulesOf(ns, ipv6)
		scopes := slices.IndexFunc(*rules, func(rule spec.FirewallRule) bool { return rule.Table == spec.Filter && rule.Chain == "FORWARD" })
		*rules = slices.Insert(*rules, scopes+1, added...)
	}
}

// chains never accept. What they allow returns to FORWARD, where the other port's group and the metering agent see it.
func (d direction) chains(guard plan.Guard, ipv6 bool) (rules []spec.FirewallRule) {
	group, chain := guard.Group, d.policyChain(guard, ipv6)
	add := func(match spec.Match, target spec.Target, reason string) {
		reason = fmt.Sprintf("firewall group %s, %s: %s", group.ID, d, reason)
		rules = append(rules, spec.FirewallRule{Table: spec.Filter, Chain: chain, Match: match, Target: target, Reason: reason})
	}
	denied, rejected := d.verdictChain(guard, neutron.FirewallDeny), d.verdictChain(guard, neutron.FirewallReject)
	deny := spec.Jump{Chain: denied}
	rules = append(rules, plan.Rule(spec.Filter, denied, spec.Match{}, spec.Drop{}))
	switch {
	case group.Fault != "":
		add(spec.Match{}, deny, "it cannot be read")
		return rules
	case !group.AdminStateUp:
		add(spec.Match{}, deny, "it is administratively down")
		return rules
	}

	add(spec.Match{States: spec.StateInvalid}, deny, "the packet belongs to no flow")
	add(spec.Match{ConnMark: endedMark}, deny, "a change has ended the connection")
	add(spec.Match{States: spec.StateRelated | spec.StateEstablished}, spec.Return{}, "the flow was allowed")
	targets := map[neutron.FirewallAction]spec.Target{
		neutron.FirewallAllow:  spec.Goto{Chain: d.verdictChain(guard, neutron.FirewallAllow)},
		neutron.FirewallDeny:   deny,
		neutron.FirewallReject: spec.Jump{Chain: rejected},
	}
	for _, rule := range d.rules(group) {
		if rule.IPv6 == ipv6 {
			add(matchOf(rule), targets[rule.Action], "rule "+string(rule.ID))
		}
	}
	add(spec.Match{}, deny, "no rule matches")
	if d.uses(group, neutron.FirewallReject, ipv6) {
		rules = append(rules, plan.Rule(spec.Filter, rejected, spec.Match{}, spec.Reject{}))
	}
	return rules
}

// uses reports whether the group can give a verdict, and so has its chain.
func (d direction) uses(group *neutron.FirewallGroup, action neutron.FirewallAction, ipv6 bool) bool {
	return action == neutron.FirewallDeny || !isClosed(group) && slices.ContainsFunc(d.rules(group), func(rule neutron.FirewallRule) bool {
		return rule.Action == action && rule.IPv6 == ipv6
	})
}

func matchOf(rule neutron.FirewallRule) spec.Match {
	return spec.Match{
		Protocol: rule.Protocol, Source: rule.Source, Destination: rule.Destination,
		SourcePorts: spec.Ports(rule.SourcePorts), Ports: spec.Ports(rule.DestinationPorts),
	}
}
