package dhcp

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"netagent/internal/panics"
	"netagent/internal/queue"
	"netagent/pkg/dhcp/store"
	"netagent/pkg/neutron"
)

// fetchState is what a network's two workers share: the one that asks the server, and the one that changes the host.
type fetchState struct {
	mu sync.Mutex
	// pending is set from the request of a fetch until one has succeeded.
	pending bool
	// err is why the last one failed.
	err error
	// deviceIDs are those under which the server may hold a port of ours. They outlast the ports of a network that goes.
	deviceIDs []string
}

// begin reports whether no fetch was pending before.
func (f *fetchState) begin() (first bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	first = !f.pending
	f.pending = true
	return first
}

func (f *fetchState) end(err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.pending, f.err = err != nil, err
}

func (f *fetchState) status() (pending bool, err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.pending, f.err
}

func (f *fetchState) noteDeviceID(id string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if !slices.Contains(f.deviceIDs, id) {
		f.deviceIDs = append(f.deviceIDs, id)
	}
}

func (f *fetchState) notedDeviceIDs() []string {
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.Clone(f.deviceIDs)
}

func (f *fetchState) dropDeviceID(id string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.deviceIDs = slices.DeleteFunc(f.deviceIDs, func(noted string) bool { return noted == id })
}

// noteDeviceIDs includes the segments that have no port yet, since a create that times out may have run.
func (a *Agent) noteDeviceIDs(n *network, l layout) {
	for _, s := range l.segments {
		n.fetch.noteDeviceID(s.deviceID(deviceID(a.options.HostName, n.id)))
	}
	for _, extra := range l.surplus {
		if a.owns(extra) {
			n.fetch.noteDeviceID(extra.DeviceID)
		}
	}
}

// needsServer reports whether a network has work for the fetch queue.
func (a *Agent) needsServer(n *network, v store.View) bool {
	switch {
	case v.Scheduled && v.Outdated:
		return true
	case v.Unwanted():
		// A port is given back only once it is unplugged.
		return n.bare.Load() && (len(n.fetch.notedDeviceIDs()) > 0 || len(a.ownPorts(v)) > 0)
	}
	return v.Confirmed() && n.graces.Load() == 0 && !a.layOut(v).settled(v.Network)
}

// requestFetch cuts the backoff of a failing fetch short, so it is for news.
func (a *Agent) requestFetch(id neutron.ID, priority queue.Priority) {
	if n := a.find(id); n != nil && a.started.Load() {
		n.fetch.begin()
		a.fetches.Add(id, priority)
	}
}

// fetchWork hands each network on to the apply queue, which also reports how the fetch went.
func (a *Agent) fetchWork(ctx context.Context, ids []neutron.ID, priority queue.Priority) map[neutron.ID]error {
	failed := map[neutron.ID]error{}
	for _, id := range ids {
		n := a.find(id)
		if n == nil {
			continue
		}
		n.fetch.begin()
		err := panics.Catch(func() error { return a.askServer(ctx, n) })
		n.fetch.end(err)
		a.queue.Add(id, priority)
		failed[id] = retryInBackground(a.fetches, id, priority, err)
	}
	return failed
}

// retryInBackground returns the error for the queue to retry, unless the fetch was live. Networks that time out again
// and again must not take the worker that is kept for live changes.
func retryInBackground(fetches *queue.Queue[neutron.ID], id neutron.ID, priority queue.Priority, err error) error {
	if err == nil || priority != queue.Live {
		return err
	}
	fetches.Add(id, queue.Resync)
	return nil
}

// askServer fetches a network if need be, and then settles or releases its DHCP ports.
func (a *Agent) askServer(ctx context.Context, n *network) error {
	if a.store.View(n.id).OnlySaved {
		return nil // the full sync that is under way will queue it
	}
	v, fresh := a.store.ViewForFetch(n.id)
	// A create that timed out may have run, so each attempt follows an answer of its own.
	if v.Scheduled && (v.Outdated || !fresh && !v.Unwanted() && a.needsServer(n, v)) {
		if err := a.fetchNetwork(ctx, n); err != nil {
			return err
		}
		v, fresh = a.store.ViewForFetch(n.id)
	}
	switch {
	case v.Unwanted() && n.bare.Load():
		return a.releasePorts(ctx, n, v)
	case v.Unwanted() || !fresh || n.graces.Load() > 0:
		return nil
	}
	l := a.layOut(v)
	a.noteDeviceIDs(n, l)
	began := a.store.Now()
	err := a.resolve(ctx, v, &l)
	if errors.Is(err, neutron.ErrNotScheduled) {
		a.store.Unschedule(n.id, began)
	}
	if now := a.store.View(n.id); now.Unwanted() {
		return nil
	} else if err == nil && now.Confirmed() && !now.Outdated && a.needsServer(n, now) {
		return errors.New("the DHCP port changed again while it was put right")
	}
	return err
}

func (a *Agent) fetchNetwork(ctx context.Context, n *network) error {
	began := a.store.Now()
	answer, err := a.options.Server.Network(ctx, n.id)
	switch {
	case errors.Is(err, neutron.ErrNotFound):
		a.store.Unschedule(n.id, began)
	case err != nil:
		return fmt.Errorf("fetch the network: %w", err)
	default:
		a.store.Merge(answer, began)
	}
	return nil
}

// releasePorts gives back the ports of a network that has left the host.
func (a *Agent) releasePorts(ctx context.Context, n *network, v store.View) error {
	for _, own := range a.ownPorts(v) {
		if err := a.release(ctx, own); err != nil {
			return err
		}
	}
	for _, id := range n.fetch.notedDeviceIDs() {
		// The ports of a network that is no longer ours are not known.
		if v.Network == nil {
			if err := a.release(ctx, &neutron.Port{NetworkID: n.id, DeviceID: id}); err != nil {
				return err
			}
		}
		n.fetch.dropDeviceID(id)
	}
	if !v.Scheduled {
		// If the network came back meanwhile, what is known of it may show a port that has just gone.
		a.store.Outdate(n.id)
	}
	return nil
}
