package rpcclient

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	amqp "github.com/rabbitmq/amqp091-go"

	"netagent/internal/panics"
)

// Handler runs one method, given its keyword arguments as a JSON object. The messages of a queue are handled one at
// a time and in order, so it must return at once. A [*RemoteError] reaches a caller with its class.
type Handler func(args json.RawMessage) (result any, err error)

// Endpoint is a set of methods, in oslo.messaging's default namespace.
type Endpoint struct {
	// Version is the highest that is served, and covers the lower ones of the same major number; 1.0 by default.
	Version string
	// Methods are keyed by name.
	Methods map[string]Handler
}

type listener struct {
	target    Target
	endpoints []Endpoint
	// overhears is set for copies of the messages to all servers of the topic.
	overhears bool
}

// name is that of the listener's queue or of its fanout exchange, or the pattern of the routing keys that it overhears.
func (l listener) name() string {
	if l.overhears {
		return l.target.Topic + ".#"
	}
	if l.target.Fanout {
		return l.target.fanoutExchange()
	}
	return l.target.key()
}

// Serve hands the messages sent to target to endpoint. It must be called before [Client.Run].
//
// A target with a Server is this host's own queue. While another agent consumes any such queue, the client consumes
// nothing at all, and refuses calls.
func (c *Client) Serve(target Target, endpoint Endpoint) {
	if target.Fanout {
		target.Server = ""
	}
	c.addListener(listener{target: target}, endpoint)
}

// Overhear hands endpoint a copy of each cast to any server of a topic, and answers nothing. It must be called before
// [Client.Run].
func (c *Client) Overhear(topic string, endpoint Endpoint) {
	c.addListener(overhearing(topic), endpoint)
}

func overhearing(topic string) listener {
	return listener{target: Target{Topic: topic}, overhears: true}
}

func (c *Client) addListener(wanted listener, endpoint Endpoint) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.started {
		panic("rpcclient: a listener was added after Run")
	}
	i := slices.IndexFunc(c.listeners, func(l listener) bool { return l.target == wanted.target && l.overhears == wanted.overhears })
	if i < 0 {
		i = len(c.listeners)
		c.listeners = append(c.listeners, wanted)
	}
	c.listeners[i].endpoints = append(c.listeners[i].endpoints, endpoint)
}

// inbox handles the requests of one queue.
type inbox struct {
	session *session
	// recent holds the last unique ids, since a publisher that misses a confirmation sends its message again.
	recent [16]string
	next   int
}

func (in *inbox) take(l listener, delivery *amqp.Delivery) {
	s := in.session
	var r request
	err := unseal(delivery.Headers, delivery.Body, maxRequestSize, &r)
	if err == nil && max(len(r.ReplyTo), len(r.MessageID), len(r.UniqueID)) > maxNameLength {
		err = errors.New("an id or the reply queue's name is too long")
	}
	if err != nil {
		s.client.badMessages.note(l.target.Topic, err)
		return
	}
	if l.overhears && r.ReplyTo != "" {
		return
	}
	if r.UniqueID != "" {
		if slices.Contains(in.recent[:], r.UniqueID) {
			return
		}
		in.recent[in.next], in.next = r.UniqueID, (in.next+1)%len(in.recent)
	}

	answer := reply{Ending: true, MessageID: r.MessageID}
	answer.Result, err = l.dispatch(r, s.id)
	if err != nil {
		answer.Failure = encodeFailure(err)
	}
	if err != nil && !strings.HasSuffix(r.Method, probeSuffix) {
		s.client.badMessages.note(l.target.Topic, fmt.Errorf("%.64q: %w", r.Method, err))
	}
	if r.MessageID == "" || r.ReplyTo == "" {
		return
	}
	answer.UniqueID = newID()
	publishing, err := seal(answer, s.options.compresses(), maxRequestSize)
	if err != nil {
		answer.Result, answer.Failure = nil, encodeFailure(err)
		publishing, err = seal(answer, false, maxRequestSize)
	}
	if err == nil {
		err = s.outbox.enqueue(outgoing{key: r.ReplyTo, publishing: publishing}, false)
	}
	if err != nil {
		s.client.badMessages.note(l.target.Topic, fmt.Errorf("reply to %.64q: %w", r.Method, err))
	}
}

const dispatcherModule = "oslo_messaging.rpc.dispatcher"

func (l listener) dispatch(r request, sessionID string) (json.RawMessage, error) {
	switch r.Method {
	case "oslo_rpc_server_ping":
		return json.Marshal("pong")
	case probeMethod:
		return json.Marshal(sessionID)
	}
	versionFits := false
	for _, endpoint := range l.endpoints {
		if r.Namespace != "" || !compatible(endpoint.Version, r.Version) {
			continue
		}
		versionFits = true
		if handler := endpoint.Methods[r.Method]; handler != nil {
			return run(handler, r.Args)
		}
	}
	// Health probes look for these words, which are oslo.messaging's.
	if versionFits {
		return nil, &RemoteError{"NoSuchMethod", dispatcherModule, fmt.Sprintf("Endpoint does not support RPC method %.64q", r.Method)}
	}
	return nil, &RemoteError{"UnsupportedVersion", dispatcherModule,
		fmt.Sprintf("Endpoint does not support RPC version %.16q in namespace %.64q", r.Version, r.Namespace)}
}

func run(handler Handler, args json.RawMessage) (result json.RawMessage, err error) {
	if args == nil {
		args = json.RawMessage("{}")
	} else if args[0] != '{' {
		return nil, errors.New("the arguments are no JSON object")
	}
	panicked := panics.Log("an RPC handler", func() {
		var value any
		value, err = handler(args)
		if err == nil {
			result, err = json.Marshal(value)
		}
	})
	if panicked {
		return nil, errors.New("the handler panicked")
	}
	return result, err
}

// compatible reports whether what speaks the version offered understands the version wanted.
func compatible(offered, wanted string) bool {
	have, haveOK := parseVersion(offered)
	want, wantOK := parseVersion(wanted)
	return haveOK && wantOK && have[0] == want[0] && slices.Compare(have[:], want[:]) >= 0
}

// parseVersion reads major.minor, and an optional revision.
func parseVersion(text string) (version [3]uint64, ok bool) {
	parts := strings.SplitN(cmp.Or(text, "1.0"), ".", len(version))
	for i, part := range parts {
		var err error
		version[i], err = strconv.ParseUint(part, 10, 32)
		if err != nil {
			return version, false
		}
	}
	return version, len(parts) >= 2
}
