// Package store holds what the server has said of the DHCP role's networks and their ports.
package store

import (
	"maps"
	"slices"
	"sync"

	"netagent/pkg/neutron"
)

// maxEarlyPorts bounds the notices that wait for a full sync's answer.
const maxEarlyPorts = 10_000

// Sequence orders notices and fetches. A fetch holds all that was heard before it began, and maybe some of the rest.
type Sequence uint64

// Store is what the server has said: which networks are scheduled here, and what is in them. It merges notices and
// answers, in whatever order they come. Its methods do no I/O, and may be called from any goroutine.
type Store struct {
	mu       sync.Mutex
	clock    Sequence
	networks map[neutron.ID]*entry
	// removedNetworks and removedPorts keep late notices and answers from reviving anything.
	removedNetworks, removedPorts tombstones
	// syncing is set while a full sync is asked for. Its answer may add the networks of the early ports.
	syncing    bool
	earlyPorts []*neutron.Port
}

// entry is a network. It stays, unscheduled, until the host holds nothing of it.
type entry struct {
	scheduled   bool
	scheduledAt Sequence
	// network lacks its ports. It is nil before the first answer, and never changed in place.
	network *neutron.Network
	ports   map[neutron.ID]*Port
	// servicePorts are those of ports for which IsServicePort holds.
	servicePorts []*neutron.Port
	// unsaved names the ports that changed since Saved or Unsaved, unless needsRecord says that more than ports did.
	unsaved     map[neutron.ID]bool
	needsRecord bool
	// fetchedAt is when the latest answer was asked for. It is zero for saved state.
	fetchedAt Sequence
	// outdatedAt is when a notice last came that only a fetch can tell in full.
	outdatedAt Sequence
	// fresh is set until ViewForFetch has returned the latest answer.
	fresh bool
}

// New returns an empty store.
func New() *Store { return &Store{networks: map[neutron.ID]*entry{}} }

func (s *Store) tick() Sequence {
	s.clock++
	return s.clock
}

// Now marks the start of a fetch.
func (s *Store) Now() Sequence {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.tick()
}

func (s *Store) enter(id neutron.ID) *entry {
	if s.networks[id] == nil {
		s.networks[id] = &entry{ports: map[neutron.ID]*Port{}}
	}
	return s.networks[id]
}

// Has reports whether a network is scheduled here, or has yet to leave the host.
func (s *Store) Has(id neutron.ID) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.networks[id] != nil
}

// IDs returns the networks that the store has, in order.
func (s *Store) IDs() []neutron.ID {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Sorted(maps.Keys(s.networks))
}

// ScheduledIDs returns the networks that are scheduled here, in order.
func (s *Store) ScheduledIDs() (ids []neutron.ID) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for id, n := range s.networks {
		if n.scheduled {
			ids = append(ids, id)
		}
	}
	slices.Sort(ids)
	return ids
}

// Schedule notes that the server gave a network to this host.
func (s *Store) Schedule(id neutron.ID) {
	s.mu.Lock()
	defer s.mu.Unlock()
	n := s.enter(id)
	n.scheduled = true
	n.scheduledAt = s.tick()
	n.outdatedAt = n.scheduledAt
	s.removedNetworks.remove(id)
}

// Unschedule notes that a network was deleted or moved, unless it was scheduled again after since. It reports whether
// the host may hold anything of it.
func (s *Store) Unschedule(id neutron.ID, since Sequence) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	n := s.networks[id]
	if n != nil && n.scheduledAt > since {
		return false
	}
	s.removedNetworks.add(id, s.tick())
	if n != nil {
		n.unschedule()
	}
	return n != nil
}

func (n *entry) unschedule() {
	n.scheduled = false
	n.network = nil
	n.setPorts(map[neutron.ID]*Port{})
}

func (n *entry) setPorts(ports map[neutron.ID]*Port) {
	n.ports = ports
	n.servicePorts = nil
	for _, p := range ports {
		if IsServicePort(p.Port) {
			n.servicePorts = append(n.servicePorts, p.Port)
		}
	}
	n.unsaved = nil
	n.needsRecord = true
}

// setPort takes nil for a port that has gone.
func (n *entry) setPort(id neutron.ID, p *Port) {
	if known := n.ports[id]; known != nil && IsServicePort(known.Port) {
		n.servicePorts = slices.DeleteFunc(n.servicePorts, func(other *neutron.Port) bool { return other.ID == id })
	}
	n.markUnsaved(id)
	if p == nil {
		delete(n.ports, id)
		return
	}
	n.ports[id] = p
	if IsServicePort(p.Port) {
		n.servicePorts = append(n.servicePorts, p.Port)
	}
}

// Forget drops a network that has left the host. It reports false if the network came back meanwhile.
func (s *Store) Forget(id neutron.ID) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if n := s.networks[id]; n != nil && n.scheduled {
		return false
	}
	delete(s.networks, id)
	return true
}

// Outdate notes that a network that is scheduled here needs a fetch. Of any other, it tells whether it is known to be gone.
func (s *Store) Outdate(id neutron.ID) (scheduled, removed bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if n := s.networks[id]; n != nil && n.scheduled {
		n.outdatedAt = s.tick()
		return true, false
	}
	return false, s.removedNetworks.at(id) != 0
}

// Merge takes the answer to a fetch of one network.
func (s *Store) Merge(answer neutron.Network, began Sequence) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if n := s.networks[answer.ID]; n != nil && n.scheduled {
		s.merge(n, answer, began)
	}
}

func (s *Store) merge(n *entry, answer neutron.Network, began Sequence) {
	// A network that was unscheduled and scheduled again has lost the notices between.
	if began < n.fetchedAt || began < n.scheduledAt && n.network == nil {
		return
	}
	ports := make(map[neutron.ID]*Port, len(answer.Ports))
	for _, fetched := range answer.Ports {
		if s.removedPorts.at(fetched.ID) > began {
			continue
		}
		s.removedPorts.remove(fetched.ID)
		next := &Port{Port: &fetched}
		if known := n.ports[fetched.ID]; known != nil {
			if known.heardAt > began && known.RevisionNumber >= fetched.RevisionNumber {
				next = known
			} else {
				next.Reported = known.Reported && stillReady(known.Port, &fetched)
				next.Noticed = known.Noticed
			}
		}
		ports[fetched.ID] = next
	}
	for id, known := range n.ports {
		if ports[id] == nil && known.heardAt > began {
			ports[id] = known
		}
	}
	answer.Ports = nil
	n.network = &answer
	n.setPorts(ports)
	n.fetchedAt = began
	n.fresh = true
}

// BeginSync marks the start of a full sync, which must end in EndSync.
func (s *Store) BeginSync() Sequence {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.syncing = true
	return s.tick()
}

// EndSync ends a full sync, with or without an answer.
func (s *Store) EndSync() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.syncing = false
	s.earlyPorts = nil
}

// MergeSync takes a complete answer, and the networks of which the host held anything before it was asked for.
// It returns the networks to serve followed by those to remove, and whether the fate of any other is open.
func (s *Store) MergeSync(answer neutron.Batch[neutron.Network], began Sequence, onHost []neutron.ID) (ids []neutron.ID, unsure bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	listed := map[neutron.ID]bool{}
	keep := func(id neutron.ID) *entry {
		if s.removedNetworks.at(id) > began {
			return nil
		}
		s.removedNetworks.remove(id)
		n := s.enter(id)
		n.scheduled = true
		n.scheduledAt = max(n.scheduledAt, began)
		listed[id] = true
		ids = append(ids, id)
		return n
	}
	for _, item := range answer.Items {
		if n := keep(item.ID); n != nil {
			s.merge(n, item, began)
		}
	}
	for id := range answer.Invalid {
		if n := keep(id); n != nil {
			n.outdatedAt = s.tick()
		}
	}
	for _, id := range onHost {
		s.enter(id)
	}
	for id, n := range s.networks {
		switch {
		case listed[id] || n.scheduled && n.scheduledAt > began:
		case n.scheduled && n.outdatedAt > began:
			// It may have been down when the server answered, and be up now. Only another sync can tell.
			unsure = true
		default:
			n.unschedule()
			ids = append(ids, id)
		}
	}
	for _, changed := range s.earlyPorts {
		if listed[changed.NetworkID] && s.networks[changed.NetworkID].fetchedAt == began {
			s.putPort(changed)
		}
	}
	return ids, unsure
}
