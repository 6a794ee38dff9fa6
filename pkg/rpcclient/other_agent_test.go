package rpcclient

import (
	"testing"
	"time"

	"netagent/internal/nettest"
	"netagent/internal/rabbittest"
)

func TestWaitsWhileAnotherAgentIsOnAHostQueue(t *testing.T) {
	for _, kind := range []string{"classic", "quorum"} {
		t.Run(kind, func(t *testing.T) {
			options := Options{TransportURL: rabbittest.URL + "?" + queueKinds[kind]}
			taken, all := hostAndFanout(t)
			free := Target{Topic: topicOf(t) + "-free", Server: "one"}
			connectedPeer(t, options, free).stop()
			stock := connectedPeer(t, options, taken)

			p := newPeer(t, options, free, taken, all)
			nettest.Eventually(t, "the client waits", func() bool { return p.Status().WaitingFor == taken.key() })
			wantUnavailable(t, p.try(t, taken), "another agent")
			stock.cast(t, free, 7)
			stock.cast(t, all, 8)
			for number := range 4 {
				stock.cast(t, taken, number)
				stock.wantNote(t, number)
			}
			if len(p.notes) != 0 || p.Status().Connected {
				t.Errorf("while waiting, the client took %d messages and has %+v", len(p.notes), p.Status())
			}

			stock.stop()
			p.awaitConnection(t, 1)
			p.wantNote(t, 7)
			p.wantWorking(t, taken, all)
			p.log.Want(t, 1, "another agent consumes")
		})
	}
}

func TestStepsBackWhenAnotherAgentJoins(t *testing.T) {
	t.Parallel()
	host, all := hostAndFanout(t)
	p, stock := connectedPeer(t, Options{Heartbeat: 6 * time.Second}, host, all), rabbittest.Channel(t)
	must(stock.Consume(host.key(), "stock", true, false, false, false, nil))
	nettest.Eventually(t, "the client waits", func() bool { return p.Status().WaitingFor == host.key() })
	if err := stock.Cancel("stock", false); err != nil {
		t.Fatalf("the other agent was disturbed: %v", err)
	}
	p.awaitConnection(t, 2)
	p.wantWorking(t, host, all)
}

// A slow agent takes messages, as far as its prefetch goes, and neither acknowledges nor answers them.
func TestKeepsOffASlowAgent(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		url     string
		backlog int
	}{
		"with room for one":         {rabbittest.URL + "?" + queueKinds["quorum"], 0},
		"full, on a classic queue":  {rabbittest.URL, 2},
		"full, while all nodes run": {urlOf("127.0.0.2", "127.0.0.3") + "?" + queueKinds["quorum"], 2},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			host, all := hostAndFanout(t)
			options := Options{TransportURL: test.url}
			connectedPeer(t, options, host).stop()
			stock, server := rabbittest.Channel(t), connectedPeer(t, options)
			if err := stock.Qos(1, 0, false); err != nil {
				t.Fatal(err)
			}
			must(stock.Consume(host.key(), "stock", false, false, false, false, nil))
			for number := range test.backlog {
				server.cast(t, host, number)
			}

			p := newPeer(t, options, host, all)
			nettest.Eventually(t, "the client waits", func() bool { return p.Status().WaitingFor == host.key() })
			time.Sleep(stallTime)
			if status := p.Status(); status.Connections != 0 || len(p.notes) != 0 {
				t.Fatalf("the client took %d messages, and has %+v", len(p.notes), status)
			}

			stock.Close()
			p.awaitConnection(t, 1)
			nettest.Eventually(t, "the backlog arrives", func() bool { return len(p.notes) == test.backlog })
			if bad := p.Status().BadMessages; bad != 0 {
				t.Errorf("%d messages were taken for bad", bad)
			}
		})
	}
}

func TestBindsAnotherAgentsQueueThatWasTakenForLost(t *testing.T) {
	host, options := Target{Topic: topicOf(t), Server: "one"}, Options{DurableQueues: true}
	stock := connectedPeer(t, options, host)
	if err := rabbittest.Channel(t).QueueUnbind(host.key(), host.key(), topicOf(t), nil); err != nil {
		t.Fatal(err)
	}
	p := newPeer(t, options, host)
	nettest.Eventually(t, "the client waits", func() bool { return p.Status().WaitingFor == host.key() })
	stock.wantEcho(t, host)
}
