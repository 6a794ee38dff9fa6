package config

import (
	"slices"
	"strconv"
	"strings"

	"netagent/internal/oslobool"
)

// unhonouredGroup is settings of the stock agents that netagent leaves out for one reason.
type unhonouredGroup struct {
	section string
	// keys are separated by spaces. "key=value" stays quiet about that value, which asks for what netagent does anyway.
	keys     string
	roles    []Role
	severity Severity
	reason   string
}

var unhonoured = []unhonouredGroup{
	{agent, "root_helper root_helper_daemon use_helper_for_ns_read", Roles, Note,
		"netagent runs as root, and needs no helper"},
	{agent, "kill_scripts_path=/etc/neutron/kill_scripts/", l3AndDHCP, Warning,
		"netagent signals its children itself, and runs no kill script"},
	{agent, "check_child_processes_interval=60 check_child_processes_action=respawn", l3AndDHCP, Warning,
		"a child that dies is always started again, at once"},
	{agent, "comment_iptables_rules debug_iptables_rules=false", l3AndDHCP, Note,
		"rules carry no comments, and `netagent diff` shows those that differ"},

	{defaultSection, "cleanup_on_shutdown=false", onlyL3, Warning,
		"a stop always leaves forwarding up; use `netagent drain` or `netagent cleanup`"},
	{defaultSection, "per_router_log_files=false", onlyL3, Warning, "there is one log, in which a router's lines carry its ID"},
	{defaultSection, "router_log_files_in_ha_confs", onlyL3, Note, "there is no log for each router"},
	{fwaas, "conntrack_driver", onlyL3, Note, "netagent ends flows itself, by netlink"},
	{fwaas, "firewall_l2_driver", onlyL3, Note, "groups on machines' ports are the L2 agent's to enforce"},
	{defaultSection, "radvd_user", onlyL3, Note, "netagent sends router advertisements itself"},
	{defaultSection, "prefix_delegation_driver=dibbler pd_dhcp_driver=dibbler", onlyL3, Warning,
		"netagent asks for delegated prefixes itself"},
	{defaultSection, "periodic_interval periodic_fuzzy_delay ha_keepalived_state_change_server_threads", onlyL3, Note,
		"netagent follows notices from the server and the kernel"},
	{defaultSection, "keepalived_use_no_track=true", onlyL3, Warning, "no_track is always written, which needs keepalived 2.0.3"},
	{defaultSection, "ha_conntrackd_unix_backlog", onlyL3, Note, "conntrackd itself ignores it"},
	{haproxy, "timeout_http_keep_alive", l3AndDHCP, Note, "a metadata connection carries one request"},
	{defaultSection, "resync_throttle", onlyDHCP, Note, "the queue merges changes to one network"},
	{defaultSection, "metadata_workers metadata_backlog", onlyMetadata, Note,
		"netagent answers metadata within fixed limits"},
	{"cache", "enabled=false", onlyMetadata, Warning, "a guest's identity is never cached: each request asks Neutron"},

	{ipsec, "enable_detailed_logging=false", onlyL3, Warning, "set charon's log levels in [strongswan] default_config_area"},
	{strongSwan, "ipsec_config_template strongswan_config_template ipsec_secret_template", onlyL3, Warning,
		"connections are loaded over VICI, and charon's own settings come from default_config_area"},
	{libreswan, "ipsec_config_template ipsec_secret_template", onlyL3, Warning, "netagent runs strongSwan in the place of Libreswan"},
	{libreswan, plutoKeys, onlyL3, Note, "netagent runs no pluto"},
	{"pluto", plutoKeys, onlyL3, Note, "netagent runs no pluto"},

	{ovs, "datapath_type", l3AndDHCP, Note, "the type is read from the bridge"},
	{ovs, "ovsdb_debug=false", l3AndDHCP, Warning, "OVSDB messages are not logged"},
	{ovs, "bridge_mac_table_size igmp_snooping_enable igmp_flood igmp_flood_reports igmp_flood_unregistered", l3AndDHCP,
		Note, "the bridge is the L2 agent's to set up"},

	{defaultSection, "executor_thread_pool_size rpc_thread_pool_size rpc_conn_pool_size conn_pool_min_size conn_pool_ttl", Roles,
		Note, "there is one connection, and no pool"},
	{defaultSection, "rpc_ping_enabled", Roles, Note, "oslo_rpc_server_ping is always answered"},
	{rabbit, "rpc_conn_pool_size conn_pool_min_size conn_pool_ttl heartbeat_in_pthread heartbeat_rate", Roles,
		Note, "there is one connection, which keeps its own heartbeat"},
	{rabbit, "kombu_reconnect_delay kombu_reconnect_splay rabbit_retry_interval rabbit_retry_backoff rabbit_interval_max " +
		"kombu_missing_consumer_retry_timeout kombu_reconnect_timeout direct_mandatory_flag enable_cancel_on_failover", Roles,
		Note, "netagent reconnects over all hosts in turn, and resyncs after each reconnect"},
	{rabbit, "use_queue_manager=false hostname processname", Roles, Note, "private queues have random names"},
	{rabbit, "ssl_enforce_fips_mode=false", Roles, Warning, "Neutron 29 ignores it too; GODEBUG=fips140=on in netagent's environment restricts its TLS"},

	{defaultSection, "use_syslog=false syslog_log_facility=LOG_USER use_journal=false use_eventlog=false " +
		"publish_errors=false", Roles, Warning, "the log goes to a file or to standard error, which systemd puts in the journal"},
	{defaultSection, "log_rotation_type=none", Roles, Warning, "use logrotate; the file is opened anew for each line"},
	{defaultSection, "watch_log_file log_rotate_interval log_rotate_interval_type max_logfile_count max_logfile_size_mb", Roles,
		Note, "the log file is opened anew for each line, and never rotated by netagent"},
	{defaultSection, "log_date_format log_color default_log_levels logging_context_format_string logging_default_format_string " +
		"logging_debug_format_suffix logging_exception_prefix logging_user_identity_format instance_format " +
		"instance_uuid_format rate_limit_interval rate_limit_burst rate_limit_except_level fatal_deprecations", Roles,
		Note, "`log_format` chooses among fixed formats, and the log names a standing fault once"},
	{"oslo_messaging_tracing", "tracing_enabled=false", Roles, Warning, "netagent sends no OpenTelemetry spans"},
	{"oslo_messaging_tracing", "tracing_service_name otel_exporter_otlp_endpoint otlp_protocol insecure", Roles, Note, "there is no tracing to set up"},
	{"profiler", "enabled=false", Roles, Warning, "there is no osprofiler; use `netagent pprof`"},
}

func (g unhonouredGroup) names() (names []name) {
	for key := range strings.FieldsSeq(g.keys) {
		key, _, _ = strings.Cut(key, "=")
		names = append(names, name{g.section, key})
	}
	return names
}

func unhonouredIn(v *view, role Role) (diagnostics []Diagnostic) {
	for _, group := range unhonoured {
		if !slices.Contains(group.roles, role) {
			continue
		}
		for key := range strings.FieldsSeq(group.keys) {
			key, harmless, hasHarmless := strings.Cut(key, "=")
			if e, set := v.entries[name{group.section, key}]; set && (!hasHarmless || !sameValue(e.value, harmless)) {
				diagnostics = append(diagnostics, e.diagnostic(group.severity, "is not honoured: "+group.reason))
			}
		}
	}
	return diagnostics
}

func sameValue(written, plain string) bool {
	if value, err := oslobool.Parse(written); err == nil && strconv.FormatBool(value) == plain {
		return true
	}
	return written == "" || written == plain
}
