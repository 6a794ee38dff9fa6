package config

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"netagent/pkg/l3/ext/fwaaslog"
)

const networkLog = "network_log"

var errSNATLog = errors.New("no Neutron release has a driver for snat_log, so the stock agent cannot start with it either")

func (s *Settings) firewallLogOptions() []option {
	own, o := section(networkLog, onlyL3, perRole), &s.ExtensionSettings.FWaaSLog
	// The L2 agent may share the section, and has no upper limit.
	return []option{
		own("rate_limit", "100", integer(&o.RateLimit, 1, math.MaxUint32),
			"[Log](firewall-log.md) at most this many packets a second, up to 10000, for each port, verdict, direction and IP version."),
		own("burst_limit", "25", integer(&o.BurstLimit, 1, math.MaxUint32), "Log at most this many packets at once, up to 10000."),
		own("local_output_log_base", "", text(&o.File), "Write the logged packets to this file. If it is empty, they go to syslog or the journal."),
	}
}

func (c *Config) checkFirewallLog() {
	s, entries := c.settings[L3], c.views[L3].entries
	if !slices.Contains(s.Extensions, fwaaslog.Name) {
		return
	}
	if !slices.Contains(s.Extensions, "fwaas_v2") {
		c.report(entries[extensionsName].diagnostic(Warning, "fwaas_v2_log logs nothing without fwaas_v2"))
	}
	limit := func(key string, value uint32) {
		if value > fwaaslog.MaxLimit {
			c.report(entries[name{networkLog, key}].diagnostic(Fatal, fmt.Sprint("iptables takes at most ", fwaaslog.MaxLimit)))
		}
	}
	limit("rate_limit", s.ExtensionSettings.FWaaSLog.RateLimit)
	limit("burst_limit", s.ExtensionSettings.FWaaSLog.BurstLimit)
}
