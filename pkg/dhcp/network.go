package dhcp

import (
	"slices"
	"sync"
	"sync/atomic"

	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// network is what the host holds of a network. It lives as long as the store's entry.
type network struct {
	id neutron.ID

	// mu is held to replace served, and until the servers answer so. Reading needs no lock.
	mu     sync.Mutex
	served atomic.Pointer[served]
	// published says that an apply has had the servers take served without a fault. It needs mu.
	published bool

	// dirty asks the next apply to compare the namespace, even if the plan is the same.
	dirty atomic.Bool
	// removed is set while the host is known to hold nothing.
	removed   atomic.Bool
	reloadDue atomic.Bool
	// graces counts the waits of ownPortGrace that are running.
	graces atomic.Int32
	// deviceIDs are those under which the server may hold a port of ours. They outlast the ports of a network that goes.
	deviceIDs deviceIDs

	// Only the apply worker that has the network uses the rest.

	// applied is the plan of the last apply, if that succeeded.
	applied *spec.Plan
	watched bool
	// problems holds those that have been logged.
	problems map[string]bool
}

// withdraw keeps port notices from reaching the servers, and returns what they answered.
func (n *network) withdraw() *served {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.served.Swap(nil)
}

// find returns nil for a network that the store does not have.
func (a *Agent) find(id neutron.ID) *network {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.networks[id] == nil && a.store.Has(id) {
		a.networks[id] = &network{id: id}
	}
	return a.networks[id]
}

// all returns the networks in order of ID.
func (a *Agent) all() (networks []*network) {
	for _, id := range a.store.IDs() {
		if n := a.find(id); n != nil {
			networks = append(networks, n)
		}
	}
	return networks
}

// forget drops a network that has left the host, unless it came back meanwhile.
func (a *Agent) forget(n *network) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.store.Forget(n.id) {
		delete(a.networks, n.id)
	}
}

// deviceIDs is a set that a network's fetch and its apply share.
type deviceIDs struct {
	mu  sync.Mutex
	ids []string
}

func (d *deviceIDs) add(id string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if !slices.Contains(d.ids, id) {
		d.ids = append(d.ids, id)
	}
}

func (d *deviceIDs) remove(id string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.ids = slices.DeleteFunc(d.ids, func(other string) bool { return other == id })
}

func (d *deviceIDs) list() []string {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Clone(d.ids)
}
