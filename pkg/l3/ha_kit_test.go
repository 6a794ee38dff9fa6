package l3

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/netip"
	"testing"
	"time"

	"netagent/internal/nettest"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

const haNetwork = 950

// haPeer is one host's part of an HA router. The peers differ only in their ids and their own address, so that one
// agent can stand for all hosts.
func haPeer(n int) neutron.Router {
	router := plainRouter(1)
	router.ID, router.GatewayPort.ID, router.Interfaces[0].ID = id(n), id(n+100), id(n+200)
	router.HA, router.VRID = true, 7
	router.HAInterface = new(port(n+50, haNetwork, fmt.Sprintf("169.254.192.%d/18", n+4)))
	return router
}

func haOptions(t *testing.T, server *cloud) hostOptions {
	options := newOptions(t, server)
	options.HA.ConfsPath, options.HA.AdvertInterval, options.HA.Conntrackd = "/run/ha", time.Second, true
	t.Cleanup(func() { _, _ = Cleanup(context.Background(), options.Options, false) })
	return options
}

func peerPlace(n int) nettest.Place { return nettest.Place(plan.RouterNamespace(id(n))) }

func isActive(n int) func() bool {
	return succeeds(peerPlace(n), "ip address | grep -q 169.254.0.7/24")
}

func shownAs(agent *Agent, n int, state string) func() bool {
	return func() bool {
		detail, _ := agent.Show(context.Background(), id(n))
		return detail.HAState == state
	}
}

// daemonOf is the process id of a peer's keepalived or conntrackd, or empty.
func daemonOf(n int, program string) string {
	pid, _ := box.Try("pgrep -of '^%s .*%s' || true", program, id(n))
	return pid
}

func runs(n int, program string) func() bool {
	return func() bool { return daemonOf(n, program) != "" }
}

// neverResigns fails the test if the peer loses its primary address before the returned check.
func neverResigns(t *testing.T, n int) (check func()) {
	t.Helper()
	events, first := t.TempDir()+"/events", daemonOf(n, "keepalived")
	peerPlace(n).Start(t, "exec ip -o monitor address >%s", events)
	const heard = "ip address add 127.0.0.%[1]d/8 dev lo; ip address delete 127.0.0.%[1]d/8 dev lo; grep -q 127.0.0.%[1]d %[2]s"
	nettest.Eventually(t, "the monitor listens", succeeds(peerPlace(n), heard, 8, events))
	return func() {
		t.Helper()
		nettest.Eventually(t, "the monitor has caught up", succeeds(peerPlace(n), heard, 9, events))
		if succeeds(box, "grep -q Deleted.*169.254.0.7 %s", events)() || daemonOf(n, "keepalived") != first {
			t.Fatal("keepalived has resigned, or was replaced")
		}
	}
}

// echoServer answers on the external network, and returns its address.
func echoServer(t *testing.T) netip.AddrPort {
	t.Helper()
	address := netip.MustParseAddrPort("203.0.113.7:7")
	var listener net.Listener
	if err := namespace.Do(spec.Namespace(newGuest(t, outerNetwork, "203.0.113.7/24")), func() (err error) {
		listener, err = net.Listen("tcp4", address.String())
		return err
	}); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			context.AfterFunc(t.Context(), func() { _ = conn.Close() })
			go func() { _, _ = io.Copy(conn, conn) }()
		}
	}()
	return address
}

func connect(t *testing.T, from nettest.Place, to netip.AddrPort, count int) (conns []net.Conn) {
	t.Helper()
	for range count {
		conn, err := namespace.Dial(t.Context(), spec.Namespace(from), "tcp", to)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = conn.Close() })
		conns = append(conns, conn)
	}
	echoes(t, "at first", conns)
	return conns
}

func echoes(t *testing.T, when string, conns []net.Conn) {
	t.Helper()
	for i, conn := range conns {
		_ = conn.SetDeadline(time.Now().Add(time.Minute))
		_, err := conn.Write([]byte{1})
		if err == nil {
			_, err = conn.Read(make([]byte, 1))
		}
		if err != nil {
			t.Fatalf("%s, connection %d of %d is cut: %v", when, i+1, len(conns), err)
		}
	}
}

func tracks(n, connections int) func() bool {
	return succeeds(peerPlace(n), "test $(conntrack -L -p tcp --dport 7 --state ESTABLISHED 2>/dev/null | wc -l) = %d", connections)
}
