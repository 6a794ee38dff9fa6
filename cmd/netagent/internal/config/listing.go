package config

import (
	"regexp"
	"slices"
	"strings"

	"netagent/pkg/rpcclient"
)

// hidden stands in the place of a secret.
const hidden = "***"

// Setting is an option as it is in effect. It holds no secret.
type Setting struct {
	Section string `json:"section"`
	Key     string `json:"key"`
	Value   string `json:"value"`
	// Origin is "file:line", or the name of an environment variable or a flag. It is empty for a default.
	Origin string `json:"origin,omitempty"`
	// Roles are those that have this value from this origin.
	Roles []Role `json:"roles"`
}

// Listing returns every option that the roles read, in the manual's order. One on which they differ comes once for
// each value. It works on a configuration with faults too.
func (c *Config) Listing() []Setting {
	listing := []Setting{}
	for _, o := range allOptions() {
		first := len(listing)
		for _, role := range c.Roles {
			if !slices.Contains(o.roles, role) {
				continue
			}
			setting := c.viewThatDecides(o, role).setting(o)
			at := slices.IndexFunc(listing[first:], func(s Setting) bool { return s.Value == setting.Value && s.Origin == setting.Origin })
			if at < 0 {
				at = len(listing) - first
				listing = append(listing, setting)
			}
			listing[first+at].Roles = append(listing[first+at].Roles, role)
		}
	}
	return listing
}

// viewThatDecides is the role's own, unless another role's file sets the option for the whole process.
func (c *Config) viewThatDecides(o option, role Role) *view {
	if o.scope == anyRole && c.views[role].entries[o.name].origin == builtIn {
		for _, other := range c.Roles {
			if c.views[other].entries[o.name].origin != builtIn {
				return c.views[other]
			}
		}
	}
	return c.views[role]
}

func (v *view) setting(o option) Setting {
	setting := Setting{Section: o.section, Key: o.key, Value: v.shown(o)}
	if origin := v.entries[o.name].origin; origin != builtIn {
		setting.Origin = origin
	}
	return setting
}

// shown is the value after substitution, or as it was written if that fails or could bring in a secret.
func (v *view) shown(o option) string {
	value, err := v.expand(o.name)
	switch {
	case err == nil && value == "" && o.emptyIsDefault:
		return o.defaultValue
	case err == nil && value == "":
		return ""
	case o.name == transportURLName && !strings.Contains(value, "\n") && err == nil && rpcclient.CheckTransportURL(value) == nil:
		return withoutLogins(value)
	case o.secret:
		return hidden
	case err != nil || v.expanded[o.name].confidential:
		value = v.entries[o.name].value
	}
	lines := strings.Split(value, "\n")
	for i, line := range lines {
		if i > 0 && assignment.MatchString(line) {
			lines[i] = hidden
		}
	}
	return withoutPassword(strings.TrimSpace(strings.Join(lines, " ")))
}

var (
	transportURLName = name{defaultSection, "transport_url"}
	// assignment is another key's line, which a stray indent has made a part of a value.
	assignment     = regexp.MustCompile(`^[A-Za-z_][\w.-]*\s*[=:]`)
	brokerPassword = regexp.MustCompile(`((?:://|,)[^:,]*:)[^,]*@`)
)

// withoutLogins is for a valid transport_url, in which a comma always ends a host.
func withoutLogins(url string) string {
	return brokerPassword.ReplaceAllString(url, "${1}"+hidden+"@")
}

// withoutPassword hides all up to the last @, since a password that is badly escaped may hold any character.
func withoutPassword(text string) string {
	scheme, rest, isURL := strings.Cut(text, "://")
	if at := strings.LastIndex(rest, "@"); isURL && at >= 0 {
		return scheme + "://" + hidden + rest[at:]
	}
	return text
}
