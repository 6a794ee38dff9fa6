package l3

import (
	"context"
	"maps"
	"reflect"
	"slices"
	"sync"
	"time"

	"netagent/internal/queue"
	"netagent/internal/wait"
	"netagent/pkg/inspect"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// externals keeps the fip- namespaces, each shared by the distributed routers on one external network. A router's
// pass applies its share at once, so that it can report its floating IPs. Repairs and removals go by a queue.
type externals struct {
	agent *Agent
	queue *queue.Queue[neutron.ID]

	mutex    sync.Mutex
	networks map[neutron.ID]*external
}

type external struct {
	id    neutron.ID
	mutex sync.Mutex
	// shares are in the order of their last change.
	shares []share
	// settled is true while the last apply had every share, and succeeded.
	settled bool
}

type share struct {
	router neutron.ID
	*plan.FIPShare
}

func newExternals(agent *Agent) *externals {
	return &externals{agent: agent, queue: queue.New[neutron.ID](), networks: map[neutron.ID]*external{}}
}

// lock returns a network with its mutex held. Entries are never deleted: a host sees few external networks.
func (e *externals) lock(id neutron.ID) *external {
	e.mutex.Lock()
	network := e.networks[id]
	if network == nil {
		network = &external{id: id}
		e.networks[id] = network
	}
	e.mutex.Unlock()
	network.mutex.Lock()
	return network
}

func (e *externals) all() []neutron.ID {
	e.mutex.Lock()
	defer e.mutex.Unlock()
	return slices.Sorted(maps.Keys(e.networks))
}

// found enters the namespaces that a full sync saw before it asked the server.
func (e *externals) found(ids []neutron.ID) {
	for _, id := range ids {
		e.lock(id).mutex.Unlock()
	}
}

// sweep has each namespace looked at, and removed if its last user has gone.
func (e *externals) sweep() { e.queue.AddAll(e.all(), queue.Resync) }

// join enters a router's share, and runs the apply that has the router's veth end in the namespace. While a veth
// is being made, no other apply may run that would take it for a stray.
func (e *externals) join(ctx context.Context, router neutron.ID, attachment *plan.FIPShare, applyRouter func(), done *outcome) {
	network := e.lock(attachment.Port.NetworkID)
	unlock := sync.OnceFunc(network.mutex.Unlock)
	defer unlock()
	unchanged := func(s share) bool { return s.router == router && reflect.DeepEqual(s.FIPShare, attachment) }
	if !slices.ContainsFunc(network.shares, unchanged) {
		network.drop(router)
		network.shares = append(network.shares, share{router, attachment})
	}
	ns := plan.FIPNamespace(network.id)
	if _, err := namespace.FindDevice(ns, "lo"); err != nil {
		done.add(e.apply(ctx, network))
	}
	if _, err := namespace.FindDevice(ns, attachment.Link.Name); err == nil {
		unlock()
	}
	applyRouter()
}

func (n *external) drop(router neutron.ID) {
	n.shares, n.settled = slices.DeleteFunc(n.shares, func(s share) bool { return s.router == router }), false
}

// attach follows join, once the router's veth exists. Set replugged if that veth may be new.
func (e *externals) attach(ctx context.Context, id neutron.ID, replugged bool) ([]spec.Change, error) {
	network := e.lock(id)
	defer network.mutex.Unlock()
	if network.settled && !replugged {
		return nil, nil
	}
	return e.apply(ctx, network)
}

func (e *externals) detach(router, id neutron.ID) {
	network := e.lock(id)
	defer network.mutex.Unlock()
	network.drop(router)
	e.queue.Add(id, queue.Live)
}

// plan returns nil if there is nothing to apply, and then says whether the namespace is still in use. A plan is
// complete if it has every share.
func (e *externals) plan(network *external) (planned *spec.Plan, complete, used bool, err error) {
	observed, err := netutil.Observe(plan.FIPNamespace(network.id))
	if err = unlessMissing(err); err != nil {
		return nil, false, true, err
	}
	found := plan.SharesInKernel(observed)
	var attachments, present []*plan.FIPShare
	for _, s := range network.shares {
		// A share whose veth is missing waits for its router's pass.
		if found[s.Link.Name] != nil {
			present = append(present, s.FIPShare)
			delete(found, s.Link.Name)
		}
	}
	for _, id := range e.agent.unattached() {
		if standing := found[plan.FPRDevice(id)]; standing != nil {
			attachments = append(attachments, standing)
		}
	}
	if len(network.shares) == 0 {
		return nil, false, len(attachments) > 0, nil
	}
	whole := plan.BuildFIPNamespace(network.shares[len(network.shares)-1].Port, append(attachments, present...))
	return &whole, len(present) == len(network.shares), true, nil
}

func (e *externals) apply(ctx context.Context, network *external) ([]spec.Change, error) {
	host, namespace := e.agent.options.Host, plan.FIPNamespace(network.id)
	planned, complete, used, err := e.plan(network)
	network.settled = false
	switch {
	case !used:
		return host.Remove(ctx, namespace)
	case planned == nil:
		return nil, err
	}
	host.Watch(namespace, func() { e.queue.AddDrift(network.id) })
	changes, err := host.Apply(ctx, *planned)
	network.settled = complete && err == nil
	return changes, err
}

func (e *externals) run(ctx context.Context) {
	e.queue.Work(ctx, 1, 1, func(ctx context.Context, ids []neutron.ID, priority queue.Priority) map[neutron.ID]error {
		ctx, cancel := wait.WithGrace(ctx)
		defer cancel()
		network, began := e.lock(ids[0]), time.Now()
		defer network.mutex.Unlock()
		changes, err := e.apply(ctx, network)
		e.agent.ledger.RecordShared(string(plan.FIPNamespace(network.id)), inspect.Pass{
			Began: began, Changes: changes, Repair: priority == queue.Repair, Err: err,
		})
		if !network.settled && priority == queue.Repair {
			for _, s := range network.shares {
				e.agent.applies.Add(s.router, queue.Repair)
			}
		}
		return map[neutron.ID]error{network.id: err}
	})
}

func (e *externals) diff(ctx context.Context, id neutron.ID) ([]spec.Change, error) {
	network := e.lock(id)
	defer network.mutex.Unlock()
	planned, _, _, err := e.plan(network)
	if planned == nil {
		return nil, err
	}
	return e.agent.options.Host.Diff(ctx, *planned)
}
