package rpcclient

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net"
	"slices"
	"strconv"
	"strings"
	"time"

	"netagent/internal/oslobool"
)

// Options configures a Client. Each field names the oslo.messaging option that it stands for.
// The query of TransportURL overrides the fields.
type Options struct {
	TransportURL       string        // transport_url
	Exchange           string        // control_exchange
	ResponseTimeout    time.Duration // rpc_response_timeout
	MaxResponseTimeout time.Duration // rpc_response_max_timeout
	Heartbeat          time.Duration // heartbeat_timeout_threshold
	LoginMethod        string        // rabbit_login_method: AMQPLAIN, PLAIN or EXTERNAL
	Compression        string        // kombu_compression: gzip, or bz2, which is read but not written
	FailoverStrategy   string        // kombu_failover_strategy: round-robin or shuffle

	DurableQueues         bool // amqp_durable_queues
	AutoDelete            bool // amqp_auto_delete
	HAQueues              bool // rabbit_ha_queues
	QuorumQueues          bool // rabbit_quorum_queue
	TransientQuorumQueues bool // rabbit_transient_quorum_queue
	StreamFanout          bool // rabbit_stream_fanout
	QuorumDeliveryLimit   int  // rabbit_quorum_delivery_limit
	QuorumMaxMemoryLength int  // rabbit_quorum_max_memory_length
	QuorumMaxMemoryBytes  int  // rabbit_quorum_max_memory_bytes
	// Prefetch is rabbit_qos_prefetch_count. Zero means 64, not no limit, so that a backlog stays on the broker.
	Prefetch          int
	TransientQueueTTL time.Duration // rabbit_transient_queues_ttl

	TLS         bool   // ssl
	TLSCAFile   string // ssl_ca_file; the system's roots by default
	TLSCertFile string // ssl_cert_file
	TLSKeyFile  string // ssl_key_file; TLSCertFile by default
	TLSVersion  string // ssl_version, taken as the lowest version, and never below 1.2
	// TLSVerifyHostname is ssl_enforce_hostname_verification. The chain is verified either way.
	TLSVerifyHostname bool

	// ConnectionName labels the connection in the broker's listings.
	ConnectionName string
	Logger         *slog.Logger
	// Observe is told of each call as it ends, unless it is nil. It must not block.
	Observe func(method string, took time.Duration, err error)
	// Dialed, unless it is nil, returns what to use in the place of each new connection.
	Dialed func(*net.TCPConn) net.Conn
}

// complete settles what the URL's query may have set too, and refuses what oslo.messaging refuses.
func (o *Options) complete() error {
	o.MaxResponseTimeout = max(o.MaxResponseTimeout, o.ResponseTimeout)
	o.LoginMethod = strings.ToUpper(o.LoginMethod)
	o.Compression = strings.ToLower(o.Compression)
	o.FailoverStrategy = strings.ToLower(o.FailoverStrategy)
	// To oslo.messaging a zero turns these off, and the client cannot do without them.
	o.Heartbeat = cmp.Or(o.Heartbeat, time.Minute)
	o.Prefetch = cmp.Or(o.Prefetch, 64)
	o.TransientQueueTTL = cmp.Or(o.TransientQueueTTL, 30*time.Minute)

	switch {
	case o.Heartbeat < time.Second || o.Heartbeat > math.MaxUint16*time.Second:
		return errors.New("heartbeat_timeout_threshold must be from 1 to 65535 seconds")
	case o.TransientQueueTTL < time.Second || o.TransientQueueTTL > 365*24*time.Hour:
		return errors.New("rabbit_transient_queues_ttl must be from a second to a year")
	case o.Prefetch < 0 || o.Prefetch > math.MaxUint16:
		return errors.New("rabbit_qos_prefetch_count must be from 0 to 65535")
	case o.HAQueues && (o.QuorumQueues || o.TransientQuorumQueues):
		return errors.New("rabbit_ha_queues cannot be combined with quorum queues")
	case o.StreamFanout && !o.TransientQuorumQueues:
		return errors.New("rabbit_stream_fanout needs rabbit_transient_quorum_queue")
	case o.LoginMethod == "EXTERNAL" && (!o.TLS || o.TLSCertFile == ""):
		return errors.New("rabbit_login_method EXTERNAL needs ssl and ssl_cert_file")
	}
	return errors.Join(
		oneOf("rabbit_login_method", o.LoginMethod, "AMQPLAIN", "PLAIN", "EXTERNAL"),
		oneOf("kombu_compression", o.Compression, "", "gzip", "zlib", "bz2", "bzip2"),
		oneOf("kombu_failover_strategy", o.FailoverStrategy, "round-robin", "shuffle"),
		oneOf("ssl_version", strings.ToLower(o.TLSVersion), "", "sslv23", "tlsv1", "tlsv1_1", "tlsv1_2", "tlsv1_3"),
	)
}

func (o *Options) watchInterval() time.Duration { return o.Heartbeat / 6 }

func (o *Options) durableClassic() bool { return o.DurableQueues && !o.QuorumQueues }

func (o *Options) compresses() bool { return o.Compression == "gzip" || o.Compression == "zlib" }

func oneOf(key, value string, choices ...string) error {
	if slices.Contains(choices, value) {
		return nil
	}
	return fmt.Errorf("%s is %q, which is none of %q", key, value, choices)
}

// Options of [oslo_messaging_rabbit] that tune the inside of the Python client, and mean nothing here.
var pythonOnlyOptions = []string{
	"heartbeat_in_pthread", "heartbeat_rate", "kombu_reconnect_delay", "kombu_reconnect_splay",
	"kombu_missing_consumer_retry_timeout", "rabbit_retry_interval", "rabbit_retry_backoff", "rabbit_interval_max",
	"direct_mandatory_flag", "enable_cancel_on_failover", "use_queue_manager", "hostname", "processname",
	"rpc_conn_pool_size", "conn_pool_min_size", "conn_pool_ttl", "ssl_enforce_fips_mode",
}

// override applies one pair of transport_url's query. It reports false for a key that it does not know.
func (o *Options) override(key, value string) (known bool, err error) {
	switch field := o.field(key).(type) {
	case *string:
		*field = value
	case *int:
		*field, err = parseCount(value)
	case *time.Duration:
		var seconds int
		seconds, err = parseCount(value)
		*field = time.Duration(seconds) * time.Second
	case *bool:
		*field, err = oslobool.Parse(value)
	default:
		return false, nil
	}
	return true, err
}

func (o *Options) field(key string) any {
	return map[string]any{
		"heartbeat_timeout_threshold":       &o.Heartbeat,
		"rabbit_login_method":               &o.LoginMethod,
		"kombu_compression":                 &o.Compression,
		"kombu_failover_strategy":           &o.FailoverStrategy,
		"amqp_durable_queues":               &o.DurableQueues,
		"amqp_auto_delete":                  &o.AutoDelete,
		"rabbit_ha_queues":                  &o.HAQueues,
		"rabbit_quorum_queue":               &o.QuorumQueues,
		"rabbit_transient_quorum_queue":     &o.TransientQuorumQueues,
		"rabbit_stream_fanout":              &o.StreamFanout,
		"rabbit_quorum_delivery_limit":      &o.QuorumDeliveryLimit,
		"rabbit_quorum_max_memory_length":   &o.QuorumMaxMemoryLength,
		"rabbit_quorum_max_memory_bytes":    &o.QuorumMaxMemoryBytes,
		"rabbit_quroum_max_memory_length":   &o.QuorumMaxMemoryLength, // as Zed spells it
		"rabbit_quroum_max_memory_bytes":    &o.QuorumMaxMemoryBytes,
		"rabbit_qos_prefetch_count":         &o.Prefetch,
		"rabbit_transient_queues_ttl":       &o.TransientQueueTTL,
		"ssl":                               &o.TLS,
		"ssl_ca_file":                       &o.TLSCAFile,
		"ssl_cert_file":                     &o.TLSCertFile,
		"ssl_key_file":                      &o.TLSKeyFile,
		"ssl_version":                       &o.TLSVersion,
		"ssl_enforce_hostname_verification": &o.TLSVerifyHostname,
	}[key]
}

func parseCount(text string) (int, error) {
	count, err := strconv.ParseUint(text, 10, 31)
	if err != nil {
		return 0, errors.New("not a whole number from 0 to 2147483647")
	}
	return int(count), nil
}
