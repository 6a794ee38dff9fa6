package dhcp

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"

	"netagent/internal/panics"
	"netagent/pkg/dhcp/store"
	"netagent/pkg/inspect"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
	"netagent/pkg/neutron/rpc"
)

// Forecast says what an Agent's first sync would change, and changes nothing here or on the server. Another agent may
// be running. Call it while Options.Host runs.
//
// The server schedules when it lists a host's networks. So this takes a network to be here if it has this host's DHCP
// port, which the server takes back when the network leaves.
func Forecast(ctx context.Context, options Options, bindings neutron.BindingServer) (forecasts []inspect.Forecast, err error) {
	a := New(options)
	onHost, err := a.networksOnHost(ctx)
	if err != nil {
		return nil, err
	}
	ports, err := bindings.PortBindings(ctx, neutron.BindingFilter{DeviceOwners: []string{neutron.OwnerDHCP}, Host: options.HostName})
	if err != nil {
		return nil, fmt.Errorf("find this host's networks: %w", err)
	}
	candidates := slices.Clone(onHost)
	for _, port := range ports {
		candidates = append(candidates, port.NetworkID)
	}
	slices.Sort(candidates)
	began := a.store.BeginSync()
	defer a.store.EndSync()
	answer, err := a.fetchWithOwnPort(ctx, slices.Compact(candidates))
	if err != nil {
		return nil, err
	}
	a.store.MergeSync(answer, began, onHost)
	for _, id := range a.store.IDs() {
		if err := answer.Invalid[id]; err != nil {
			forecasts = append(forecasts, inspect.NewForecast(inspect.KindNetwork, id, inspect.Unknown, err.Error()))
		} else if forecast := a.forecast(ctx, id); forecast.Fate != inspect.Remove || len(forecast.Changes) > 0 {
			forecasts = append(forecasts, forecast)
		}
	}
	return forecasts, ctx.Err()
}

// fetchWithOwnPort fails only in an outage. Any other error is one network's.
func (a *Agent) fetchWithOwnPort(ctx context.Context, ids []neutron.ID) (answer neutron.Batch[neutron.Network], err error) {
	networks, failures := make([]neutron.Network, len(ids)), make([]error, len(ids))
	group, asking := errgroup.WithContext(ctx)
	group.SetLimit(a.options.Workers)
	for i, id := range ids {
		group.Go(func() error {
			failures[i] = panics.Catch(func() (err error) {
				networks[i], err = a.source.network(asking, id)
				return err
			})
			if rpc.IsOutage(failures[i]) {
				return fmt.Errorf("fetch network %s: %w", id, failures[i])
			}
			return nil
		})
	}
	if err := group.Wait(); err != nil {
		return answer, err
	}
	answer.Invalid = map[neutron.ID]error{}
	for i, network := range networks {
		switch {
		case errors.Is(failures[i], neutron.ErrNotFound):
		case failures[i] != nil:
			answer.Invalid[ids[i]] = failures[i]
		case slices.ContainsFunc(network.Ports, func(port neutron.Port) bool { return a.owns(&port) }):
			answer.Items = append(answer.Items, network)
		}
	}
	return answer, nil
}

func (a *Agent) forecast(ctx context.Context, id neutron.ID) inspect.Forecast {
	v, ns := a.store.View(id), namespaceOf(id)
	lines := a.diff(ctx, id)
	changes, err := a.leftovers(id, v)
	for _, change := range changes {
		lines = append(lines, change.String())
	}
	if err != nil {
		lines = append(lines, "cannot compare: "+err.Error())
	}
	var differences []inspect.Difference
	for _, line := range lines {
		differences = append(differences, inspect.Difference{Namespace: string(ns), Change: line})
	}
	fate, reason := inspect.Adopt, ""
	if !v.Scheduled {
		fate, reason = inspect.Remove, "the server has no DHCP port of this host on it"
	} else if v.Unwanted() {
		fate, reason = inspect.Remove, "it is down, or has no subnet with DHCP"
	} else if _, err := namespace.FindDevice(ns, "lo"); err != nil {
		fate = inspect.Build
	}
	return inspect.NewForecast(inspect.KindNetwork, id, fate, reason, differences...)
}

// leftovers lists the processes that the first apply ends.
func (a *Agent) leftovers(id neutron.ID, v store.View) (changes []spec.Change, err error) {
	folders, proxied := a.foldersOf(id, nil), []neutron.ID{id}
	if !v.Unwanted() {
		_, interfaces := a.wanted(v)
		if len(interfaces) == 0 {
			return nil, nil
		}
		folders = a.leftoverFolders(a.find(id), interfaces)
		if router := a.options.metadataEndpoint(v, interfaces).RouterID; router != "" {
			proxied = append(proxied, router)
		}
	}
	note := func(name string, runs bool, failure error) {
		err = errors.Join(err, failure)
		if runs {
			changes = append(changes, spec.Removed(spec.KindProcess, name))
		}
	}
	for _, folder := range folders {
		runs, failure := a.dnsmasq.Process(folder, id).Running()
		note("dnsmasq", runs, failure)
	}
	for _, owner := range proxied {
		runs, failure := a.stock.ProxyRuns(owner)
		note("haproxy", runs, failure)
	}
	return changes, err
}
