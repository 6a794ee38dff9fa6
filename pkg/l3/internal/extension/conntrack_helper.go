package extension

import (
	"context"
	"slices"

	"netagent/pkg/l3/internal/plan"
	"netagent/pkg/netutil"
	"netagent/pkg/neutron"
)

func conntrackHelper(ctx context.Context, server neutron.L3Server, routers []*neutron.Router) (map[neutron.ID]plan.Addition, error) {
	ids := make([]neutron.ID, len(routers))
	for i, router := range routers {
		ids[i] = router.ID
	}
	helpers, err := pull(ctx, server.ConntrackHelpers, ids, func(h neutron.ConntrackHelper) (_, _ neutron.ID) { return h.RouterID, h.ID })
	additions := map[neutron.ID]plan.Addition{}
	for id, own := range helpers {
		additions[id] = func(to *plan.Router) {
			// A distributed router translates in both of its namespaces.
			for _, namespace := range to.Namespaces() {
				namespace.Firewall.IPv4 = append(namespace.Firewall.IPv4, helperRules(own)...)
				namespace.Firewall.IPv6 = append(namespace.Firewall.IPv6, helperRules(slices.DeleteFunc(slices.Clone(own), onlyIPv4))...)
			}
		}
	}
	return additions, err
}

func helperRules(helpers []neutron.ConntrackHelper) []netutil.FirewallRule {
	const chain = "cth"
	rules := []netutil.FirewallRule{plan.Jump(netutil.Raw, "PREROUTING", chain)}
	for _, helper := range helpers {
		own := "cth-" + string(helper.ID[:7])
		match := netutil.Match{Protocol: helper.Protocol, Ports: netutil.Ports{First: helper.Port, Last: helper.Port}}
		rules = append(rules, plan.Jump(netutil.Raw, chain, own), plan.Rule(netutil.Raw, own, match, netutil.Helper{Name: helper.Helper}))
	}
	return rules
}

// onlyIPv4 knows the helpers that the kernel refuses in an IPv6 rule.
func onlyIPv4(helper neutron.ConntrackHelper) bool {
	return slices.Contains([]string{"irc", "netbios-ns", "pptp", "snmp"}, helper.Helper)
}
