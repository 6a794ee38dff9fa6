package store

import (
	"cmp"
	"slices"

	"netagent/pkg/neutron"
)

// SavedNetwork is the format of a network's saved state. See docs/json.md.
type SavedNetwork struct {
	Network neutron.Network `json:"network"`
	// Reported names the ports that were reported ready with the MAC and the addresses that Network shows.
	Reported []neutron.ID `json:"declared"`
}

// Saved returns what to save of a network, or nil if nothing. It reports false while the server has yet to describe it.
func (s *Store) Saved(id neutron.ID) (saved *SavedNetwork, decided bool) {
	network, ports, scheduled := s.contents(id)
	if network == nil {
		return nil, !scheduled
	}
	saved = &SavedNetwork{Network: *network, Reported: []neutron.ID{}}
	slices.SortFunc(ports, func(a, b Port) int { return cmp.Compare(a.ID, b.ID) })
	saved.Network.Ports = make([]neutron.Port, len(ports))
	for i, p := range ports {
		saved.Network.Ports[i] = SavedFields(*p.Port)
		if p.Reported {
			saved.Reported = append(saved.Reported, p.ID)
		}
	}
	return saved, true
}

func (s *Store) contents(id neutron.ID) (network *neutron.Network, ports []Port, scheduled bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	n := s.networks[id]
	if n == nil {
		return nil, nil, false
	}
	ports = make([]Port, 0, len(n.ports))
	for _, p := range n.ports {
		ports = append(ports, *p)
	}
	return n.network, ports, n.scheduled
}

// SavedFields leaves out what neither an answer to a guest depends on, nor an operator names a port by.
func SavedFields(p neutron.Port) neutron.Port {
	p.Status = ""
	p.BindingHost = ""
	p.AllowedAddressPairs = nil
	return p
}

// Restore takes saved state, which counts as scheduled and not as confirmed.
func (s *Store) Restore(saved SavedNetwork) {
	s.mu.Lock()
	defer s.mu.Unlock()
	n := s.enter(saved.Network.ID)
	for _, p := range saved.Network.Ports {
		n.ports[p.ID] = &Port{Port: &p}
	}
	for _, id := range saved.Reported {
		if p := n.ports[id]; p != nil {
			p.Reported = true
		}
	}
	saved.Network.Ports = nil
	n.scheduled = true
	n.network = &saved.Network
}
