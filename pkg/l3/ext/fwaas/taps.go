package fwaas

import (
	"slices"

	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// Tap is where one namespace can log one kind of a group's verdicts at one port.
type Tap struct {
	Port, Group neutron.ID
	ProjectID   string
	Namespace   *spec.Plan
	// Accepted is for the first packet of each flow that is allowed. Otherwise the tap is for each packet that is
	// dropped or rejected.
	Accepted bool

	guard plan.Guard
}

// Taps lists those of a plan that Guard has added to.
func Taps(planned *plan.Router) (taps []Tap) {
	for _, guard := range planned.Guards {
		for _, accepted := range []bool{true, false} {
			taps = append(taps, Tap{
				Port: guard.Port, Group: guard.Group.ID, ProjectID: guard.Group.ProjectID, Namespace: guard.Namespace, Accepted: accepted, guard: guard,
			})
		}
	}
	return taps
}

// Log adds a rule for each direction, IP version and verdict. Each has the whole limit to itself.
func (t Tap) Log(limit spec.Limit, target spec.NFLog) {
	actions := []neutron.FirewallAction{neutron.FirewallDeny, neutron.FirewallReject}
	if t.Accepted {
		actions = []neutron.FirewallAction{neutron.FirewallAllow}
	}
	for _, ipv6 := range []bool{false, true} {
		var added []spec.FirewallRule
		for _, d := range directions {
			match := d.crossing(t.guard)
			match.FirstPacket, match.Limit = t.Accepted, limit
			for _, action := range actions {
				if d.uses(t.guard.Group, action, ipv6) {
					added = append(added, plan.Rule(spec.Filter, d.verdictChain(t.guard, action), match, target))
				}
			}
		}
		rules := rulesOf(t.Namespace, ipv6)
		*rules = slices.Insert(*rules, 0, added...) // ahead of the verdict
	}
}
