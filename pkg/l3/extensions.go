package l3

import (
	"cmp"
	"context"
	"fmt"

	"netagent/internal/panics"
	"netagent/internal/queue"
	"netagent/pkg/inspect"
	"netagent/pkg/l3/ext"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

func (f *fetched) forExtensions(planned *plan.Router) ext.Router {
	return ext.Router{Router: f.router, Objects: f.objects, Plan: planned}
}

// forExtensions reports false for a router that is not fetched yet, or does not belong here.
func (r *router) forExtensions() (ext.Router, bool) {
	last := r.fetched.Load()
	if last == nil || last.router == nil {
		return ext.Router{}, false
	}
	return last.forExtensions(r.planned.Load()), true
}

func (f *fetcher) attachExtensions() {
	for name, attacher := range ext.Each[ext.Attacher](f.Extensions) {
		attacher.Attach(ext.Role{
			HostName: f.HostName, Logger: f.Logger.With("extension", name), Store: f.Store, Host: f.Host, Guests: f.Guests,
			Routers: lentRouters{f},
		})
	}
}

// lentRouters implements ext.Routers.
type lentRouters struct{ fetcher *fetcher }

func (l lentRouters) All() (all []ext.Router) {
	for _, r := range l.fetcher.routers.sorted() {
		if router, here := r.forExtensions(); here {
			all = append(all, router)
		}
	}
	return all
}

func (l lentRouters) Apply(router neutron.ID) { l.fetcher.loop.Apply(router, queue.Live) }

func (l lentRouters) Push(router, id neutron.ID, object neutron.RouterObject) {
	l.fetcher.pushes.note(router, id, object)
}

// extensionStep keeps one extension's failure or panic from the others.
func extensionStep(name string, step func() ([]spec.Change, error)) (changes []spec.Change, err error) {
	err = panics.Catch(func() (err error) {
		changes, err = step()
		return err
	})
	if err != nil {
		err = fmt.Errorf("extension %s: %w", name, err)
	}
	return changes, err
}

func (r *router) applyExtensions(ctx context.Context, router ext.Router, kernel result, done *result) {
	applied := ext.Applied{Router: router, Standby: router.Plan.VRRP != nil && !r.ha.Active(), Changes: kernel.changes, Err: kernel.err}
	for name, applier := range ext.Each[ext.Applier](r.node.Extensions) {
		done.add(extensionStep(name, func() ([]spec.Change, error) { return applier.Apply(ctx, applied) }))
	}
}

// failClosed takes the place of an apply, for a router whose plan is only a draft.
func (r *router) failClosed(ctx context.Context, draft ext.Router, cause error, done *result) {
	if r.adopted || !r.node.stockChildren.Running(r.id) {
		r.keepFilters(ctx)
	}
	for name, closer := range ext.Each[ext.Closer](r.node.Extensions) {
		done.add(extensionStep(name, func() ([]spec.Change, error) { return closer.FailClosed(ctx, draft, cause) }))
	}
}

func (r *router) removeExtensions(ctx context.Context, done *result) {
	for name, applier := range ext.Each[ext.Applier](r.node.Extensions) {
		done.add(extensionStep(name, func() ([]spec.Change, error) { return applier.Remove(ctx, r.id) }))
	}
}

func (r *router) diffExtensions(ctx context.Context, router ext.Router) (differences []inspect.Difference) {
	ns := cmp.Or(router.Plan.GatewayNS, router.Plan.RouterNS).Namespace
	for name, differ := range ext.Each[ext.Differ](r.node.Extensions) {
		changes, err := extensionStep(name, func() ([]spec.Change, error) { return differ.Diff(ctx, router) })
		differences = append(differences, asDifferences("router", r.id, ns, changes, err)...)
	}
	return differences
}

func (r *router) services() (services []inspect.Service) {
	router, here := r.forExtensions()
	if !here {
		return nil
	}
	for _, inspector := range ext.Each[ext.Inspector](r.node.Extensions) {
		services = append(services, inspector.Services(router)...)
	}
	for i := range services {
		services[i].RouterID = r.id
	}
	return services
}

func (t *routerTable) services() (services []inspect.Service) {
	for _, r := range t.sorted() {
		services = append(services, r.services()...)
	}
	return services
}
