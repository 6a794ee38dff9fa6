package l3

import (
	"context"

	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil/spec"
)

// Cleanup takes every router off the host, with its ports, daemons and files, and lists the namespaces that it
// removed, or with dryRun would remove. Call it while Options.Host runs, and no Agent does.
func Cleanup(ctx context.Context, options Options, dryRun bool) (removed []string, err error) {
	namespaces, err := options.Host.Namespaces(ctx)
	if err != nil {
		return nil, err
	}
	for _, prefix := range []string{spec.RouterPrefix, spec.SNATPrefix, spec.FIPPrefix} {
		for _, id := range owners(namespaces, prefix) {
			removed = append(removed, "namespace "+prefix+string(id))
		}
	}
	if dryRun {
		return removed, nil
	}

	a := New(options)
	var done result
	for _, id := range routersOf(namespaces) {
		r := a.routers.enter(id)
		r.dvr.Fetched(nil, nil)
		r.dismantle(ctx, &done)
	}
	for _, id := range owners(namespaces, spec.FIPPrefix) {
		done.add(options.Host.Remove(ctx, plan.FIPNamespace(id)))
	}
	done.fail(a.node.dvr.SaveNumbers())
	done.fail(options.Store.RemoveAll(options.Store.Path("netagent", savedKind)))
	done.fail(a.node.ha.Save()) // not drained
	return removed, done.err
}
