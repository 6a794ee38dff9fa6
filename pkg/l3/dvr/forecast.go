package dvr

import (
	"netagent/pkg/l3/plan"
	"netagent/pkg/neutron"
)

// Assume enters the router's share, which may be nil, for Diff alone. It is for a node that does not run.
func (r *Router) Assume(share *plan.FIPShare) {
	r.shareKnown.Store(true)
	if share == nil {
		return
	}
	fip := r.node.fipNamespace(share.Port.NetworkID)
	fip.mu.Lock()
	defer fip.mu.Unlock()
	fip.put(r.id, share)
}

// InUse is false if Apply would remove a network's namespace.
func (n *Node) InUse(network neutron.ID) bool {
	fip := n.fipNamespace(network)
	fip.mu.Lock()
	defer fip.mu.Unlock()
	inKernel, err := fip.observe()
	_, _, used := fip.plan(inKernel)
	return used || err != nil
}
