package rpc

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"netagent/pkg/neutron"
)

// maxFirewallRules is for one policy. Every new flow meets each of them.
const maxFirewallRules = 10000

// members are those of a JSON object. Unlike a struct, they tell a key that is missing or unknown from a null.
type members map[string]json.RawMessage

// nullable reads a member that must be there.
func nullable[T any](from members, key string, into *T) error {
	text, present := from[key]
	if !present {
		return fmt.Errorf("%s is missing", key)
	}
	return within(key, json.Unmarshal(text, into))
}

// required reads a member that must have a value.
func required[T any](from members, key string, into *T) error {
	if isNull(from[key]) {
		return fmt.Errorf("%s is missing", key)
	}
	return nullable(from, key, into)
}

// decodeFirewallGroups fails as a whole for a group whose ports it cannot tell: they could be any router's.
func decodeFirewallGroups(text json.RawMessage) (groups []*neutron.FirewallGroup, err error) {
	answer := newStream(text)
	err = answer.each('[', func() error {
		var wire members
		if err := answer.Decode(&wire); err != nil {
			return err
		}
		group, err := decodeFirewallGroup(wire)
		groups = append(groups, group)
		return err
	})
	if err != nil {
		return nil, err
	}
	return groups, nil
}

func decodeFirewallCast(text json.RawMessage, deleted bool) (notice neutron.FirewallGroupChanged, err error) {
	var args struct {
		Group members `json:"firewall_group"`
	}
	if err := json.Unmarshal(text, &args); err != nil {
		return notice, err
	}
	notice.Group, err = decodeFirewallGroup(args.Group)
	if err != nil {
		return notice, err
	}
	if deleted {
		notice.Group.Status = neutron.FirewallPendingDelete
	}
	// They only tell which hosts owe a report, and older servers leave them out of some casts.
	_ = nullable(args.Group, "del-port-ids", &notice.RemovedPorts)
	return notice, nil
}

// decodeFirewallGroup returns an error only if the id or the ports are unreadable. Any other fault is the group's own.
func decodeFirewallGroup(wire members) (*neutron.FirewallGroup, error) {
	group := &neutron.FirewallGroup{}
	err := cmp.Or(required(wire, "id", &group.ID), required(wire, "ports", &group.Ports))
	err = cmp.Or(err, checkIDs(group.ID), checkIDs(group.Ports...))
	if err != nil {
		return nil, fmt.Errorf("firewall group %s: %w", cmp.Or(group.ID, "without an id"), err)
	}
	slices.Sort(group.Ports)
	// None of these decides what passes.
	_ = nullable(wire, "project_id", &group.ProjectID)
	_ = nullable(wire, "name", &group.Name)
	_ = nullable(wire, "status", &group.Status)

	ingress, ingressErr := decodeFirewallPolicy(wire, "ingress_rule_list")
	egress, egressErr := decodeFirewallPolicy(wire, "egress_rule_list")
	if fault := cmp.Or(required(wire, "admin_state_up", &group.AdminStateUp), ingressErr, egressErr); fault != nil {
		group.Fault = fmt.Sprintf("%.300s", fault)
	} else {
		group.Ingress, group.Egress = ingress, egress
	}
	return group, nil
}

// decodeFirewallPolicy never skips a bad rule: without one that denies, a later one may allow.
func decodeFirewallPolicy(group members, key string) (rules []neutron.FirewallRule, err error) {
	if isNull(group[key]) {
		return nil, fmt.Errorf("%s is missing", key)
	}
	list, position := newStream(group[key]), 0
	err = list.each('[', func() error {
		position++
		if position > maxFirewallRules {
			return fmt.Errorf("there are more than %d rules", maxFirewallRules)
		}
		var wire members
		var enabled bool
		err := list.Decode(&wire)
		err = cmp.Or(err, required(wire, "enabled", &enabled))
		if err == nil && !enabled {
			return nil
		}
		rule, ruleErr := decodeFirewallRule(wire)
		if err := cmp.Or(err, ruleErr); err != nil {
			return fmt.Errorf("rule %d (%s): %w", position, cmp.Or(rule.ID, "without an id"), err)
		}
		rules = append(rules, rule)
		return nil
	})
	return rules, within(key, err)
}

func decodeFirewallRule(wire members) (rule neutron.FirewallRule, err error) {
	var version int
	err = cmp.Or(required(wire, "id", &rule.ID), required(wire, "action", &rule.Action), required(wire, "ip_version", &version))
	switch {
	case err != nil:
		return rule, err
	case version != 4 && version != 6:
		return rule, fmt.Errorf("unknown IP version %d", version)
	case rule.Action != neutron.FirewallAllow && rule.Action != neutron.FirewallDeny && rule.Action != neutron.FirewallReject:
		return rule, fmt.Errorf("unknown action %.32q", rule.Action)
	}
	rule.IPv6 = version == 6
	network := func(text scalar) (netip.Prefix, error) { return text.network(rule.IPv6) }
	err = cmp.Or(
		condition(wire, "protocol", &rule.Protocol, scalar.protocol),
		condition(wire, "source_ip_address", &rule.Source, network),
		condition(wire, "destination_ip_address", &rule.Destination, network),
		condition(wire, "source_port", &rule.SourcePorts, scalar.ports),
		condition(wire, "destination_port", &rule.DestinationPorts, scalar.ports),
		checkNoOtherCondition(wire))
	if rule.IPv6 && rule.Protocol == protocolNumbers["icmp"] {
		rule.Protocol = protocolNumbers["icmpv6"]
	}
	hasPorts := rule.SourcePorts != neutron.PortRange{} || rule.DestinationPorts != neutron.PortRange{}
	if err == nil && hasPorts && rule.Protocol != protocolNumbers["tcp"] && rule.Protocol != protocolNumbers["udp"] {
		err = errors.New("it has ports, but is for neither TCP nor UDP")
	}
	return rule, err
}

// condition reads what a rule selects by, and takes the key out of the rule. A null selects all.
func condition[T any](rule members, key string, into *T, parse func(scalar) (T, error)) (err error) {
	var text *scalar
	err = nullable(rule, key, &text)
	delete(rule, key)
	if err != nil || text == nil {
		return err
	}
	*into, err = parse(*text)
	return within(key, err)
}

// checkNoOtherCondition refuses what a later server may add, such as address groups. A rule would be wider without it.
func checkNoOtherCondition(rest members) error {
	for _, key := range slices.Sorted(maps.Keys(rest)) {
		selects := strings.HasPrefix(key, "source_") || strings.HasPrefix(key, "destination_")
		if selects && !isNull(rest[key]) && string(rest[key]) != "[]" {
			return fmt.Errorf("netagent cannot select by %.64q", key)
		}
	}
	return nil
}

// network reads an address or a CIDR.
func (s scalar) network(ipv6 bool) (netip.Prefix, error) {
	network, err := netip.ParsePrefix(string(s))
	if address, addressErr := netip.ParseAddr(string(s)); addressErr == nil && address.Zone() == "" {
		network, err = address.Prefix(address.BitLen())
	}
	if err != nil || network.Addr().Is6() != ipv6 {
		return netip.Prefix{}, fmt.Errorf("%.64q is no address or network of the rule's IP version", s)
	}
	return network.Masked(), nil
}
