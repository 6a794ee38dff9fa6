package rpcclient

import (
	"bufio"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"netagent/internal/logtest"
	"netagent/internal/nettest"
	"netagent/internal/rabbittest"
)

var queueKinds = map[string]string{
	"classic":          "",
	"compressed":       "kombu_compression=gzip",
	"durable":          "amqp_durable_queues=true",
	"auto-delete":      "amqp_auto_delete=true&rabbit_ha_queues=true",
	"quorum":           "rabbit_quorum_queue=true&rabbit_quorum_delivery_limit=5",
	"transient-quorum": "rabbit_quorum_queue=true&rabbit_transient_quorum_queue=true",
	"stream":           "rabbit_quorum_queue=1&rabbit_transient_quorum_queue=1&rabbit_stream_fanout=1&rabbit_qos_prefetch_count=2",
}

func TestEachKindOfQueue(t *testing.T) {
	for kind, query := range queueKinds {
		t.Run(kind, func(t *testing.T) {
			options, topic := Options{TransportURL: rabbittest.URL + "?" + query}, topicOf(t)
			one, two, all := Target{Topic: topic, Server: "one"}, Target{Topic: topic, Server: "two"}, Target{Topic: topic, Fanout: true}
			other := Target{Topic: topic + "-other", Fanout: true}
			a := connectedPeer(t, options, one, all, Target{Topic: topic})
			a.cast(t, all, -1)
			a.wantNote(t, -1)
			b := connectedPeer(t, options, two, all, other)

			a.wantEcho(t, two)
			b.wantEcho(t, Target{Topic: topic})
			b.log.Want(t, 0, "WARN")
			for number := range 100 { // more than the prefetch
				a.cast(t, all, number)
			}
			for number := range 100 {
				a.wantNote(t, number)
				b.wantNote(t, number)
			}
			a.cast(t, other, 100)
			b.wantNote(t, 100)
			b.cast(t, one, 101)
			a.wantNote(t, 101)

			// What waits in a host's queue is there for its next process; no private queue is left.
			private := b.privateQueues()
			b.stop()
			awaitDeletion(t, private...)
			if kind == "auto-delete" {
				return
			}
			a.cast(t, two, 102)
			connectedPeer(t, options, two).wantNote(t, 102)
		})
	}
}

// The Python library declares each shared object first, so any difference in ours shows as a warning.
func TestAgainstOsloMessaging(t *testing.T) {
	for kind, query := range queueKinds {
		t.Run(kind, func(t *testing.T) {
			rabbittest.Start(t)
			url, topic := rabbittest.URL+"?"+query, topicOf(t)
			python := nettest.Place("").Command("exec /usr/bin/python3 testdata/oslo_peer.py '%s' %s", url, topic)
			var badMessageLog logtest.Log
			python.Stderr = &badMessageLog
			input, output := must(python.StdinPipe()), bufio.NewScanner(must(python.StdoutPipe()))
			if err := python.Start(); err != nil {
				t.Fatal(err)
			}
			t.Cleanup(func() { _, _ = python.Process.Kill(), python.Wait() })
			output.Scan()
			if output.Text() == "unsupported" {
				t.Skip("this oslo.messaging predates the option")
			} else if output.Text() != "ready" {
				t.Fatalf("oslo.messaging did not start:\n%s", &badMessageLog)
			}

			p := connectedPeer(t, Options{TransportURL: url}, Target{Topic: topic, Server: "go"}, Target{Topic: topic, Fanout: true}, Target{Topic: topic + "-idle"})
			p.log.Want(t, 0, "WARN")
			request := Request{Target: Target{Topic: topic, Server: "python"}, Method: "add", Version: "1.1", Args: map[string]int{"a": 2, "b": 3}}
			if result, err := p.Call(t.Context(), request); err != nil || string(result) != `[5, true]` {
				t.Errorf("add gave %s, %v", result, err)
			}
			request.Args = map[string]any{"a": 2, "b": "3"}
			wantRemote(t, p, request, "TypeError")
			request.Method = "subtract"
			wantRemote(t, p, request, "NoSuchMethod")
			request.Version = "1.3"
			wantRemote(t, p, request, "UnsupportedVersion")

			second := newPeer(t, Options{TransportURL: url}, request.Target)
			nettest.Eventually(t, "a client keeps off the Python server's queue", func() bool { return second.Status().WaitingFor != "" })
			if strings.Contains(badMessageLog.String(), probeMethod) {
				t.Errorf("oslo.messaging logged the probe:\n%s", &badMessageLog)
			}

			fmt.Fprintln(input)
			output.Scan()
			if want := `{'n': 1} KeyError NoSuchMethod UnsupportedVersion pong`; output.Text() != want {
				t.Fatalf("oslo.messaging saw %q, want %q\n%s", output.Text(), want, &badMessageLog)
			}
			p.wantNote(t, 2)
		})
	}
}

func wantRemote(t *testing.T, p *peer, request Request, class string) {
	t.Helper()
	_, err := p.Call(t.Context(), request)
	if remote, ok := errors.AsType[*RemoteError](err); !ok || remote.Class != class {
		t.Errorf("%s at version %q: got %v, want %s", request.Method, request.Version, err, class)
	}
}

func TestUsesAQueueThatDiffersFromTheConfiguration(t *testing.T) {
	host := Target{Topic: topicOf(t), Server: "one"}
	connectedPeer(t, Options{}, host).stop()
	p := connectedPeer(t, Options{QuorumQueues: true}, host)
	p.wantEcho(t, host)
	p.log.Want(t, 2, "differs from the configuration") // the exchange and the queue
}

func TestDispatch(t *testing.T) {
	host := Target{Topic: topicOf(t), Server: "one"}
	p := connectedPeer(t, Options{}, host)
	for _, test := range []struct{ method, version, namespace, class string }{
		{"fail", "1.4", "", "KeyError"},
		{"panic", "", "", "ValueError"},
		{"absent", "1.2", "", "NoSuchMethod"},
		{"echo", "1.5", "", "UnsupportedVersion"},
		{"echo", "1.10", "", "UnsupportedVersion"},
		{"echo", "2.0", "", "UnsupportedVersion"},
		{"echo", "one", "", "UnsupportedVersion"},
		{"echo", "1.0", "logging", "UnsupportedVersion"},
	} {
		wantRemote(t, p, Request{Target: host, Method: test.method, Version: test.version, Namespace: test.namespace}, test.class)
	}
	p.wantEcho(t, host)
}

func TestConcurrentCallsGetTheirOwnReplies(t *testing.T) {
	host := Target{Topic: topicOf(t), Server: "one"}
	connectedPeer(t, Options{}, host)
	p := connectedPeer(t, Options{})
	var group sync.WaitGroup
	for number := range 300 {
		group.Go(func() {
			result, err := p.Call(t.Context(), Request{Target: host, Method: "echo", Args: map[string]int{"n": number}})
			if want := fmt.Sprintf(`{"n":%d}`, number); err != nil || string(result) != want {
				t.Errorf("got %s, %v; want %s", result, err, want)
			}
		})
	}
	group.Wait()
	if left := len(must(p.usable()).outbox.waiters); left != 0 {
		t.Errorf("%d waiters are left", left)
	}
}

func TestNoServer(t *testing.T) {
	p, nobody := connectedPeer(t, Options{}), Request{Target: Target{Topic: "nobody"}, Method: "echo"}
	if _, err := p.Call(t.Context(), nobody); !errors.Is(err, ErrNoRoute) {
		t.Errorf("a call gave %v", err)
	}
	if err := p.Cast(t.Context(), nobody); !errors.Is(err, ErrNoRoute) {
		t.Errorf("a cast gave %v", err)
	}
	p.cast(t, Target{Topic: "nobody", Fanout: true}, 1)
}

// rawServer lets a test read calls and write the replies itself.
func rawServer(t *testing.T) (Target, *amqp.Channel, <-chan amqp.Delivery) {
	channel, name := rabbittest.Channel(t), topicOf(t)
	must(channel.QueueDeclare(name, false, false, false, false, nil))
	if err := channel.QueueBind(name, name, name, false, nil); err != nil {
		t.Fatal(err)
	}
	return Target{Topic: name}, channel, must(channel.Consume(name, "", true, false, false, false, nil))
}

func TestTimeoutsGrowAndAreObserved(t *testing.T) {
	var observed []error
	p := connectedPeer(t, Options{
		ResponseTimeout: 200 * time.Millisecond, MaxResponseTimeout: 500 * time.Millisecond,
		Observe: func(method string, took time.Duration, err error) {
			if method == "slow" && took >= 200*time.Millisecond {
				observed = append(observed, err)
			}
		},
	})
	target, _, _ := rawServer(t)
	for i, want := range []string{"(200ms)", "(400ms)", "(500ms)"} {
		_, err := p.Call(t.Context(), Request{Target: target, Method: "slow"})
		if !errors.Is(err, ErrTimeout) || !strings.Contains(err.Error(), want) || len(observed) != i+1 || !errors.Is(observed[i], ErrTimeout) {
			t.Fatalf("got %v and observed %v, want a timeout of %s", err, observed, want)
		}
	}
	if _, err := p.Call(t.Context(), Request{Target: target, Method: "other"}); !strings.Contains(fmt.Sprint(err), "(200ms)") {
		t.Errorf("another method gave %v", err)
	}
	for range 3 {
		p.timeouts.learn(target.Topic+"/slow", time.Second, time.Millisecond, nil)
	}
	if got := p.timeouts.of(target.Topic + "/slow"); got != 200*time.Millisecond {
		t.Errorf("after quick answers the timeout is %s", got)
	}
}

func TestReplies(t *testing.T) {
	p := connectedPeer(t, Options{})
	target, channel, calls := rawServer(t)
	for _, test := range []struct {
		name          string
		replies       []string
		result, fault string
	}{
		{"in parts", []string{`{"result":null,"ending":false,"_msg_id":"ID"}`, `{"result":7,"_msg_id":"ID"}`, `{"result":null,"ending":true,"_msg_id":"ID"}`}, "7", ""},
		{"after strays", []string{`[`, `{"result":1,"ending":true,"_msg_id":"late"}`, `{"result":null,"ending":true,"_msg_id":"ID"}`}, "null", ""},
		{"truncated", []string{`{"_msg_id":"ID","result":[`}, "", "bad reply"},
		{"without a result", []string{`{"ending":true,"_msg_id":"ID"}`}, "", "no result"},
		{"with a bad failure", []string{`{"failure":"{","ending":true,"_msg_id":"ID"}`}, "", "malformed failure"},
	} {
		go func() {
			call := <-calls
			var asked request
			_ = unseal(call.Headers, call.Body, maxRequestSize, &asked)
			if expiry, _ := strconv.Atoi(call.Expiration); expiry < 1 || expiry > 60_000 {
				t.Errorf("the call expires after %q ms", call.Expiration)
			}
			for _, body := range test.replies {
				_ = channel.Publish("", asked.ReplyTo, false, false, amqp.Publishing{Body: []byte(strings.ReplaceAll(body, "ID", asked.MessageID))})
			}
		}()
		result, err := p.Call(t.Context(), Request{Target: target, Method: "m"})
		if string(result) != test.result || (err == nil) != (test.fault == "") || !strings.Contains(fmt.Sprint(err), test.fault) {
			t.Errorf("a reply %s gave %s, %v", test.name, result, err)
		}
	}
}

func TestBadMessagesAffectNothingElse(t *testing.T) {
	host := Target{Topic: topicOf(t), Server: "one"}
	p, channel := connectedPeer(t, Options{}, host), rabbittest.Channel(t)
	publish := func(message amqp.Publishing) {
		if err := channel.Publish(topicOf(t), host.key(), false, false, message); err != nil {
			t.Fatal(err)
		}
	}
	text := func(body string) amqp.Publishing { return amqp.Publishing{Body: []byte(body)} }
	huge := request{Method: "note", Args: json.RawMessage(`{"x":"` + strings.Repeat("x", maxRequestSize) + `"}`)}
	bad := []struct {
		message amqp.Publishing
		cause   string
	}{
		{text(""), "malformed envelope"},
		{text(`{"oslo.version":"2.0","oslo.message":"{\"_context_auth_token\":\"s3cr3t\","}`), "malformed message"},
		{text(`{"oslo.version":"3.0","oslo.message":"{}"}`), "unsupported envelope version"},
		{text(`{"method":"note","args":[1]}`), "no JSON object"},
		{text(`{"method":"absent","_context_auth_token":"s3cr3t"}`), "does not support RPC method"},
		{text(`{"method":"note","args":{"x":` + strings.Repeat("[", 20_000) + strings.Repeat("]", 20_000) + `}}`), "max depth"},
		{text(`{"method":"note","_msg_id":"1","_reply_q":"` + strings.Repeat("q", 300) + `"}`), "too long"},
		{must(seal(huge, false, maxReplySize)), "limit of 8 MiB"},
		{must(seal(huge, true, maxReplySize)), "limit of 8 MiB"},
		{amqp.Publishing{Headers: amqp.Table{"compression": "application/x-lzma"}}, "unsupported compression"},
	}
	for number, test := range bad {
		before := len(p.log.String())
		publish(test.message)
		good := text(fmt.Sprintf(`{"method":"note","args":{"n":%d},"_unique_id":"%[1]d"}`, number))
		publish(good)
		publish(good) // a duplicate
		p.wantNote(t, number)
		if logged := p.log.String()[before:]; !strings.Contains(logged, test.cause) {
			t.Errorf("want %q, logged %q", test.cause, logged)
		}
	}
	for range 500 {
		publish(text("{"))
	}
	nettest.Eventually(t, "all are counted", func() bool { return p.Status().BadMessages == uint64(len(bad)+500) })
	if lines := strings.Count(p.log.String(), "\n"); lines > 40 || p.Status().Connections != 1 {
		t.Errorf("%d lines were logged, with %+v", lines, p.Status())
	}
	if _, err := p.Call(t.Context(), Request{Target: host, Method: "echo", Args: huge.Args}); !strings.Contains(fmt.Sprint(err), "limit") {
		t.Errorf("an oversized call gave %v", err)
	}
	p.wantEcho(t, host)
}

func TestOutboxIsBoundedAndUrgentComesFirst(t *testing.T) {
	box := newOutbox(&session{lifetime: newLifetime(t.Context())})
	for range maxQueued {
		if err := box.enqueue(outgoing{key: "normal"}, false); err != nil {
			t.Fatal(err)
		}
	}
	if err := box.enqueue(outgoing{}, false); !errors.Is(err, ErrUnavailable) {
		t.Errorf("a full queue gave %v", err)
	}
	for range 20 {
		if err := box.enqueue(outgoing{key: "urgent"}, true); err != nil {
			t.Fatal(err)
		}
		if next, _ := box.next(); next.key != "urgent" {
			t.Fatal("an urgent message waited")
		}
	}
}

func TestLogin(t *testing.T) {
	const dir = rabbittest.Dir
	secure := func(host, query string) string {
		return "rabbit://" + rabbittest.Credentials + "@" + host + ":5671/cloud?ssl=1&ssl_key_file=" + dir + "/key.pem&" + query
	}
	const trusted = "ssl_ca_file=" + dir + "/ca.pem&ssl_cert_file=" + dir + "/client.pem"
	const lax = "&ssl_enforce_hostname_verification=false"
	for name, test := range map[string]struct{ url, fault string }{
		"PLAIN":               {rabbittest.URL + "?rabbit_login_method=plain", ""},
		"IPv6":                {"rabbit://" + rabbittest.Credentials + "@[::1]/cloud", ""},
		"wrong password":      {"rabbit://agent:s3cr3t@127.0.0.1/cloud", "username or password"},
		"wrong vhost":         {"rabbit://" + rabbittest.Credentials + "@127.0.0.1/", "vhost"},
		"wrong port":          {"rabbit://127.0.0.1:5699/", "connection refused"},
		"TLS":                 {secure("localhost", trusted), ""},
		"EXTERNAL":            {strings.Replace(secure("localhost", trusted+"&rabbit_login_method=EXTERNAL"), "s3cr3t", "", 1), ""},
		"other name":          {secure("127.0.0.1", trusted), "cannot validate certificate"},
		"other name, way out": {secure("127.0.0.1", trusted), "ssl_enforce_hostname_verification = false"},
		"leftover FIPS key":   {secure("localhost", trusted+"&ssl_enforce_fips_mode=true"), ""},
		"other name allowed":  {secure("127.0.0.1", trusted+lax), ""},
		"other CA":            {secure("localhost", trusted+"&ssl_ca_file="+dir+"/other-ca.pem"), "unknown authority"},
		"other CA, any name":  {secure("localhost", trusted+lax+"&ssl_ca_file="+dir+"/other-ca.pem"), "unknown authority"},
		"system roots":        {secure("localhost", "ssl_cert_file="+dir+"/client.pem"), "unknown authority"},
		"TLS to a plain port": {rabbittest.URL + "?ssl=1", "start TLS"},
	} {
		t.Run(name, func(t *testing.T) {
			host := Target{Topic: topicOf(t), Server: "one"}
			p := newPeer(t, Options{TransportURL: test.url, TLSVerifyHostname: true}, host)
			outcomes := p.Probe(t.Context())
			err, probed := outcomes[p.brokers[0].String()]
			if !probed || (err == nil) != (test.fault == "") || !strings.Contains(fmt.Sprint(err), test.fault) {
				t.Fatalf("the probe gave %v, want %q", outcomes, test.fault)
			}
			if test.fault == "" {
				p.awaitConnection(t, 1)
				p.wantEcho(t, host)
			} else {
				nettest.Eventually(t, "the cause is logged", func() bool { return strings.Contains(p.log.String(), test.fault) })
			}
		})
	}
}

func TestCommonNameCountsOnlyWithoutDNSNames(t *testing.T) {
	for _, test := range []struct {
		common string
		names  []string
		valid  bool
	}{
		{"mq1.example", nil, true},
		{"*.example", nil, true},
		{"mq2.example", nil, false},
		{"", nil, false},
		{"mq1.example", []string{"mq2.example"}, false},
		{"other", []string{"mq2.example", "mq1.example"}, true},
	} {
		err := verifyName(x509.Certificate{Subject: pkix.Name{CommonName: test.common}, DNSNames: test.names}, "mq1.example")
		if (err == nil) != test.valid {
			t.Errorf("%+v: %v", test, err)
		}
	}
}

func BenchmarkCall(b *testing.B) {
	host := Target{Topic: topicOf(b), Server: "one"}
	p := connectedPeer(b, Options{}, host)
	b.ReportAllocs()
	for b.Loop() {
		p.wantEcho(b, host)
	}
}
