package dhcp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"netagent/internal/panics"
	"netagent/internal/queue"
	"netagent/pkg/dhcp/store"
	"netagent/pkg/guest/model"
	"netagent/pkg/neutron"
	"netagent/pkg/reconcile"
)

// refetchInterval merges a burst of hints, each of which makes every compute host ask for the whole network.
const refetchInterval = 250 * time.Millisecond

// Notify takes neutron.PortTouched, NetworkTouched and ResyncNeeded as hints to fetch again. It returns at once.
func (d *Distributed) Notify(notice neutron.Notice) {
	d.mu.Lock()
	defer d.mu.Unlock()
	switch notice := notice.(type) {
	case neutron.ResyncNeeded:
		d.loop.Sync()
	case neutron.NetworkTouched:
		d.refetch(notice.ID)
	case neutron.PortTouched:
		if notice.NetworkID != "" {
			d.refetch(notice.NetworkID)
			return
		}
		for id, n := range d.networks {
			if n.model != nil && n.model.Host(notice.ID) != nil {
				d.refetch(id)
			}
		}
	}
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
	data, err := d.options.Server.Network(ctx, id)
	if errors.Is(err, neutron.ErrNotFound) {
		data = neutron.Network{ID: id}
	} else if err != nil {
		return fmt.Errorf("fetch the network: %w", err)
	}
	for i, p := range data.Ports {
		data.Ports[i] = store.SavedFields(p)
		data.Ports[i].RevisionNumber = 0
	}
	slices.SortFunc(data.Ports, func(a, b neutron.Port) int { return cmp.Compare(a.ID, b.ID) })
	built := model.New(data, neutron.Port{}, d.options.GuestSettings)

	d.mu.Lock()
	defer d.mu.Unlock()
	n.data = &data
	n.model = built
	n.confirmed = true
	return nil
}
