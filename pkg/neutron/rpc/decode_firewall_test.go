package rpc

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"netagent/pkg/neutron"
)

const (
	groupID, firstPortID, secondPortID = "11111111-0000-4000-8000-000000000000", "22222222-0000-4000-8000-000000000000", "33333333-0000-4000-8000-000000000000"
	ruleID                             = "44444444-0000-4000-8000-000000000000"

	wireFirewallRule = `{"id": "` + ruleID + `", "name": "", "shared": false, "enabled": true, "action": "deny", "ip_version": 4, "protocol": "tcp",
		"source_ip_address": "10.0.0.5/24", "destination_ip_address": "192.0.2.1", "source_port": null, "destination_port": "80:90"}`
)

func wireFirewallGroup(ingress ...string) string {
	return fmt.Sprintf(`{"id": %q, "name": "web", "project_id": "p", "admin_state_up": true, "status": "PENDING_UPDATE", "ports": [%q, %q],
		"ingress_rule_list": [%s], "egress_rule_list": [], "add-port-ids": [], "del-port-ids": [%[2]q]}`,
		groupID, secondPortID, firstPortID, strings.Join(ingress, ","))
}

func ruleWith(oldNew ...string) string {
	return strings.NewReplacer(oldNew...).Replace(wireFirewallRule)
}

func decodeOneGroup(t *testing.T, text string) *neutron.FirewallGroup {
	t.Helper()
	groups, err := decodeFirewallGroups(json.RawMessage("[" + text + "]"))
	if err != nil || len(groups) != 1 {
		t.Fatalf("got %v, %v", groups, err)
	}
	return groups[0]
}

func TestFirewallRulesAreReadInOrder(t *testing.T) {
	group := decodeOneGroup(t, wireFirewallGroup(
		wireFirewallRule,
		ruleWith("true", "false", "deny", "nonsense"),
		ruleWith(`: 4,`, `: 6,`, "tcp", "icmp", `"10.0.0.5/24"`, `"2001:DB8::/32"`, `"192.0.2.1"`, `null, "source_address_group_ids": []`, `"80:90"`, "null")))
	want := []neutron.FirewallRule{
		{
			ID: ruleID, Action: neutron.FirewallDeny, Protocol: 6, DestinationPorts: neutron.PortRange{First: 80, Last: 90},
			Source: netip.MustParsePrefix("10.0.0.0/24"), Destination: netip.MustParsePrefix("192.0.2.1/32"),
		},
		{ID: ruleID, Action: neutron.FirewallDeny, IPv6: true, Protocol: 58, Source: netip.MustParsePrefix("2001:db8::/32")},
	}
	if !slices.Equal(group.Ingress, want) || !slices.Equal(group.Ports, []neutron.ID{firstPortID, secondPortID}) || group.Fault != "" ||
		!group.AdminStateUp || !group.Status.Pending() || group.ProjectID != "p" {
		t.Errorf("got %+v", group)
	}
}

func TestABadFirewallRuleSpoilsItsGroupAndKeepsItsPorts(t *testing.T) {
	for want, bad := range map[string]string{
		"unknown action":         ruleWith("deny", "log"),
		"action is missing":      ruleWith(`"deny"`, "null"),
		"enabled is missing":     ruleWith(`"enabled"`, `"on"`),
		"unknown IP version":     ruleWith(`: 4,`, `: 5,`),
		"IP version":             ruleWith(`: 4,`, `: 6,`),
		"unknown protocol":       ruleWith("tcp", "tcpx"),
		"protocol is missing":    ruleWith(`"protocol"`, `"proto"`),
		"neither TCP nor UDP":    ruleWith(`"tcp"`, "null"),
		"no port or range":       ruleWith("80:90", "90:80"),
		"no address or network":  ruleWith("192.0.2.1", ""),
		"cannot unmarshal":       `"a rule"`,
		"source_address_group":   ruleWith(`"shared": false`, `"source_address_group_ids": ["x"]`),
		"more than 10000 rules":  strings.Repeat(wireFirewallRule+",", maxFirewallRules-2) + wireFirewallRule,
		"rule 2 (without an id)": "null",
	} {
		group := decodeOneGroup(t, wireFirewallGroup(wireFirewallRule, bad, wireFirewallRule))
		if !strings.Contains(group.Fault, want) || len(group.Ingress) > 0 || len(group.Ports) != 2 {
			t.Errorf("want the fault %q; got %q, with %d rules and the ports %v", want, group.Fault, len(group.Ingress), group.Ports)
		}
	}
	for _, key := range []string{"admin_state_up", "egress_rule_list"} {
		if group := decodeOneGroup(t, strings.Replace(wireFirewallGroup(), key, "other", 1)); group.Fault != key+" is missing" {
			t.Errorf("without %s the fault is %q", key, group.Fault)
		}
	}
}

func TestAListingWithUnknownPortsIsNoListing(t *testing.T) {
	good := wireFirewallGroup()
	for _, text := range []string{
		"", "null", "{}", "[null]", "[" + good, "[" + good + ", 1]",
		"[" + strings.Replace(good, `"ports"`, `"other"`, 1) + "]",
		"[" + strings.Replace(good, firstPortID, "", 1) + "]",
		"[" + strings.Replace(good, groupID, "x", 1) + "]",
	} {
		if groups, err := decodeFirewallGroups(json.RawMessage(text)); err == nil {
			t.Errorf("%s gives %v", text, groups)
		}
	}
}

func TestEveryFirewallCastGivesANotice(t *testing.T) {
	var got neutron.FirewallGroupChanged
	methods := firewallEndpoint(func(notice neutron.Notice) { got = notice.(neutron.FirewallGroupChanged) }).Methods
	args := json.RawMessage(`{"host": "server", "firewall_group": ` + wireFirewallGroup(wireFirewallRule) + `}`)
	for method, want := range map[string]neutron.FirewallStatus{
		"create_firewall_group": "PENDING_UPDATE", "update_firewall_group": "PENDING_UPDATE", "delete_firewall_group": neutron.FirewallPendingDelete,
	} {
		if _, err := methods[method](args); err != nil || got.Group.Status != want || !slices.Equal(got.RemovedPorts, []neutron.ID{secondPortID}) {
			t.Errorf("%s: got %+v, %v", method, got, err)
		}
	}
	if _, err := methods["update_firewall_group"](json.RawMessage(`{"firewall_group": {"versioned_object.name": "x"}}`)); err == nil || got.Group != nil {
		t.Errorf("a cast that cannot be read: got %+v, %v", got, err)
	}
}

// FuzzFirewallGroup holds the decoder to two things: it skips no enabled rule, and all that it lets through can be written.
func FuzzFirewallGroup(f *testing.F) {
	f.Add(wireFirewallGroup(wireFirewallRule, ruleWith("true", "false")))
	f.Add(wireFirewallGroup(ruleWith(`: 4,`, `: 6,`, "10.0.0.5/24", "::ffff:0:0/96", "192.0.2.1", "fe80::1", "null", "53", "tcp", "udp")))
	f.Fuzz(func(t *testing.T, text string) {
		notice, err := decodeFirewallCast(json.RawMessage(`{"firewall_group": `+text+`}`), false)
		var wire members
		if err != nil || json.Unmarshal([]byte(text), &wire) != nil {
			return
		}
		group := notice.Group
		if group.ID == "" || !slices.IsSorted(group.Ports) || group.Fault != "" && len(group.Ingress)+len(group.Egress) > 0 {
			t.Fatalf("got %+v", group)
		}
		if group.Fault != "" {
			return
		}
		enabled := slices.DeleteFunc(parse[[]members](wire["ingress_rule_list"]), func(rule members) bool { return string(rule["enabled"]) == "false" })
		if len(enabled) != len(group.Ingress) {
			t.Fatalf("%d rules are enabled, and %d were read", len(enabled), len(group.Ingress))
		}
		for _, rule := range slices.Concat(group.Ingress, group.Egress) {
			for _, network := range []netip.Prefix{rule.Source, rule.Destination} {
				if network != (netip.Prefix{}) && (network != network.Masked() || network.Addr().Is6() != rule.IPv6) {
					t.Fatalf("the network of %+v", rule)
				}
			}
			for _, ports := range []neutron.PortRange{rule.SourcePorts, rule.DestinationPorts} {
				if ports != (neutron.PortRange{}) && (ports.First == 0 || ports.First > ports.Last || rule.Protocol != 6 && rule.Protocol != 17) {
					t.Fatalf("the ports of %+v", rule)
				}
			}
		}
	})
}
