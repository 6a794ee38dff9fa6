package dhcp

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"net/netip"
	"slices"
	"sync"
	"time"

	"netagent/internal/queue"
	"netagent/internal/retry"
	"netagent/pkg/dhcp/store"
	"netagent/pkg/guest"
	"netagent/pkg/guest/monitor"
	"netagent/pkg/inspect"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
	"netagent/pkg/reconcile"
)

// Distributed answers DHCPv4 on the interfaces of this host's distributed routers, for the machines that are plugged
// into this host. It needs no DHCP port and no DHCP role, and changes nothing on the host. Its methods are safe for
// concurrent use.
type Distributed struct {
	options Options
	store   *store.Store
	source  *source
	loop    *reconcile.Loop
	saver   *reconcile.Saver[savedDistributedNetwork]

	mu       sync.Mutex
	networks map[neutron.ID]*distributedNetwork
	// networksOf lists the networks on which each router has an interface.
	networksOf map[neutron.ID][]neutron.ID
}

// distributedNetwork is a network with a local router on it. Its slices are replaced, never changed.
type distributedNetwork struct {
	interfaces []routerInterface
	// changedPorts are yet to be served. They are all that the next apply has to do, if patchable is set.
	changedPorts map[neutron.ID]bool
	patchable    bool
	// savedInterfaces are those that the saver last got.
	savedInterfaces []routerInterface
	fetchedAt       time.Time
	// refetchDue is set while a hint waits for refetchInterval to pass.
	refetchDue bool
	// open are the interfaces that have sockets. Only the network's worker uses it.
	open []routerInterface
	// local are the MACs that were plugged into this host at the last apply.
	local []neutron.MAC
}

type routerInterface struct {
	Router    neutron.ID   `json:"router"`
	Port      neutron.ID   `json:"port"`
	Addresses []netip.Addr `json:"addresses"`
	// restored is set until the router's own apply has named the interface.
	restored bool
}

func (i routerInterface) namespace() spec.Namespace {
	return spec.Namespace(spec.RouterPrefix + i.Router)
}

func (i routerInterface) device() string { return i.Port.Device("qr-") }

func (i routerInterface) key() guest.Key {
	return guest.Key{Service: guest.DistributedDHCP, Namespace: string(i.namespace()), Device: i.device()}
}

// NewDistributed returns a service that does nothing until Run. It asks the server only for networks. Of the settings it
// reads Workers and those that guests can see, which should be the central DHCP agents'.
func NewDistributed(options Options) *Distributed {
	d := &Distributed{
		options: options, store: store.New(),
		networks: map[neutron.ID]*distributedNetwork{}, networksOf: map[neutron.ID][]neutron.ID{},
	}
	d.source = newSource(options, d.store)
	d.loop = reconcile.NewLoop(reconcile.Role{
		Name: "distributed-dhcp", Kind: inspect.KindNetwork, Logger: options.Logger,
		List: d.list, Fetch: d.fetch, Apply: d.apply,
		FetchWorkers: options.Workers + 1, ApplyWorkers: options.Workers, SyncBackoff: retry.Default(),
	})
	d.saver = reconcile.NewJournalSaver(options.Store, savedDistributed, options.Logger, d.record, d.unsaved)
	return d
}

// Run serves from saved state at once, and returns nil when ctx ends. A Distributed runs once.
func (d *Distributed) Run(ctx context.Context) error {
	d.restore()
	reconcile.Tasks{
		"distributed DHCP's loop": d.loop.Run, "distributed DHCP's saver": d.saver.Run, "the watch of local machines": d.followPlugs,
	}.Run(ctx)
	d.saver.Flush()
	d.saver.Compact()
	return nil
}

// followPlugs has a network applied when one of its machines comes to this host or leaves it.
func (d *Distributed) followPlugs(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-d.options.Host.PlugsChanged():
		}
		for _, id := range d.store.IDs() {
			d.comparePlugs(id)
		}
	}
}

func (d *Distributed) comparePlugs(id neutron.ID) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if n := d.networks[id]; n != nil && !slices.Equal(n.local, d.localMACs(d.store.Ports(id))) {
		d.applyWhole(id, queue.Live)
	}
}

// localMACs are in order.
func (d *Distributed) localMACs(ports []*neutron.Port) (local []neutron.MAC) {
	for _, p := range ports {
		if d.options.Host.Plugged(p.MAC) {
			local = append(local, p.MAC)
		}
	}
	slices.SortFunc(local, func(a, b neutron.MAC) int { return slices.Compare(a[:], b[:]) })
	return local
}

// applyWhole needs d.mu.
func (d *Distributed) applyWhole(id neutron.ID, priority queue.Priority) {
	d.networks[id].patchable = false
	d.loop.Apply(id, priority)
}

// beginServe returns what to serve. It records the local machines first, so that followPlugs misses no change.
func (d *Distributed) beginServe(id neutron.ID, n *distributedNetwork) (distributedNetwork, store.View, []*neutron.Port) {
	d.mu.Lock()
	defer d.mu.Unlock()
	v, ports := d.store.View(id), d.store.Ports(id)
	n.local = d.localMACs(ports)
	n.changedPorts = nil
	// What is unconfirmed may be left to an earlier process, which takes no changes.
	n.patchable = v.Confirmed() && !slices.ContainsFunc(n.interfaces, func(i routerInterface) bool { return i.restored })
	return *n, v, ports
}

// SetInterfaces gives the interfaces of a local distributed router, after each apply of it, and none when it has gone.
// It returns at once.
func (d *Distributed) SetInterfaces(router neutron.ID, ports []neutron.RouterPort) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, id := range d.networksOf[router] {
		if n := d.networks[id]; n != nil {
			n.interfaces = slices.DeleteFunc(slices.Clone(n.interfaces), func(i routerInterface) bool { return i.Router == router })
			d.applyWhole(id, queue.Live)
		}
	}
	delete(d.networksOf, router)
	for _, p := range ports {
		added := routerInterface{Router: router, Port: p.ID}
		for _, ip := range p.FixedIPs {
			if ip.Address.Is4() {
				added.Addresses = append(added.Addresses, ip.Address)
			}
		}
		if len(added.Addresses) == 0 {
			continue
		}
		d.attach(p.NetworkID, added)
		// The router's own port tells the model that the subnet has a router, and so where metadata is.
		known := d.store.Port(p.NetworkID, p.ID).Port
		if !d.store.View(p.NetworkID).Confirmed() || known == nil || !known.IsRouterInterface() ||
			slices.ContainsFunc(added.Addresses, func(a netip.Addr) bool { return !known.HasAddress(a) }) {
			d.loop.Fetch(p.NetworkID, queue.Live)
		}
		d.applyWhole(p.NetworkID, queue.Live)
	}
}

func (d *Distributed) attach(id neutron.ID, added routerInterface) {
	n := d.networks[id]
	if n == nil {
		n = &distributedNetwork{}
		d.store.Schedule(id)
	}
	n.interfaces = append(slices.Clone(n.interfaces), added)
	slices.SortFunc(n.interfaces, func(a, b routerInterface) int { return cmp.Compare(a.Port, b.Port) })
	d.networks[id] = n
	d.networksOf[added.Router] = append(d.networksOf[added.Router], id)
}

func (d *Distributed) apply(_ context.Context, id neutron.ID, _ queue.Priority) (pass reconcile.Pass) {
	defer d.saver.Touch(id)
	if !d.patch(id) {
		pass.Removed, pass.Err = d.serve(id)
	}
	_, now := d.find(id)
	pass.Skipped = now.refetchDue
	return pass
}

// patch serves the ports that changed, in the same time in a network of any size. It reports false if that is not enough.
func (d *Distributed) patch(id neutron.ID) bool {
	now := d.takeChangedPorts(id)
	if !now.patchable || len(now.changedPorts) == 0 {
		return false
	}
	for portID := range now.changedPorts {
		port := d.store.Port(id, portID).Port
		if port != nil && d.options.Host.Plugged(port.MAC) != slices.Contains(now.local, port.MAC) {
			return false
		}
		for _, i := range now.open {
			if d.options.Guests.SetPort(i.key(), portID, port) != nil {
				return false
			}
		}
	}
	return true
}

func (d *Distributed) takeChangedPorts(id neutron.ID) (now distributedNetwork) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if n := d.networks[id]; n != nil {
		now = *n
		n.changedPorts = nil
	}
	return now
}

// find returns a network's entry, which is nil if it has none, and a copy of it.
func (d *Distributed) find(id neutron.ID) (*distributedNetwork, distributedNetwork) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if n := d.networks[id]; n != nil {
		return n, *n
	}
	return nil, distributedNetwork{}
}

// serve makes a network's sockets match its interfaces, and reports whether the last of those has gone.
func (d *Distributed) serve(id neutron.ID) (gone bool, err error) {
	n, _ := d.find(id)
	if n == nil {
		return true, nil
	}
	now, v, ports := d.beginServe(id, n)
	var open, vanished []routerInterface
	for _, i := range now.interfaces {
		if v.Network == nil || !store.WantsDHCP(v.Network) {
			continue
		}
		network := &guest.Network{Network: *v.Network, Settings: d.options.GuestSettings, Addresses: i.Addresses, LocalMACs: now.local}
		failure := d.options.Guests.Serve(monitor.Endpoint{
			Endpoint: guest.Endpoint{Key: i.key(), Unconfirmed: !v.Confirmed() || i.restored, Network: network}, Ports: ports,
		})
		if errors.Is(failure, fs.ErrNotExist) && i.restored {
			vanished = append(vanished, i)
			continue
		}
		open = append(open, i)
		err = errors.Join(err, failure)
	}
	for _, i := range now.open {
		if !slices.ContainsFunc(open, i.same) {
			d.options.Guests.Stop(i.key())
		}
	}

	d.mu.Lock()
	defer d.mu.Unlock()
	n.open = open
	n.patchable = n.patchable && err == nil
	n.interfaces = slices.DeleteFunc(slices.Clone(n.interfaces), func(i routerInterface) bool {
		return i.restored && (slices.ContainsFunc(vanished, i.same) || v.Confirmed() && !store.WantsDHCP(v.Network))
	})
	gone = len(n.interfaces) == 0 && len(open) == 0
	if gone {
		delete(d.networks, id)
		d.store.Unschedule(id, d.store.Now())
		d.store.Forget(id)
	}
	return gone, err
}

func (i routerInterface) same(other routerInterface) bool {
	return i.Router == other.Router && i.Port == other.Port
}
