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
	// inKernel are the shares whose veths the last apply found, by device, and those that patches have added. It is nil if
	// the kernel must be read again.
	inKernel map[string]*plan.FIPShare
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

// observe takes a missing namespace for an empty one.
func (f *fipNamespace) observe() (map[string]*plan.FIPShare, error) {
	observed, err := netutil.Observe(f.name)
	if err := namespace.IgnoreMissing(err); err != nil {
		return nil, err
	}
	return plan.SharesInKernel(observed), nil
}

// standingShare is for a router that has had no apply yet. Unlike the other methods, it takes mu.
func (f *fipNamespace) standingShare(device string) (*plan.FIPShare, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.inKernel != nil {
		return f.inKernel[device], nil
	}
	inKernel, err := f.observe()
	return inKernel[device], err
}

// plan returns nil if there is nothing to apply, and then says whether the namespace is still in use. A plan is
// complete if it has every share.
func (f *fipNamespace) plan(inKernel map[string]*plan.FIPShare) (planned *spec.Plan, complete, used bool) {
	var kept, present []*plan.FIPShare
	hasShare := make(map[neutron.ID]bool, len(f.shares))
	for _, s := range f.shares {
		hasShare[s.router] = true
		// A share whose veth is missing waits for its router's apply.
		if inKernel[s.Link.Name] != nil {
			present = append(present, s.FIPShare)
		}
	}
	for _, r := range f.node.Routers() {
		if r.shareKnown.Load() || hasShare[r.id] {
			continue
		}
		if standing := inKernel[plan.FPRDevice(r.id)]; standing != nil {
			kept = append(kept, standing)
		}
	}
	if len(f.shares) == 0 {
		return nil, false, len(kept) > 0
	}
	whole := plan.BuildFIPNamespace(f.shares[len(f.shares)-1].Port, append(kept, present...))
	return &whole, len(present) == len(f.shares), true
}

func (f *fipNamespace) apply(ctx context.Context) (changes []spec.Change, err error) {
	host := f.node.Host
	f.settled = false
	f.inKernel, err = f.observe()
	if err != nil {
		return nil, err
	}
	planned, complete, used := f.plan(f.inKernel)
	switch {
	case !used:
		f.inKernel = nil
		return host.Remove(ctx, f.name)
	case planned == nil:
		return nil, nil
	}
	host.Watch(f.name, func() { f.node.queue.AddDrift(f.network) })
	changes, err = host.Apply(ctx, *planned)
	f.settled = complete && err == nil
	return changes, err
}

// patch is apply without a look at the other routers' shares, where that will do.
func (f *fipNamespace) patch(ctx context.Context) ([]spec.Change, error) {
	if f.inKernel == nil || len(f.shares) == 0 {
		return f.apply(ctx)
	}
	for _, s := range f.shares {
		if f.inKernel[s.Link.Name] == nil && f.hasDevice(s.Link.Name) {
			f.inKernel[s.Link.Name] = s.FIPShare
		}
	}
	planned, complete, _ := f.plan(f.inKernel)
	patched, done := f.node.Host.Patch(ctx, *planned)
	if done {
		f.settled = complete
		return patched, nil
	}
	changes, err := f.apply(ctx)
	return append(patched, changes...), err
}
