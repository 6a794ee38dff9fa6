// Package config reads Neutron's configuration files as oslo.config does, into one typed view for each role.
package config

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"

	"netagent/pkg/dhcp"
)

// Request says what to read.
type Request struct {
	// Roles must not be empty.
	Roles []Role
	// Sources are in command-line order: the later one wins.
	Sources []Source
	// Environment, in the form of os.Environ, beats the files.
	Environment []string
	// StatePath, if set, beats both.
	StatePath string
	// Overrides do so too.
	Overrides []Override
	// Program is the stock agent's name, if netagent runs under one. Named files are then the only ones, as for that agent.
	Program string
	// Standalone reads no file that is not named, and has defaults that need no other software.
	Standalone bool
	// DefaultDirectory defaults to the constant of that name.
	DefaultDirectory string
}

// Override is a flag that sets a key in [DEFAULT].
type Override struct{ Key, Value, Flag string }

// Config is the settings of the roles that run.
type Config struct {
	Roles []Role
	// Diagnostics name the faults, and the settings that netagent does not honour. The last may stand for all Notes.
	Diagnostics []Diagnostic
	// Notes are the diagnostics of that severity.
	Notes []Diagnostic
	// Files are those that each role has read, in order.
	Files    map[Role][]string
	request  Request
	settings map[Role]*Settings
	views    map[Role]*view
	reported map[Diagnostic]bool
}

// Of returns a role's settings, or nil if the role does not run. Other roles' options have their defaults.
func (c *Config) Of(role Role) *Settings { return c.settings[role] }

// Shared returns a view from which to take the settings that are one for the process.
func (c *Config) Shared() *Settings { return c.settings[c.Roles[0]] }

// NamespaceRoles returns the roles that run and have namespaces.
func (c *Config) NamespaceRoles() []Role {
	return slices.DeleteFunc(slices.Clone(c.Roles), func(role Role) bool { return role == Metadata })
}

// Leases returns the DHCP role's settings. Without that role it returns what the first role has read of them.
func (c *Config) Leases() dhcp.Settings { return cmp.Or(c.Of(DHCP), c.Shared()).DHCP }

// Err joins the diagnostics that stop the start.
func (c *Config) Err() error {
	var faults []error
	for _, diagnostic := range c.Diagnostics {
		if diagnostic.Severity == Fatal {
			faults = append(faults, errors.New(diagnostic.String()))
		}
	}
	return errors.Join(faults...)
}

// Load reads everything, and finds every fault in one go. The result is fit to run on only if its Err is nil.
func Load(request Request) *Config {
	request.DefaultDirectory = cmp.Or(request.DefaultDirectory, DefaultDirectory)
	config := &Config{
		Roles: request.Roles, Files: map[Role][]string{}, request: request,
		settings: map[Role]*Settings{}, views: map[Role]*view{}, reported: map[Diagnostic]bool{},
	}
	hostName, _ := os.Hostname()
	for _, role := range request.Roles {
		config.views[role] = defaultView(hostName, request.Standalone)
	}
	for _, source := range request.sources() {
		if source.Role != "" && config.views[source.Role] == nil {
			continue
		}
		files, entries, err := source.read()
		if err != nil {
			config.report(Diagnostic{Severity: Fatal, Text: err.Error()})
		}
		roleFile := source.isOneRoles()
		config.report(misspellings(entries, roleFile)...)
		for role, v := range config.views {
			if source.Role == "" || source.Role == role {
				v.assignFrom(roleFile, entries...)
				config.Files[role] = append(config.Files[role], files...)
			}
		}
	}
	config.report(misspeltVariables(request.Environment)...)
	for _, role := range request.Roles {
		v := config.views[role]
		v.assign(environmentEntries(request.Environment)...)
		if request.StatePath != "" {
			v.assign(entry{statePath, strings.ReplaceAll(request.StatePath, "$", "$$"), "--state-path"})
		}
		for _, override := range request.Overrides {
			v.assign(entry{name{defaultSection, override.Key}, override.Value, override.Flag})
		}
		config.settings[role] = config.decode(role, v)
		config.settings[role].Log.Program = request.Program
		config.settings[role].Nova.Absent = request.Standalone && !namesNova(v)
		config.report(unhonouredIn(v, role)...)
		if role == L3 {
			config.report(foreignExtensions(v)...)
		}
	}
	if config.Err() == nil {
		config.unify()
		shared := &config.Shared().Broker
		for _, settings := range config.settings {
			settings.complete(request.Standalone)
			shared.ResponseTimeout = max(shared.ResponseTimeout, settings.Broker.ResponseTimeout)
			shared.MaxResponseTimeout = max(shared.MaxResponseTimeout, settings.Broker.MaxResponseTimeout)
		}
		for _, role := range request.Roles {
			config.checkConflicts(role)
		}
	}
	config.Diagnostics = append(config.Diagnostics, foldNotes(config.Notes)...)
	return config
}

// report drops repeats: a fault in a file that all roles read is one fault.
func (c *Config) report(diagnostics ...Diagnostic) {
	for _, diagnostic := range diagnostics {
		switch {
		case c.reported[diagnostic]:
		case diagnostic.Severity == Note:
			c.Notes = append(c.Notes, diagnostic)
		default:
			c.Diagnostics = append(c.Diagnostics, diagnostic)
		}
		c.reported[diagnostic] = true
	}
}

func defaultView(hostName string, standalone bool) *view {
	v := &view{entries: map[name]entry{}, displaced: map[name]entry{}, inRoleFile: map[name]bool{}, expanded: map[name]expansion{}}
	for _, o := range allOptions() {
		v.assign(entry{o.name, o.defaultValue, builtIn})
	}
	v.assign(entry{name{defaultSection, "host"}, hostName, builtIn})
	if standalone {
		v.assign(entry{statePath, StandaloneStatePath, builtIn}, entry{name{defaultSection, "dhcp_driver"}, "native", builtIn})
		for _, key := range []string{"dnsmasq_local_resolv", "enable_isolated_metadata"} {
			v.assign(entry{name{defaultSection, key}, "true", builtIn})
		}
	}
	return v
}

func namesNova(v *view) bool {
	return slices.ContainsFunc([]string{"nova_metadata_host", "nova_metadata_port", "metadata_proxy_shared_secret", "metadata_proxy_socket"}, func(key string) bool {
		return v.entries[name{defaultSection, key}].origin != builtIn
	})
}

var trailingComment = regexp.MustCompile(`\s[#;]`)

const commentAdvice = "a comment needs a line of its own"

func (c *Config) decode(role Role, v *view) *Settings {
	settings := new(Settings)
	for _, o := range settings.options() {
		if !slices.Contains(o.roles, role) {
			// Only a bad state_path can make a default fail, and that is reported in its own right.
			_ = o.set(v.substitute(entry{name: o.name, value: o.defaultValue}, nil).value)
			continue
		}
		value, err := v.expand(o.name)
		if err == nil {
			if value == "" && o.emptyIsDefault {
				value = o.defaultValue
			}
			err = o.set(value)
		}
		switch e := v.entries[o.name]; {
		case err != nil && trailingComment.MatchString(e.value):
			c.report(e.diagnostic(Fatal, err.Error()+"; "+commentAdvice))
		case err != nil:
			c.report(e.diagnostic(Fatal, err.Error()))
		case trailingComment.MatchString(e.value):
			c.report(e.diagnostic(Warning, "all of it is the value, as for the stock agents; "+commentAdvice))
		}
	}
	return settings
}

// unify makes the options that are one for the process equal in every view, or refuses them.
func (c *Config) unify() {
	tables := map[Role][]option{}
	for _, role := range c.Roles {
		tables[role] = c.settings[role].options()
	}
	for i, o := range tables[c.Roles[0]] {
		if o.scope == perRole {
			continue
		}
		var leader Role
		for _, role := range c.Roles {
			own := c.views[role].entries[o.name]
			switch {
			case o.scope == anyRole && own.origin == builtIn:
			case leader == "":
				leader = role
			case tables[role][i].show() != tables[leader][i].show():
				c.report(Diagnostic{Severity: Fatal, Origin: own.origin, Setting: o.String(), Text: fmt.Sprintf(
					"differs between the roles %s (%s) and %s (%s), but one process has only one: set it in neutron.conf alone",
					leader, c.views[leader].entries[o.name].origin, role, own.origin)})
			}
		}
		if o.scope == anyRole && leader != "" {
			value, _ := c.views[leader].expand(o.name)
			for _, role := range c.Roles {
				// The leader's view has accepted this value, or its default in the place of an empty one.
				_ = tables[role][i].set(cmp.Or(value, o.defaultValue))
			}
		}
	}
}
