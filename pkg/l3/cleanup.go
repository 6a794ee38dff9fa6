package l3

import (
	"context"
	"slices"

	"netagent/pkg/l3/plan"
)

// Cleanup takes every router off the host, with its ports, daemons and files, and lists the namespaces that it
// removed, or with dryRun would remove. Call it while Options.Host runs, and no Agent does.
func Cleanup(ctx context.Context, options Options, dryRun bool) (removed []string, err error) {
	a := New(options)
	namespaces, err := options.Host.Namespaces(ctx)
	if err != nil {
		return nil, err
	}
	routers, central := owners(namespaces, plan.RouterPrefix), owners(namespaces, plan.SNATPrefix)
	networks := owners(namespaces, plan.FIPPrefix)
	for _, id := range routers {
		removed = append(removed, "namespace "+string(plan.RouterNamespace(id)))
	}
	for _, id := range central {
		removed = append(removed, "namespace "+string(plan.SNATNamespace(id)))
	}
	for _, id := range networks {
		removed = append(removed, "namespace "+string(plan.FIPNamespace(id)))
	}
	if dryRun {
		return removed, nil
	}

	var done outcome
	for _, id := range slices.Concat(routers, central) {
		a.dismantle(ctx, &router{id: id}, &done)
	}
	for _, id := range networks {
		done.add(options.Host.Remove(ctx, plan.FIPNamespace(id)))
	}
	done.fail(a.saveAllocations())
	done.fail(options.Store.RemoveAll(options.Store.Path("netagent", savedKind)))
	done.fail(options.Store.RemoveAll(a.drainedFile()))
	return removed, done.err
}
