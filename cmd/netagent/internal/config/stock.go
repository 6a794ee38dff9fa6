package config

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
)

// StockRequest is how a stock agent was started.
type StockRequest struct {
	Role        Role
	Arguments   []string
	Environment []string
	// Root is the agent's root directory as seen from here, and its other paths are as it sees them.
	Root, WorkingDirectory, Home string
	// HostName is its kernel's.
	HostName string
}

func (r StockRequest) sources() []Source {
	var named Request
	for i, argument := range r.Arguments {
		flag, path, joined := strings.Cut(argument, "=")
		if flag != "--config-file" && flag != "--config-dir" {
			continue
		}
		if !joined && i+1 < len(r.Arguments) {
			path = r.Arguments[i+1]
		}
		if !filepath.IsAbs(path) {
			path = filepath.Join(r.WorkingDirectory, path)
		}
		named.Sources = append(named.Sources, Source{Path: filepath.Join(r.Root, path), Directory: flag == "--config-dir"})
	}
	var places searchPath
	for _, place := range []string{filepath.Join(r.Home, ".neutron"), r.Home, DefaultDirectory, filepath.Dir(DefaultDirectory)} {
		places = append(places, filepath.Join(r.Root, place))
	}
	var defaults []Source
	if !named.hasSource(false, "") {
		defaults = append(places.find(commonFile, Source{}), places.find(r.Role.Program()+".conf", Source{})...)
	}
	if !named.hasSource(true, "") {
		defaults = append(defaults, places.defaultDirectories([]Role{r.Role})...)
	}
	return append(defaults, named.Sources...)
}

// Value is an option as it is in effect.
type Value struct {
	Setting string
	// Text is empty for a secret.
	Text, Origin string
}

func (v Value) String() string {
	if v.Text == "" {
		return "from " + v.Origin
	}
	return v.Text + ", from " + v.Origin
}

// Difference is an option on which a stock agent and netagent would disagree.
type Difference struct {
	Ours, Theirs Value
	// Harmful says that a switch would cut tenants off.
	Harmful bool
}

// identifying are the options that decide what a host serves.
var identifying = []name{{defaultSection, "host"}, {defaultSection, "agent_mode"}, {agent, "extensions"}}

// Identity returns the host name, and for L3 the mode and the extensions.
func (c *Config) Identity(role Role) (values []Value) {
	for _, o := range new(Settings).options() {
		if slices.Contains(identifying, o.name) && slices.Contains(o.roles, role) {
			value, _ := c.views[role].valueOf(o)
			values = append(values, value)
		}
	}
	return values
}

// CompareWithStock reads a stock agent's files as it does. Besides the identifying options, it reports those that
// the agent sets and netagent would leave at their defaults.
func (c *Config) CompareWithStock(request StockRequest) (differences []Difference, err error) {
	theirs := defaultView(request.HostName, false)
	for _, source := range request.sources() {
		_, entries, err := source.read()
		if err != nil {
			return nil, err
		}
		for _, e := range entries {
			e.origin = strings.TrimPrefix(e.origin, request.Root)
			theirs.assign(e)
		}
	}
	theirs.assign(environmentEntries(request.Environment)...)
	for _, o := range new(Settings).options() {
		if !slices.Contains(o.roles, request.Role) {
			continue
		}
		ourValue, ourMeaning := c.views[request.Role].valueOf(o)
		theirValue, theirMeaning := theirs.valueOf(o)
		harmful := slices.Contains(identifying, o.name) || o.key == "metadata_proxy_shared_secret"
		missed := ourValue.Origin == builtIn && theirValue.Origin != builtIn
		if ourMeaning != theirMeaning && (harmful || missed) {
			differences = append(differences, Difference{ourValue, theirValue, harmful})
		}
	}
	return differences, nil
}

// valueOf also returns a text that is the same for two values that mean the same. It sets the option's field.
func (v *view) valueOf(o option) (value Value, meaning string) {
	e := v.entries[o.name]
	value = Value{Setting: o.String(), Origin: e.origin}
	if !o.secret {
		value.Text = e.quoted()
	}
	meaning, _ = v.expand(o.name)
	if meaning == "" && o.emptyIsDefault {
		meaning = o.defaultValue
	}
	if o.name == extensionsName {
		// Not by the field, which knows only netagent's extensions, and keeps their order.
		names, _ := extensionsIn(meaning)
		return value, fmt.Sprint(slices.Compact(slices.Sorted(slices.Values(names))))
	}
	if o.set(meaning) == nil {
		meaning = o.show()
	}
	return value, meaning
}
