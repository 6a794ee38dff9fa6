package standalone

import (
	"cmp"
	"maps"
	"reflect"
	"slices"

	"netagent/pkg/neutron"
)

func networkNotices(former, next *topology) (notices []neutron.Notice) {
	active := func(network *neutron.Network) bool { return network != nil && network.AdminStateUp }
	for _, id := range slices.Sorted(maps.Keys(former.networks)) {
		if active(former.networks[id]) && !active(next.networks[id]) {
			notices = append(notices, neutron.NetworkRemoved{ID: id})
		}
	}
	for _, id := range slices.Sorted(maps.Keys(next.networks)) {
		switch before, after := former.networks[id], next.networks[id]; {
		case !active(after):
		case !active(before):
			notices = append(notices, neutron.NetworkScheduled{ID: id})
		default:
			notices = append(notices, changesWithin(before, after)...)
		}
	}
	return notices
}

// changesWithin puts removals first, so that an address that moves is never on two ports.
func changesWithin(before, after *neutron.Network) (notices []neutron.Notice) {
	refetch := !reflect.DeepEqual(before.Subnets, after.Subnets)
	var changed []neutron.Notice
	for _, port := range before.Ports {
		if findPort(after, port.ID) == nil {
			notices = append(notices, neutron.PortRemoved{ID: port.ID, NetworkID: after.ID})
		}
	}
	for i := range after.Ports {
		switch port := &after.Ports[i]; {
		case reflect.DeepEqual(findPort(before, port.ID), port):
		case port.DeviceOwner == neutron.OwnerDHCP:
			refetch = true // an agent learns of its own port only by asking
		default:
			changed = append(changed, neutron.PortChanged{Port: *port})
		}
	}
	notices = append(notices, changed...)
	if before.MTU != after.MTU || before.Name != after.Name || before.ProjectID != after.ProjectID {
		notices = append(notices, neutron.NetworkChanged{ID: after.ID, AdminStateUp: true})
	}
	if refetch {
		notices = append(notices, neutron.SubnetsChanged{NetworkID: after.ID})
	}
	return notices
}

func findPort(network *neutron.Network, id neutron.ID) *neutron.Port {
	at, found := slices.BinarySearchFunc(network.Ports, id, func(port neutron.Port, id neutron.ID) int { return cmp.Compare(port.ID, id) })
	if !found {
		return nil
	}
	return &network.Ports[at]
}

func routerNotices(former, next *topology) (notices []neutron.Notice) {
	for _, id := range slices.Sorted(maps.Keys(former.routers)) {
		if next.routers[id] == nil {
			notices = append(notices, neutron.RouterRemoved{ID: id})
		}
	}
	changed := slices.DeleteFunc(slices.Sorted(maps.Keys(next.routers)), func(id neutron.ID) bool {
		return reflect.DeepEqual(former.routers[id], next.routers[id])
	})
	if len(changed) > 0 {
		notices = append(notices, neutron.RoutersChanged{IDs: changed})
	}
	return notices
}
