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
	"netagent/pkg/guest/model"
	"netagent/pkg/guest/monitor"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
	"netagent/pkg/reconcile"
)

// Distributed answers DHCPv4 on the interfaces of this host's distributed routers, for the machines that are plugged
// into this host. It needs no DHCP port and no DHCP role, and changes nothing on the host. Its methods are safe for
// concurrent use.
type Distributed struct {
	options Options
	loop    *reconcile.Loop
	saver   *reconcile.Saver[savedDistributedNetwork]

	mu       sync.Mutex
	networks map[neutron.ID]*distributedNetwork
	// networksOf lists the networks on which each router has an interface.
	networksOf map[neutron.ID][]neutron.ID
}

// distributedNetwork is a network with a local router on it. Its slices, data and model are replaced, never changed.
type distributedNetwork struct {
	interfaces []routerInterface
	// data is nil before the first answer, and confirmed is false while it is saved state.
	data      *neutron.Network
	model     *model.Network
	confirmed bool
	fetchedAt time.Time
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
	return spec.Namespace("qrouter-" + i.Router)
}

func (i routerInterface) device() string { return i.Port.Device("qr-") }

func (i routerInterface) key() guest.Key {
	return guest.Key{Service: guest.DistributedDHCP, Namespace: string(i.namespace()), Device: i.device()}
}

// NewDistributed returns a service that does nothing until Run. Of the server it asks only Network. Of the settings it
// reads Workers and those that guests can see, which should be the central DHCP agents'.
func NewDistributed(options Options) *Distributed {
	d := &Distributed{
		options:  options,
		networks: map[neutron.ID]*distributedNetwork{}, networksOf: map[neutron.ID][]neutron.ID{},
	}
	d.loop = reconcile.NewLoop(reconcile.Role{
		Name: "distributed-dhcp", Kind: kindNetwork, Logger: options.Logger,
		List: d.list, Fetch: d.fetch, Apply: d.apply,
		FetchWorkers: options.Workers + 1, ApplyWorkers: options.Workers, SyncBackoff: retry.Default(),
	})
	d.saver = reconcile.NewSaver(options.Store, savedDistributed, options.Logger, d.record)
	return d
}

// Run serves from saved state at once, and returns nil when ctx ends. A Distributed runs once.
func (d *Distributed) Run(ctx context.Context) error {
	d.restore()
	reconcile.Tasks{
		"distributed DHCP's loop": d.loop.Run, "distributed DHCP's saver": d.saver.Run, "the watch of local machines": d.followPlugs,
	}.Run(ctx)
	d.saver.Flush()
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
		for id, n := range d.snapshot() {
			if !slices.Equal(n.local, d.localMACs(n.data)) {
				d.loop.Apply(id, queue.Live)
			}
		}
	}
}

func (d *Distributed) localMACs(network *neutron.Network) (local []neutron.MAC) {
	if network == nil {
		return nil
	}
	for i := range network.Ports {
		if mac := network.Ports[i].MAC; d.options.Host.Plugged(mac) {
			local = append(local, mac)
		}
	}
	return local
}

// notePlugs records the local machines before they are served, so that followPlugs misses no change.
func (d *Distributed) notePlugs(n *distributedNetwork) distributedNetwork {
	d.mu.Lock()
	defer d.mu.Unlock()
	n.local = d.localMACs(n.data)
	return *n
}

func (d *Distributed) endpoint(n distributedNetwork, i routerInterface) monitor.Endpoint {
	network := &guest.Network{Network: *n.data, Settings: d.options.GuestSettings, Addresses: i.Addresses, LocalMACs: n.local}
	network.Network.Ports = nil
	endpoint := monitor.Endpoint{Endpoint: guest.Endpoint{Key: i.key(), Unconfirmed: !n.confirmed || i.restored, Network: network}}
	for at := range n.data.Ports {
		endpoint.Ports = append(endpoint.Ports, &n.data.Ports[at])
	}
	return endpoint
}

// SetInterfaces gives the interfaces of a local distributed router, after each apply of it, and none when it has gone.
// It returns at once.
func (d *Distributed) SetInterfaces(router neutron.ID, ports []neutron.RouterPort) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, id := range d.networksOf[router] {
		if n := d.networks[id]; n != nil {
			n.interfaces = slices.DeleteFunc(slices.Clone(n.interfaces), func(i routerInterface) bool { return i.Router == router })
			d.loop.Apply(id, queue.Live)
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
		n := d.attach(p.NetworkID, added)
		// The router's own port tells the model that the subnet has a router, and so where metadata is.
		if !n.confirmed || slices.ContainsFunc(added.Addresses, func(a netip.Addr) bool { return n.model.ByAddress(a) == nil }) {
			d.loop.Fetch(p.NetworkID, queue.Live)
		}
		d.loop.Apply(p.NetworkID, queue.Live)
	}
}

func (d *Distributed) attach(id neutron.ID, added routerInterface) *distributedNetwork {
	n := cmp.Or(d.networks[id], &distributedNetwork{})
	n.interfaces = append(slices.Clone(n.interfaces), added)
	slices.SortFunc(n.interfaces, func(a, b routerInterface) int { return cmp.Compare(a.Port, b.Port) })
	d.networks[id] = n
	d.networksOf[added.Router] = append(d.networksOf[added.Router], id)
	return n
}

func (d *Distributed) apply(_ context.Context, id neutron.ID, _ queue.Priority) reconcile.Pass {
	defer d.saver.Touch(id)
	gone, err := d.serve(id)
	_, now := d.find(id)
	return reconcile.Pass{Removed: gone, Skipped: now.refetchDue, Err: err}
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
	now := d.notePlugs(n)
	var open, vanished []routerInterface
	for _, i := range now.interfaces {
		if now.data == nil || !store.WantsDHCP(now.data) {
			continue
		}
		failure := d.options.Guests.Serve(d.endpoint(now, i))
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
	n.interfaces = slices.DeleteFunc(slices.Clone(n.interfaces), func(i routerInterface) bool {
		return i.restored && (slices.ContainsFunc(vanished, i.same) || now.confirmed && !store.WantsDHCP(now.data))
	})
	gone = len(n.interfaces) == 0 && len(open) == 0
	if gone {
		delete(d.networks, id)
	}
	return gone, err
}

func (i routerInterface) same(other routerInterface) bool {
	return i.Router == other.Router && i.Port == other.Port
}
