package l3

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"netagent/internal/panics"
	"netagent/internal/queue"
	"netagent/pkg/inspect"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
	"netagent/pkg/neutron/rpc"
)

// Forecast says what an Agent's first sync would change, and changes nothing here or on the server. Another agent may
// be running. Call it while Options.Host runs.
func Forecast(ctx context.Context, options Options, bindings neutron.BindingServer) (forecasts []inspect.Forecast, err error) {
	options.Server = withoutNewPorts{options.Server}
	d := dryRun{Agent: New(options), unknown: map[neutron.ID]string{}}
	d.node.ha.Load()
	onHost, err := d.fetcher.onHost(ctx)
	if err != nil {
		return nil, err
	}
	d.survey, err = takeSurvey(ctx, bindings, options.HostName, onHost)
	if err != nil {
		return nil, fmt.Errorf("find this host's routers: %w", err)
	}
	if err := d.fetchAll(ctx); err != nil {
		return nil, err
	}
	for _, r := range d.routers.sorted() {
		here := slices.Contains(onHost, r.id)
		if here || r.wanted() != nil || d.unknown[r.id] != "" {
			forecasts = append(forecasts, d.forecast(ctx, r, here))
		}
	}
	for _, network := range d.node.dvr.Networks() {
		forecasts = append(forecasts, d.forecastFIPNamespace(ctx, network))
	}
	return forecasts, ctx.Err()
}

// withoutNewPorts keeps a fetch from creating this host's port on an external network.
type withoutNewPorts struct{ neutron.L3Server }

func (withoutNewPorts) AgentGatewayPort(context.Context, neutron.ID) (*neutron.RouterPort, error) {
	return nil, fmt.Errorf("%w: a takeover would have one made", neutron.ErrRefused)
}

// dryRun is an agent that fetches, resolves and plans, and compares in the place of applying.
type dryRun struct {
	*Agent
	survey *survey
	// unknown says why each router that has no answer has none.
	unknown map[neutron.ID]string
}

func (d dryRun) fetchAll(ctx context.Context) error {
	risks := d.survey.risks()
	var safe []neutron.ID
	for _, id := range slices.Sorted(maps.Keys(d.survey.ports)) {
		switch r := d.routers.enter(id); {
		case d.survey.movedTo(id) != "":
			d.fetcher.keep(r, &fetched{})
		case risks[id] != "":
			d.unknown[id] = risks[id]
		default:
			safe = append(safe, id)
		}
	}
	for batch := range slices.Chunk(safe, largestBatch) {
		if err := d.fetch(ctx, batch); err != nil {
			return err
		}
	}
	return nil
}

// fetch fails only in an outage. Any other error is one router's.
func (d dryRun) fetch(ctx context.Context, ids []neutron.ID) error {
	err := panics.Catch(func() error { return d.fetchTogether(ctx, ids) })
	switch {
	case err == nil || rpc.IsOutage(err):
		return err
	case len(ids) == 1:
		d.unknown[ids[0]] = err.Error()
		return nil
	}
	if err := d.fetch(ctx, ids[:len(ids)/2]); err != nil {
		return err
	}
	return d.fetch(ctx, ids[len(ids)/2:])
}

func (d dryRun) fetchTogether(ctx context.Context, ids []neutron.ID) error {
	answers, invalid, err := d.fetcher.ask(ctx, ids, time.Now())
	if err != nil {
		return err
	}
	for _, id := range ids {
		if invalid[id] != nil {
			d.unknown[id] = "the server's data is unusable: " + invalid[id].Error()
			continue
		}
		r := d.routers.enter(id)
		if err := d.fetcher.complete(ctx, r, answers[id], queue.Resync); err != nil {
			return err
		}
		d.fetcher.keep(r, answers[id])
	}
	return nil
}

func (d dryRun) forecast(ctx context.Context, r *router, here bool) inspect.Forecast {
	if reason := d.unknown[r.id]; reason != "" {
		return inspect.NewForecast("router", r.id, inspect.Unknown, reason)
	}
	last := r.fetched.Load()
	if last.router == nil {
		reason := "the server does not have it on this host"
		if host := d.survey.movedTo(r.id); host != "" {
			reason = "its ports are bound to the host " + host
		}
		r.dvr.Assume(nil)
		return inspect.NewForecast("router", r.id, inspect.Remove, reason, r.leftovers(nil)...)
	}
	var differences []inspect.Difference
	err := panics.Catch(func() error {
		planned, err := r.planWithoutChanges(last)
		if err == nil {
			differences = append(r.diff(ctx), r.leftovers(planned)...)
		}
		return err
	})
	differences = append(differences, asDifferences("router", r.id, plan.RouterNamespace(r.id), nil, cmp.Or(err, last.gatewayPortErr))...)
	if here {
		return inspect.NewForecast("router", r.id, inspect.Adopt, "", differences...)
	}
	return inspect.NewForecast("router", r.id, inspect.Build, "", differences...)
}

func (r *router) planWithoutChanges(last *fetched) (*plan.Router, error) {
	resolved, err := r.observe(last)
	if err != nil {
		return nil, err
	}
	if ns := plan.HANamespace(last.router, r.node.settings); ns != "" {
		if err := r.ha.Look(last.router, ns, &resolved); err != nil {
			return nil, err
		}
	}
	planned := plan.Build(last.router, r.node.settings, resolved, r.node.Extensions.Parts(last.router, last.objects)...)
	r.planned.Store(planned)
	r.dvr.Assume(planned.FIPShare)
	return planned, nil
}

// leftovers lists the processes and namespaces that the first apply ends. planned is nil for a router that goes.
func (r *router) leftovers(planned *plan.Router) (differences []inspect.Difference) {
	changes, err := r.node.stockChildren.WouldEnd(r.id)
	if planned == nil || planned.VRRP == nil {
		daemons, daemonsErr := r.ha.WouldRemove()
		changes = append(changes, daemons...)
		err = errors.Join(err, daemonsErr)
	}
	differences = asDifferences("router", r.id, plan.RouterNamespace(r.id), changes, err)
	for _, ns := range r.namespaces() {
		stays := planned != nil && slices.ContainsFunc(planned.Namespaces(), func(p *spec.Plan) bool { return p.Namespace == ns })
		if !stays {
			differences = append(differences, asDifferences("router", r.id, ns, removalOf(ns), nil)...)
		}
	}
	return differences
}

func namespaceExists(ns spec.Namespace) bool {
	_, err := namespace.FindDevice(ns, "lo")
	return err == nil
}

func removalOf(ns spec.Namespace) []spec.Change {
	if !namespaceExists(ns) {
		return nil
	}
	return []spec.Change{spec.Removed(spec.KindNamespace, string(ns))}
}

func (d dryRun) forecastFIPNamespace(ctx context.Context, network neutron.ID) inspect.Forecast {
	const kind = "external network"
	ns := plan.FIPNamespace(network)
	if !d.node.dvr.InUse(network) {
		return inspect.NewForecast(kind, network, inspect.Remove, "no router here uses it", asDifferences(kind, network, ns, removalOf(ns), nil)...)
	}
	fate := inspect.Build
	if namespaceExists(ns) {
		fate = inspect.Adopt
	}
	changes, err := d.node.dvr.Diff(ctx, network)
	return inspect.NewForecast(kind, network, fate, "", asDifferences(kind, network, ns, changes, err)...)
}
