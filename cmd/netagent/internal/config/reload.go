package config

import (
	"slices"
)

// reloadable are the options that a running daemon can take anew.
var reloadable = []name{
	{defaultSection, "debug"},
	{agent, "report_interval"}, {agent, "log_agent_heartbeats"},
	{defaultSection, "metadata_proxy_shared_secret"},
}

// Reload reads what the same command line names now. The result is fit to run on only if its Err is nil.
func (c *Config) Reload() *Config { return Load(c.request) }

// Change is an option that means something else after a Reload.
type Change struct {
	// Setting is its section and key, and Origin is where the new value is from.
	Setting, Origin string
	// Reloadable is false if it takes a restart.
	Reloadable bool
}

// ChangesSince lists the options that differ from those of an earlier configuration of the same roles.
func (c *Config) ChangesSince(before *Config) (changes []Change) {
	for _, o := range new(Settings).options() {
		for _, role := range c.Roles {
			if !slices.Contains(o.roles, role) {
				continue
			}
			value, now := c.viewThatDecides(o, role).valueOf(o)
			_, then := before.viewThatDecides(o, role).valueOf(o)
			change := Change{value.Setting, value.Origin, slices.Contains(reloadable, o.name)}
			if now != then && !slices.Contains(changes, change) {
				changes = append(changes, change)
			}
		}
	}
	return changes
}
