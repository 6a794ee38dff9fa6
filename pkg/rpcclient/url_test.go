package rpcclient

import (
	"fmt"
	"net/url"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"netagent/internal/logtest"

	"pgregory.net/rapid"
)

func TestTransportURL(t *testing.T) {
	local := []broker{{"localhost", 5672, "guest", "guest", "/"}}
	for text, want := range map[string][]broker{
		"":                           local,
		"rabbit:///":                 local,
		" RABBIT://localhost//\r\n":  local,
		"rabbit://localhost:/%2F":    local,
		"rabbit://u:p@a:1/v":         {{"a", 1, "u", "p", "v"}},
		"rabbit://u:p@a//v":          {{"a", 5672, "u", "p", "/v"}},
		"rabbit://u:p:@+%zz%@a":      {{"a", 5672, "u", "p:@+%zz%", "/"}},
		"rabbit://u@[2001:db8::1]:7": {{"2001:db8::1", 7, "u", "", "/"}},
		"rabbit://u:p@a,\n v:q@b,/":  {{"a", 5672, "u", "p", "/"}, {"b", 5672, "v", "q", "/"}},
	} {
		if got, _, err := (&Options{TransportURL: text}).parseTransportURL(); err != nil || !slices.Equal(got, want) {
			t.Errorf("%q gave %#v, %v", text, got, err)
		}
	}
}

func TestQueryOverridesOptions(t *testing.T) {
	var log logtest.Log
	client, err := New(withDefaults(Options{
		TransportURL:  "rabbit://a/?amqp_durable_queues=No&heartbeat_timeout_threshold=7&rabbit_quroum_max_memory_bytes=9&ssl=&heartbeat_rate=3",
		DurableQueues: true, Logger: log.Logger(),
	}))
	if err != nil {
		t.Fatal(err)
	}
	if o := client.options; o.DurableQueues || o.Heartbeat != 7*time.Second || o.QuorumMaxMemoryBytes != 9 {
		t.Errorf("got %+v", o)
	}
	log.Want(t, 1, "option=heartbeat_rate")
}

func TestRefusedOptions(t *testing.T) {
	for text, cause := range map[string]string{
		"kafka://u:s3cr3t@a":            "rabbit://",
		"u:s3cr3t@a":                    "rabbit://",
		"rabbit://u:s3cr3t/s3cr3t@a":    "%2F",
		"rabbit://u:s3cr3t,s3cr3t@a":    "%2C",
		"rabbit://s3cr3t:1,s3cr3t@a":    "%2C",
		"rabbit://u:1?s3cr3t@a":         "%3F",
		"rabbit://u:s3cr3t#@a":          "%23",
		"rabbit://u:s3cr3t@a:70000":     "port",
		"rabbit://u:s3cr3t@":            "host name",
		"rabbit://u:s3cr3t@2001:db8::1": "brackets",
		"rabbit://[::1":                 "brackets",

		"rabbit://a/?colour=red":                               `"colour"`,
		"rabbit://a/?ssl=maybe":                                "ssl in its query",
		"rabbit://a/?rabbit_qos_prefetch_count=-1":             "rabbit_qos_prefetch_count",
		"rabbit://a/?rabbit_stream_fanout=1":                   "needs rabbit_transient_quorum_queue",
		"rabbit://a/?rabbit_ha_queues=1&rabbit_quorum_queue=1": "rabbit_ha_queues",
		"rabbit://a/?rabbit_login_method=RABBIT-CR-DEMO":       "rabbit_login_method",
		"rabbit://a/?kombu_compression=lzma":                   "kombu_compression",
		"rabbit://a/?ssl=1&ssl_ca_file=testdata/absent":        "ssl_ca_file",
		"rabbit://a/?ssl=1&ssl_ca_file=testdata/oslo_peer.py":  "no PEM certificate",
	} {
		_, err := New(withDefaults(Options{TransportURL: text}))
		if message := fmt.Sprint(err); !strings.Contains(message, cause) || strings.Contains(message, "s3cr3t") {
			t.Errorf("%s gave %v, want %q and no password", text, err, cause)
		}
	}
}

func TestTransportURLRoundTrip(t *testing.T) {
	escape := func(text string) string { return strings.ReplaceAll(url.QueryEscape(text), "+", "%20") }
	rapid.Check(t, func(t *rapid.T) {
		vhost := rapid.StringN(1, 20, -1).Draw(t, "vhost")
		var want []broker
		var parts []string
		for range rapid.IntRange(1, 4).Draw(t, "hosts") {
			b := broker{
				host: rapid.SampledFrom([]string{"mq-1.example", "192.0.2.1", "2001:db8::1"}).Draw(t, "host"),
				port: rapid.Uint16Min(1).Draw(t, "port"), vhost: vhost,
				user: rapid.String().Draw(t, "user"), password: rapid.String().Draw(t, "password"),
			}
			want, parts = append(want, b), append(parts, escape(b.user)+":"+escape(b.password)+"@"+b.String())
		}
		options := Options{TransportURL: "rabbit://" + strings.Join(parts, ",") + "/" + escape(vhost)}
		if got, _, err := options.parseTransportURL(); err != nil || !reflect.DeepEqual(got, want) {
			t.Fatalf("%s gave %#v, %v", options.TransportURL, got, err)
		}
	})
}

func FuzzTransportURL(f *testing.F) {
	f.Add("rabbit://u:p%40@a:1,v:q@[::1]/v?ssl=1&rabbit_transient_queues_ttl=5")
	f.Fuzz(func(t *testing.T, text string) {
		brokers, _, err := (&Options{TransportURL: text}).parseTransportURL()
		if err == nil && (len(brokers) == 0 || slices.ContainsFunc(brokers, func(b broker) bool { return b.host == "" || b.port == 0 || b.vhost == "" })) {
			t.Errorf("got %#v", brokers)
		}
	})
}
