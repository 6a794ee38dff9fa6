package daemon

import (
	"context"

	"netagent/cmd/netagent/internal/config"
	"netagent/pkg/explain"
	"netagent/pkg/inspect"
)

// Explain implements control.Daemon.
func (d *daemon) Explain(ctx context.Context, question inspect.Question) (inspect.Explanation, error) {
	explainer := explain.Explainer{
		Directory: d.directory, Serves: d.guests.Serves, Upstreams: d.upstreams,
		AgentFaults: func() []inspect.Finding { return d.status().Staleness() },
	}
	placeOf := func(role config.Role) {
		settings := d.Config.Of(role)
		explainer.HostName, explainer.Host = settings.Host, d.hosts[settings.Interface]
	}
	if d.networks != nil {
		placeOf(config.DHCP)
		explainer.Networks = d.networks
		explainer.Leasers = append(explainer.Leasers, d.networks)
	}
	if d.routers != nil {
		placeOf(config.L3)
		explainer.Routers = d.routers
	}
	if d.distributed != nil {
		explainer.Leasers = append(explainer.Leasers, d.distributed)
	}
	return explainer.Explain(ctx, question)
}

// upstreams lets a project's own trouble stand for all that is known.
func (d *daemon) upstreams(hop inspect.Hop, project string) (known []explain.Upstream) {
	kind := map[inspect.Hop]inspect.CheckKind{inspect.HopDNS: inspect.CheckDNS, inspect.HopMetadata: inspect.CheckMetadata}[hop]
	for _, check := range d.health.Last() {
		upstream := explain.Upstream{OK: check.OK, Text: check.Text, At: check.At}
		switch {
		case check.Kind != kind:
		case !check.OneTenants():
			known = append(known, upstream)
		case check.ProjectID != "" && check.ProjectID == project:
			return []explain.Upstream{upstream}
		}
	}
	return known
}
