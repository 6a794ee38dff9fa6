package dhcp

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"netagent/internal/panics"
	"netagent/internal/queue"
	"netagent/pkg/dhcp/store"
	guestdhcp "netagent/pkg/guest/dhcp"
	"netagent/pkg/guest/model"
	"netagent/pkg/guest/monitor"
	"netagent/pkg/inspect"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
	"netagent/pkg/state"
)

const (
	savedDistributed = "distributed-dhcp"
	// refetchPause merges a burst of hints, each of which makes every compute host ask for the whole network.
	refetchPause = 250 * time.Millisecond
	// orphanCheck is how often a saved interface that no router has claimed is looked for.
	orphanCheck = time.Minute
)

// Distributed answers DHCPv4 on the interfaces of this host's distributed routers, for the machines that are plugged
// into this host. It needs no DHCP port and no DHCP role, and changes nothing on the host. Its methods are safe for
// concurrent use.
type Distributed struct {
	options Options
	// queue opens and closes sockets, and never waits for the server. fetches does that.
	queue, fetches *queue.Queue[neutron.ID]
	ledger         *inspect.Ledger
	saver          *saver[savedDistributedNetwork]
	dhcp           *guestdhcp.Service

	mutex    sync.Mutex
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
	outdated  bool
	fetchedAt time.Time
	// fetching is set during a fetch, and fetchErr is why the last one failed.
	fetching bool
	fetchErr error
	// open are the interfaces that have sockets. Only the network's worker uses it.
	open []routerInterface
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

// savedDistributedNetwork is the format of distributed DHCP's saved state. See docs/json.md.
type savedDistributedNetwork struct {
	Network    neutron.Network   `json:"network"`
	Interfaces []routerInterface `json:"interfaces"`
}

// NewDistributed returns a service that does nothing until Run. Of the server it asks only Network. Of the settings it
// reads Workers and those that guests can see, which should be the central DHCP agents'.
func NewDistributed(options Options) *Distributed {
	d := &Distributed{
		options: options, queue: queue.New[neutron.ID](), fetches: queue.New[neutron.ID](),
		dhcp:     guestdhcp.New(guestdhcp.Options{Logger: options.Logger}),
		ledger:   inspect.NewLedger("distributed-dhcp", kindNetwork, options.Logger),
		networks: map[neutron.ID]*distributedNetwork{}, networksOf: map[neutron.ID][]neutron.ID{},
	}
	d.saver = newSaver(options, savedDistributed, d.record)
	return d
}

// Run serves from saved state at once, and returns nil when ctx ends. A Distributed runs once.
func (d *Distributed) Run(ctx context.Context) error {
	d.restore()
	runLoops(ctx, loops{
		"distributed DHCP's saver":   d.saver.run,
		"distributed DHCP's fetches": func(ctx context.Context) { d.fetches.Work(ctx, d.options.Workers+1, 1, d.fetchWork) },
		"distributed DHCP's sockets": func(ctx context.Context) { d.queue.Work(ctx, d.options.Workers, 1, d.work) },
	})
	d.saver.flush()
	d.dhcp.Close()
	return nil
}

// SetInterfaces gives the interfaces of a local distributed router, after each apply of it, and none when it has gone.
// It returns at once.
func (d *Distributed) SetInterfaces(router neutron.ID, ports []neutron.RouterPort) {
	d.mutex.Lock()
	defer d.mutex.Unlock()
	for _, id := range d.networksOf[router] {
		if n := d.networks[id]; n != nil {
			n.interfaces = slices.DeleteFunc(slices.Clone(n.interfaces), func(i routerInterface) bool { return i.Router == router })
			d.queue.Add(id, queue.Live)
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
			n.outdated = true
			d.fetches.Add(p.NetworkID, queue.Live)
		}
		d.queue.Add(p.NetworkID, queue.Live)
	}
}

func (d *Distributed) attach(id neutron.ID, added routerInterface) *distributedNetwork {
	n := cmp.Or(d.networks[id], &distributedNetwork{})
	n.interfaces = append(slices.Clone(n.interfaces), added)
	slices.SortFunc(n.interfaces, func(a, b routerInterface) int { return cmp.Compare(a.Port, b.Port) })
	d.networks[id], d.networksOf[added.Router] = n, append(d.networksOf[added.Router], id)
	return n
}

// Notify takes neutron.PortTouched, NetworkTouched and ResyncNeeded as hints to fetch again. It returns at once.
func (d *Distributed) Notify(notice neutron.Notice) {
	d.mutex.Lock()
	defer d.mutex.Unlock()
	switch notice := notice.(type) {
	case neutron.ResyncNeeded:
		ids := slices.Collect(maps.Keys(d.networks))
		d.ledger.SyncAsking()
		d.ledger.SyncListed(ids)
		for _, id := range ids {
			d.outdate(id, queue.Resync)
		}
	case neutron.NetworkTouched:
		d.outdate(notice.ID, queue.Live)
	case neutron.PortTouched:
		if notice.NetworkID != "" {
			d.outdate(notice.NetworkID, queue.Live)
			return
		}
		for id, n := range d.networks {
			if n.model != nil && n.model.Host(notice.ID) != nil {
				d.outdate(id, queue.Live)
			}
		}
	}
}

func (d *Distributed) outdate(id neutron.ID, priority queue.Priority) {
	n := d.networks[id]
	if n == nil {
		return
	}
	if pause := refetchPause - time.Since(n.fetchedAt); pause <= 0 {
		d.fetches.Add(id, priority)
	} else if !n.outdated || priority == queue.Resync {
		panics.AfterFunc(pause, "the pause between two fetches", func() { d.fetches.Add(id, priority) })
	}
	n.outdated = true
}

func (d *Distributed) work(_ context.Context, ids []neutron.ID, _ queue.Priority) map[neutron.ID]error {
	failed := map[neutron.ID]error{}
	for _, id := range ids {
		pass := inspect.Pass{Began: time.Now()}
		failed[id] = panics.Catch(func() (err error) {
			pass.Removed, err = d.serve(id)
			return err
		})
		_, now := d.find(id)
		// While the server is being asked, open sockets do not tell how the network fares.
		if pass.Err = errors.Join(now.fetchErr, failed[id]); pass.Err != nil || !now.outdated && !now.fetching {
			d.ledger.Record(id, pass)
		}
		d.saver.touch(id)
	}
	return failed
}

// find returns a network's entry, which is nil if it has none, and a copy of it.
func (d *Distributed) find(id neutron.ID) (n *distributedNetwork, now distributedNetwork) {
	d.mutex.Lock()
	defer d.mutex.Unlock()
	if n = d.networks[id]; n != nil {
		now = *n
	}
	return n, now
}

// serve makes a network's sockets match its interfaces, and reports whether the last of those has gone.
func (d *Distributed) serve(id neutron.ID) (gone bool, err error) {
	n, now := d.find(id)
	if n == nil {
		return true, nil
	}
	var open, vanished []routerInterface
	for _, i := range now.interfaces {
		if now.data == nil || !store.WantsDHCP(now.data) {
			continue
		}
		failure := d.dhcp.Serve(guestdhcp.Endpoint{
			Namespace: monitor.Namespace(i.namespace()), Device: i.device(), Network: now.model, Gateways: i.Addresses,
			Unconfirmed: !now.confirmed || i.restored, Answers: func(mac neutron.MAC) bool { return d.options.Host.Plugged(mac) },
		})
		if errors.Is(failure, fs.ErrNotExist) && i.restored {
			vanished = append(vanished, i)
			continue
		}
		open, err = append(open, i), errors.Join(err, failure)
	}
	for _, i := range now.open {
		if !slices.ContainsFunc(open, i.same) {
			d.dhcp.Stop(monitor.Namespace(i.namespace()), i.device())
		}
	}

	d.mutex.Lock()
	defer d.mutex.Unlock()
	n.open = open
	n.interfaces = slices.DeleteFunc(slices.Clone(n.interfaces), func(i routerInterface) bool {
		return i.restored && (slices.ContainsFunc(vanished, i.same) || now.confirmed && !store.WantsDHCP(now.data))
	})
	if gone = len(n.interfaces) == 0 && len(open) == 0; gone {
		delete(d.networks, id)
	}
	return gone, err
}

func (i routerInterface) same(other routerInterface) bool {
	return i.Router == other.Router && i.Port == other.Port
}

func (d *Distributed) record(id neutron.ID) (record *savedDistributedNetwork, decided bool) {
	d.mutex.Lock()
	defer d.mutex.Unlock()
	n := d.networks[id]
	if n == nil || n.data == nil {
		return nil, true
	}
	return &savedDistributedNetwork{*n.data, n.interfaces}, true
}

func (d *Distributed) restore() {
	all := state.Load[savedDistributedNetwork](d.options.Store, savedDistributed)
	for id, saved := range all {
		err := panics.Catch(func() error {
			d.enter(id, saved)
			gone, err := d.serve(id)
			if !gone {
				d.ledger.Restored(id)
			}
			return err
		})
		if err != nil {
			d.options.Logger.Warn("the network waits for the server: saved state cannot serve it", kindNetwork, id, "error", err)
		}
		d.saver.loaded(id, &saved)
		d.saver.touch(id)
	}
	if len(all) > 0 {
		panics.AfterFunc(orphanCheck, "the look for routers that went", d.checkOrphans)
	}
}

func (d *Distributed) enter(id neutron.ID, saved savedDistributedNetwork) {
	built := model.New(saved.Network, neutron.Port{}, d.options.forModel())
	d.mutex.Lock()
	defer d.mutex.Unlock()
	for _, i := range saved.Interfaces {
		if i.restored = true; len(i.Addresses) > 0 && !slices.Contains(d.networksOf[i.Router], id) {
			d.attach(id, i)
		}
	}
	if n := d.networks[id]; n != nil {
		n.data, n.model = &saved.Network, built
	}
}

// checkOrphans closes the sockets of routers that were removed without a word to us, which would keep their
// namespaces alive. It stops once every saved interface is accounted for.
func (d *Distributed) checkOrphans() {
	d.mutex.Lock()
	defer d.mutex.Unlock()
	again := false
	for id, n := range d.networks {
		if slices.ContainsFunc(n.interfaces, func(i routerInterface) bool { return i.restored }) {
			if again = true; n.confirmed {
				d.queue.Add(id, queue.Repair)
			}
		}
	}
	if again {
		panics.AfterFunc(orphanCheck, "the look for routers that went", d.checkOrphans)
	}
}
