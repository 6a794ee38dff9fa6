package dvr

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"netagent/internal/queue"
	"netagent/pkg/guest"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// Router is the distributed part of a router. Every router has one, since it may have been distributed before. The
// methods about fetches and notices may be called from any goroutine; the rest are for whoever has the router's key.
type Router struct {
	node *Node
	id   neutron.ID

	// wanted is nil until the router is fetched.
	wanted atomic.Pointer[wanted]
	// shareKnown is set once an apply has given the router its share of a fip- namespace, or found that it has none.
	// Until then, the share that the kernel shows is kept.
	shareKnown atomic.Bool

	mu      sync.Mutex
	subnets map[neutron.ID]*subnetNeighbours
	// fetches counts those in flight, which may need subnets that wanted lacks.
	fetches int

	link *plan.FIPLink
	// fip is where the router has a share.
	fip *fipNamespace
	// firstVeth is set if the last Join found no veth, and none that an earlier apply had configured.
	firstVeth bool
}

type wanted struct {
	router       *neutron.Router
	agentGateway *neutron.RouterPort
}

// NewRouter returns a router that is not fetched yet.
func (n *Node) NewRouter(id neutron.ID) *Router { return &Router{node: n, id: id} }

// Fetched takes the server's latest word: the router, or nil if it does not belong here, and this host's port on its
// external network, if it needs one.
func (r *Router) Fetched(router *neutron.Router, agentGateway *neutron.RouterPort) {
	r.wanted.Store(&wanted{router, agentGateway})
	r.node.releaseDue.Store(true)
}

// Resolve gives a plan its neighbours, and its link to the fip- namespace.
func (r *Router) Resolve(router *neutron.Router, agentGateway *neutron.RouterPort, into *plan.Resolved) (err error) {
	if router.Distributed {
		into.Neighbours = r.Neighbours()
	}
	if agentGateway != nil {
		into.FIPLink, err = r.numberLink(router, agentGateway)
		if err != nil {
			return fmt.Errorf("number the link to the external network: %w", err)
		}
	}
	r.link = into.FIPLink
	return nil
}

// Join enters the router's share, which may be nil, and runs the apply that has the router's veth end in the fip-
// namespace. While a veth is being made, no other apply may run that would take it for a stray.
func (r *Router) Join(ctx context.Context, share *plan.FIPShare, applyRouter func() ([]spec.Change, error)) (changes []spec.Change, err error) {
	if share == nil {
		r.leave()
		return applyRouter()
	}
	fip := r.node.fipNamespace(share.Port.NetworkID)
	if r.fip != fip {
		r.leave()
		r.fip = fip
	}
	fip.mu.Lock()
	unlock := sync.OnceFunc(fip.mu.Unlock)
	defer unlock()
	fip.put(r.id, share)
	if !fip.hasDevice("lo") {
		changes, err = fip.apply(ctx)
	}
	r.firstVeth = false
	switch {
	case fip.hasDevice(share.Link.Name):
		unlock()
	case fip.inKernel[share.Link.Name] == nil:
		r.firstVeth = true
	default:
		fip.inKernel = nil
	}
	routerChanges, routerErr := applyRouter()
	return append(changes, routerChanges...), errors.Join(err, routerErr)
}

// leave comes before the router's veth goes, which would look like damage.
func (r *Router) leave() {
	fip := r.fip
	if fip == nil {
		return
	}
	r.fip = nil
	fip.mu.Lock()
	defer fip.mu.Unlock()
	fip.drop(r.id)
	r.node.queue.Add(fip.network, queue.Live)
}

// ApplyShare follows Join or Stop, once the router's veth is as it should be. Set replugged if that veth may be new.
func (r *Router) ApplyShare(ctx context.Context, replugged bool) ([]spec.Change, error) {
	defer r.shareKnown.Store(true)
	if r.fip == nil {
		return nil, nil
	}
	r.fip.mu.Lock()
	defer r.fip.mu.Unlock()
	switch {
	case replugged && !r.firstVeth:
		return r.fip.apply(ctx)
	case replugged || !r.fip.settled:
		return r.fip.patch(ctx)
	}
	return nil, nil
}

// Stop comes before the removal of the router's namespace.
func (r *Router) Stop() {
	r.node.Guests.StopOthers(guest.Holders, plan.RouterNamespace(r.id))
	r.leave()
	r.link = nil
}
