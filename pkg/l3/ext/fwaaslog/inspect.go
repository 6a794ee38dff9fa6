package fwaaslog

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"netagent/pkg/guest"
	"netagent/pkg/inspect"
	"netagent/pkg/l3/ext"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

func (e *extension) Services(router ext.Router) (services []inspect.Service) {
	e.mu.Lock()
	state := e.routers[router.ID]
	e.mu.Unlock()
	logs, ports := map[neutron.ID]neutron.FirewallLog{}, map[neutron.ID][]string{}
	for _, t := range state.taps {
		for _, log := range t.logs {
			logs[log.ID] = log
			ports[log.ID] = append(ports[log.ID], string(t.Port))
		}
	}
	for _, id := range slices.Sorted(maps.Keys(logs)) {
		slices.Sort(ports[id])
		service := inspect.Service{
			Kind: "log", ID: id, Name: logs[id].Name, Status: "ACTIVE",
			Summary: fmt.Sprintf("logs %s at port %s", logs[id].Event, strings.Join(slices.Compact(ports[id]), ", ")),
		}
		if err := errors.Join(state.err, e.output.trouble()); err != nil {
			service.Status = "ERROR"
			service.Fault, _, _ = strings.Cut(err.Error(), "\n")
		}
		services = append(services, service)
	}
	return services
}

// refusedRules finds the log's own among the faults of an apply. The firewall is written without them.
func refusedRules(applyErr error) error {
	if applyErr != nil && strings.Contains(applyErr.Error(), "-j NFLOG") {
		return errors.New("the kernel refuses its rules, and may lack xt_NFLOG or xt_limit")
	}
	return nil
}

func (e *extension) Outcomes() []inspect.Outcome { return e.counts.outcomes() }

// Diff tells of the readers. The rules are part of the plan.
func (e *extension) Diff(_ context.Context, router ext.Router) (changes []spec.Change, _ error) {
	taps := tapsOf(router.Plan, *e.catalog.logs.Load())
	for _, ns := range namespacesOf(router.ID) {
		changes = append(changes, e.difference(ns, len(headsIn(ns, taps)) > 0)...)
	}
	return changes, nil
}

func (e *extension) difference(ns spec.Namespace, wanted bool) []spec.Change {
	reads := e.role.Guests.HasSockets(guest.Key{Service: guest.FirewallLog, Namespace: string(ns)})
	what := "the reader of the firewall's log in " + string(ns)
	switch {
	case wanted && !reads:
		return []spec.Change{spec.Added(spec.KindProcess, what)}
	case reads && !wanted:
		return []spec.Change{spec.Removed(spec.KindProcess, what)}
	}
	return nil
}
