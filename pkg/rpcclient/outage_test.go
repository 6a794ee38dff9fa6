package rpcclient

import (
	"errors"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"netagent/internal/nettest"
	"netagent/internal/rabbittest"
	"netagent/internal/tasktest"
)

func hostAndFanout(t *testing.T) (host, all Target) {
	return Target{Topic: topicOf(t), Server: "one"}, Target{Topic: topicOf(t), Fanout: true}
}

func (p *peer) wantWorking(t *testing.T, host, all Target) {
	t.Helper()
	p.wantEcho(t, host)
	p.cast(t, all, 1)
	p.wantNote(t, 1)
}

func wantUnavailable(t *testing.T, err error, cause string) {
	t.Helper()
	if !errors.Is(err, ErrUnavailable) || !strings.Contains(err.Error(), cause) {
		t.Errorf("got %v, want the broker unavailable with %q", err, cause)
	}
}

func (p *peer) try(t *testing.T, target Target) error {
	_, err := p.Call(t.Context(), Request{Target: target, Method: "echo"})
	return err
}

// silence drops all packets to and from one address of the broker.
func silence(t *testing.T, address string) (restore func()) {
	const rules = "iptables %[1]s INPUT -d %[2]s -j DROP; iptables %[1]s INPUT -s %[2]s -j DROP"
	nettest.Place("").Sh(t, rules, "-A", address)
	restore = sync.OnceFunc(func() { nettest.Place("").Sh(t, rules, "-D", address) })
	t.Cleanup(restore)
	return restore
}

func urlOf(addresses ...string) string {
	return "rabbit://" + rabbittest.Credentials + "@" + strings.Join(addresses, ","+rabbittest.Credentials+"@") + "/cloud"
}

func TestKilledBroker(t *testing.T) {
	for _, kind := range []string{"classic", "transient-quorum", "stream"} {
		// The peers are checked after one kill, since a broker takes long to start.
		options, topic := Options{TransportURL: rabbittest.URL + "?" + queueKinds[kind]}, topicOf(t)+kind
		host, all := Target{Topic: topic, Server: "one"}, Target{Topic: topic, Fanout: true}
		p := connectedPeer(t, options, host, all)
		lost := must(p.Connected(t.Context()))
		defer func() {
			tasktest.Receive(t, lost)
			p.awaitConnection(t, 2)
			p.wantWorking(t, host, all)
			p.log.Want(t, 1, "connection refused")
		}()
	}
	p := connectedPeer(t, Options{})
	inFlight := p.callInFlight(t)
	// RabbitMQ does not recover queues whose declaration had not reached its disk. Quorum queues are listed in DETS tables.
	rabbittest.Control(t, "eval 'catch mnesia:sync_log(), [ok = dets:sync(T) || T <- dets:all()].'")
	rabbittest.Kill(t)
	wantUnavailable(t, tasktest.Receive(t, inFlight), "connection lost")
	nettest.Eventually(t, "the status names the cause", func() bool {
		status := p.Status()
		return !status.Connected && strings.Contains(status.LastError.Error(), "refused")
	})
	wantUnavailable(t, p.try(t, Target{Topic: "any"}), "refused")
	rabbittest.Start(t)
}

func TestSilentHostIsLeftForTheNext(t *testing.T) {
	for _, kind := range []string{"classic", "quorum"} {
		t.Run(kind, func(t *testing.T) {
			host, all := hostAndFanout(t)
			// With this heartbeat the broker would keep the dead connection on the host queue for minutes.
			p := connectedPeer(t, Options{TransportURL: urlOf("127.0.0.2", "127.0.0.3") + "?" + queueKinds[kind], Heartbeat: 10 * time.Minute}, host, all)
			inFlight, first, old := p.callInFlight(t), p.Status().Broker, must(p.usable())
			silence(t, strings.TrimSuffix(first, ":5672"))
			old.fail(errors.New("no heartbeat"))

			wantUnavailable(t, tasktest.Receive(t, inFlight), "no heartbeat")
			p.awaitConnection(t, 2)
			if p.Status().Broker == first {
				t.Error("the client stayed on the silent host")
			}
			for range 4 { // A lingering consumer would take every other call.
				p.wantWorking(t, host, all)
			}
			p.log.Want(t, 0, "another agent")
		})
	}
}

func TestSilentBrokerIsNoticed(t *testing.T) {
	host, all := hostAndFanout(t)
	p := connectedPeer(t, Options{TransportURL: urlOf("127.0.0.4"), Heartbeat: 4 * time.Second}, host, all)
	inFlight := p.callInFlight(t)
	restore := silence(t, "127.0.0.4")
	wantUnavailable(t, tasktest.Receive(t, inFlight), "connection lost")
	restore()
	p.awaitConnection(t, 2)
	p.wantWorking(t, host, all)
}

func TestAlarm(t *testing.T) {
	host, all := hostAndFanout(t)
	p := connectedPeer(t, Options{Heartbeat: 6 * time.Second}, host, all)
	quitter := connectedPeer(t, Options{})
	rabbittest.Control(t, "set_vm_memory_high_watermark absolute 1000")
	lift := sync.OnceFunc(func() { rabbittest.Control(t, "set_vm_memory_high_watermark 0.6") })
	defer lift()

	// More than the socket's buffers take, so that the writer hangs.
	large := Request{Target: host, Method: "absent", Args: map[string]string{"x": strings.Repeat("x", 7<<20)}, Timeout: time.Second}
	small := Request{Target: host, Method: "echo", Timeout: 100 * time.Millisecond}
	for client, request := range map[*peer]Request{quitter: large, p: small} {
		nettest.Eventually(t, "the client is blocked", func() bool {
			_, err := client.Call(t.Context(), request)
			return errors.Is(err, ErrUnavailable) && client.Status().Blocked != ""
		})
	}
	wantUnavailable(t, p.try(t, host), "low on memory")
	quitter.stop()

	time.Sleep(7 * time.Second) // Longer than a broker that is not blocked may take to answer.
	lift()
	nettest.Eventually(t, "the client is unblocked", func() bool { return p.Status().Blocked == "" })
	p.wantWorking(t, host, all)
	p.log.Want(t, 1, "blocks publishers")
	p.log.Want(t, 0, "unavailable")
}

func TestDeletedQueuesAreDeclaredAgain(t *testing.T) {
	host, all := hostAndFanout(t)
	p, channel := connectedPeer(t, Options{}, host, all), rabbittest.Channel(t)
	for _, name := range []string{host.key(), p.privateQueues()[0]} {
		gap := must(p.Connected(t.Context()))
		must(channel.QueueDelete(name, false, false, false))
		tasktest.Receive(t, gap)
		p.wantWorking(t, host, all)
	}
	p.log.Want(t, 2, "cancelled the consumer")
	p.log.Want(t, 0, "unavailable")

	must(channel.QueueDelete(must(p.usable()).replyQueue, false, false, false))
	p.awaitConnection(t, 2)
	p.wantWorking(t, host, all)

	// A deleted exchange shows only at the next message.
	if err := channel.ExchangeDelete(topicOf(t), false, false); err != nil {
		t.Fatal(err)
	}
	wantUnavailable(t, p.try(t, host), "NOT_FOUND")
	p.awaitConnection(t, 3)
	p.wantWorking(t, host, all)
}

func TestUnusableStreamIsReplacedByAQueue(t *testing.T) {
	host, all := hostAndFanout(t)
	must(rabbittest.Channel(t).QueueDeclare(all.fanoutExchange(), false, false, true, false, nil)) // exclusive
	p := connectedPeer(t, Options{TransportURL: rabbittest.URL + "?" + queueKinds["stream"]}, host, all)
	p.wantWorking(t, host, all)
	p.log.Want(t, 1, "stream is unusable")
}

func TestOneConnectionAndNoLeak(t *testing.T) {
	rabbittest.Start(t)
	before := goleak.IgnoreCurrent()
	t.Cleanup(func() { goleak.VerifyNone(t, before) })
	host, all := hostAndFanout(t)
	p := connectedPeer(t, Options{TransportURL: urlOf("127.0.0.5")}, host, all, Target{Topic: topicOf(t) + "-2", Server: "one"})
	for number := range uint64(3) {
		private := p.privateQueues()
		must(p.usable()).link.socket.Close()
		p.awaitConnection(t, number+2)
		p.wantWorking(t, host, all)
		awaitDeletion(t, private...)
	}
	nettest.Eventually(t, "there is one connection", func() bool {
		return nettest.Place("").Sh(t, "ss -Htn state established dst 127.0.0.5 | wc -l") == "1"
	})
	silence(t, "127.0.0.5")
	p.stop()

	dialling := newPeer(t, Options{TransportURL: urlOf("127.0.0.5")})
	wantUnavailable(t, dialling.try(t, host), "not connected yet")
	dialling.stop()
}
