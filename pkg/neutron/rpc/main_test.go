package rpc

import (
	"bytes"
	"encoding/json"
	"log/slog"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"netagent/internal/logtest"
	"netagent/internal/nettest"
	"netagent/internal/rabbittest"
	"netagent/internal/tasktest"
	"netagent/pkg/neutron"
	"netagent/pkg/rpcclient"
)

func TestMain(m *testing.M) { nettest.Main(m) }

// The transcripts in testdata were traced on the broker between this package and a real server of each release.
// The cloud had a legacy router with all extensions, a distributed HA router, and a network with three subnets.
var releases = []string{"zed", "2025.1"}

// exchange is a call to the server with its outcome, or with To a message from the server.
type exchange struct {
	Topic, To, Method, Version string
	Args, Result               json.RawMessage
	Failure                    *rpcclient.RemoteError
}

func transcript(release string) (exchanges []exchange) {
	for line := range bytes.Lines(must(os.ReadFile("testdata/" + release + ".jsonl"))) {
		exchanges = append(exchanges, parse[exchange](line))
	}
	return exchanges
}

// sample returns what the newer release first answered to a method.
func sample(method string) json.RawMessage {
	for _, e := range transcript("2025.1") {
		if e.Method == method {
			return e.Result
		}
	}
	panic("no sample of " + method)
}

func parse[T any](text []byte) (value T) {
	if err := json.Unmarshal(text, &value); err != nil {
		panic(err)
	}
	return value
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// edit sets the value at a path such as ports.0.id to JSON text, or with "" deletes it.
func edit(text json.RawMessage, path, value string) json.RawMessage {
	if path == "" {
		return json.RawMessage(value)
	}
	key, rest, _ := strings.Cut(path, ".")
	if index, err := strconv.Atoi(key); err == nil {
		items := parse[[]json.RawMessage](text)
		items[index] = edit(items[index], rest, value)
		return must(json.Marshal(items))
	}
	members := parse[map[string]json.RawMessage](text)
	members[key] = edit(members[key], rest, value)
	if len(members[key]) == 0 {
		delete(members, key)
	}
	return must(json.Marshal(members))
}

func list(items ...json.RawMessage) json.RawMessage { return must(json.Marshal(items)) }

func newClient(t *testing.T) *rpcclient.Client {
	rabbittest.Start(t)
	return clientOf(rabbittest.URL + "?amqp_auto_delete=1")
}

func clientOf(url string) *rpcclient.Client {
	return must(rpcclient.New(rpcclient.Options{
		TransportURL: url, Exchange: "neutron", ResponseTimeout: time.Minute, MaxResponseTimeout: 10 * time.Minute,
		LoginMethod: "AMQPLAIN", FailoverStrategy: "round-robin", Logger: slog.New(slog.DiscardHandler),
	}))
}

func connect(t *testing.T, client *rpcclient.Client) (stop func()) {
	t.Helper()
	stop = tasktest.Background(t, client.Run)
	nettest.Eventually(t, "the client is connected", func() bool { return client.Status().Connected })
	return stop
}

func loggingDecoder() (*decoder, *logtest.Log) {
	log := new(logtest.Log)
	return newDecoder(log.Logger()), log
}

const (
	idA = neutron.ID("aaaaaaaa-aaaa-4aaa-8aaa-aaaaaaaaaaaa")
	idB = neutron.ID("bbbbbbbb-bbbb-4bbb-8bbb-bbbbbbbbbbbb")
)

func quote(id neutron.ID) string { return strconv.Quote(string(id)) }
