package store

import (
	"slices"

	"netagent/pkg/neutron"
)

// Port is the present version of a port, and how far it has come.
type Port struct {
	// Port is never changed in place, so the pointer stands for one version.
	*neutron.Port
	// Served says that guests are answered with this version, and Reported that the server was told so.
	Served, Reported bool
	// Noticed says that a notice told of a change that is yet to be reported, so that someone may be waiting.
	Noticed bool
	heardAt Sequence
}

// PortChange is what a port's notice did to the store.
type PortChange struct {
	// Before and After are nil for a port that is new, or gone. Both are nil if nothing changed.
	Before, After *neutron.Port
	// NeedsFetch says that the port was known to be gone.
	NeedsFetch bool
	// NeedsSync says that the notice could not be kept for the sync that is under way.
	NeedsSync bool
	// UnknownNetwork says that the network is not known to be scheduled here.
	UnknownNetwork bool
}

// PutPort takes a port from a notice or from the answer to a create or update. The port must not be changed afterwards.
func (s *Store) PutPort(changed *neutron.Port) PortChange {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.putPort(changed)
}

func (s *Store) putPort(changed *neutron.Port) PortChange {
	n := s.networks[changed.NetworkID]
	if n == nil || !n.scheduled {
		full := len(s.earlyPorts) >= maxEarlyPorts
		if s.syncing && !full {
			s.earlyPorts = append(s.earlyPorts, changed)
		}
		return PortChange{NeedsSync: full, UnknownNetwork: true}
	}
	if s.removedPorts.at(changed.ID) != 0 {
		return PortChange{NeedsFetch: true}
	}
	change := PortChange{After: changed}
	if known := n.ports[changed.ID]; known != nil {
		change.Before = known.Port
		if known.RevisionNumber > changed.RevisionNumber {
			change.After = new(*known.Port)
		}
	}
	// Even a late notice tells of a change that may have blocked the port again, so it is reported anew.
	n.setPort(changed.ID, &Port{Port: change.After, heardAt: s.tick(), Noticed: true})
	return change
}

// RemovePort notes that a port was deleted.
func (s *Store) RemovePort(network, id neutron.ID) PortChange {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.removedPorts.add(id, s.tick())
	p := s.port(network, id)
	if p == nil {
		return PortChange{}
	}
	s.networks[network].setPort(id, nil)
	return PortChange{Before: p.Port}
}

func (s *Store) port(network, id neutron.ID) *Port {
	if n := s.networks[network]; n != nil {
		return n.ports[id]
	}
	return nil
}

// Port returns the zero value for a port that is not known.
func (s *Store) Port(network, id neutron.ID) Port {
	s.mu.Lock()
	defer s.mu.Unlock()
	if p := s.port(network, id); p != nil {
		return *p
	}
	return Port{}
}

// NetworkOf returns the network that has a port, or nothing.
func (s *Store) NetworkOf(port neutron.ID) neutron.ID {
	s.mu.Lock()
	defer s.mu.Unlock()
	for id, n := range s.networks {
		if n.ports[port] != nil {
			return id
		}
	}
	return ""
}

// PortCount counts a network's ports.
func (s *Store) PortCount(network neutron.ID) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	if n := s.networks[network]; n != nil {
		return len(n.ports)
	}
	return 0
}

// Ports lists the present version of each port of a network, in no order.
func (s *Store) Ports(network neutron.ID) []*neutron.Port {
	s.mu.Lock()
	defer s.mu.Unlock()
	n := s.networks[network]
	if n == nil {
		return nil
	}
	ports := make([]*neutron.Port, 0, len(n.ports))
	for _, p := range n.ports {
		ports = append(ports, p.Port)
	}
	return ports
}

// MarkServed notes that these versions are answered, with the subnets that were fetched at fetchedAt. It returns the
// newly served ports that the server is yet to be told of, and whether any version was left unmarked for want of a
// newer apply. Those served before wait in an outbox already, and would only get in the way of new ones.
func (s *Store) MarkServed(network neutron.ID, fetchedAt Sequence, versions []*neutron.Port) (unreported []Port, behind bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	n := s.networks[network]
	if n == nil || n.network == nil || n.fetchedAt == 0 || n.fetchedAt != fetchedAt {
		return nil, true
	}
	for _, version := range versions {
		p := n.ports[version.ID]
		if p == nil || p.Port != version || p.Served {
			continue
		}
		if p.heardAt > n.fetchedAt && !KnowsSubnets(n.network, version) {
			n.outdatedAt = s.tick()
			behind = true
			continue
		}
		p.Served = true
		if !p.Reported {
			unreported = append(unreported, *p)
		}
	}
	return unreported, behind
}

// MarkReported notes that the server was told that a port, as it was then, is ready.
func (s *Store) MarkReported(network neutron.ID, told Port) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if p := s.port(network, told.ID); p != nil && p.heardAt <= told.heardAt && SameAddresses(p.Port, told.Port) {
		p.Reported = true
		p.Noticed = false
		s.networks[network].markUnsaved(told.ID)
	}
}

// KnowsSubnets reports whether a network has the subnet of each of a port's addresses.
func KnowsSubnets(network *neutron.Network, p *neutron.Port) bool {
	return !slices.ContainsFunc(p.FixedIPs, func(ip neutron.FixedIP) bool { return SubnetOf(network, ip.SubnetID) == nil })
}

// stillReady reports whether a port cannot have been blocked again since it was reported. Being ACTIVE is no proof by
// itself, because a change of address blocks a port and leaves its status.
func stillReady(reported, now *neutron.Port) bool {
	untouched := now.RevisionNumber != 0 && now.RevisionNumber == reported.RevisionNumber
	return SameAddresses(reported, now) && (now.Status == neutron.PortActive || untouched)
}

// SameAddresses compares the MACs and the fixed IPs, in any order.
func SameAddresses(a, b *neutron.Port) bool {
	return a.MAC == b.MAC && len(a.FixedIPs) == len(b.FixedIPs) &&
		!slices.ContainsFunc(a.FixedIPs, func(ip neutron.FixedIP) bool { return !slices.Contains(b.FixedIPs, ip) })
}

// IsServicePort reports whether a port, which may be nil, has a part in how its network is served.
func IsServicePort(p *neutron.Port) bool {
	return p != nil && (p.IsRouterInterface() || p.DeviceOwner == neutron.OwnerDHCP || p.DeviceOwner == neutron.OwnerDistributed)
}
