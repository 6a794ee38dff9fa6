package metadata_test

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"time"

	"netagent/internal/nettest"
	"netagent/pkg/guest"
	"netagent/pkg/guest/metadata"
	agent "netagent/pkg/metadata"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

// heldNova answers /held once it is released, begins /stalled and never ends it, and answers /endless without end.
func heldNova(t *testing.T) (_ agent.Nova, release func()) {
	nettest.NeedRoot(t)
	released := make(chan struct{})
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/stalled":
			_, _ = w.Write(make([]byte, 10_000))
			<-r.Context().Done()
		case "/endless":
			for r.Context().Err() == nil {
				_, _ = w.Write(make([]byte, 10_000))
			}
		case "/held":
			<-released
		}
		echo(w, r)
	}))
	release = sync.OnceFunc(func() { close(released) })
	t.Cleanup(server.Close)
	t.Cleanup(release)
	return novaAt(server), release
}

func (n *tenant) send(t *testing.T, request string) net.Conn {
	conn := must(namespace.Dial(t.Context(), spec.Namespace(n.guest), "tcp", netip.AddrPortFrom(guest.MetadataIPv4, 80)))
	t.Cleanup(func() { _ = conn.Close() })
	_, _ = io.WriteString(conn, request) // it may have been turned away already
	return conn
}

// ending reads until the service closes the connection.
func ending(t *testing.T, conn net.Conn) string {
	t.Helper()
	const limit = 20 * time.Second // below every default
	start := time.Now()
	_ = conn.SetReadDeadline(start.Add(limit))
	text, _ := io.ReadAll(conn)
	if time.Since(start) >= limit {
		t.Fatal("the connection stays open")
	}
	return string(text)
}

const heldRequest = "GET /held HTTP/1.1\r\nHost: a\r\n\r\n"

func TestAGuestsFurtherConnectionsWaitAndSpareItsNeighbours(t *testing.T) {
	nova, release := heldNova(t)
	s := run(t, agent.Options{Server: new(cloud), Nova: nova})
	n := newTenant(t, s, guest.MetadataEndpoint{NetworkID: red})
	var conns []net.Conn
	for range metadata.ConnectionsPerSource + metadata.WaitingPerSource {
		conns = append(conns, n.send(t, heldRequest))
	}
	nettest.Eventually(t, "they wait", func() bool { return s.Waiting() == metadata.WaitingPerSource })
	if got := ending(t, n.send(t, heldRequest)); got != "" || count(s, metadata.Overloaded) != 1 {
		t.Errorf("past the bound: %q, %v", got, s.Outcomes())
	}
	expect(t, n.guest, "--interface 10.0.0.11 "+url4, "X-Instance-Id: neighbour")
	release()
	for i, conn := range conns {
		if got := ending(t, conn); !strings.Contains(got, "red-vm") {
			t.Fatalf("connection %d got %q", i+1, got)
		}
	}
}

func TestAWaitEnds(t *testing.T) {
	s := run(t, agent.Options{Server: new(cloud), Nova: newNova(t)})
	n := newTenant(t, s, guest.MetadataEndpoint{NetworkID: red, Timeouts: guest.MetadataTimeouts{Connect: time.Millisecond, Server: time.Millisecond, HTTPRequest: time.Hour}})
	for range metadata.ConnectionsPerSource {
		n.send(t, "")
	}
	if got := ending(t, n.send(t, heldRequest)); got != "" || count(s, metadata.Overloaded) != 1 {
		t.Errorf("got %q, %v", got, s.Outcomes())
	}

	n.endpoint.Timeouts = guest.MetadataTimeouts{}
	n.serve(t, s)
	waiter := n.send(t, heldRequest)
	nettest.Eventually(t, "it waits", func() bool { return s.Waiting() == 1 })
	n.listener.Close()
	ending(t, waiter)
}

func TestEachTimeoutEndsItsOwnWait(t *testing.T) {
	const short = 500 * time.Millisecond
	nova, _ := heldNova(t)
	s := run(t, agent.Options{Server: new(cloud), Nova: nova})
	n := newTenant(t, s, guest.MetadataEndpoint{NetworkID: red})
	for name, c := range map[string]struct {
		timeouts      guest.MetadataTimeouts
		request, want string
	}{
		"half a header":  {guest.MetadataTimeouts{HTTPRequest: short}, "GET / HTTP/1.1\r\n", ""},
		"half a body":    {guest.MetadataTimeouts{Client: short}, "POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\nx", "HTTP/1.1 400"},
		"no answer":      {guest.MetadataTimeouts{Server: short}, heldRequest, "HTTP/1.1 504"},
		"half an answer": {guest.MetadataTimeouts{Server: short}, "GET /stalled HTTP/1.1\r\nHost: a\r\n\r\n", "HTTP/1.1 "},
	} {
		n.endpoint.Timeouts = c.timeouts
		n.serve(t, s)
		if got := ending(t, n.send(t, c.request)); !strings.HasPrefix(got, c.want) || strings.HasSuffix(got, "\r\n0\r\n\r\n") {
			t.Errorf("%s: got %.100q", name, got)
		}
	}

	failures := count(s, metadata.UpstreamFailed)
	n.endpoint.Timeouts = guest.MetadataTimeouts{Client: short}
	n.serve(t, s)
	n.send(t, "GET /endless HTTP/1.1\r\nHost: a\r\n\r\n")
	nettest.Eventually(t, "a guest that reads nothing is cut off", func() bool { return count(s, metadata.UpstreamFailed) > failures })
}

func TestConnectTimeout(t *testing.T) {
	const box = nettest.Place("")
	box.Sh(t, `ip link add void up type veth peer name void-peer; ip link set void-peer up
		ip address add 192.0.2.1/24 dev void; ip neighbour add 192.0.2.2 lladdr 02:00:00:00:00:02 dev void`)
	defer box.Sh(t, "ip link delete void")
	s := run(t, agent.Options{Server: new(cloud), Nova: agent.Nova{Host: "192.0.2.2", Port: 8775}})
	n := newTenant(t, s, guest.MetadataEndpoint{NetworkID: red, Timeouts: guest.MetadataTimeouts{Connect: 100 * time.Millisecond}})
	if got := ending(t, n.send(t, heldRequest)); !strings.HasPrefix(got, "HTTP/1.1 504") {
		t.Errorf("got %q", got)
	}
}

func shortenProxyTimeout(t *testing.T, to time.Duration) {
	before := *metadata.ProxyTimeouts
	metadata.ProxyTimeouts.Server = to
	t.Cleanup(func() { *metadata.ProxyTimeouts = before })
}

func TestASlowAnswerOutlastsTheOtherTimeouts(t *testing.T) {
	const short = time.Second
	shortenProxyTimeout(t, short)
	nova, release := heldNova(t)
	s, socket := run(t, agent.Options{Server: new(cloud), Nova: nova}), newProxySocket(t)
	socket.serve(t, s)
	n := newTenant(t, s, guest.MetadataEndpoint{NetworkID: red, Timeouts: guest.MetadataTimeouts{Connect: short, Client: short, HTTPRequest: short, Server: time.Hour}})
	direct, proxied := n.send(t, heldRequest), sendAsProxy(t, socket)
	_ = sendAsProxy(t, socket).Close()
	nettest.Eventually(t, "the request of a proxy that hung up ends", func() bool { return count(s, metadata.UpstreamFailed) == 1 })
	time.Sleep(short)
	release()
	for _, conn := range []net.Conn{direct, proxied} {
		if got := ending(t, conn); !strings.Contains(got, "red-vm") {
			t.Errorf("got %q", got)
		}
	}
}

func sendAsProxy(t *testing.T, socket proxySocket) net.Conn {
	conn := must(net.Dial("unix", socket.path))
	t.Cleanup(func() { _ = conn.Close() })
	must(fmt.Fprintf(conn, "GET /held HTTP/1.1\r\nHost: a\r\n%s: %s\r\n%s: 10.0.0.10\r\n\r\n", metadata.HeaderNetwork, red, metadata.HeaderForwardedFor))
	return conn
}

func TestAStockProxysFurtherRequestsWait(t *testing.T) {
	nova, release := heldNova(t)
	s, socket := run(t, agent.Options{Server: new(cloud), Nova: nova}), newProxySocket(t)
	socket.serve(t, s)
	const further = 5
	var conns []net.Conn
	for range metadata.ConnectionsPerSource + further {
		conns = append(conns, sendAsProxy(t, socket))
	}
	nettest.Eventually(t, "they wait", func() bool { return s.Waiting() == further })
	release()
	for i, conn := range conns {
		if got := ending(t, conn); !strings.Contains(got, "red-vm") {
			t.Fatalf("request %d got %q", i+1, got)
		}
	}
}
