package metadata

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"

	"netagent/internal/logtest"
	"netagent/internal/nettest"
	"netagent/pkg/guest"
	"netagent/pkg/guest/guesttest"
	guestmetadata "netagent/pkg/guest/metadata"
	"netagent/pkg/guest/monitor"
	"netagent/pkg/neutron"
	"netagent/pkg/rpcclient"
)

func TestMain(m *testing.M) { guesttest.Main(m) }

const (
	box = nettest.Place("")

	networkID neutron.ID = "aaaaaaaa-0000-4000-8000-000000000000"
	routerID  neutron.ID = "cccccccc-0000-4000-8000-000000000000"

	fromNetwork = guestmetadata.HeaderNetwork + ": " + string(networkID)
	fromRouter  = guestmetadata.HeaderRouter + ": " + string(routerID)
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// cloud has one port, which every look-up finds.
type cloud struct {
	lookups atomic.Int32
	// fault, if it is set and returns an error, fails a look-up. The first has the number 1.
	fault func(lookup int32) error
}

func (c *cloud) Ports(context.Context, neutron.PortFilter) ([]neutron.Port, error) {
	lookup := c.lookups.Add(1)
	if c.fault != nil {
		if err := c.fault(lookup); err != nil {
			return nil, err
		}
	}
	return []neutron.Port{{NetworkID: networkID, ProjectID: "project", DeviceID: "vm"}}, nil
}

// newOptions has a Nova that answers with the instance's id.
func newOptions(t *testing.T, server *cloud) Options {
	guests, _ := guesttest.Run(t, monitor.Options{Home: guesttest.Home(t), Settings: guest.Settings{AsksNova: true}, Logger: slog.Default()})
	nova := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.WriteString(w, r.Header.Get("X-Instance-ID"))
	}))
	t.Cleanup(nova.Close)
	address := netip.MustParseAddrPort(nova.Listener.Addr().String())
	return Options{
		Server: server, Guests: guests, Logger: slog.Default(),
		Nova: Nova{Host: address.Addr().String(), Port: address.Port()}, Socket: Socket{Path: filepath.Join(t.TempDir(), "proxy")},
	}
}

// run returns once something listens on the service's socket.
func run(t *testing.T, s *Service) {
	var running sync.WaitGroup
	running.Go(func() {
		if err := s.Run(t.Context()); err != nil {
			t.Error(err)
		}
	})
	t.Cleanup(running.Wait)
	nettest.Eventually(t, "the socket listens", func() bool { return box.Sh(t, "ss -Hlx src %s", s.options.Socket.Path) != "" })
}

// askAsProxy returns the status, and the body of a good answer.
func askAsProxy(socket Socket, origin string) string {
	answer, _ := box.Try("curl -sf --noproxy '*' -m 30 -w ' %%{http_code}' --unix-socket %s -H '%s' -H 'X-Forwarded-For: 10.0.0.10' http://localhost/",
		socket.Path, origin)
	return answer
}

func expect(t *testing.T, socket Socket, origin, want string) {
	t.Helper()
	if got := askAsProxy(socket, origin); got != want {
		t.Errorf("with %s: got %q, want %q", origin, got, want)
	}
}

func TestStockProxiesAreServedOnceTheSocketIsFree(t *testing.T) {
	options := newOptions(t, new(cloud))
	options.Socket.Mode = "group"
	socket := options.Socket
	check(t, os.Chown(filepath.Dir(socket.Path), 123, 456))
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: socket.Path})
	check(t, err)
	listener.SetUnlinkOnClose(false)
	var connections atomic.Int32
	stock := &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "stock") }),
		ConnContext: func(ctx context.Context, _ net.Conn) context.Context {
			connections.Add(1)
			return ctx
		},
	}
	go func() { _ = stock.Serve(listener) }()
	defer stock.Close()

	run(t, New(options))
	nettest.Eventually(t, "the service has found the socket taken", func() bool { return connections.Load() > 0 })
	expect(t, socket, fromNetwork, "stock 200")
	check(t, stock.Close())
	nettest.Eventually(t, "the socket is taken up", func() bool { return askAsProxy(socket, fromNetwork) == "vm 200" })
	expect(t, socket, fromRouter, "vm 200")
	info, err := os.Stat(socket.Path)
	check(t, err)
	if owner := info.Sys().(*syscall.Stat_t); info.Mode().Perm() != 0o664 || owner.Uid != 123 || owner.Gid != 456 {
		t.Errorf("the socket has mode %s and owner %d:%d", info.Mode(), owner.Uid, owner.Gid)
	}
}

func TestAProxysOriginNeedsANamespaceOrAProxyHere(t *testing.T) {
	server := new(cloud)
	options := newOptions(t, server)
	configs := t.TempDir()
	options.ProxyConfig = func(id neutron.ID) string { return filepath.Join(configs, string(id)) }
	run(t, New(options))
	for origin, ns := range map[string]neutron.ID{fromNetwork: "qdhcp-" + networkID, fromRouter: "qrouter-" + routerID} {
		server.lookups.Store(0)
		expect(t, options.Socket, origin, "404")
		if lookups := server.lookups.Load(); lookups != 0 {
			t.Errorf("with %s: %d look-ups before the refusal", origin, lookups)
		}
		box.Sh(t, "ip netns add %s", ns)
		expect(t, options.Socket, origin, "vm 200")
		box.Sh(t, "ip netns delete %s", ns)
		expect(t, options.Socket, origin, "404")
	}
	check(t, os.WriteFile(options.ProxyConfig(routerID), nil, 0o600))
	expect(t, options.Socket, fromRouter, "vm 200")
}

func TestOnlyALookUpInTheFirstSecondsWaitsForTheBroker(t *testing.T) {
	const failures = 3
	unconnected := fmt.Errorf("get_ports: %w", rpcclient.ErrUnavailable)
	for name, c := range map[string]struct {
		late    bool
		failure error
		answer  string
		lookups int32
	}{
		"no broker at the start": {failure: unconnected, answer: "vm 200", lookups: failures + 1},
		"no broker later":        {late: true, failure: unconnected, answer: "503", lookups: 1},
		"a refusal at the start": {failure: neutron.ErrRefused, answer: "503", lookups: 1},
	} {
		t.Run(name, func(t *testing.T) {
			server := &cloud{fault: func(lookup int32) error {
				if lookup <= failures {
					return c.failure
				}
				return nil
			}}
			options := newOptions(t, server)
			s := New(options)
			if c.late {
				s.startedAt = s.startedAt.Add(-connectGrace)
			}
			run(t, s)
			expect(t, options.Socket, fromNetwork, c.answer)
			if lookups := server.lookups.Load(); lookups != c.lookups {
				t.Errorf("%d look-ups, want %d", lookups, c.lookups)
			}
		})
	}
}

func TestASocketThatCannotBeHandedOverIsLoggedOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		guests := monitor.New(monitor.Options{Logger: slog.Default()})
		ended, end := context.WithCancel(t.Context())
		end()
		check(t, guests.Run(ended))
		var log logtest.Log
		s := &Service{options: Options{Guests: guests, Logger: log.Logger(), Socket: Socket{Path: filepath.Join(t.TempDir(), "proxy")}}}
		ctx, cancel := context.WithTimeout(t.Context(), 10*socketCheckInterval)
		defer cancel()
		s.serveSocket(ctx)
		log.Want(t, 1, "not serving metadata_proxy_socket")
	})
}
