package dhcp

import (
	"encoding/json"
	"reflect"
	"slices"
	"time"

	"netagent/internal/panics"
	"netagent/internal/queue"
	"netagent/pkg/dhcp/store"
	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
	"netagent/pkg/state"
)

const (
	savedDistributed = "distributed-dhcp"
	// orphanInterval is how often a saved interface that no router has claimed is looked for.
	orphanInterval = time.Minute
)

// savedDistributedNetwork is the format of distributed DHCP's saved state. See docs/json.md.
type savedDistributedNetwork struct {
	Network    neutron.Network   `json:"network"`
	Interfaces []routerInterface `json:"interfaces"`
}

// Replay implements state.Replayer.
func (s *savedDistributedNetwork) Replay(changes []json.RawMessage) error {
	saved := store.SavedNetwork{Network: s.Network}
	err := saved.Replay(changes)
	s.Network = saved.Network
	return err
}

func (d *Distributed) record(id neutron.ID) (record *savedDistributedNetwork, decided bool) {
	saved, _ := d.store.Saved(id)
	d.mu.Lock()
	defer d.mu.Unlock()
	n := d.networks[id]
	if n == nil || saved == nil {
		return nil, true
	}
	n.savedInterfaces = n.interfaces
	return &savedDistributedNetwork{saved.Network, n.interfaces}, true
}

func (d *Distributed) unsaved(id neutron.ID) (changes []store.SavedPort, complete bool) {
	if _, n := d.find(id); !reflect.DeepEqual(n.interfaces, n.savedInterfaces) {
		return nil, false
	}
	return d.store.Unsaved(id)
}

func (d *Distributed) restore() {
	all := state.Load[savedDistributedNetwork](d.options.Store, savedDistributed)
	for id, saved := range all {
		err := panics.Catch(func() error {
			d.enter(id, saved)
			gone, err := d.serve(id)
			if !gone {
				d.loop.Restored(id)
			}
			return err
		})
		if err != nil {
			d.options.Logger.Warn("the network waits for the server: saved state cannot serve it", inspect.KindNetwork, id, "error", err)
		}
		d.saver.Loaded(id, &saved)
		d.saver.Touch(id)
	}
	if len(all) > 0 {
		panics.AfterFunc(orphanInterval, "the look for routers that went", d.checkOrphans)
	}
}

func (d *Distributed) enter(id neutron.ID, saved savedDistributedNetwork) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, i := range saved.Interfaces {
		i.restored = true
		if len(i.Addresses) > 0 && !slices.Contains(d.networksOf[i.Router], id) {
			d.attach(id, i)
		}
	}
	if d.networks[id] != nil && saved.Network.ID == id {
		d.store.Restore(store.SavedNetwork{Network: saved.Network})
	}
}

// checkOrphans closes the sockets of routers that were removed without a word to us, which would keep their
// namespaces alive. It stops once every saved interface is accounted for.
func (d *Distributed) checkOrphans() {
	d.mu.Lock()
	defer d.mu.Unlock()
	again := false
	for id, n := range d.networks {
		if slices.ContainsFunc(n.interfaces, func(i routerInterface) bool { return i.restored }) {
			again = true
			if d.store.View(id).Confirmed() {
				d.applyWhole(id, queue.Repair)
			}
		}
	}
	if again {
		panics.AfterFunc(orphanInterval, "the look for routers that went", d.checkOrphans)
	}
}
