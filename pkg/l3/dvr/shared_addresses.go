package dvr

import (
	"errors"
	"net/netip"

	"netagent/internal/queue"
	"netagent/pkg/guest"
	"netagent/pkg/guest/monitor"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/neutron"
)

// sharedAddresses lists the interfaces behind which several ports may use one address.
func (r *Router) sharedAddresses(router *neutron.Router) (interfaces []guest.SharedAddresses) {
	if !router.Distributed {
		return nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, port := range plan.Interfaces(router) {
		shared := map[netip.Addr][]neutron.MAC{}
		for _, subnet := range port.Subnets {
			if known := r.subnets[subnet.ID]; known != nil {
				known.claims.addShared(shared)
			}
		}
		if len(shared) > 0 {
			interfaces = append(interfaces, guest.SharedAddresses{Device: port.ID.Device("qr-"), MAC: port.MAC, Claims: shared})
		}
	}
	return interfaces
}

// FollowSharedAddresses has each shared address's neighbour entry follow the machine that holds it.
func (r *Router) FollowSharedAddresses(router *neutron.Router) error {
	found := func(address netip.Addr, holders []neutron.MAC) bool {
		changed := r.noteHolders(address, holders)
		if changed {
			r.node.Loop.Apply(r.id, queue.Live)
		}
		return changed
	}
	ns := plan.RouterNamespace(r.id)
	var devices []string
	var errs []error
	for _, shared := range r.sharedAddresses(router) {
		devices = append(devices, shared.Device)
		key := guest.Key{Service: guest.Holders, Namespace: string(ns), Device: shared.Device}
		err := r.node.Guests.Serve(monitor.Endpoint{Endpoint: guest.Endpoint{Key: key, SharedAddresses: &shared}, FoundHolders: found})
		errs = append(errs, namespace.IgnoreMissing(err))
	}
	r.node.Guests.StopOthers(guest.Holders, ns, devices...)
	return errors.Join(errs...)
}

func (r *Router) noteHolders(address netip.Addr, holders []neutron.MAC) (changed bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, subnet := range r.subnets {
		if before := subnet.claims[address]; before.shared() {
			after := before.heldBy(holders)
			subnet.claims[address] = after
			if after.mac() != before.mac() {
				subnet.refreshEntry(address)
				changed = true
			}
		}
	}
	return changed
}

// AdoptHolders leaves each shared address where the agent before had it, until its machines have been asked.
func (r *Router) AdoptHolders(router *neutron.Router) error {
	if len(r.sharedAddresses(router)) == 0 {
		return nil
	}
	observed, err := netutil.Observe(plan.RouterNamespace(r.id))
	for _, neighbour := range observed.Neighbours {
		r.noteHolders(neighbour.Address, []neutron.MAC{neighbour.MAC})
	}
	return namespace.IgnoreMissing(err)
}
