// Package conntrackhelper has the kernel follow protocols, such as FTP, that open further connections.
package conntrackhelper

import (
	"context"
	"slices"

	"netagent/pkg/l3/ext"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// Server is what the extension asks of Neutron.
type Server interface {
	ConntrackHelpers(ctx context.Context, routers []neutron.ID) ([]neutron.ConntrackHelper, error)
}

type extension struct{ server Server }

// New returns the extension.
func New(server Server) ext.Extension { return extension{server} }

func (e extension) Fetch(ctx context.Context, routers []*neutron.Router, into map[neutron.ID]ext.Objects) error {
	owners := map[neutron.ID]ext.Objects{}
	for _, router := range routers {
		owners[router.ID] = into[router.ID]
	}
	return ext.Pull(ctx, e.server.ConntrackHelpers, owners, func(helper neutron.ConntrackHelper) neutron.ID { return helper.RouterID })
}

func (extension) AddTo(to *plan.Router, _ *neutron.Router, objects ext.Objects) {
	helpers := ext.OfType[neutron.ConntrackHelper](objects)
	if len(helpers) == 0 {
		return
	}
	// A distributed router translates in both of its namespaces.
	for _, ns := range to.Namespaces() {
		ns.Firewall.IPv4 = append(ns.Firewall.IPv4, helperRules(helpers)...)
		ns.Firewall.IPv6 = append(ns.Firewall.IPv6, helperRules(slices.DeleteFunc(slices.Clone(helpers), onlyIPv4))...)
	}
}

func helperRules(helpers []neutron.ConntrackHelper) []spec.FirewallRule {
	const chain = "cth"
	rules := []spec.FirewallRule{plan.Jump(spec.Raw, "PREROUTING", chain)}
	for _, helper := range helpers {
		own := "cth-" + string(helper.ID[:7])
		match := spec.Match{Protocol: helper.Protocol, Ports: spec.Ports{First: helper.Port, Last: helper.Port}}
		rules = append(rules, plan.Jump(spec.Raw, chain, own), plan.Rule(spec.Raw, own, match, spec.Helper{Name: helper.Helper}))
	}
	return rules
}

// onlyIPv4 knows the helpers that the kernel refuses in an IPv6 rule.
func onlyIPv4(helper neutron.ConntrackHelper) bool {
	return slices.Contains([]string{"irc", "netbios-ns", "pptp", "snmp"}, helper.Helper)
}
