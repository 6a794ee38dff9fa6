package rpcclient

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"

	"netagent/internal/nettest"
	"netagent/internal/rabbittest"
	"netagent/internal/tasktest"
)

func (p *peer) awaitMissing(t *testing.T, want ...string) {
	t.Helper()
	nettest.Eventually(t, fmt.Sprint("the client is connected, and misses ", want), func() bool {
		status := p.Status()
		return status.Connected && slices.EqualFunc(status.Missing, want, func(l MissingListener, name string) bool {
			return l.Name == name && l.Err != errNotSetUp //nolint:errorlint // It is never wrapped.
		})
	})
}

func TestALockedQueueStopsNothingElse(t *testing.T) {
	other, all := hostAndFanout(t)
	locked := Target{Topic: topicOf(t) + "-locked", Server: "one"}
	owner := rabbittest.Channel(t)
	must(owner.QueueDeclare(locked.key(), false, false, true, false, nil)) // exclusive
	p := newPeer(t, Options{}, locked, other, all)
	p.awaitMissing(t, locked.key())
	if err := p.Status().Missing[0].Err; !hasCode(err, amqp.ResourceLocked) {
		t.Errorf("the cause is %v", err)
	}
	p.wantWorking(t, other, all)
	nettest.Eventually(t, "a private queue stands in", func() bool { return p.try(t, locked) == nil })
	standIn := slices.DeleteFunc(p.privateQueues(), func(name string) bool { return !strings.HasPrefix(name, "netagent_host_") })

	gap := must(p.Connected(t.Context()))
	must(owner.QueueDelete(locked.key(), false, false, false))
	tasktest.Receive(t, gap)
	p.awaitMissing(t)
	awaitDeletion(t, standIn[0])
	p.wantWorking(t, locked, all)
	p.log.Want(t, 1, "cannot listen")
	p.log.Want(t, 0, "unavailable")
}

func TestForbiddenNames(t *testing.T) {
	rabbittest.Start(t)
	// permit lets a user read from all but the names that match.
	permit := func(forbidden string) {
		rabbittest.Control(t, fmt.Sprintf(`set_permissions -p cloud %s '.*' '.*' '^(?!%s)'`, topicOf(t), forbidden))
	}
	rabbittest.Control(t, "add_user "+topicOf(t)+" word")
	host, all := hostAndFanout(t)
	forbidden := Target{Topic: topicOf(t) + "-forbidden", Fanout: true}

	// Each try declares a reply queue, and fails to consume it.
	permit("reply_")
	queues := func() []string { return strings.Fields(rabbittest.Control(t, "list_queues -p cloud name")) }
	before := queues()
	p := newPeer(t, Options{TransportURL: "rabbit://" + topicOf(t) + ":word@127.0.0.1/cloud"}, host, forbidden, all)
	nettest.Eventually(t, "the client is refused", func() bool { return hasCode(p.Status().LastError, amqp.AccessRefused) })

	permit(forbidden.Topic)
	p.awaitMissing(t, forbidden.fanoutExchange())
	p.wantWorking(t, host, all)
	before = slices.Concat(before, p.privateQueues(), []string{host.key()})
	awaitDeletion(t, slices.DeleteFunc(queues(), func(name string) bool { return slices.Contains(before, name) })...)

	gap := must(p.Connected(t.Context()))
	permit("nothing")
	tasktest.Receive(t, gap)
	p.wantWorking(t, host, forbidden)
	if connections := p.Status().Connections; connections != 1 {
		t.Errorf("%d connections", connections)
	}
}

func TestAPanicEndsOnlyTheConnection(t *testing.T) {
	host, all := hostAndFanout(t)
	p := connectedPeer(t, Options{}, host, all)
	must(p.usable()).spawn(func() { panic("planted") })
	p.awaitConnection(t, 2)
	p.wantWorking(t, host, all)
	p.log.Want(t, 1, "panic: planted")
}

func TestOverhearingTakesNothingFromAServer(t *testing.T) {
	for _, kind := range []string{"classic", "stream"} {
		t.Run(kind, func(t *testing.T) {
			options := Options{TransportURL: rabbittest.URL + "?" + queueKinds[kind]}
			host, other := Target{Topic: topicOf(t), Server: "one.example.org"}, Target{Topic: topicOf(t) + "-other", Server: "one"}
			server := connectedPeer(t, options, host, other)
			p := idlePeer(t, options)
			heard := func(args json.RawMessage) (any, error) { p.notes <- string(args); return "overheard", nil }
			p.Overhear(host.Topic, Endpoint{Methods: map[string]Handler{"note": heard, "echo": heard}})
			p.run(t)
			p.awaitConnection(t, 1)

			server.wantEcho(t, host)
			server.cast(t, other, 1)
			server.wantNote(t, 1)
			server.cast(t, host, 2)
			server.wantNote(t, 2)
			p.wantNote(t, 2)
		})
	}
}
