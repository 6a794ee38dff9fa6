// Package dvr holds what only distributed routers need: the fip- namespaces that they share, the numbers of their
// links to those, and their neighbour entries.
package dvr

import (
	"context"
	"errors"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"netagent/internal/queue"
	"netagent/internal/wait"
	"netagent/pkg/guest/monitor"
	"netagent/pkg/l3/dvr/alloc"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
	"netagent/pkg/reconcile"
	"netagent/pkg/state"
)

// Options configure a Node.
type Options struct {
	Server   neutron.L3Server
	Host     *netutil.Host
	Guests   *monitor.Monitor
	HostName string
	Store    *state.Store
	// Loop is the routers'.
	Loop *reconcile.Loop
	// Routers lists every router that the role knows, of whatever kind. One that is not fetched yet may be distributed.
	Routers func() []*Router
}

// Node is what a host's distributed routers share. It may be used from any goroutine.
//
// A router's apply writes its share of a fip- namespace at once, so that it can report its floating IPs. Repairs and
// removals go by the node's queue.
type Node struct {
	Options
	linkSubnets *alloc.Pool[neutron.ID, netip.Prefix]
	priorities  *alloc.Pool[netip.Addr, uint32]
	queue       *queue.Queue[neutron.ID]
	// releaseDue is set by each answer of the server, which may have set numbers free.
	releaseDue atomic.Bool

	mu sync.Mutex
	// fipNamespaces are by external network, and never deleted: a host sees few.
	fipNamespaces map[neutron.ID]*fipNamespace
}

// NewNode returns a node that repairs and removes nothing until Run.
func NewNode(options Options) *Node {
	return &Node{
		Options:       options,
		linkSubnets:   alloc.LinkSubnets(options.Store),
		priorities:    alloc.Priorities(options.Store),
		queue:         queue.New[neutron.ID](),
		fipNamespaces: map[neutron.ID]*fipNamespace{},
	}
}

// Run repairs and removes fip- namespaces until ctx ends.
func (n *Node) Run(ctx context.Context) {
	graced, cancel := wait.WithGrace(ctx)
	defer cancel()
	n.queue.Work(ctx, 1, 1, func(_ context.Context, networks []neutron.ID, priority queue.Priority) map[neutron.ID]error {
		began := time.Now()
		repair := priority == queue.Repair
		changes, err := n.Apply(graced, networks[0], repair)
		n.Loop.RecordShared(string(plan.FIPNamespace(networks[0])), reconcile.Pass{Began: began, Changes: changes, Repair: repair, Err: err})
		return map[neutron.ID]error{networks[0]: err}
	})
}

// Stuck lists the external networks whose apply is past its deadline.
func (n *Node) Stuck() []neutron.ID { return n.queue.Stuck() }

func (n *Node) fipNamespace(network neutron.ID) *fipNamespace {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.fipNamespaces[network] == nil {
		n.fipNamespaces[network] = &fipNamespace{node: n, network: network, name: plan.FIPNamespace(network)}
	}
	return n.fipNamespaces[network]
}

// Networks lists the external networks that have had a namespace here.
func (n *Node) Networks() []neutron.ID {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.Sorted(maps.Keys(n.fipNamespaces))
}

// Adopt enters the namespaces that a full sync saw before it asked the server.
func (n *Node) Adopt(networks []neutron.ID) {
	for _, network := range networks {
		n.fipNamespace(network)
	}
}

// Sweep has each namespace looked at, and removed if its last router has gone.
func (n *Node) Sweep() { n.queue.AddAll(n.Networks(), queue.Resync) }

// Apply makes a network's namespace what its routers' shares say. A repair that is not enough goes on to the routers,
// which own the veths.
func (n *Node) Apply(ctx context.Context, network neutron.ID, repair bool) ([]spec.Change, error) {
	fip := n.fipNamespace(network)
	fip.mu.Lock()
	defer fip.mu.Unlock()
	changes, err := fip.apply(ctx)
	if repair && !fip.settled {
		for _, share := range fip.shares {
			n.Loop.Apply(share.router, queue.Repair)
		}
	}
	return changes, err
}

// Diff lists what Apply would change.
func (n *Node) Diff(ctx context.Context, network neutron.ID) ([]spec.Change, error) {
	fip := n.fipNamespace(network)
	fip.mu.Lock()
	defer fip.mu.Unlock()
	inKernel, err := fip.observe()
	if err != nil {
		return nil, err
	}
	planned, _, _ := fip.plan(inKernel)
	if planned == nil {
		return nil, nil
	}
	return n.Host.Diff(ctx, *planned)
}

// SaveNumbers writes the files that a stock agent would need after a hand-back. It releases only what no router may
// claim, so nothing while one is not fetched yet.
func (n *Node) SaveNumbers() error {
	if n.releaseDue.Swap(false) {
		n.releaseNumbers()
	}
	return errors.Join(n.linkSubnets.Save(), n.priorities.Save())
}

func (n *Node) releaseNumbers() {
	linked := map[neutron.ID]bool{}
	floatingIPs := make(map[netip.Addr]bool, n.priorities.Len())
	for _, r := range n.Routers() {
		switch wanted := r.wanted.Load(); {
		case wanted == nil:
			return
		case wanted.agentGateway != nil:
			linked[r.id] = true
			for _, floating := range wanted.router.FloatingIPs {
				floatingIPs[floating.Address] = true
			}
		}
	}
	n.linkSubnets.Keep(func(id neutron.ID) bool { return linked[id] })
	n.priorities.Keep(func(address netip.Addr) bool { return floatingIPs[address] })
}
