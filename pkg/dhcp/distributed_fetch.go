package dhcp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"netagent/internal/panics"
	"netagent/internal/queue"
	"netagent/pkg/dhcp/store"
	"netagent/pkg/guest/model"
	"netagent/pkg/neutron"
)

func (d *Distributed) fetchWork(ctx context.Context, ids []neutron.ID, priority queue.Priority) map[neutron.ID]error {
	failed := map[neutron.ID]error{}
	for _, id := range ids {
		if n := d.beginFetch(id); n != nil {
			err := panics.Catch(func() error { return d.fetch(ctx, id, n) })
			d.endFetch(n, err)
			failed[id] = retryInBackground(d.fetches, id, priority, err)
		}
		d.queue.Add(id, priority)
	}
	return failed
}

// beginFetch returns nil if the network needs none.
func (d *Distributed) beginFetch(id neutron.ID) *distributedNetwork {
	d.mutex.Lock()
	defer d.mutex.Unlock()
	n := d.networks[id]
	if n == nil || !n.outdated {
		return nil
	}
	n.outdated, n.fetching, n.fetchedAt = false, true, time.Now()
	return n
}

func (d *Distributed) endFetch(n *distributedNetwork, err error) {
	d.mutex.Lock()
	defer d.mutex.Unlock()
	n.fetching, n.fetchErr = false, err
	n.outdated = n.outdated || err != nil
}

func (d *Distributed) fetch(ctx context.Context, id neutron.ID, n *distributedNetwork) error {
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
	built := model.New(data, neutron.Port{}, d.options.forModel())

	d.mutex.Lock()
	defer d.mutex.Unlock()
	n.data, n.model, n.confirmed = &data, built, true
	return nil
}
