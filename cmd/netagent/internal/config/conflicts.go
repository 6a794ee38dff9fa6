package config

import (
	"strings"
	"time"

	"netagent/pkg/l3"
)

// checkConflicts refuses values that are each valid, but not together, and warns of those that are overruled.
func (c *Config) checkConflicts(role Role) {
	s, v := c.settings[role], c.views[role]
	refuse := func(broken bool, section, key, why string) {
		if broken {
			c.report(v.entries[name{section, key}].diagnostic(Fatal, why))
		}
	}
	alwaysOn := func(key string, value time.Duration) {
		if value == 0 {
			c.report(v.entries[name{rabbit, key}].diagnostic(Warning, "is not honoured: this cannot be turned off, so the default counts"))
		}
	}
	alwaysOn("heartbeat_timeout_threshold", s.Broker.Heartbeat)
	alwaysOn("rabbit_transient_queues_ttl", s.Broker.TransientQueueTTL)
	i := s.Interface
	refuse(strings.HasPrefix(i.OVSDB, "ssl:") && (i.OVSDBKeyFile == "" || i.OVSDBCertFile == "" || i.OVSDBCAFile == ""),
		ovs, "ovsdb_connection", "needs ssl_key_file, ssl_cert_file and ssl_ca_cert_file")
	routing := c.settings[L3]
	refuse(s.DistributedDHCP && (routing == nil || routing.L3.Mode == l3.Legacy),
		defaultSection, "distributed_dhcp", "needs the l3 role, with a DVR agent_mode")
	switch role {
	case L3:
		c.checkFirewall()
		c.checkFirewallLog()
		refuse(s.enableINATENAT && s.L3.Mode != l3.DVRNoExternal,
			defaultSection, "enable_inat_enat", "means dvr_no_external, and so does not go with agent_mode = "+string(s.L3.Mode))
		refuse(s.Guests.MinAdvertInterval > s.Guests.MaxAdvertInterval,
			defaultSection, "min_rtr_adv_interval", "must not be above max_rtr_adv_interval")
		refuse(s.L3.MetadataAccessMark == s.L3.ExternalIngressMark,
			defaultSection, "metadata_access_mark", "must differ from external_ingress_mark")
		c.checkVPN()
	case Metadata:
		refuse((s.Nova.CertFile == "") != (s.Nova.KeyFile == "") && s.Nova.HTTPS,
			defaultSection, "nova_client_cert", "goes together with nova_client_priv_key")
	}
}
