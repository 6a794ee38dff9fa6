// Package extension holds the L3 extensions. Each fetches its objects from the server, and adds them to plans.
package extension

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"netagent/pkg/l3/internal/plan"
	"netagent/pkg/neutron"
)

// Extension fetches what some routers need, and returns an addition for each router that needs one. Additions are
// pure, and are run again for every repair.
type Extension func(context.Context, neutron.L3Server, []*neutron.Router) (map[neutron.ID]plan.Addition, error)

// Objects are one router's, by their ids.
type Objects map[neutron.ID]neutron.RouterObject

// registered is in the order in which additions run: floating IP limits also cover forwarded addresses.
var registered = []struct {
	name      string
	extension Extension
}{
	{"port_forwarding", portForwarding},
	{"conntrack_helper", conntrackHelper},
	{"ndp_proxy", ndpProxy},
	{"fip_qos", floatingIPQoS},
	{"gateway_ip_qos", gatewayQoS},
}

// Names lists the extensions that exist.
func Names() []string {
	names := make([]string, len(registered))
	for i, entry := range registered {
		names[i] = entry.name
	}
	return names
}

// Fetch runs the named extensions, and returns each router's additions.
func Fetch(ctx context.Context, server neutron.L3Server, names []string, routers []*neutron.Router) (map[neutron.ID][]plan.Addition, error) {
	all := map[neutron.ID][]plan.Addition{}
	for _, entry := range registered {
		if len(routers) == 0 || !slices.Contains(names, entry.name) {
			continue
		}
		additions, err := entry.extension(ctx, server, routers)
		if err != nil {
			return nil, fmt.Errorf("extension %s: %w", entry.name, err)
		}
		for id, addition := range additions {
			all[id] = append(all[id], addition)
		}
	}
	return all, nil
}

// pull asks for the objects of some owners, unless there are none: to the server, no filter means everything.
// It groups them by owner, in an order that does not depend on the server's.
func pull[T any](
	ctx context.Context, ask func(context.Context, []neutron.ID) ([]T, error), owners []neutron.ID, keys func(T) (owner, id neutron.ID),
) (map[neutron.ID][]T, error) {
	if len(owners) == 0 {
		return nil, nil
	}
	objects, err := ask(ctx, owners)
	byID := map[neutron.ID]T{}
	for _, object := range objects {
		_, id := keys(object)
		byID[id] = object
	}
	grouped := map[neutron.ID][]T{}
	for _, id := range slices.Sorted(maps.Keys(byID)) {
		owner, _ := keys(byID[id])
		grouped[owner] = append(grouped[owner], byID[id])
	}
	return grouped, err
}
