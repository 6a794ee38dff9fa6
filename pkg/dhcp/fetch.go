package dhcp

import (
	"context"
	"errors"
	"fmt"

	"netagent/pkg/dhcp/store"
	"netagent/pkg/neutron"
	"netagent/pkg/reconcile"
)

// onHost goes on after an error: a partial list only leaves some orphans in place.
func (a *Agent) onHost(ctx context.Context) ([]neutron.ID, error) {
	ids, err := a.networksOnHost(ctx)
	a.onHostFault.Note(err)
	return ids, nil
}

// list gets all networks with their ports, unless the host has too many. So most need no fetch.
func (a *Agent) list(ctx context.Context, onHost []neutron.ID) (listing reconcile.Listing, err error) {
	began := a.store.BeginSync()
	defer a.store.EndSync()
	a.started.Store(true)
	answer, err := a.source.activeNetworks(ctx)
	if err != nil {
		return listing, err
	}
	ids, unsure := a.store.MergeSync(answer, began, onHost)
	for _, id := range ids {
		n := a.find(id)
		if n != nil {
			n.dirty.Store(true)
		}
		if n != nil && a.needsFetch(n) {
			listing.Fetch = append(listing.Fetch, id)
		} else {
			listing.Apply = append(listing.Apply, id)
		}
	}
	if unsure {
		a.loop.Sync()
	}
	return listing, nil
}

// needsFetch reports whether a network is outdated, or has a DHCP port to settle or release.
func (a *Agent) needsFetch(n *network) bool {
	v := a.store.View(n.id)
	switch {
	case v.Scheduled && v.Outdated:
		return true
	case v.Unwanted():
		// A port is released only once it is unplugged.
		return n.removed.Load() && (len(n.deviceIDs.list()) > 0 || len(a.ownPorts(v)) > 0)
	}
	return a.needsSettling(n, v)
}

func (a *Agent) needsSettling(n *network, v store.View) bool {
	return v.Confirmed() && !v.Unwanted() && n.graces.Load() == 0 && !a.layOut(v).settled(v.Network)
}

// fetch gets a network if need be, and then settles or releases its DHCP ports. The server releases by device_id, so
// a release must not overlap a create or a claim: the loop never fetches one network twice at once.
func (a *Agent) fetch(ctx context.Context, request *reconcile.Request) error {
	n := a.find(request.IDs[0])
	if n == nil || a.store.View(n.id).OnlySaved {
		return nil // the full sync that is under way will queue a saved one
	}
	v, fresh := a.store.ViewForFetch(n.id)
	// A create that timed out may have run, so each attempt follows an answer of its own.
	if v.Scheduled && (v.Outdated || !fresh && a.needsSettling(n, v)) {
		if err := a.fetchNetwork(ctx, n.id); err != nil {
			return err
		}
		v, fresh = a.store.ViewForFetch(n.id)
	}
	switch {
	case v.Unwanted() && n.removed.Load():
		return a.releasePorts(ctx, n, v)
	case v.Unwanted() || !fresh || n.graces.Load() > 0:
		return nil
	}
	began := a.store.Now()
	err := a.settlePorts(ctx, n, v)
	if errors.Is(err, neutron.ErrNotScheduled) {
		a.store.Unschedule(n.id, began)
	}
	now := a.store.View(n.id)
	switch {
	case now.Unwanted():
		return nil
	case err == nil && !now.Outdated && a.needsSettling(n, now):
		return errors.New("the DHCP port changed again while it was put right")
	}
	return err
}

func (a *Agent) fetchNetwork(ctx context.Context, id neutron.ID) error {
	began := a.store.Now()
	answer, err := a.source.network(ctx, id)
	switch {
	case errors.Is(err, neutron.ErrNotFound):
		a.store.Unschedule(id, began)
	case err != nil:
		return fmt.Errorf("fetch the network: %w", err)
	default:
		a.store.Merge(answer, began)
	}
	return nil
}
