package config

import "slices"

const fwaas = "fwaas"

// iptablesDrivers are the names of the one stock driver for routers.
var iptablesDrivers = []string{
	"", "iptables_v2", "neutron_fwaas.services.firewall.service_drivers.agents.drivers.linux.iptables_fwaas_v2.IptablesFwaasDriver",
}

func (s *Settings) firewallOptions() []option {
	own := section(fwaas, onlyL3, perRole)
	return []option{
		own("enabled", "false", boolean(&s.ExtensionSettings.FWaaS.Enabled), "Enforce [firewall groups](firewall.md). This needs the extension `fwaas_v2`."),
		own("driver", "", text(&s.firewallDriver), "This must be empty, `iptables_v2` or that driver's Python class name."),
	}
}

// checkFirewall speaks up for each setting under which an operator could believe in a firewall that is not there.
func (c *Config) checkFirewall() {
	s, entries := c.settings[L3], c.views[L3].entries
	enabled := entries[name{fwaas, "enabled"}]
	switch named := slices.Contains(s.Extensions, "fwaas_v2"); {
	case named && !s.ExtensionSettings.FWaaS.Enabled:
		c.report(enabled.diagnostic(Warning, "no firewall group is enforced, although [agent] extensions has fwaas_v2"))
	case !named && s.ExtensionSettings.FWaaS.Enabled:
		c.report(enabled.diagnostic(Warning, "no firewall group is enforced, because [agent] extensions lacks fwaas_v2"))
	case named && !slices.Contains(iptablesDrivers, s.firewallDriver):
		c.report(entries[name{fwaas, "driver"}].diagnostic(Fatal, "netagent stands in for iptables_v2 only"))
	}
}
