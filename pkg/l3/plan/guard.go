package plan

import (
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// Guard is a place where a firewall group filters the traffic of one of its ports.
type Guard struct {
	Port      neutron.ID
	Group     *neutron.FirewallGroup
	Namespace *spec.Plan
	// Device leads to the port's subnets.
	Device string
	// Outer, if it is set, limits the guard to the traffic between Device and this device.
	Outer string
	// Chains is the end of the names of the group's chains.
	Chains string
}
