package inspect

import "netagent/pkg/neutron"

// Drain is the state of a host that stays out of its HA routers' elections.
type Drain struct {
	Staying []Staying `json:"staying"`
}

// Staying is a router whose traffic still passes a drained host.
type Staying struct {
	ID     neutron.ID `json:"id"`
	Reason string     `json:"reason"`
}
