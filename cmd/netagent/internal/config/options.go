package config

import (
	"math"
	"slices"
	"strconv"
	"strings"
	"sync"

	"netagent/pkg/dhcp"
	"netagent/pkg/l3"
	"netagent/pkg/l3/ext/all"
	"netagent/pkg/netutil"
)

// The sections.
const (
	defaultSection = "DEFAULT"
	agent          = "agent"
	ovs            = "ovs"
	rabbit         = "oslo_messaging_rabbit"
	rateLimiting   = "metadata_rate_limiting"
	haproxy        = "metadata_haproxy"
)

var statePath = name{defaultSection, "state_path"}

// Who reads an option.
var (
	onlyL3       = []Role{L3}
	onlyDHCP     = []Role{DHCP}
	onlyMetadata = []Role{Metadata}
	l3AndDHCP    = []Role{L3, DHCP}
)

// scope says whether roles may differ on an option.
type scope int

const (
	perRole scope = iota
	// everyRole options must have one value in all views.
	everyRole
	// anyRole options are set for the whole process by any role's file.
	anyRole
)

// option is a row of the table from which files are read and docs/configuration.md is checked.
type option struct {
	name
	roles        []Role
	defaultValue string
	field
	help   string
	scope  scope
	secret bool
}

// asSecret keeps the value out of every message.
func (o option) asSecret() option { o.secret = true; return o }

// section returns a maker of options that have a section, readers and a scope in common.
func section(section string, roles []Role, scope scope) func(key, defaultValue string, f field, help string) option {
	return func(key, defaultValue string, f field, help string) option {
		return option{name: name{section, key}, roles: roles, defaultValue: defaultValue, field: f, help: help, scope: scope}
	}
}

// deprecatedNames are spellings that Neutron 21 or 26 still reads.
var deprecatedNames = map[name]name{
	{defaultSection, "logfile"}:                 {defaultSection, "log_file"},
	{defaultSection, "logdir"}:                  {defaultSection, "log_dir"},
	{defaultSection, "ovs_integration_bridge"}:  {ovs, "integration_bridge"},
	{defaultSection, "amqp_auto_delete"}:        {rabbit, "amqp_auto_delete"},
	{defaultSection, "rabbit_ha_queues"}:        {rabbit, "rabbit_ha_queues"},
	{defaultSection, "rabbit_login_method"}:     {rabbit, "rabbit_login_method"},
	{ovs, "ovs_integration_bridge"}:             {ovs, "integration_bridge"},
	{rabbit, "kombu_ssl_version"}:               {rabbit, "ssl_version"},
	{rabbit, "rabbit_use_ssl"}:                  {rabbit, "ssl"},
	{rabbit, "kombu_ssl_keyfile"}:               {rabbit, "ssl_key_file"},
	{rabbit, "kombu_ssl_certfile"}:              {rabbit, "ssl_cert_file"},
	{rabbit, "kombu_ssl_ca_certs"}:              {rabbit, "ssl_ca_file"},
	{rabbit, "rabbit_quroum_max_memory_length"}: {rabbit, "rabbit_quorum_max_memory_length"},
	{rabbit, "rabbit_quroum_max_memory_bytes"}:  {rabbit, "rabbit_quorum_max_memory_bytes"},
}

// options returns every option that netagent reads, tied to the fields of s.
func (s *Settings) options() []option {
	return slices.Concat(s.commonOptions(), s.brokerOptions(), s.interfaceOptions(), s.l3Options(), s.dhcpOptions(), s.metadataOptions())
}

// allOptions is shared, and so only for what describes an option: its fields must not be set.
var allOptions = sync.OnceValue(new(Settings).options)

func (s *Settings) commonOptions() []option {
	own, one, reports := section(defaultSection, Roles, perRole), section(defaultSection, Roles, everyRole), section(agent, Roles, perRole)
	return []option{
		own("host", "", word(&s.Host), "Neutron's name for this host; by default the kernel's host name"),
		one("state_path", "/var/lib/neutron", path(&s.StatePath), "Saved state, and the files shared with the stock agents"),
		section(defaultSection, Roles, anyRole)("metrics_address", "", listenAddress(&s.MetricsAddress),
			"(netagent) `address:port` for `/metrics`, `/healthz` and `/readyz`; empty for none"),
		own("debug", "false", boolean(&s.Log.Debug), "Log at debug level"),
		own("log_file", "", text(&s.Log.File), "Log to this file, which may be relative to `log_dir`"),
		own("log_dir", "", text(&s.Log.Directory), "Log in this directory; alone, to `netagent.log`"),
		own("use_stderr", "false", boolean(&s.Log.Stderr), "Log to standard error even when there is a log file"),
		own("use_json", "false", boolean(&s.Log.JSON), "Log JSON in the place of `key=value` text"),
		reports("report_interval", "30", seconds(&s.Report.Interval, 0, maxSeconds), "Seconds between state reports; 0 for no periodic ones"),
		reports("log_agent_heartbeats", "false", boolean(&s.Report.LogHeartbeats), "Ask the server to log each report"),
		section(agent, l3AndDHCP, perRole)("availability_zone", "nova", text(&s.Report.AvailabilityZone).orDefault(), "The zone to report"),
	}
}

func (s *Settings) brokerOptions() []option {
	own, one, r, o := section(defaultSection, Roles, perRole), section(defaultSection, Roles, everyRole), section(rabbit, Roles, everyRole), &s.Broker
	return []option{
		one("transport_url", "rabbit://", transportURL(&o.TransportURL), "RabbitMQ's hosts, logins and virtual host").asSecret(),
		one("control_exchange", "neutron", word(&o.Exchange), "The server's exchange"),
		own("rpc_response_timeout", "60", seconds(&o.ResponseTimeout, 1, maxSeconds), "Seconds to wait for an answer; the roles' largest counts"),
		own("rpc_response_max_timeout", "600", seconds(&o.MaxResponseTimeout, 1, maxSeconds), "How far timeouts double that; the roles' largest counts"),
		r("heartbeat_timeout_threshold", "60", seconds(&o.Heartbeat, 0, math.MaxUint16), "Seconds of silence after which the broker counts as gone; 0 means 60"),
		r("rabbit_login_method", "AMQPLAIN", choice(&o.LoginMethod, nil, "AMQPLAIN", "PLAIN", "EXTERNAL"), "`AMQPLAIN`, `PLAIN` or `EXTERNAL`"),
		r("kombu_compression", "", choice(&o.Compression, nil, "", "gzip", "zlib", "bz2", "bzip2"), "`gzip`; `bz2` is read but not written"),
		r("kombu_failover_strategy", "round-robin", choice(&o.FailoverStrategy, nil, "round-robin", "shuffle"), "`round-robin` or `shuffle`"),
		r("amqp_durable_queues", "false", boolean(&o.DurableQueues), "As on the server"),
		r("amqp_auto_delete", "false", boolean(&o.AutoDelete), "As on the server"),
		r("rabbit_ha_queues", "false", boolean(&o.HAQueues), "As on the server"),
		r("rabbit_quorum_queue", "false", boolean(&o.QuorumQueues), "As on the server"),
		r("rabbit_transient_quorum_queue", "false", boolean(&o.TransientQuorumQueues), "As on the server"),
		r("rabbit_stream_fanout", "false", boolean(&o.StreamFanout), "As on the server"),
		r("rabbit_quorum_delivery_limit", "0", integer(&o.QuorumDeliveryLimit, 0, math.MaxInt32), "As on the server"),
		r("rabbit_quorum_max_memory_length", "0", integer(&o.QuorumMaxMemoryLength, 0, math.MaxInt), "As on the server"),
		r("rabbit_quorum_max_memory_bytes", "0", integer(&o.QuorumMaxMemoryBytes, 0, math.MaxInt), "As on the server"),
		r("rabbit_transient_queues_ttl", "1800", seconds(&o.TransientQueueTTL, 0, maxSeconds), "Seconds that an unused reply or fanout queue lasts; 0 means 1800"),
		r("rabbit_qos_prefetch_count", "0", integer(&o.Prefetch, 0, math.MaxUint16), "Messages taken ahead; 0 means 64"),
		r("ssl", "false", boolean(&o.TLS), "Connect by TLS"),
		r("ssl_ca_file", "", text(&o.TLSCAFile), "The authority of the broker's certificate; empty for the system's"),
		r("ssl_cert_file", "", text(&o.TLSCertFile), "Our certificate"),
		r("ssl_key_file", "", text(&o.TLSKeyFile), "Our key"),
		r("ssl_version", "", text(&o.TLSVersion), "The lowest version, but never below `TLSv1_2`"),
		r("ssl_enforce_hostname_verification", "true", boolean(&o.TLSVerifyHostname), "Check that the certificate names the broker's host"),
	}
}

var driverSynonyms = map[string]netutil.Driver{
	"neutron.agent.linux.interface.OVSInterfaceDriver":    netutil.OpenVSwitch,
	"neutron.agent.linux.interface.BridgeInterfaceDriver": netutil.LinuxBridge,
}

func (s *Settings) interfaceOptions() []option {
	own, switchOption, i := section(defaultSection, l3AndDHCP, perRole), section(ovs, l3AndDHCP, perRole), &s.Interface
	return []option{
		own("interface_driver", "openvswitch", choice(&i.Driver, driverSynonyms, netutil.OpenVSwitch, netutil.LinuxBridge),
			"`openvswitch` or `linuxbridge`, or the Python class of either"),
		own("ovs_use_veth", "false", boolean(&i.UseVeth), "Plug a veth in the place of an internal port"),
		own("external_pids", "$state_path/external/pids", path(&s.externalPIDs), "Where the stock agents' children left their pid files"),
		switchOption("integration_bridge", "br-int", word(&i.Bridge), "The bridge that ports are plugged into"),
		switchOption("ovsdb_connection", "tcp:127.0.0.1:6640", ovsdbAddress(&i.OVSDB), "`unix:PATH`, `tcp:HOST:PORT` or `ssl:HOST:PORT`"),
		switchOption("ovsdb_timeout", "10", seconds(&i.OVSDBTimeout, 1, maxSeconds), "Seconds to wait for OVSDB; a change to the host waits 40 at most"),
		switchOption("ssl_key_file", "", text(&i.OVSDBKeyFile), "Our key, for `ssl:`"),
		switchOption("ssl_cert_file", "", text(&i.OVSDBCertFile), "Our certificate, for `ssl:`"),
		switchOption("ssl_ca_cert_file", "", text(&i.OVSDBCAFile), "The authority of OVSDB's certificate"),
	}
}

func (s *Settings) l3Options() []option {
	own, inAgent, o := section(defaultSection, onlyL3, perRole), section(agent, onlyL3, perRole), &s.L3
	return []option{
		own("agent_mode", "legacy", choice(&o.Mode, nil, l3.Legacy, l3.DVR, l3.DVRSNAT, l3.DVRNoExternal),
			"`legacy`, `dvr`, `dvr_snat` or `dvr_no_external`"),
		own("enable_inat_enat", "false", boolean(&s.enableINATENAT),
			"(some forks) With `dvr`, another spelling of `dvr_no_external`; refused in `legacy` and `dvr_snat`"),
		section(defaultSection, Roles, anyRole)("distributed_dhcp", "false", boolean(&s.DistributedDHCP),
			"(netagent) Answer DHCPv4 for this host's guests from their distributed router; needs the `l3` role in a DVR mode"),
		inAgent("extensions", "", list(&s.Extensions, parseExtension),
			"Any of `"+strings.Join(all.Extensions.Names(), "`, `")+"`; another stops the start"),
		inAgent("use_random_fully", "true", boolean(&o.RandomFully), "Pick SNAT's ports at random"),
		own("handle_internal_only_routers", "true", boolean(&o.HandleInternalOnlyRouters), "Take routers that have no gateway"),
		own("enable_metadata_proxy", "true", boolean(&s.MetadataProxy), "Answer metadata requests in routers"),
		own("metadata_port", "9697", integer(&o.MetadataPort, 1, math.MaxUint16), "The port to which they are redirected"),
		own("metadata_access_mark", "0x1", mark(&o.MetadataAccessMark), "The mark on metadata requests"),
		own("external_ingress_mark", "0x2", mark(&o.ExternalIngressMark), "The mark on packets from outside"),
		own("periodic_garp_interval", "180", seconds(&o.AnnounceInterval, 0, maxSeconds),
			"(netagent) Mean seconds between gratuitous ARPs on each router interface; 0 for none"),
		own("ipv6_gateway", "", linkLocalAddress(&o.IPv6Gateway), "The upstream router's link-local address, if it sends no advertisements"),
		own("min_rtr_adv_interval", "30", seconds(&o.MinAdvertInterval, 3, 49151), "Least seconds between router advertisements"),
		own("max_rtr_adv_interval", "100", seconds(&o.MaxAdvertInterval, 4, 65535), "Most seconds between them"),
		own("vendor_pen", "8888", integer(&o.VendorPEN, 1, math.MaxUint32), "The enterprise number in prefix delegation's DUID"),
		own("ra_confs", "$state_path/ra", path(&o.RAConfs), "Where the stock agent's radvd left its files"),
		own("pd_confs", "$state_path/pd", path(&o.PDConfs), "Where the stock agent's dibbler left its files"),
		own("ha_confs_path", "$state_path/ha_confs", path(&o.HA.ConfsPath), "The files of keepalived and conntrackd"),
		own("ha_vrrp_advert_int", "2", seconds(&o.HA.AdvertInterval, 1, 255), "Seconds between VRRP advertisements"),
		own("ha_vrrp_auth_type", "PASS", choice(&o.HA.AuthType, nil, "PASS", "AH"), "`PASS` or `AH`"),
		own("ha_vrrp_auth_password", "", text(&o.HA.AuthPassword), "VRRP's password; empty for none").asSecret(),
		own("ha_vrrp_health_check_interval", "0", seconds(&o.HA.HealthCheckInterval, 0, maxSeconds),
			"Seconds between pings of the gateway; 0 for none"),
		own("ha_conntrackd_enabled", "auto", booleanOrAuto(&s.conntrackd),
			"Keep connections over a failover; `auto` (netagent) is true where conntrackd is installed"),
		own("ha_conntrackd_ipv4_mcast_addr", "225.0.0.50", multicastAddress(&o.HA.ConntrackdMulticast), "conntrackd's multicast address"),
		own("ha_conntrackd_group", "3780", integer(&o.HA.ConntrackdGroup, 1, math.MaxUint16-math.MaxUint8), "conntrackd's multicast group, to which each router adds its VRRP id"),
		own("ha_conntrackd_hashsize", "32768", integer(&o.HA.ConntrackdHashSize, 1, math.MaxInt32), "Buckets in conntrackd's cache"),
		own("ha_conntrackd_hashlimit", "131072", integer(&o.HA.ConntrackdHashLimit, 1, math.MaxInt32), "Most entries in it"),
		own("ha_conntrackd_socketbuffersize", "262142", integer(&o.HA.ConntrackdEventBuffer, 1, math.MaxInt32), "Bytes of conntrackd's buffer for the kernel's events"),
		own("ha_conntrackd_socketbuffersize_max_grown", "655355", integer(&o.HA.ConntrackdEventBufferLimit, 1, math.MaxInt32), "The size to which that buffer may grow"),
		own("ha_conntrackd_sndsocketbuffer", "24985600", integer(&o.HA.ConntrackdSendBuffer, 1, math.MaxInt32), "Bytes of its buffer for messages to the peers"),
		own("ha_conntrackd_rcvsocketbuffer", "24985600", integer(&o.HA.ConntrackdReceiveBuffer, 1, math.MaxInt32), "Bytes of its buffer for messages from them"),
	}
}

const resyncSeconds = 5

// StockDHCPDriver is the stock agent's name for the dnsmasq back end.
const StockDHCPDriver = "neutron.agent.linux.dhcp.Dnsmasq"

var backendSynonyms = map[string]dhcp.Driver{StockDHCPDriver: dhcp.Dnsmasq}

func (s *Settings) dhcpOptions() []option {
	// Distributed DHCP answers from the L3 role, which therefore reads what goes into a lease.
	own, leases, o := section(defaultSection, onlyDHCP, perRole), section(defaultSection, l3AndDHCP, perRole), &s.DHCP
	return []option{
		own("dhcp_driver", "dnsmasq", choice(&o.Driver, backendSynonyms, dhcp.Dnsmasq, dhcp.Native),
			"`dnsmasq` (or its Python class), or `native` (netagent) to answer DHCP and DNS in process"),
		leases("dns_domain", "openstacklocal", domain(&o.Domain), "The guests' domain"),
		leases("dhcp_lease_duration", "86400", leaseDuration(&o.LeaseDuration), "Seconds that a lease lasts; -1 for ever"),
		leases("dhcp_renewal_time", "0", seconds(&o.RenewalTime, 0, maxSeconds), "T1 in seconds; 0 for half the lease"),
		leases("dhcp_rebinding_time", "0", seconds(&o.RebindingTime, 0, maxSeconds), "T2 in seconds; 0 for 7/8 of the lease"),
		leases("dhcp_broadcast_reply", "false", boolean(&o.BroadcastReply), "Always reply by broadcast"),
		leases("enable_isolated_metadata", "false", boolean(&o.IsolatedMetadata), "Answer metadata requests on networks with no router"),
		leases("force_metadata", "false", boolean(&o.ForceMetadata), "Answer them on every network"),
		own("enable_metadata_network", "false", boolean(&o.MetadataNetwork), "Answer them on a network in 169.254.0.0/16, for its router"),
		own("dnsmasq_dns_servers", "", list(&o.DNSServers, parseText), "Where DNS is forwarded to: `ADDRESS` or `ADDRESS#PORT`, with commas between"),
		own("dnsmasq_local_resolv", "false", boolean(&o.LocalResolver), "With no such servers, forward to the host's resolvers"),
		own("num_sync_threads", "4", integer(&o.Workers, 1, 1024), "Networks that are worked on at once"),
		own("resync_interval", strconv.Itoa(resyncSeconds), seconds(&o.ResyncInterval, 0, maxSeconds), "Seconds before a failed sync is tried again; 0 means 5"),
		own("dhcp_confs", "$state_path/dhcp", path(&o.ConfDir), "dnsmasq's files"),
		own("dnsmasq_config_file", "", text(&o.DnsmasqConfigFile), "More settings; dnsmasq only"),
		own("dnsmasq_base_log_dir", "", text(&o.DnsmasqLogDir), "Log DHCP and DNS below this directory; dnsmasq only"),
		own("dnsmasq_txt_record", "", text(&o.DnsmasqTXTRecord), "A TXT record; dnsmasq only"),
		own("dnsmasq_lease_max", "16777216", integer(&o.DnsmasqLeaseMax, 1, math.MaxInt32), "Most leases of a network; dnsmasq only"),
		own("dnsmasq_enable_addr6_list", "false", boolean(&o.DnsmasqAddr6List), "Give a port's IPv6 addresses as one list; dnsmasq only"),
		own("bulk_reload_interval", "0", seconds(&o.DnsmasqReloadInterval, 0, maxSeconds), "Least seconds between reloads; dnsmasq only"),
	}
}

func (s *Settings) metadataOptions() []option {
	own, all, limit := section(defaultSection, onlyMetadata, perRole), section(defaultSection, Roles, anyRole), section(rateLimiting, l3AndDHCP, perRole)
	nova, socket, rate := &s.Nova, &s.MetadataSocket, &s.RateLimit
	proxy, timeouts := section(haproxy, l3AndDHCP, perRole), &s.MetadataTimeouts
	return []option{
		own("nova_metadata_host", "127.0.0.1", word(&nova.Host), "Nova's metadata API"),
		own("nova_metadata_port", "8775", integer(&nova.Port, 1, math.MaxUint16), "Its port"),
		own("nova_metadata_protocol", "http", choice(&s.novaProtocol, nil, "http", "https"), "`http` or `https`"),
		own("metadata_proxy_shared_secret", "", text(&nova.SharedSecret), "The key that signs each instance's ID").asSecret(),
		own("nova_metadata_insecure", "false", boolean(&nova.Insecure), "Do not verify Nova's certificate"),
		own("auth_ca_cert", "", text(&nova.CAFile), "The authority of Nova's certificate; empty for the system's"),
		own("nova_client_cert", "", text(&nova.CertFile), "Our certificate"),
		own("nova_client_priv_key", "", text(&nova.KeyFile), "Our key"),
		all("metadata_proxy_socket", "$state_path/metadata_proxy", path(&socket.Path),
			"Served by the `metadata` role; without that role, where requests are passed to"),
		own("metadata_proxy_socket_mode", "deduce", choice(&socket.Mode, nil, "deduce", "user", "group", "all"),
			"Who may use the socket: `deduce`, `user`, `group` or `all`"),
		own("metadata_proxy_user", "", text(&socket.User), "The user of stock proxies, for `deduce`"),
		own("metadata_proxy_group", "", text(&socket.Group), "Their group, for `deduce`"),
		limit("rate_limit_enabled", "false", boolean(&s.rateLimitEnabled), "Limit each guest's metadata requests"),
		limit("ip_versions", "4", list(&s.limitedVersions, parseIPVersion), "Whose requests: `4`, `6` or both"),
		limit("base_window_duration", "10", seconds(&rate.Base.Duration, 0, maxSeconds), "Seconds in the long window"),
		limit("base_query_rate_limit", "10", integer(&rate.Base.Requests, 0, math.MaxInt32), "Requests allowed in it"),
		limit("burst_window_duration", "10", seconds(&rate.Burst.Duration, 0, maxSeconds), "Seconds in the short window"),
		limit("burst_query_rate_limit", "10", integer(&rate.Burst.Requests, 0, math.MaxInt32), "Requests allowed in it"),
		proxy("timeout_connect", "30", seconds(&timeouts.Connect, 1, maxSeconds), "Seconds to connect to Nova, or to the stock metadata agent"),
		proxy("timeout_http_request", "30", seconds(&timeouts.HTTPRequest, 1, maxSeconds), "Seconds for a guest to send a request's header"),
		proxy("timeout_client", "32", seconds(&timeouts.Client, 1, maxSeconds), "Seconds for it to send the body, or to take a part of the answer"),
		proxy("timeout_server", "60", seconds(&timeouts.Server, 1, maxSeconds), "Seconds for the answer to begin, or to go on"),
	}
}
