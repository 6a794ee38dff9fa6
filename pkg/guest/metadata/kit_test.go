package metadata_test

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"netagent/internal/addr"
	"netagent/internal/nettest"
	"netagent/pkg/guest"
	"netagent/pkg/guest/metadata"
	"netagent/pkg/guest/monitor/listen"
	"netagent/pkg/guest/socket"
	agent "netagent/pkg/metadata"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

func TestMain(m *testing.M) { nettest.Main(m) }

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

const (
	red         neutron.ID = "aaaaaaaa-0000-4000-8000-000000000000"
	blue        neutron.ID = "bbbbbbbb-0000-4000-8000-000000000000"
	redRouter   neutron.ID = "cccccccc-0000-4000-8000-000000000000"
	emptyRouter neutron.ID = "dddddddd-0000-4000-8000-000000000000"

	guestMAC = "fa:16:3e:00:00:10"
	// redSignature is from `printf red-vm | openssl dgst -sha256 -hmac secret`.
	redSignature = "2c1109f5cbd7082b11ef23aafbcaa05606ecbe51400a1a19811d88d1ce85d53e"
)

// cloud has the same MAC and address on two networks.
type cloud struct {
	// stalled makes look-ups on that network last until their deadline.
	stalled neutron.ID
	// stalledGuest does so for one address.
	stalledGuest netip.Addr
	inFlight     atomic.Int32
}

func (c *cloud) Ports(ctx context.Context, filter neutron.PortFilter) ([]neutron.Port, error) {
	if slices.Contains(filter.NetworkIDs, c.stalled) || c.stalledGuest.IsValid() && filter.Address == c.stalledGuest {
		c.inFlight.Add(1)
		<-ctx.Done()
		return nil, ctx.Err()
	}
	at := func(address string) []neutron.FixedIP {
		return []neutron.FixedIP{{Address: netip.MustParseAddr(address)}}
	}
	mac := must(neutron.ParseMAC(guestMAC))
	return slices.DeleteFunc([]neutron.Port{
		{NetworkID: red, ProjectID: "red-project", DeviceID: "red-vm", MAC: mac, FixedIPs: at("10.0.0.10")},
		{NetworkID: red, ProjectID: "red-project", DeviceID: "neighbour", FixedIPs: at("10.0.0.11")},
		{NetworkID: red, ProjectID: "red-project", FixedIPs: at("10.0.0.12")},
		{NetworkID: red, ProjectID: "red-project", DeviceID: "x\r\nX-Tenant-ID: y", FixedIPs: at("10.0.0.13")},
		{NetworkID: red, DeviceID: string(redRouter), DeviceOwner: neutron.OwnerRouterInterface, FixedIPs: at("10.0.0.1")},
		{NetworkID: blue, ProjectID: "blue-project", DeviceID: "blue-vm", MAC: mac, FixedIPs: at("10.0.0.10")},
	}, func(port neutron.Port) bool {
		return len(filter.NetworkIDs) > 0 && !slices.Contains(filter.NetworkIDs, port.NetworkID) ||
			filter.DeviceID != "" && (filter.DeviceID != port.DeviceID || !slices.Contains(filter.DeviceOwners, port.DeviceOwner)) ||
			filter.Address.IsValid() && filter.Address != port.FixedIPs[0].Address ||
			filter.MAC != neutron.MAC{} && filter.MAC != port.MAC
	}), nil
}

// echo stands for Nova or the stock agent. It answers with the request, or with the status in the path.
func echo(w http.ResponseWriter, r *http.Request) {
	var status int
	if _, err := fmt.Sscanf(r.URL.Path, "/status/%d", &status); err == nil {
		w.Header().Set("Location", "/elsewhere")
		http.Error(w, "an inner detail", status)
		return
	}
	if r.URL.Path == "/cut" {
		_, _ = w.Write(make([]byte, 10_000))
		panic(http.ErrAbortHandler)
	}
	fmt.Fprintf(w, "%s %s body=%s\n", r.Method, r.RequestURI, must(io.ReadAll(r.Body)))
	_ = r.Header.Write(w)
}

func novaAt(server *httptest.Server) agent.Nova {
	address := netip.MustParseAddrPort(server.Listener.Addr().String())
	return agent.Nova{Host: address.Addr().String(), Port: address.Port(), HTTPS: server.TLS != nil, SharedSecret: "secret"}
}

func newNova(t testing.TB) agent.Nova {
	nettest.NeedRoot(t)
	server := httptest.NewServer(http.HandlerFunc(echo))
	t.Cleanup(server.Close)
	return novaAt(server)
}

// run has the agent answer in this process.
func run(t testing.TB, options agent.Options) *metadata.Server {
	nettest.NeedRoot(t)
	options.Logger = slog.Default()
	s := metadata.New(metadata.Options{Ask: agent.New(options).Ask, AsksNova: options.Server != nil, Logger: options.Logger})
	ctx, cancel := context.WithCancel(context.Background())
	ended := make(chan error)
	go func() { ended <- s.Run(ctx) }()
	t.Cleanup(func() {
		cancel()
		if err := <-ended; err != nil || count(s, "panic") != 0 {
			t.Errorf("Run returned %v after %d panics", err, count(s, "panic"))
		}
		nettest.Eventually(t, "every slot is released", func() bool { return s.Connections()+s.Waiting()+s.Lookups() == 0 })
	})
	return s
}

func count(s *metadata.Server, of metadata.Result) uint64 {
	for _, outcome := range s.Outcomes() {
		if outcome.Result == string(of) {
			return outcome.Count
		}
	}
	panic(of)
}

// tenant is a namespace of the service's, and a guest at 10.0.0.10 whose only link leads there.
type tenant struct {
	inside, guest nettest.Place
	endpoint      guest.MetadataEndpoint
	listener      *metadata.Listener
	bindings      []socket.Binding
}

func newTenant(t testing.TB, s *metadata.Server, endpoint guest.MetadataEndpoint) *tenant {
	n := &tenant{inside: nettest.NewPlace(t), guest: nettest.NewPlace(t), endpoint: endpoint}
	n.endpoint.Devices = []string{"tap0"}
	n.wire(t, s)
	return n
}

// wire serves before the addresses are there, as an agent may.
func (n *tenant) wire(t testing.TB, s *metadata.Server) {
	nettest.Join(t, n.inside, "tap0", n.guest, "eth0")
	n.serve(t, s)
	n.inside.Sh(t, "for a in 10.0.0.1/24 %s/32 %s/64; do ip address add $a dev tap0; done", guest.MetadataIPv4, guest.MetadataIPv6)
	n.guest.Sh(t, `ip address flush dev eth0
		for a in 10.0.0.10/24 %s/64; do ip address add $a dev eth0; done
		for i in $(seq 11 19); do echo address add 10.0.0.$i/24 dev eth0; done | ip -batch -
		ip route add %s via 10.0.0.1`, addr.LinkLocal(must(neutron.ParseMAC(guestMAC))), guest.MetadataIPv4)
}

// serve gives a minute to each timeout that the test has not set, and starts anew if other sockets are needed.
func (n *tenant) serve(t testing.TB, s *metadata.Server) {
	timeouts := &n.endpoint.Timeouts
	for _, timeout := range []*time.Duration{&timeouts.Connect, &timeouts.Client, &timeouts.Server, &timeouts.HTTPRequest} {
		*timeout = cmp.Or(*timeout, time.Minute)
	}
	key := guest.Key{Service: guest.Metadata, Namespace: string(n.inside)}
	bindings := must(listen.NeedsOf(guest.Endpoint{Key: key, Metadata: &n.endpoint})).Bindings
	if slices.Equal(bindings, n.bindings) {
		n.listener.Update(n.endpoint)
		return
	}
	if n.listener != nil {
		n.listener.Close()
	}
	n.bindings = bindings
	n.listener = must(s.Start(key.Namespace, n.endpoint, n.open()))
	t.Cleanup(n.listener.Close)
}

func (n *tenant) open() []socket.Bound {
	return must(listen.Open(spec.Namespace(n.inside), n.bindings))
}

// proxySocket is a listening socket that is held throughout, as by the agent.
type proxySocket struct {
	path string
	fd   int
}

func newProxySocket(t *testing.T) proxySocket {
	p := proxySocket{path: filepath.Join(t.TempDir(), "proxy")}
	listener := must(net.ListenUnix("unix", &net.UnixAddr{Name: p.path}))
	t.Cleanup(func() { _ = listener.Close() })
	if err := must(listener.SyscallConn()).Control(func(fd uintptr) { p.fd = int(fd) }); err != nil {
		t.Fatal(err)
	}
	return p
}

func (p proxySocket) serve(t *testing.T, s *metadata.Server) *metadata.Proxies {
	proxies := must(s.StartProxies(duplicates(socket.Bound{Binding: socket.Binding{Kind: socket.Unix}, FD: p.fd})))
	t.Cleanup(proxies.Close)
	return proxies
}

func duplicates(sockets ...socket.Bound) (copies []socket.Bound) {
	for _, bound := range sockets {
		bound.FD = must(unix.FcntlInt(uintptr(bound.FD), unix.F_DUPFD_CLOEXEC, 0))
		copies = append(copies, bound)
	}
	return copies
}

const (
	url4 = "http://169.254.169.254"
	url6 = "http://[fe80::a9fe:a9fe%25eth0]"
)

func curl(place nettest.Place, arguments string) string {
	output, _ := place.Try("curl -sg --noproxy '*' -m 30 -w '\nstatus=%%{http_code} exit=%%{exitcode}' %s", arguments)
	return strings.ReplaceAll(output, "\r", "")
}

// expect takes texts that must be in the output or, after a "!", must not.
func expect(t *testing.T, place nettest.Place, arguments string, wants ...string) {
	t.Helper()
	output := curl(place, arguments)
	for _, want := range wants {
		if text, banned := strings.CutPrefix(want, "!"); strings.Contains(output, text) == banned {
			t.Errorf("curl %.200s: want %q in:\n%.1000s", arguments, want, output)
		}
	}
}
