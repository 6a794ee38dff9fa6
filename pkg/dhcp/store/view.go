package store

import (
	"cmp"
	"slices"

	"netagent/pkg/neutron"
)

// View is a network at one point in time, less the ports of its guests.
type View struct {
	Scheduled bool
	// OnlySaved says that nothing but saved state puts the network here. A fetch of it would not tell, since the
	// server describes any network to any host.
	OnlySaved bool
	// Network lacks its ports. It is nil before the first answer, and must not be changed.
	Network *neutron.Network
	// ServicePorts are the DHCP and router ports, in order of ID.
	ServicePorts []neutron.Port
	// FetchedAt is when the latest answer was asked for. It is zero for saved state.
	FetchedAt Sequence
	// Outdated says that a notice has come since, which only a fetch can tell in full.
	Outdated bool
}

// Confirmed is false before the server's first answer, whatever saved state says.
func (v View) Confirmed() bool { return v.Network != nil && v.FetchedAt != 0 }

// Unwanted reports whether the host should hold nothing of the network.
func (v View) Unwanted() bool { return !v.Scheduled || v.Confirmed() && !WantsDHCP(v.Network) }

// View returns the zero value for a network that is not known.
func (s *Store) View(id neutron.ID) View {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.view(id)
}

// ViewForFetch is View, and also reports whether this is its first call since the latest answer.
func (s *Store) ViewForFetch(id neutron.ID) (v View, fresh bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if n := s.networks[id]; n != nil {
		fresh = n.fresh
		n.fresh = false
	}
	return s.view(id), fresh
}

func (s *Store) view(id neutron.ID) View {
	n := s.networks[id]
	if n == nil {
		return View{}
	}
	v := View{
		Scheduled: n.scheduled, OnlySaved: n.scheduled && n.scheduledAt == 0,
		Network: n.network, FetchedAt: n.fetchedAt, Outdated: n.outdatedAt > n.fetchedAt,
	}
	for _, p := range n.servicePorts {
		v.ServicePorts = append(v.ServicePorts, *p)
	}
	slices.SortFunc(v.ServicePorts, func(a, b neutron.Port) int { return cmp.Compare(a.ID, b.ID) })
	return v
}

// Networks lists those that are described, without their ports and in no order.
func (s *Store) Networks() (networks []*neutron.Network) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, n := range s.networks {
		if n.network != nil {
			networks = append(networks, n.network)
		}
	}
	return networks
}

// Load is what the server's scheduler weighs an agent by: the networks that are up and have DHCP on, with all their
// subnets and ports.
type Load struct{ Networks, Subnets, Ports int }

// Load counts what is to be served.
func (s *Store) Load() (load Load) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, n := range s.networks {
		if n.network != nil && WantsDHCP(n.network) {
			load.Networks++
			load.Subnets += len(n.network.Subnets) + len(n.network.NonLocalSubnets)
			load.Ports += len(n.ports)
		}
	}
	return load
}

// WantsDHCP reports whether a network is up, and has DHCP on in a subnet that this host reaches.
func WantsDHCP(network *neutron.Network) bool {
	return network.AdminStateUp && slices.ContainsFunc(network.Subnets, func(s neutron.Subnet) bool { return s.EnableDHCP })
}

// SubnetOf finds a subnet, local or not. It returns nil if there is none.
func SubnetOf(network *neutron.Network, id neutron.ID) *neutron.Subnet {
	for _, subnets := range [][]neutron.Subnet{network.Subnets, network.NonLocalSubnets} {
		if at := slices.IndexFunc(subnets, func(s neutron.Subnet) bool { return s.ID == id }); at >= 0 {
			return &subnets[at]
		}
	}
	return nil
}
