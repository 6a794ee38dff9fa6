package dhcp

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"time"

	"netagent/pkg/neutron"
)

const (
	// A tombstone outlives every late notice and answer: it lasts one to two of these spans, unless twice
	// maxTombstones come first.
	tombstoneSpan = time.Hour
	maxTombstones = 25_000
	// maxEarlyPorts bounds the notices that wait for a full sync's answer.
	maxEarlyPorts = 10_000
)

// moment orders notices and fetches. A fetch holds all that was heard before it began, and maybe some of the rest.
type moment uint64

// registry is what the server has said: which networks are scheduled here, and what is in them. It makes one account
// of notices and answers, in whatever order they come. Its methods do no I/O, and may be called from any goroutine.
type registry struct {
	mutex    sync.Mutex
	clock    moment
	networks map[neutron.ID]*network
	// removedNetworks and removedPorts keep late news from reviving anything.
	removedNetworks, removedPorts tombstones
	// syncing is set while a full sync is asked for. Its answer may add the networks of the early ports.
	syncing    bool
	earlyPorts []*neutron.Port
}

// network is the registry's entry. It stays, unscheduled, until the host holds nothing of it.
type network struct {
	id neutron.ID

	// The registry's mutex guards these.
	scheduled   bool
	scheduledAt moment
	// attributes is the network without its ports. It is nil before the first answer, and never changed in place.
	attributes *neutron.Network
	ports      map[neutron.ID]*port
	// fetchedAt is when the latest answer was asked for. It is zero for saved state.
	fetchedAt moment
	// outdatedAt is when news last came that only a fetch can tell in full.
	outdatedAt moment
	// fresh is set while no fetch worker has used the latest answer.
	fresh bool

	presence
}

type port struct {
	// Port is never changed in place, so the pointer stands for one version.
	*neutron.Port
	heardAt moment
	// served and declared are about this version.
	served, declared bool
	// noticed says that a notice told of a change that is yet to be declared, so that someone may be waiting.
	noticed bool
}

func newRegistry() *registry { return &registry{networks: map[neutron.ID]*network{}} }

func (r *registry) tick() moment {
	r.clock++
	return r.clock
}

// now marks the start of a fetch.
func (r *registry) now() moment {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	return r.tick()
}

func (r *registry) entry(id neutron.ID) *network {
	if r.networks[id] == nil {
		r.networks[id] = &network{id: id, ports: map[neutron.ID]*port{}}
	}
	return r.networks[id]
}

func (r *registry) find(id neutron.ID) *network {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	return r.networks[id]
}

// all returns the entries in order of ID.
func (r *registry) all() []*network {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	return slices.SortedFunc(maps.Values(r.networks), func(a, b *network) int { return cmp.Compare(a.id, b.id) })
}

// scheduledIDs returns those of the networks that are scheduled here, in order.
func (r *registry) scheduledIDs() (ids []neutron.ID) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	for id, n := range r.networks {
		if n.scheduled {
			ids = append(ids, id)
		}
	}
	slices.Sort(ids)
	return ids
}

// schedule notes that the server gave a network to this host.
func (r *registry) schedule(id neutron.ID) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	n, now := r.entry(id), r.tick()
	n.scheduled, n.scheduledAt, n.outdatedAt = true, now, now
	r.removedNetworks.remove(id)
}

// unschedule notes that a network was deleted or moved, unless it was scheduled again after since. It reports whether
// the host may hold anything of it.
func (r *registry) unschedule(id neutron.ID, since moment) bool {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	n := r.networks[id]
	if n != nil && n.scheduledAt > since {
		return false
	}
	r.removedNetworks.add(id, r.tick())
	if n != nil {
		n.drop()
	}
	return n != nil
}

func (n *network) drop() {
	n.scheduled, n.attributes, n.ports = false, nil, map[neutron.ID]*port{}
}

// forget ends the entry of a network that has left the host, unless it came back meanwhile.
func (r *registry) forget(n *network) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if !n.scheduled {
		delete(r.networks, n.id)
	}
}

// outdate asks for a fetch of a network that is scheduled here. Of any other, it tells whether it is known to be gone.
func (r *registry) outdate(id neutron.ID) (scheduled, removed bool) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if n := r.networks[id]; n != nil && n.scheduled {
		n.outdatedAt = r.tick()
		return true, false
	}
	return false, r.removedNetworks.at(id) != 0
}

// portNews is what a port's notice did. Its network is nil if it did not concern this host.
type portNews struct {
	network *network
	// before and after are nil for a port that is new, or gone.
	before, after *neutron.Port
	// doubtful asks for a fetch, and lost for a full sync.
	doubtful, lost bool
	// unknownNetwork says that the network is not known to be scheduled here.
	unknownNetwork bool
}

func (r *registry) putPort(changed *neutron.Port) portNews {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	return r.putPortLocked(changed)
}

func (r *registry) putPortLocked(changed *neutron.Port) portNews {
	n := r.networks[changed.NetworkID]
	if n == nil || !n.scheduled {
		full := len(r.earlyPorts) >= maxEarlyPorts
		if r.syncing && !full {
			r.earlyPorts = append(r.earlyPorts, changed)
		}
		return portNews{lost: full, unknownNetwork: true}
	}
	if r.removedPorts.at(changed.ID) != 0 {
		return portNews{network: n, doubtful: true}
	}
	news := portNews{network: n, after: changed}
	if known := n.ports[changed.ID]; known != nil {
		news.before = known.Port
		if known.RevisionNumber > changed.RevisionNumber {
			news.after = new(*known.Port)
		}
	}
	// Even a late notice tells of a change that may have blocked the port again, so it is declared anew.
	n.ports[changed.ID] = &port{Port: news.after, heardAt: r.tick(), noticed: true}
	return news
}

func (r *registry) removePort(network, id neutron.ID) portNews {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	r.removedPorts.add(id, r.tick())
	n := r.networks[network]
	if n == nil || n.ports[id] == nil {
		return portNews{}
	}
	before := n.ports[id].Port
	delete(n.ports, id)
	return portNews{network: n, before: before}
}

// absorb takes the answer to a fetch of one network.
func (r *registry) absorb(answer neutron.Network, began moment) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if n := r.networks[answer.ID]; n != nil && n.scheduled {
		r.merge(n, answer, began)
	}
}

func (r *registry) merge(n *network, answer neutron.Network, began moment) {
	// An entry that was dropped and scheduled again has lost the notices between.
	if began < n.fetchedAt || began < n.scheduledAt && n.attributes == nil {
		return
	}
	ports := make(map[neutron.ID]*port, len(answer.Ports))
	for _, fetched := range answer.Ports {
		if r.removedPorts.at(fetched.ID) > began {
			continue
		}
		r.removedPorts.remove(fetched.ID)
		next := &port{Port: &fetched}
		if known := n.ports[fetched.ID]; known != nil {
			if known.heardAt > began && known.RevisionNumber >= fetched.RevisionNumber {
				next = known
			} else {
				next.declared = known.declared && stillDeclared(known.Port, &fetched)
				next.noticed = known.noticed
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
	n.attributes, n.ports, n.fetchedAt, n.fresh = &answer, ports, began, true
}

// stillDeclared reports whether a port cannot have been blocked again since it was declared. Being ACTIVE is no proof
// by itself, because a change of address blocks a port and leaves its status.
func stillDeclared(declared, now *neutron.Port) bool {
	untouched := now.RevisionNumber != 0 && now.RevisionNumber == declared.RevisionNumber
	return sameAddresses(declared, now) && (now.Status == statusActive || untouched)
}

func sameAddresses(a, b *neutron.Port) bool {
	return a.MAC == b.MAC && len(a.FixedIPs) == len(b.FixedIPs) &&
		!slices.ContainsFunc(a.FixedIPs, func(ip neutron.FixedIP) bool { return !slices.Contains(b.FixedIPs, ip) })
}

// beginSync marks the start of a full sync, which must end in abandonSync or absorbSync.
func (r *registry) beginSync() moment {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	r.syncing = true
	return r.tick()
}

func (r *registry) abandonSync() {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	r.syncing, r.earlyPorts = false, nil
}

// absorbSync takes a complete answer, and the networks of which the host held anything before it was asked for.
// It returns the networks to serve, those to remove, and whether the fate of any is open.
func (r *registry) absorbSync(
	answer neutron.Batch[neutron.Network], began moment, found []neutron.ID,
) (kept, swept []neutron.ID, unsure bool) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	listed := map[neutron.ID]bool{}
	keep := func(id neutron.ID) *network {
		if r.removedNetworks.at(id) > began {
			return nil
		}
		r.removedNetworks.remove(id)
		n := r.entry(id)
		n.scheduled, n.scheduledAt, listed[id] = true, max(n.scheduledAt, began), true
		kept = append(kept, id)
		return n
	}
	for _, item := range answer.Items {
		if n := keep(item.ID); n != nil {
			r.merge(n, item, began)
		}
	}
	for id := range answer.Invalid {
		if n := keep(id); n != nil {
			n.outdatedAt = r.tick()
		}
	}
	for _, id := range found {
		r.entry(id)
	}
	for id, n := range r.networks {
		switch {
		case listed[id] || n.scheduled && n.scheduledAt > began:
		case n.scheduled && n.outdatedAt > began:
			// It may have been down when the server answered, and be up now. Only another sync can tell.
			unsure = true
		default:
			n.drop()
			swept = append(swept, id)
		}
	}
	early := r.earlyPorts
	r.syncing, r.earlyPorts = false, nil
	for _, changed := range early {
		if listed[changed.NetworkID] && r.networks[changed.NetworkID].fetchedAt == began {
			r.putPortLocked(changed)
		}
	}
	return kept, swept, unsure
}

// tombstones remembers when things went, in two generations of which the older is dropped whole.
type tombstones struct {
	young, old map[neutron.ID]moment
	youngSince time.Time
}

func (t *tombstones) add(id neutron.ID, at moment) {
	if len(t.young) >= maxTombstones || time.Since(t.youngSince) > tombstoneSpan {
		t.young, t.old, t.youngSince = map[neutron.ID]moment{}, t.young, time.Now()
	}
	t.young[id] = at
}

// at is zero for what has no tombstone.
func (t *tombstones) at(id neutron.ID) moment { return max(t.young[id], t.old[id]) }

func (t *tombstones) remove(id neutron.ID) {
	delete(t.young, id)
	delete(t.old, id)
}
