package l3

import (
	"context"
	"slices"

	"netagent/pkg/l3/plan"
)

// Cleanup takes every router off the host, with its ports, daemons and files, and lists the namespaces that it
// removed, or with dryRun would remove. Call it while Options.Host runs, and no Agent does.
func Cleanup(ctx context.Context, options Options, dryRun bool) (removed []string, err error) {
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

	a := New(options)
	var done result
	for _, id := range slices.Concat(routers, central) {
		r := a.routers.enter(id)
		r.dvr.Fetched(nil, nil)
		r.dismantle(ctx, &done)
	}
	for _, id := range networks {
		done.add(options.Host.Remove(ctx, plan.FIPNamespace(id)))
	}
	done.fail(a.node.dvr.SaveNumbers())
	done.fail(options.Store.RemoveAll(options.Store.Path("netagent", savedKind)))
	done.fail(a.node.ha.Save()) // not drained
	return removed, done.err
}
