package dhcp

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"runtime"
	"slices"

	"golang.org/x/sync/errgroup"

	"netagent/internal/panics"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/neutron"
	"netagent/pkg/state"
)

const savedNetworks = "networks"

// savedNetwork is the format of a network's saved state. See docs/dhcp.md.
type savedNetwork struct {
	Network neutron.Network `json:"network"`
	// Declared names the ports that were declared ready with the MAC and the addresses that Network shows.
	Declared []neutron.ID `json:"declared"`
}

// record is what the saver should write for a network.
func (r *registry) record(id neutron.ID) (record *savedNetwork, decided bool) {
	attributes, ports, scheduled := r.contents(id)
	if attributes == nil {
		return nil, !scheduled
	}
	saved := savedNetwork{Network: *attributes, Declared: []neutron.ID{}}
	slices.SortFunc(ports, func(a, b port) int { return cmp.Compare(a.ID, b.ID) })
	saved.Network.Ports = make([]neutron.Port, len(ports))
	for i, p := range ports {
		if saved.Network.Ports[i] = essentials(*p.Port); p.declared {
			saved.Declared = append(saved.Declared, p.ID)
		}
	}
	return &saved, true
}

func (r *registry) contents(id neutron.ID) (attributes *neutron.Network, ports []port, scheduled bool) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	n := r.networks[id]
	if n == nil {
		return nil, nil, false
	}
	ports = make([]port, 0, len(n.ports))
	for _, p := range n.ports {
		ports = append(ports, *p)
	}
	return n.attributes, ports, n.scheduled
}

// essentials leaves out what no answer to a guest depends on.
func essentials(p neutron.Port) neutron.Port {
	p.ProjectID, p.Status, p.BindingHost, p.AllowedAddressPairs = "", "", "", nil
	if !provides(&p) {
		p.DeviceID = ""
	}
	return p
}

func (r *registry) restore(saved savedNetwork) *network {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	n := r.entry(saved.Network.ID)
	for _, p := range saved.Network.Ports {
		n.ports[p.ID] = &port{Port: &p}
	}
	for _, id := range saved.Declared {
		if p := n.ports[id]; p != nil {
			p.declared = true
		}
	}
	saved.Network.Ports = nil
	n.scheduled, n.attributes = true, &saved.Network
	return n
}

// restore answers again on the devices that are still there. It plugs, changes and ends nothing.
func (a *Agent) restore(ctx context.Context) {
	all := state.Load[savedNetwork](a.options.Store, savedNetworks)
	a.listFolders()
	var group errgroup.Group
	group.SetLimit(2 * runtime.GOMAXPROCS(0))
	for id, saved := range all {
		if saved.Network.ID != id {
			a.options.Logger.Warn("saved state is ignored: it is another network's", kindNetwork, id)
			a.saver.touch(id)
			continue
		}
		group.Go(func() error {
			err := panics.Catch(func() error {
				n := a.registry.restore(saved)
				a.ledger.Restored(id)
				return a.resume(ctx, n)
			})
			if err != nil && !errors.Is(err, fs.ErrNotExist) {
				a.options.Logger.Warn("the network waits for the server: saved state cannot serve it", kindNetwork, id, "error", err)
			}
			return nil
		})
	}
	_ = group.Wait()
	for id, saved := range all {
		a.saver.loaded(id, &saved)
	}
	if len(all) > 0 {
		a.options.Logger.Info("serving from saved state", "networks", len(all))
	}
}

func (a *Agent) resume(ctx context.Context, n *network) (err error) {
	n.publishing.Lock()
	defer n.publishing.Unlock()
	v := a.registry.view(n)
	l := a.layOut(v)
	a.noteDeviceIDs(n, l)
	outlets := slices.DeleteFunc(a.outletsOf(n.id, l), func(o outlet) bool {
		_, err := namespace.FindDevice(o.namespace, o.device)
		return err != nil
	})
	if len(outlets) == 0 {
		return nil
	}
	next := a.options.describe(v, outlets, a.registry.portsOf(n))
	if a.options.Metadata != nil && next.outlets[0].model.ServesMetadata() {
		endpoint := a.options.metadataEndpoint(v, outlets)
		var taken bool
		if taken, err = a.options.haproxy(cmp.Or(endpoint.RouterID, n.id)).Running(); !taken && err == nil {
			err = a.options.Metadata.Serve(namespaceOf(n.id), endpoint)
		}
	}
	for _, folder := range a.foldersOf(n.id) {
		ours := a.native == nil && folder == outlets[0].folder
		if running, unsure := a.dnsmasq.Process(folder, n.id).Running(); (running || unsure != nil) && !ours {
			return errors.Join(err, unsure) // it holds the sockets, and may know more
		}
	}
	n.serving.Store(next)
	if a.native == nil {
		return errors.Join(err, a.dnsmasq.Adopt(ctx, next.instance))
	}
	for _, o := range next.outlets {
		err = errors.Join(err, a.native.serve(o, false))
	}
	return err
}
