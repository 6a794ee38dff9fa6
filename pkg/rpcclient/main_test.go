package rpcclient

import (
	"cmp"
	"context"
	"encoding/json"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"netagent/internal/logtest"
	"netagent/internal/nettest"
	"netagent/internal/rabbittest"
	"netagent/internal/tasktest"
)

func TestMain(m *testing.M) { nettest.Main(m) }

// peer is a client on the test broker. Its methods are echo, note, which records its arguments, fail and panic.
type peer struct {
	*Client
	log   logtest.Log
	notes chan string
	stop  func()
}

// topicOf names a test's own exchange and topic, so that tests share a broker and nothing else.
func topicOf(t testing.TB) string { return strings.ReplaceAll(t.Name(), "/", "-") + "-" + runID }

var runID = newID()[:4]

func newPeer(t testing.TB, options Options, targets ...Target) *peer {
	t.Helper()
	rabbittest.Start(t)
	p := idlePeer(t, options, targets...)
	p.run(t)
	return p
}

// withDefaults stands in for the command's package config.
func withDefaults(o Options) Options {
	o.Exchange = cmp.Or(o.Exchange, "openstack")
	o.ResponseTimeout = cmp.Or(o.ResponseTimeout, time.Minute)
	o.MaxResponseTimeout = cmp.Or(o.MaxResponseTimeout, 10*time.Minute)
	o.LoginMethod = cmp.Or(o.LoginMethod, "AMQPLAIN")
	o.FailoverStrategy = cmp.Or(o.FailoverStrategy, "round-robin")
	o.Logger = cmp.Or(o.Logger, slog.New(slog.DiscardHandler))
	return o
}

func idlePeer(t testing.TB, options Options, targets ...Target) *peer {
	t.Helper()
	p := &peer{notes: make(chan string, 1000)}
	options.TransportURL = cmp.Or(options.TransportURL, rabbittest.URL)
	options.Exchange, options.Logger = topicOf(t), p.log.Logger()
	var err error
	p.Client, err = New(withDefaults(options))
	if err != nil {
		t.Fatal(err)
	}
	for _, target := range targets {
		p.Serve(target, Endpoint{Version: "1.4", Methods: map[string]Handler{
			"echo":  func(args json.RawMessage) (any, error) { return args, nil },
			"note":  func(args json.RawMessage) (any, error) { p.notes <- string(args); return nil, nil },
			"fail":  func(json.RawMessage) (any, error) { return nil, &RemoteError{"KeyError", "builtins", "gone"} },
			"panic": func(json.RawMessage) (any, error) { panic("planted") },
		}})
	}
	return p
}

func (p *peer) run(t testing.TB) {
	p.stop = tasktest.Background(t, p.Run)
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("%+v\n%s", p.Status(), &p.log)
		}
		p.log.Want(t, 0, "s3cr3t")
	})
}

func connectedPeer(t testing.TB, options Options, targets ...Target) *peer {
	t.Helper()
	p := newPeer(t, options, targets...)
	p.awaitConnection(t, 1)
	return p
}

func (p *peer) awaitConnection(t testing.TB, number uint64) {
	t.Helper()
	nettest.Eventually(t, "the client is connected", func() bool {
		status := p.Status()
		return status.Connected && status.Connections >= number && len(status.Missing) == 0
	})
}

// privateQueues names the queues of the peer's connection, with the reply queue last.
func (p *peer) privateQueues() []string {
	s := must(p.usable())
	s.mu.Lock()
	defer s.mu.Unlock()
	return append(slices.Collect(maps.Keys(s.listenerQueues)), s.replyQueue)
}

func awaitDeletion(t testing.TB, queues ...string) {
	t.Helper()
	for _, name := range queues {
		nettest.Eventually(t, name+" is deleted", func() bool {
			_, err := rabbittest.Channel(t).QueueDeclarePassive(name, false, false, false, false, nil)
			return hasCode(err, amqp.NotFound)
		})
	}
}

func (p *peer) wantEcho(t testing.TB, target Target) {
	t.Helper()
	result, err := p.Call(t.Context(), Request{Target: target, Method: "echo", Args: map[string]string{"text": "é\"\n"}})
	if want := `{"text":"é\"\n"}`; err != nil || string(result) != want {
		t.Fatalf("echo gave %s, %v; want %s", result, err, want)
	}
}

func (p *peer) cast(t testing.TB, target Target, number int) {
	t.Helper()
	if err := p.Cast(t.Context(), Request{Target: target, Method: "note", Args: map[string]int{"n": number}}); err != nil {
		t.Fatal(err)
	}
}

func (p *peer) wantNote(t testing.TB, want int) {
	t.Helper()
	var got struct{ N int }
	if note := tasktest.Receive(t, p.notes); json.Unmarshal([]byte(note), &got) != nil || got.N != want {
		t.Fatalf("the next note is %.100s, want number %d", note, want)
	}
}

// callInFlight makes a call that reaches a queue and is never answered, and returns where its error will come.
func (p *peer) callInFlight(t testing.TB) <-chan error {
	t.Helper()
	channel, name := rabbittest.Channel(t), "mute-"+newID()
	must(channel.QueueDeclare(name, false, false, false, false, nil))
	if err := channel.QueueBind(name, name, topicOf(t), false, nil); err != nil {
		t.Fatal(err)
	}
	deliveries := must(channel.Consume(name, "", true, false, false, false, nil))
	outcome := make(chan error, 1)
	go func() {
		_, err := p.Call(context.Background(), Request{Target: Target{Topic: name}, Method: "echo", Timeout: time.Hour})
		outcome <- err
	}()
	tasktest.Receive(t, deliveries)
	return outcome
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
