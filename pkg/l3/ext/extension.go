// Package ext holds the L3 extensions. Each fetches its objects from the server, and adds them to plans.
package ext

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"netagent/pkg/l3/plan"
	"netagent/pkg/neutron"
)

// Objects are one router's, by their ids.
type Objects map[neutron.ID]neutron.RouterObject

// fetcher asks the server for an extension's objects, and puts each among those of its router.
type fetcher func(ctx context.Context, server neutron.L3Server, routers []*neutron.Router, into map[neutron.ID]Objects) error

// registered is in the order in which extensions add to a plan: floating IP limits also cover forwarded addresses.
var registered = []struct {
	name  string
	fetch fetcher
	// add is pure, and is run again for every repair.
	add func(*plan.Router, *neutron.Router, Objects)
}{
	{"port_forwarding", fetchPortForwardings, addPortForwardings},
	{"conntrack_helper", fetchConntrackHelpers, addConntrackHelpers},
	{"ndp_proxy", fetchNDPProxies, addNDPProxies},
	{"fip_qos", fetchPolicies(floatingIPPolicies), addFloatingIPLimits},
	{"gateway_ip_qos", fetchPolicies(gatewayPolicies), addGatewayLimits},
}

// Names lists the extensions that exist.
func Names() []string {
	names := make([]string, len(registered))
	for i, entry := range registered {
		names[i] = entry.name
	}
	return names
}

// Fetch returns each router's objects of the named extensions.
func Fetch(ctx context.Context, server neutron.L3Server, names []string, routers []*neutron.Router) (map[neutron.ID]Objects, error) {
	all := make(map[neutron.ID]Objects, len(routers))
	for _, router := range routers {
		all[router.ID] = Objects{}
	}
	for _, entry := range registered {
		if !slices.Contains(names, entry.name) {
			continue
		}
		if err := entry.fetch(ctx, server, routers, all); err != nil {
			return nil, fmt.Errorf("extension %s: %w", entry.name, err)
		}
	}
	return all, nil
}

// Additions gives the named extensions' parts of a router's plan.
func Additions(names []string, router *neutron.Router, objects Objects) (additions []plan.Part) {
	for _, entry := range registered {
		if slices.Contains(names, entry.name) {
			additions = append(additions, func(to *plan.Router) { entry.add(to, router, objects) })
		}
	}
	return additions
}

// pull asks for the objects of some owners, unless there are none: to the server, no filter means everything.
func pull[T neutron.RouterObject](
	ctx context.Context, ask func(context.Context, []neutron.ID) ([]T, error), owners map[neutron.ID]Objects, ownerOf func(T) neutron.ID,
) error {
	if len(owners) == 0 {
		return nil
	}
	objects, err := ask(ctx, slices.Sorted(maps.Keys(owners)))
	for _, object := range objects {
		if into := owners[ownerOf(object)]; into != nil {
			into[object.ObjectID()] = object
		}
	}
	return err
}

// ofType lists the objects of one type, in an order that does not depend on the server's.
func ofType[T neutron.RouterObject](objects Objects) (all []T) {
	for _, id := range slices.Sorted(maps.Keys(objects)) {
		if object, ok := objects[id].(T); ok {
			all = append(all, object)
		}
	}
	return all
}
