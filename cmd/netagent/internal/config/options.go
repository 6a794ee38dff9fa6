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
	{defaultSection, "log_config"}:              {defaultSection, "log_config_append"},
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
	return slices.Concat(s.commonOptions(), s.brokerOptions(), s.interfaceOptions(), s.l3Options(), s.firewallOptions(), s.firewallLogOptions(), s.vpnOptions(), s.dhcpOptions(), s.metadataOptions())
}

// allOptions is shared, and so only for what describes an option: its fields must not be set.
var allOptions = sync.OnceValue(new(Settings).options)

func (s *Settings) commonOptions() []option {
	own, one, reports := section(defaultSection, Roles, perRole), section(defaultSection, Roles, everyRole), section(agent, Roles, perRole)
	return []option{
		own("host", "", word(&s.Host), "This is the host's name in Neutron. The default is the kernel's host name."),
		one("state_path", "/var/lib/neutron", path(&s.StatePath), "This directory holds saved state and the files that are shared with the stock agents."),
		section(defaultSection, Roles, anyRole)("metrics_address", "", listenAddress(&s.MetricsAddress),
			"(netagent) `/metrics`, `/healthz` and `/readyz` are served on this `address:port`, if it is set."),
		own("debug", "false", boolean(&s.Log.Debug), "Log at debug level."),
		own("log_file", "", text(&s.Log.File), "Log to this file. The path may be relative to `log_dir`."),
		own("log_dir", "", text(&s.Log.Directory), "Log in this directory. Without `log_file`, the file is named after the program, as in `netagent.log`."),
		own("use_stderr", "false", boolean(&s.Log.Stderr), "Log to standard error even when there is a log file."),
		own("use_json", "false", boolean(&s.Log.JSON), "Log JSON instead of `key=value` text."),
		own("log_format", "auto", choice(&s.Log.Format, nil, "auto", "netagent", "oslo"),
			"(netagent) With `oslo`, text and JSON have oslo.log's form. `auto` means `oslo` under a stock agent's name, and otherwise `netagent`."),
		own("log_config_append", "", text(&s.Log.ConfigAppend), "Log as [this file of Python's](containers.md#logs) says, in the place of the keys above but `debug`."),
		reports("report_interval", "30", seconds(&s.Report.ReportInterval, 0, maxSeconds), "Send a state report every so many seconds. With 0, no periodic reports are sent."),
		reports("log_agent_heartbeats", "false", boolean(&s.Report.LogHeartbeats), "Ask the server to log each state report."),
		section(agent, l3AndDHCP, perRole)("availability_zone", "nova", text(&s.Report.AvailabilityZone).orDefault(), "Report this availability zone to the server."),
	}
}

func (s *Settings) brokerOptions() []option {
	own, one, r, o := section(defaultSection, Roles, perRole), section(defaultSection, Roles, everyRole), section(rabbit, Roles, everyRole), &s.Broker
	return []option{
		one("transport_url", "rabbit://", transportURL(&o.TransportURL), "This URL names RabbitMQ's hosts, their logins and the virtual host.").asSecret(),
		one("control_exchange", "neutron", word(&o.Exchange), "Use this exchange, which must be the server's."),
		own("rpc_response_timeout", "60", seconds(&o.ResponseTimeout, 1, maxSeconds),
			"Wait this many seconds for the answer to a call. If roles differ, the largest value is used."),
		own("rpc_response_max_timeout", "600", seconds(&o.MaxResponseTimeout, 1, maxSeconds),
			"A call's timeout doubles when it expires, up to this many seconds. If roles differ, the largest value is used."),
		r("heartbeat_timeout_threshold", "60", seconds(&o.Heartbeat, 0, math.MaxUint16), "Reconnect when the broker has been silent for this many seconds. 0 means 60."),
		r("rabbit_login_method", "AMQPLAIN", choice(&o.LoginMethod, nil, "AMQPLAIN", "PLAIN", "EXTERNAL"), "Log in by `AMQPLAIN`, `PLAIN` or `EXTERNAL`."),
		r("kombu_compression", "", choice(&o.Compression, nil, "", "gzip", "zlib", "bz2", "bzip2"),
			"With `gzip`, sent messages are compressed. `bz2` is accepted, but netagent only reads that format."),
		r("kombu_failover_strategy", "round-robin", choice(&o.FailoverStrategy, nil, "round-robin", "shuffle"),
			"Try the broker's hosts in turn (`round-robin`) or at random (`shuffle`)."),
		r("amqp_durable_queues", "false", boolean(&o.DurableQueues), "Declare durable queues. Set this as on the server."),
		r("amqp_auto_delete", "false", boolean(&o.AutoDelete), "Have the broker delete unused queues. Set this as on the server."),
		r("rabbit_ha_queues", "false", boolean(&o.HAQueues), "Declare mirrored queues. Set this as on the server."),
		r("rabbit_quorum_queue", "false", boolean(&o.QuorumQueues), "Declare quorum queues. Set this as on the server."),
		r("rabbit_transient_quorum_queue", "false", boolean(&o.TransientQuorumQueues), "Use quorum queues for replies and fanouts too. Set this as on the server."),
		r("rabbit_stream_fanout", "false", boolean(&o.StreamFanout), "Use streams for fanouts. Set this as on the server."),
		r("rabbit_quorum_delivery_limit", "0", integer(&o.QuorumDeliveryLimit, 0, math.MaxInt32),
			"A quorum queue redelivers a message at most this often. Set this as on the server."),
		r("rabbit_quorum_max_memory_length", "0", integer(&o.QuorumMaxMemoryLength, 0, math.MaxInt),
			"A quorum queue keeps at most this many messages in memory. Set this as on the server."),
		r("rabbit_quorum_max_memory_bytes", "0", integer(&o.QuorumMaxMemoryBytes, 0, math.MaxInt),
			"A quorum queue keeps at most this many bytes in memory. Set this as on the server."),
		r("rabbit_transient_queues_ttl", "1800", seconds(&o.TransientQueueTTL, 0, maxSeconds),
			"The broker deletes an unused reply or fanout queue after this many seconds. 0 means 1800."),
		r("rabbit_qos_prefetch_count", "0", integer(&o.Prefetch, 0, math.MaxUint16), "The broker may send this many messages before netagent acknowledges one. 0 means 64."),
		r("ssl", "false", boolean(&o.TLS), "Connect to the broker by TLS."),
		r("ssl_ca_file", "", text(&o.TLSCAFile), "Verify the broker's certificate against this CA file. If it is empty, the system's CAs are used."),
		r("ssl_cert_file", "", text(&o.TLSCertFile), "Show this client certificate to the broker."),
		r("ssl_key_file", "", text(&o.TLSKeyFile), "This file holds the key of the client certificate."),
		r("ssl_version", "", text(&o.TLSVersion), "Accept no TLS version below this one. Versions below `TLSv1_2` are never accepted."),
		r("ssl_enforce_hostname_verification", "true", boolean(&o.TLSVerifyHostname), "Check that the broker's certificate names its host."),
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
			"Plug ports with `openvswitch` or `linuxbridge`. The Python class name of either works too."),
		own("ovs_use_veth", "false", boolean(&i.UseVeth), "Plug a veth pair instead of an OVS internal port."),
		own("external_pids", "$state_path/external/pids", path(&s.externalPIDs), "netagent looks here for the pid files of processes that the stock agents started."),
		switchOption("integration_bridge", "br-int", word(&i.Bridge), "Plug ports into this bridge."),
		switchOption("ovsdb_connection", "tcp:127.0.0.1:6640", ovsdbAddress(&i.OVSDB), "Reach OVSDB at `unix:PATH`, `tcp:HOST:PORT` or `ssl:HOST:PORT`."),
		switchOption("ovsdb_timeout", "10", seconds(&i.OVSDBTimeout, 1, maxSeconds), "Wait this many seconds for OVSDB. One change to the host waits at most 40 seconds."),
		switchOption("ssl_key_file", "", text(&i.OVSDBKeyFile), "This file holds the key of the client certificate, for an `ssl:` connection."),
		switchOption("ssl_cert_file", "", text(&i.OVSDBCertFile), "Show this client certificate to OVSDB on an `ssl:` connection."),
		switchOption("ssl_ca_cert_file", "", text(&i.OVSDBCAFile), "Verify OVSDB's certificate against this CA file."),
	}
}

func (s *Settings) l3Options() []option {
	own, inAgent, o := section(defaultSection, onlyL3, perRole), section(agent, onlyL3, perRole), &s.L3
	return []option{
		own("agent_mode", "legacy", choice(&o.Mode, nil, l3.Legacy, l3.DVR, l3.DVRSNAT, l3.DVRNoExternal), "The mode is `legacy`, `dvr`, `dvr_snat` or `dvr_no_external`."),
		own("enable_inat_enat", "false", boolean(&s.enableINATENAT),
			"Some forks of Neutron have this key. It turns `dvr` into `dvr_no_external`, and is refused with `legacy` and `dvr_snat`."),
		section(defaultSection, Roles, anyRole)("distributed_dhcp", "false", boolean(&s.DistributedDHCP),
			"(netagent) Answer DHCPv4 for this host's guests from their distributed router. This needs the `l3` role in a DVR mode."),
		inAgent("extensions", "", extensionList(&s.Extensions),
			"Enable any of `"+strings.Join(all.Names(), "`, `")+"`. An L2 agent's, such as `qos`, are passed over. Any other name stops the start."),
		inAgent("use_random_fully", "true", boolean(&o.RandomFully), "Pick SNAT's source ports at random."),
		own("handle_internal_only_routers", "true", boolean(&o.HandleInternalOnlyRouters), "Also run routers that have no gateway."),
		own("enable_metadata_proxy", "true", boolean(&s.MetadataProxy), "Answer metadata requests in routers."),
		own("metadata_port", "9697", integer(&o.MetadataPort, 1, math.MaxUint16), "Routers redirect metadata requests to this port."),
		own("metadata_access_mark", "0x1", mark(&o.MetadataAccessMark), "Routers put this mark on metadata requests."),
		own("external_ingress_mark", "0x2", mark(&o.ExternalIngressMark), "Routers put this mark on packets from the external network."),
		own("periodic_garp_interval", "180", seconds(&o.AnnounceInterval, 0, maxSeconds),
			"(netagent) Each router interface sends a gratuitous ARP every so many seconds, on average. 0 turns this off."),
		own("ipv6_gateway", "", linkLocalAddress(&o.IPv6Gateway), "If the upstream router sends no advertisements, give its link-local address here."),
		own("min_rtr_adv_interval", "30", seconds(&s.Guests.MinAdvertInterval, 3, 49151), "Wait at least this many seconds between periodic router advertisements."),
		own("max_rtr_adv_interval", "100", seconds(&s.Guests.MaxAdvertInterval, 4, 65535), "Wait at most this many seconds between periodic router advertisements."),
		own("vendor_pen", "8888", integer(&s.Guests.VendorPEN, 1, math.MaxUint32), "Prefix delegation puts this enterprise number in its DUID."),
		own("ra_confs", "$state_path/ra", path(&o.RAConfs), "netagent looks here for the files of the stock agent's radvd."),
		own("pd_confs", "$state_path/pd", path(&o.PDConfs), "netagent looks here for the files of the stock agent's dibbler."),
		own("ha_confs_path", "$state_path/ha_confs", path(&o.HA.ConfsPath), "This directory holds the keepalived and conntrackd files that are shared with the stock agent."),
		own("ha_vrrp_advert_int", "2", seconds(&o.HA.AdvertInterval, 1, 255), "Send a VRRP advertisement every so many seconds."),
		own("ha_vrrp_auth_type", "PASS", choice(&o.HA.AuthType, nil, "PASS", "AH"), "Authenticate VRRP by `PASS` or `AH`."),
		own("ha_vrrp_auth_password", "", text(&o.HA.AuthPassword), "This is the VRRP password. If it is empty, VRRP is not authenticated.").asSecret(),
		own("ha_vrrp_health_check_interval", "0", seconds(&o.HA.HealthCheckInterval, 0, maxSeconds),
			"An HA router pings its gateway every so many seconds. 0 turns this off."),
		own("ha_conntrackd_enabled", "auto", booleanOrInstalled(&o.HA.Conntrackd, "conntrackd"),
			"Keep connections alive through an HA failover. `auto` (netagent) means true if conntrackd is installed."),
		own("ha_conntrackd_ipv4_mcast_addr", "225.0.0.50", multicastAddress(&o.HA.ConntrackdMulticast), "conntrackd reaches its peers at this multicast address."),
		own("ha_conntrackd_group", "3780", integer(&o.HA.ConntrackdGroup, 1, math.MaxUint16-math.MaxUint8),
			"This number plus a router's VRRP ID is the multicast group of that router's conntrackd."),
		own("ha_conntrackd_hashsize", "32768", integer(&o.HA.ConntrackdHashSize, 1, math.MaxInt32), "conntrackd's cache has this many buckets."),
		own("ha_conntrackd_hashlimit", "131072", integer(&o.HA.ConntrackdHashLimit, 1, math.MaxInt32), "conntrackd's cache holds at most this many connections."),
		own("ha_conntrackd_socketbuffersize", "262142", integer(&o.HA.ConntrackdEventBuffer, 1, math.MaxInt32),
			"conntrackd's buffer for the kernel's events starts with this many bytes."),
		own("ha_conntrackd_socketbuffersize_max_grown", "655355", integer(&o.HA.ConntrackdEventBufferLimit, 1, math.MaxInt32),
			"conntrackd's buffer for the kernel's events may grow to this many bytes."),
		own("ha_conntrackd_sndsocketbuffer", "24985600", integer(&o.HA.ConntrackdSendBuffer, 1, math.MaxInt32),
			"conntrackd buffers this many bytes of messages to its peers."),
		own("ha_conntrackd_rcvsocketbuffer", "24985600", integer(&o.HA.ConntrackdReceiveBuffer, 1, math.MaxInt32),
			"conntrackd buffers this many bytes of messages from its peers."),
	}
}

const resyncSeconds = 5

// StockDHCPDriver is the stock agent's name for the dnsmasq back end.
const StockDHCPDriver = "neutron.agent.linux.dhcp.Dnsmasq"

var dhcpDriverSynonyms = map[string]dhcp.Driver{StockDHCPDriver: dhcp.Dnsmasq}

func (s *Settings) dhcpOptions() []option {
	// Distributed DHCP answers from the L3 role, which therefore reads what goes into a lease.
	own, leases, o := section(defaultSection, onlyDHCP, perRole), section(defaultSection, l3AndDHCP, perRole), &s.DHCP
	return []option{
		own("dhcp_driver", "dnsmasq", choice(&o.Driver, dhcpDriverSynonyms, dhcp.Dnsmasq, dhcp.Native),
			"`dnsmasq`, or its Python class name, runs a dnsmasq for each network. With `native` (netagent), netagent answers DHCP and DNS itself."),
		leases("dns_domain", "openstacklocal", domain(&o.Domain), "Guests get this DNS domain."),
		leases("dhcp_lease_duration", "86400", leaseDuration(&o.LeaseDuration), "A lease lasts this many seconds. With -1, it never ends."),
		leases("dhcp_renewal_time", "0", seconds(&o.RenewalTime, 0, maxSeconds), "Guests renew a lease after this many seconds (T1). 0 means half of the lease."),
		leases("dhcp_rebinding_time", "0", seconds(&o.RebindingTime, 0, maxSeconds), "Guests rebind a lease after this many seconds (T2). 0 means 7/8 of the lease."),
		leases("dhcp_broadcast_reply", "false", boolean(&o.BroadcastReply), "Always send DHCP replies by broadcast."),
		leases("enable_isolated_metadata", "false", boolean(&o.IsolatedMetadata), "Answer metadata requests on networks that have no router."),
		leases("force_metadata", "false", boolean(&o.ForceMetadata), "Answer metadata requests on every network."),
		own("enable_metadata_network", "false", boolean(&o.MetadataNetwork),
			"On a network with a subnet in 169.254.0.0/16, answer metadata requests for all networks of its router."),
		own("dnsmasq_dns_servers", "", list(&o.Dnsmasq.DNSServers, parseText),
			"Forward DNS queries to these servers. Write each as `ADDRESS` or `ADDRESS#PORT`, with commas between them."),
		own("dnsmasq_local_resolv", "false", boolean(&o.Dnsmasq.LocalResolver), "If `dnsmasq_dns_servers` is empty, forward DNS queries to the host's resolvers."),
		own("num_sync_threads", "4", integer(&o.Workers, 1, 1024), "A full sync works on this many networks at once."),
		own("resync_interval", strconv.Itoa(resyncSeconds), seconds(&o.ResyncInterval, 0, maxSeconds), "Try a failed sync again after this many seconds. 0 means 5."),
		own("dhcp_confs", "$state_path/dhcp", path(&o.ConfDir), "This directory holds dnsmasq's files."),
		own("dnsmasq_config_file", "", text(&o.Dnsmasq.ConfigFile), "dnsmasq reads further settings from this file. `native` ignores it."),
		own("dnsmasq_base_log_dir", "", text(&o.Dnsmasq.LogDir), "dnsmasq logs DHCP and DNS requests below this directory. `native` ignores it."),
		own("dnsmasq_txt_record", "", text(&o.Dnsmasq.TXTRecord), "dnsmasq serves this TXT record. `native` ignores it."),
		own("dnsmasq_lease_max", "16777216", integer(&o.Dnsmasq.LeaseMax, 1, math.MaxInt32), "dnsmasq gives at most this many leases on a network. `native` ignores it."),
		own("dnsmasq_enable_addr6_list", "false", boolean(&o.Dnsmasq.Addr6List), "dnsmasq gets a port's IPv6 addresses as one list. `native` ignores it."),
		own("bulk_reload_interval", "0", seconds(&o.BulkReloadInterval, 0, maxSeconds),
			"Wait at least this many seconds between two reloads of a dnsmasq. `native` ignores it."),
	}
}

func (s *Settings) metadataOptions() []option {
	own, all, limit := section(defaultSection, onlyMetadata, perRole), section(defaultSection, Roles, anyRole), section(rateLimiting, l3AndDHCP, perRole)
	nova, socket, rate := &s.Nova, &s.MetadataSocket, &s.RateLimit
	proxy, timeouts := section(haproxy, l3AndDHCP, perRole), &s.MetadataTimeouts
	return []option{
		own("nova_metadata_host", "127.0.0.1", word(&nova.Host), "Nova's metadata API is on this host."),
		own("nova_metadata_port", "8775", integer(&nova.Port, 1, math.MaxUint16), "Nova's metadata API is on this port."),
		own("nova_metadata_protocol", "http", choice(&s.novaProtocol, nil, "http", "https"), "Reach Nova by `http` or `https`."),
		own("metadata_proxy_shared_secret", "", text(&nova.SharedSecret), "Sign each instance's ID with this secret, which must be the same as Nova's.").asSecret(),
		own("nova_metadata_insecure", "false", boolean(&nova.Insecure), "Do not verify Nova's certificate."),
		own("auth_ca_cert", "", text(&nova.CAFile), "Verify Nova's certificate against this CA file. If it is empty, the system's CAs are used."),
		own("nova_client_cert", "", text(&nova.CertFile), "Show this client certificate to Nova."),
		own("nova_client_priv_key", "", text(&nova.KeyFile), "This file holds the key of the client certificate."),
		all("metadata_proxy_socket", "$state_path/metadata_proxy", path(&socket.Path),
			"The `metadata` role listens on this socket. Without that role, netagent passes requests to the stock agent there."),
		own("metadata_proxy_socket_mode", "deduce", choice(&socket.Mode, nil, "deduce", "user", "group", "all"),
			"Open the socket to its `user`, its `group` or `all`. `deduce` decides by the next two keys."),
		own("metadata_proxy_user", "", text(&socket.User), "The stock agents' metadata proxies run as this user."),
		own("metadata_proxy_group", "", text(&socket.Group), "The stock agents' metadata proxies run with this group."),
		limit("rate_limit_enabled", "false", boolean(&s.rateLimitEnabled), "Limit the rate of each guest's metadata requests."),
		limit("ip_versions", "4", list(&s.limitedVersions, parseIPVersion), "Limit requests over these IP versions: `4`, `6` or both."),
		limit("base_window_duration", "10", seconds(&rate.Base.Duration, 0, maxSeconds), "The long window lasts this many seconds."),
		limit("base_query_rate_limit", "10", integer(&rate.Base.Requests, 0, math.MaxInt32), "A guest may send this many requests in the long window."),
		limit("burst_window_duration", "10", seconds(&rate.Burst.Duration, 0, maxSeconds), "The short window lasts this many seconds."),
		limit("burst_query_rate_limit", "10", integer(&rate.Burst.Requests, 0, math.MaxInt32), "A guest may send this many requests in the short window."),
		proxy("timeout_connect", "30", seconds(&timeouts.Connect, 1, maxSeconds), "Wait this many seconds for a connection to Nova, or to the stock metadata agent."),
		proxy("timeout_http_request", "30", seconds(&timeouts.HTTPRequest, 1, maxSeconds), "A guest has this many seconds to send a request's header."),
		proxy("timeout_client", "32", seconds(&timeouts.Client, 1, maxSeconds), "A guest has this many seconds to send the body, or to read each part of the answer."),
		proxy("timeout_server", "60", seconds(&timeouts.Server, 1, maxSeconds), "Wait this many seconds for Nova's answer to begin, and for each further part of it."),
	}
}
