package dvr

import (
	"context"
	"reflect"
	"slices"
	"sync"

	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// fipNamespace is shared by the distributed routers on one external network.
type fipNamespace struct {
	node    *Node
	network neutron.ID
	name    spec.Namespace

	// mu is held through each change, and for every method. It comes after a router's key, and before the host's
	// lock of a namespace.
	mu sync.Mutex
	// shares are in the order of their last change.
	shares []share
	// settled is true while the last apply had every share, and succeeded.
	settled bool
}

type share struct {
	router neutron.ID
	*plan.FIPShare
}

func (f *fipNamespace) put(router neutron.ID, wanted *plan.FIPShare) {
	unchanged := func(s share) bool { return s.router == router && reflect.DeepEqual(s.FIPShare, wanted) }
	if !slices.ContainsFunc(f.shares, unchanged) {
		f.drop(router)
		f.shares = append(f.shares, share{router, wanted})
	}
}

func (f *fipNamespace) drop(router neutron.ID) {
	f.shares = slices.DeleteFunc(f.shares, func(s share) bool { return s.router == router })
	f.settled = false
}

func (f *fipNamespace) hasDevice(name string) bool {
	_, err := namespace.FindDevice(f.name, name)
	return err == nil
}

// plan returns nil if there is nothing to apply, and then says whether the namespace is still in use. A plan is
// complete if it has every share.
func (f *fipNamespace) plan() (planned *spec.Plan, complete, used bool, err error) {
	observed, err := netutil.Observe(f.name)
	if err := namespace.IgnoreMissing(err); err != nil {
		return nil, false, true, err
	}
	inKernel := plan.SharesInKernel(observed)
	var kept, present []*plan.FIPShare
	for _, s := range f.shares {
		// A share whose veth is missing waits for its router's apply.
		if inKernel[s.Link.Name] != nil {
			present = append(present, s.FIPShare)
			delete(inKernel, s.Link.Name)
		}
	}
	for _, r := range f.node.Routers() {
		if r.shareKnown.Load() {
			continue
		}
		if standing := inKernel[plan.FPRDevice(r.id)]; standing != nil {
			kept = append(kept, standing)
		}
	}
	if len(f.shares) == 0 {
		return nil, false, len(kept) > 0, nil
	}
	whole := plan.BuildFIPNamespace(f.shares[len(f.shares)-1].Port, append(kept, present...))
	return &whole, len(present) == len(f.shares), true, nil
}

func (f *fipNamespace) apply(ctx context.Context) ([]spec.Change, error) {
	host := f.node.Host
	planned, complete, used, err := f.plan()
	f.settled = false
	switch {
	case !used:
		return host.Remove(ctx, f.name)
	case planned == nil:
		return nil, err
	}
	host.Watch(f.name, func() { f.node.queue.AddDrift(f.network) })
	changes, err := host.Apply(ctx, *planned)
	f.settled = complete && err == nil
	return changes, err
}
