package rpcclient

import (
	"context"
	"slices"
	"strings"
	"testing"
	"time"

	"netagent/internal/nettest"
	"netagent/internal/rabbittest"
)

// A cluster takes long to start, so one serves all that needs it. It refuses transient queues, as RabbitMQ 4.3 does.
func TestCluster(t *testing.T) {
	nodes := rabbittest.NewCluster(t, 3, "deprecated_features.permit.transient_nonexcl_queues = false")
	t.Run("check", func(t *testing.T) { testCheckQueues(t, nodes) })
	t.Run("refusal", func(t *testing.T) { testRefusalThatClosesTheConnection(t, nodes[1]) })
	t.Run("failure", func(t *testing.T) { testFailedNode(t, nodes) })
}

func queuesOf(t *testing.T, node *rabbittest.Node) []string {
	t.Helper()
	return strings.Fields(node.Control(t,
		`eval '[io:format("~s~n", [element(4, Q)]) || Q <- rabbit_amqqueue:list_names()], ok.' | grep -vx ok || :`))
}

func testCheckQueues(t *testing.T, nodes []*rabbittest.Node) {
	for kind, refused := range map[string]bool{"classic": true, "durable": true, "quorum": true, "stream": false} {
		url := strings.Replace(rabbittest.URLOf(nodes...), "//", "//"+rabbittest.Credentials+"@127.0.0.1:5699,", 1)
		err := must(New(withDefaults(Options{TransportURL: url + "?" + queueKinds[kind]}))).CheckQueues(t.Context())
		if (err != nil) != refused || refused && !strings.Contains(err.Error(), "rabbit_transient_quorum_queue") {
			t.Errorf("%s queues gave %v", kind, err)
		}
	}
	if left := queuesOf(t, nodes[0]); len(left) > 0 {
		t.Errorf("the check left %v", left)
	}
}

func testRefusalThatClosesTheConnection(t *testing.T, node *rabbittest.Node) {
	host, all := hostAndFanout(t)
	p := idlePeer(t, Options{TransportURL: rabbittest.URLOf(node), TransientQuorumQueues: true}, host, all)
	p.run(t)
	p.awaitMissing(t, host.key())
	if err := p.Status().Missing[0].Err; !strings.Contains(err.Error(), "rabbit_quorum_queue") {
		t.Errorf("the cause is %v", err)
	}
	p.cast(t, all, 1)
	p.wantNote(t, 1)
	p.log.Want(t, 0, "unavailable")
}

// agentOn is a peer that begins on the first of the nodes.
func agentOn(t *testing.T, nodes []*rabbittest.Node, query string, host Target) *peer {
	p := idlePeer(t, Options{TransportURL: rabbittest.URLOf(nodes...) + "?" + query, Heartbeat: 30 * time.Second},
		host, Target{Topic: host.Topic, Fanout: true})
	p.brokers = p.listedBrokers()
	p.run(t)
	return p
}

func testFailedNode(t *testing.T, nodes []*rabbittest.Node) {
	kolla, durable := queueKinds["stream"], "amqp_durable_queues=1&rabbit_transient_quorum_queue=1"
	hostOf := func(name string) Target { return Target{Topic: topicOf(t) + "-" + name, Server: "one"} }
	var abandoned []string
	queries := map[string]string{"quorum": kolla, "durable": durable, "restarted-quorum": kolla, "restarted-durable": durable}
	agents := make(map[string]*peer)
	for name, query := range queries {
		agents[name] = agentOn(t, nodes, query, hostOf(name))
		agents[name].awaitConnection(t, 1)
		if !strings.HasPrefix(name, "restarted") {
			abandoned = append(abandoned, agents[name].privateQueues()...)
		}
	}
	server := agentOn(t, nodes[1:], kolla, hostOf("server"))
	server.awaitConnection(t, 1)

	nodes[0].Kill(t)
	killed := time.Now()
	for name, query := range queries {
		if strings.HasPrefix(name, "restarted") {
			agents[name].stop()
			agents[name] = agentOn(t, nodes, query, hostOf(name))
		}
	}
	for name, agent := range agents {
		nettest.Eventually(t, name+" calls and is called", func() bool {
			return answers(t.Context(), agent, hostOf("server")) && answers(t.Context(), server, hostOf(name))
		})
		t.Logf("%s works %s after the kill", name, time.Since(killed).Round(100*time.Millisecond))
		agent.log.Want(t, 0, "another agent")
	}
	agents["durable"].awaitMissing(t, hostOf("durable").key())
	nettest.Eventually(t, "the broker takes casts for the host whose queue is lost", func() bool {
		return server.Cast(t.Context(), Request{Target: hostOf("durable"), Method: "echo"}) == nil
	})
	quorum := agents["quorum"]
	quorum.awaitMissing(t)
	quorum.wantWorking(t, hostOf("quorum"), Target{Topic: hostOf("quorum").Topic, Fanout: true})

	// A ghost hides no live agent: neither one that was there first, nor one that joins.
	second := agentOn(t, nodes, kolla, hostOf("quorum"))
	nettest.Eventually(t, "a second agent waits", func() bool { return second.Status().WaitingFor != "" })
	time.Sleep(quorum.options.watchInterval())
	quorum.log.Want(t, 0, "another agent")
	second.stop()
	must(nodes[1].Channel(t).Consume(hostOf("quorum").key(), "", true, false, false, false, nil))
	nettest.Eventually(t, "the agent steps back", func() bool { return !quorum.Status().Connected })

	nettest.Eventually(t, "the queues of the lost connections are deleted", func() bool {
		return !slices.ContainsFunc(queuesOf(t, nodes[1]), func(name string) bool { return slices.Contains(abandoned, name) })
	})
}

func answers(ctx context.Context, caller *peer, target Target) bool {
	_, err := caller.Call(ctx, Request{Target: target, Method: "echo", Timeout: time.Second})
	return err == nil
}
