package dhcp

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"netagent/internal/panics"
	"netagent/internal/queue"
	"netagent/pkg/dhcp/store"
	"netagent/pkg/neutron"
	"netagent/pkg/reconcile"
)

// refetchInterval merges a burst of hints, each of which makes every compute host ask for the whole network.
const refetchInterval = 250 * time.Millisecond

// Notify takes neutron.PortTouched, and NetworkTouched and ResyncNeeded as hints to fetch again. It returns at once.
func (d *Distributed) Notify(notice neutron.Notice) {
	d.mu.Lock()
	defer d.mu.Unlock()
	switch notice := notice.(type) {
	case neutron.ResyncNeeded:
		d.loop.Sync()
	case neutron.NetworkTouched:
		d.refetch(notice.ID)
	case neutron.PortTouched:
		switch {
		case notice.NetworkID == "":
			id := d.store.NetworkOf(notice.ID)
			d.followPort(id, notice.ID, d.store.RemovePort(id, notice.ID))
		case notice.Port == nil:
			d.refetch(notice.NetworkID)
		default:
			d.followPort(notice.NetworkID, notice.ID, d.store.PutPort(new(store.SavedFields(*notice.Port))))
		}
	}
}

// followPort acts on a port that the store has taken. It needs d.mu.
func (d *Distributed) followPort(id, port neutron.ID, change store.PortChange) {
	n := d.networks[id]
	if n == nil {
		return
	}
	if change.NeedsFetch || hintsAtSubnets(d.store.View(id).Network, change) {
		d.refetch(id)
	}
	if n.changedPorts == nil {
		n.changedPorts = map[neutron.ID]bool{}
	}
	n.changedPorts[port] = true
	d.loop.Apply(id, queue.Live)
}

// hintsAtSubnets reports whether a port's change may be the sign of a subnet that came or went. The notice of one that
// went names no network.
func hintsAtSubnets(network *neutron.Network, change store.PortChange) bool {
	before, after := change.Before, change.After
	if after == nil {
		return store.IsServicePort(before)
	}
	left := func(was neutron.FixedIP) bool {
		return !slices.ContainsFunc(after.FixedIPs, func(ip neutron.FixedIP) bool { return ip.SubnetID == was.SubnetID })
	}
	return network != nil && !store.KnowsSubnets(network, after) || before != nil && slices.ContainsFunc(before.FixedIPs, left)
}

// refetch needs d.mu.
func (d *Distributed) refetch(id neutron.ID) {
	n := d.networks[id]
	if n == nil || n.refetchDue {
		return
	}
	delay := refetchInterval - time.Since(n.fetchedAt)
	if delay <= 0 {
		d.loop.Fetch(id, queue.Live)
		return
	}
	n.refetchDue = true
	panics.AfterFunc(delay, "the pause between two fetches", func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		n.refetchDue = false
		d.loop.Fetch(id, queue.Live)
	})
}

// list asks the server nothing: the routers say which networks are here.
func (d *Distributed) list(context.Context, []neutron.ID) (reconcile.Listing, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	return reconcile.Listing{Fetch: slices.Collect(maps.Keys(d.networks))}, nil
}

// beginFetch returns nil if the network has gone.
func (d *Distributed) beginFetch(id neutron.ID) *distributedNetwork {
	d.mu.Lock()
	defer d.mu.Unlock()
	n := d.networks[id]
	if n != nil {
		n.fetchedAt = time.Now()
	}
	return n
}

func (d *Distributed) fetch(ctx context.Context, request *reconcile.Request) error {
	id := request.IDs[0]
	n := d.beginFetch(id)
	if n == nil {
		return nil
	}
	began := d.store.Now()
	data, err := d.source.network(ctx, id)
	if errors.Is(err, neutron.ErrNotFound) {
		data = neutron.Network{ID: id}
	} else if err != nil {
		return fmt.Errorf("fetch the network: %w", err)
	}
	for i, p := range data.Ports {
		data.Ports[i] = store.SavedFields(p)
	}

	d.mu.Lock()
	defer d.mu.Unlock()
	d.store.Merge(data, began)
	n.patchable = false
	return nil
}
