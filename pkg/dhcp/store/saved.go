package store

import (
	"cmp"
	"encoding/json"
	"errors"
	"maps"
	"slices"

	"netagent/pkg/neutron"
)

// SavedNetwork is the format of a network's saved state. See docs/json.md.
type SavedNetwork struct {
	Network neutron.Network `json:"network"`
	// Reported names the ports that were reported ready with the MAC and the addresses that Network shows.
	Reported []neutron.ID `json:"declared"`
}

// SavedPort is the format of a change that is appended to a SavedNetwork.
type SavedPort struct {
	ID neutron.ID `json:"id"`
	// Port is nil if it has gone.
	Port     *neutron.Port `json:"port,omitempty"`
	Reported bool          `json:"declared,omitempty"`
}

// Replay applies each SavedPort in turn.
func (s *SavedNetwork) Replay(changes []json.RawMessage) error {
	latest := map[neutron.ID]SavedPort{}
	for _, text := range changes {
		var change SavedPort
		if err := json.Unmarshal(text, &change); err != nil {
			return err
		}
		if change.ID == "" || change.Port != nil && change.Port.ID != change.ID {
			return errors.New("a change names no port, or two")
		}
		latest[change.ID] = change
	}
	changed := func(id neutron.ID) bool { return latest[id].ID != "" }
	s.Network.Ports = slices.DeleteFunc(s.Network.Ports, func(p neutron.Port) bool { return changed(p.ID) })
	s.Reported = slices.DeleteFunc(s.Reported, changed)
	for id, change := range latest {
		if change.Port == nil {
			continue
		}
		s.Network.Ports = append(s.Network.Ports, *change.Port)
		if change.Reported {
			s.Reported = append(s.Reported, id)
		}
	}
	slices.SortFunc(s.Network.Ports, func(a, b neutron.Port) int { return cmp.Compare(a.ID, b.ID) })
	slices.Sort(s.Reported)
	return nil
}

func (n *entry) markUnsaved(port neutron.ID) {
	if n.needsRecord {
		return
	}
	if n.unsaved == nil {
		n.unsaved = map[neutron.ID]bool{}
	}
	n.unsaved[port] = true
}

// Unsaved returns the ports that changed since the last call of it or of Saved. It reports false if that is not all.
func (s *Store) Unsaved(id neutron.ID) (changes []SavedPort, complete bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	n := s.networks[id]
	if n == nil || n.network == nil || n.needsRecord {
		return nil, false
	}
	for _, port := range slices.Sorted(maps.Keys(n.unsaved)) {
		change := SavedPort{ID: port}
		if p := n.ports[port]; p != nil {
			change.Port = new(SavedFields(*p.Port))
			change.Reported = p.Reported
		}
		changes = append(changes, change)
	}
	n.unsaved = nil
	return changes, true
}

// Saved returns what to save of a network, or nil if nothing. It reports false while the server has yet to describe it.
func (s *Store) Saved(id neutron.ID) (saved *SavedNetwork, decided bool) {
	network, ports, scheduled := s.takeContents(id)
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

func (s *Store) takeContents(id neutron.ID) (network *neutron.Network, ports []Port, scheduled bool) {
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
	n.unsaved = nil
	n.needsRecord = n.network == nil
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
	n.setPorts(n.ports)
	for _, id := range saved.Reported {
		if p := n.ports[id]; p != nil {
			p.Reported = true
		}
	}
	saved.Network.Ports = nil
	n.scheduled = true
	n.network = &saved.Network
}
