package fwaas

import (
	"slices"
	"strings"
	"testing"

	"netagent/pkg/internal/plantest"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// TestGoldenPlans shows the filter table of each kind of router. Run it with -update after a change that is meant.
func TestGoldenPlans(t *testing.T) {
	type scene struct {
		*neutron.Router
		resolved   plan.Resolved
		east, west *neutron.FirewallGroup
		logged     bool
	}
	distribute := func(s *scene) {
		s.Distributed, s.west.Ports = true, nil
		s.SNATInterfaces = []neutron.RouterPort{port(21, 91, "10.0.1.2/24", "2001:db8:1::2/64"), port(22, 92, "10.0.2.2/24")}
		s.resolved.FIPLink = &plan.FIPLink{Port: new(port(30, 90, "203.0.113.30/24")), Subnet: prefix("169.254.64.0/31")}
	}
	for name, edit := range map[string]func(*scene){
		"two-groups": func(*scene) {},
		"closed":     func(s *scene) { s.east.AdminStateUp, s.west.Fault = false, "unknown action" },
		"same-start": func(s *scene) { s.west.ID = s.east.ID[:35] + "1" },
		"logged": func(s *scene) {
			s.east.Ports, s.west.Ports, s.logged = []neutron.ID{id(eastPort), id(westPort)}, nil, true
		},
		"no-ipv6-address": func(s *scene) {
			s.GatewayPort, s.Interfaces = new(port(10, 90, "203.0.113.2/24")), []neutron.RouterPort{port(eastPort, 91, "10.0.1.1/24")}
		},
		"ha-standby": func(s *scene) {
			s.HA, s.HAInterface, s.resolved.State, s.west.Ports = true, new(port(40, 95, "169.254.192.5/18")), plan.Standby, nil
		},
		"dvr":             distribute,
		"dvr-snat":        func(s *scene) { distribute(s); s.GatewayPortHost = "here" },
		"dvr-no-external": func(s *scene) { distribute(s); s.resolved.FIPLink = nil },
	} {
		t.Run(name, func(t *testing.T) {
			s := scene{Router: newRouter(), east: group(eastGroup, eastPort, tcpRule("reject", 23), tcpRule("allow", 22)), west: group(westGroup, westPort)}
			s.east.Egress = []neutron.FirewallRule{
				{Action: "deny", Protocol: 17, Destination: prefix("192.0.2.0/24"), SourcePorts: neutron.PortRange{First: 1, Last: 1023}},
				{Action: "allow", IPv6: true, Protocol: 58},
			}
			edit(&s)
			planned := planWith(s.Router, s.resolved, s.east, s.west)
			for _, tap := range Taps(planned) {
				if s.logged {
					tap.Log(spec.Limit{PerSecond: 100, Burst: 25}, spec.NFLog{Prefix: string(tap.Port[:8])})
				}
			}
			var text strings.Builder
			for _, ns := range planned.Namespaces() {
				text.WriteString(plantest.Text(filterPart(ns)))
			}
			plantest.Golden(t, "testdata/plans/"+name+".golden", text.String())
		})
	}
}

func filterPart(ns *spec.Plan) *spec.Plan {
	other := func(rule spec.FirewallRule) bool {
		return rule.Table != spec.Filter || rule.Chain == "scope" || rule.Chain == "OUTPUT"
	}
	return &spec.Plan{
		Namespace: ns.Namespace,
		Rules:     slices.DeleteFunc(ns.Rules, func(rule spec.Rule) bool { return rule.Priority != localToFIPPriority }),
		Firewall: spec.Firewall{
			IPv4: slices.DeleteFunc(ns.Firewall.IPv4, other), IPv6: slices.DeleteFunc(ns.Firewall.IPv6, other), Guarded: ns.Firewall.Guarded,
		},
	}
}
