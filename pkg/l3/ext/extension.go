// Package ext says what an L3 extension is. Each has a folder below this one, and a line in package all.
package ext

import (
	"context"
	"maps"
	"slices"

	"netagent/pkg/l3/plan"
	"netagent/pkg/neutron"
)

// Extension adds objects of its own to routers. What leaves a plan leaves the host.
type Extension interface {
	// Fetch asks the server for the routers' objects, and puts each among those of its router. After an error the
	// routers are asked for in halves, so that only the one at fault keeps its last plan.
	Fetch(ctx context.Context, routers []*neutron.Router, into map[neutron.ID]Objects) error
	// AddTo changes nothing on the host and asks no server, since it runs again for every repair.
	// The objects are those that were fetched, or pushed since.
	AddTo(to *plan.Router, router *neutron.Router, objects Objects)
}

// Objects are one router's, of all extensions, by their ids.
type Objects map[neutron.ID]neutron.RouterObject

// Pull asks for the objects of some owners, and puts each where its owner's go. It asks nothing if there is no owner:
// to the server, no filter means everything.
func Pull[T neutron.RouterObject](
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

// OfType lists the objects of one type, in an order that does not depend on the server's.
func OfType[T neutron.RouterObject](objects Objects) (all []T) {
	for _, id := range slices.Sorted(maps.Keys(objects)) {
		if object, ok := objects[id].(T); ok {
			all = append(all, object)
		}
	}
	return all
}
