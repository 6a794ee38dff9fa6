package ext

import (
	"context"
	"fmt"
	"iter"
	"slices"

	"netagent/pkg/l3/plan"
	"netagent/pkg/neutron"
)

// Entry is an extension that the configuration may name.
type Entry struct {
	name string
	// bind returns nil for a server that lacks the extension's calls.
	bind func(server any) Extension
}

// Named gives an extension its name in [agent] extensions. S holds the server calls that it needs.
func Named[S any](name string, create func(S) Extension) Entry {
	return Entry{name, func(server any) Extension {
		if calls, ok := server.(S); ok {
			return create(calls)
		}
		return nil
	}}
}

// List is in the order in which its extensions add to a plan.
type List []Entry

// Names are those that Enable knows.
func (l List) Names() (names []string) {
	for _, entry := range l {
		names = append(names, entry.name)
	}
	return names
}

// Enable returns the named extensions, which ask the given server.
func (l List) Enable(names []string, server any) (set Set, err error) {
	for _, entry := range l {
		if !slices.Contains(names, entry.name) {
			continue
		}
		extension := entry.bind(server)
		if extension == nil {
			return nil, fmt.Errorf("extension %s needs calls that this source of routers lacks", entry.name)
		}
		set = append(set, enabled{entry.name, extension})
	}
	return set, nil
}

// Set is the extensions that a host runs.
type Set []enabled

type enabled struct {
	name string
	Extension
}

// Each yields the extensions that implement T, with their names.
func Each[T any](s Set) iter.Seq2[string, T] {
	return func(yield func(string, T) bool) {
		for _, extension := range s {
			if able, ok := extension.Extension.(T); ok && !yield(extension.name, able) {
				return
			}
		}
	}
}

// Fetch returns each router's objects.
func (s Set) Fetch(ctx context.Context, routers []*neutron.Router) (map[neutron.ID]Objects, error) {
	all := make(map[neutron.ID]Objects, len(routers))
	for _, router := range routers {
		all[router.ID] = Objects{}
	}
	for _, extension := range s {
		if err := extension.Fetch(ctx, routers, all); err != nil {
			return nil, fmt.Errorf("extension %s: %w", extension.name, err)
		}
	}
	return all, nil
}

// Parts gives each extension's part of a router's plan.
func (s Set) Parts(router *neutron.Router, objects Objects) (parts []plan.Part) {
	for _, extension := range s {
		parts = append(parts, func(to *plan.Router) { extension.AddTo(to, router, objects) })
	}
	return parts
}
