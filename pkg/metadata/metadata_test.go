package metadata

import (
	"bufio"
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"netagent/internal/addr"
	"netagent/internal/nettest"
	"netagent/pkg/guest"
	"netagent/pkg/guest/budget"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

func TestGuestsAreKnownByListenerAndAddress(t *testing.T) {
	s := run(t, Options{Server: new(cloud), Nova: newNova(t)})
	a, b := newTenant(t, s, guest.MetadataEndpoint{NetworkID: red, IPv6: true}), newTenant(t, s, guest.MetadataEndpoint{NetworkID: blue})
	expect(t, a.guest, "-d password '"+url4+"/a%2Fb?x=1'", "POST /a%2Fb?x=1 body=password", "X-Instance-Id: red-vm\n",
		"X-Tenant-Id: red-project\n", "X-Forwarded-For: 10.0.0.10\n", "X-Instance-Id-Signature: "+redSignature)
	expect(t, b.guest, url4, "X-Instance-Id: blue-vm\n")
	expect(t, a.guest, url6, "X-Instance-Id: red-vm\n", "X-Forwarded-For: fe80::f816:3eff:fe00:10\n")
	expect(t, b.guest, url6, "exit=7")

	for _, header := range []string{
		"X-Forwarded-For: 10.0.0.11", "X-Instance-ID: neighbour", "X-Neutron-Network-ID: " + string(blue),
		"X-Metadata-Provider: neighbour", "Connection: X-Instance-ID", "Host: neighbour",
	} {
		expect(t, a.guest, fmt.Sprintf("-H '%s' %s", header, url4), "X-Instance-Id: red-vm\n", "!neighbour", "!10.0.0.11", "!"+string(blue))
	}
	expect(t, a.guest, "--request-target http://other.test/path "+url4, "GET /path ", "red-vm")
	for _, source := range []string{"10.0.0.12", "10.0.0.13", "10.0.0.19"} {
		expect(t, a.guest, "--interface "+source+" "+url4, "status=404")
	}
}

func TestRouters(t *testing.T) {
	s := run(t, Options{Server: new(cloud), Nova: newNova(t)})
	n := newTenant(t, s, guest.MetadataEndpoint{RouterID: redRouter, Port: 9697})
	expect(t, n.guest, "http://10.0.0.1:9697", "X-Instance-Id: red-vm\n")
	expect(t, n.guest, url6+":9697", "exit=7")
	n.endpoint.IPv6 = true
	n.serve(t, s)
	expect(t, n.guest, "http://10.0.0.1:9697", "X-Forwarded-For: 10.0.0.10\n")
	expect(t, n.guest, url6+":9697", "X-Instance-Id: red-vm\n")

	// 10.0.0.11 is unique among all tenants, so a search of them all would find it.
	n.endpoint.RouterID = emptyRouter
	n.serve(t, s)
	expect(t, n.guest, "--interface 10.0.0.11 http://10.0.0.1:9697", "status=404")
}

func TestEverySegmentHasIPv6Metadata(t *testing.T) {
	s := run(t, Options{Server: new(cloud), Nova: newNova(t)})
	n, second := newTenant(t, s, guest.MetadataEndpoint{NetworkID: red, IPv6: true}), nettest.NewPlace(t)
	nettest.Join(t, n.inside, "tap1", second, "eth0")
	n.inside.Sh(t, "ip address add %s/64 dev tap1", guest.MetadataIPv6)
	second.Sh(t, "ip address flush dev eth0; ip address add %s/64 dev eth0", addr.LinkLocal(must(neutron.ParseMAC(guestMAC))))
	n.endpoint.Devices = []string{"tap0", "tap1"}
	n.serve(t, s)
	expect(t, n.guest, url6, "red-vm")
	expect(t, second, url6, "red-vm")
}

func TestServeFollowsDeviceAndNamespace(t *testing.T) {
	s := run(t, Options{Server: new(cloud), Nova: newNova(t)})
	n := newTenant(t, s, guest.MetadataEndpoint{NetworkID: red, IPv6: true})
	sockets := func() string { return n.inside.Sh(t, "ss -Hltne") }
	before := sockets()
	if n.serve(t, s); sockets() != before {
		t.Error("a second Serve opened the sockets again")
	}
	for _, damage := range []string{"ip -n %[1]s link delete tap0", "ip -n %[1]s link delete tap0; ip netns delete %[1]s; ip netns add %[1]s"} {
		nettest.Place("").Sh(t, damage, n.inside)
		n.wire(t, s)
		expect(t, n.guest, url4, "red-vm")
		expect(t, n.guest, url6, "red-vm")
	}
	if s.Stop(spec.Namespace(n.inside)); sockets() != "" {
		t.Errorf("still open: %s", sockets())
	}
}

func TestStatusesAndLimits(t *testing.T) {
	n := newTenant(t, run(t, Options{Server: new(cloud), Nova: newNova(t)}), guest.MetadataEndpoint{NetworkID: red})
	for nova, guest := range map[int]int{302: 500, 400: 400, 401: 500, 403: 403, 404: 404, 409: 409, 500: 500, 503: 503} {
		expect(t, n.guest, fmt.Sprintf("-i %s/status/%d", url4, nova), fmt.Sprint("status=", guest), "!inner detail", "!elsewhere")
	}
	expect(t, n.guest, "-o /dev/null "+url4+"/cut", "!exit=0")
	big := strings.Repeat("x", maxBodyBytes+1)
	expect(t, n.guest, "-d "+big+" "+url4, "status=413")
	expect(t, n.guest, "-H 'Transfer-Encoding: chunked' -d "+big+" "+url4, "status=413")
	expect(t, n.guest, "-H 'Long: "+big[:2*maxHeaderBytes]+"' "+url4, "status=431")
	expect(t, n.guest, "-X CONNECT --request-target other.test:80 "+url4, "status=400")
}

func TestAPanicIsNoEmptyAnswer(t *testing.T) {
	nettest.NeedRoot(t)
	s, listener := New(Options{}), must(net.Listen("tcp", "127.0.0.1:0"))
	go func() {
		_ = s.serveHTTP(t.Context(), listener, 0, func(context.Context, http.ResponseWriter, *http.Request) result { panic("boom") })
	}()
	expect(t, "", "http://"+listener.Addr().String(), "status=000")
	if panics := count(s, "panic"); panics != 1 {
		t.Errorf("%d panics are counted", panics)
	}
}

func TestRateLimitIsPerSource(t *testing.T) {
	limit := guest.MetadataRateLimit{IPv4: true, Base: guest.RateWindow{Duration: time.Hour, Requests: 100}, Burst: guest.RateWindow{Duration: time.Hour, Requests: 2}}
	s := run(t, Options{Server: new(cloud), Nova: newNova(t)})
	n := newTenant(t, s, guest.MetadataEndpoint{NetworkID: red, IPv6: true, RateLimit: limit})
	for _, status := range []string{"status=200", "status=200", "status=429"} {
		expect(t, n.guest, url4, status)
		expect(t, n.guest, url6, "status=200")
		n.serve(t, s)
	}
	expect(t, n.guest, "--interface 10.0.0.11 "+url4, "status=200")
}

func TestRateLimitSlidesAndStaysSmall(t *testing.T) {
	var l limiter
	l.configure(guest.MetadataRateLimit{IPv4: true, Base: guest.RateWindow{Duration: 10 * time.Second, Requests: 4}})
	start, source := time.Now(), netip.MustParseAddr("10.0.0.1")
	for _, step := range []struct{ second, asked, allowed int }{{0, 4, 4}, {15, 3, 2}, {40, 5, 4}} {
		allowed := 0
		for range step.asked {
			if l.allow(source, start.Add(time.Duration(step.second)*time.Second)) {
				allowed++
			}
		}
		if allowed != step.allowed {
			t.Errorf("%+v: allowed %d", step, allowed)
		}
	}
	for range 2 * maxTrackedSources {
		source = source.Next()
		l.allow(source, start.Add(time.Minute))
	}
	if len(l.sources) != maxTrackedSources {
		t.Errorf("%d sources are tracked", len(l.sources))
	}
}

func TestAFloodHarmsNoOtherNetwork(t *testing.T) {
	server := &cloud{stalled: blue}
	s := run(t, Options{Server: server, Nova: newNova(t)})
	quiet, loud := newTenant(t, s, guest.MetadataEndpoint{NetworkID: red}), newTenant(t, s, guest.MetadataEndpoint{NetworkID: blue})
	if err := namespace.Do(spec.Namespace(loud.guest), func() error {
		for i := range 200 {
			dialer := net.Dialer{LocalAddr: &net.TCPAddr{IP: net.IPv4(10, 0, 0, byte(10+i/25))}}
			conn := must(dialer.Dial("tcp", "169.254.169.254:80"))
			_, _ = io.WriteString(conn, "GET / HTTP/1.0\r\n\r\n")
			_ = conn.Close()
		}
		return nil
	}); err != nil {
		t.Fatal(err)
	}
	nettest.Eventually(t, "the flood meets its limits", func() bool {
		return s.connections.Held() == connectionSizes.Each && int(server.inFlight.Load()) >= lookupSizes.Each
	})
	expect(t, quiet.guest, url4, "red-vm")
	if inFlight := int(server.inFlight.Load()); inFlight != lookupSizes.Each {
		t.Errorf("%d look-ups in flight; outcomes: %v", inFlight, s.Outcomes())
	}
}

func TestTLS(t *testing.T) {
	nettest.NeedRoot(t)
	server := httptest.NewUnstartedServer(http.HandlerFunc(echo))
	server.TLS, server.Config.ErrorLog = &tls.Config{ClientAuth: tls.RequireAnyClientCert}, log.New(io.Discard, "", 0)
	server.StartTLS()
	defer server.Close()
	directory := t.TempDir()
	write := func(name, kind string, der []byte) string {
		path := filepath.Join(directory, name)
		return must(path, os.WriteFile(path, pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}), 0o600))
	}
	certificate := write("cert", "CERTIFICATE", server.Certificate().Raw)
	key := write("key", "PRIVATE KEY", must(x509.MarshalPKCS8PrivateKey(server.TLS.Certificates[0].PrivateKey)))

	for name, c := range map[string]struct {
		change func(*Nova)
		status string
	}{
		"CA file":               {func(*Nova) {}, "status=200"},
		"CA directory":          {func(n *Nova) { n.CAFile = directory }, "status=200"},
		"unknown CA":            {func(n *Nova) { n.CAFile = "" }, "status=503"},
		"wrong host":            {func(n *Nova) { n.Host = "localhost" }, "status=503"},
		"insecure":              {func(n *Nova) { n.CAFile, n.Insecure = "", true }, "status=200"},
		"no client certificate": {func(n *Nova) { n.KeyFile = "" }, "status=503"},
	} {
		t.Run(name, func(t *testing.T) {
			nova := novaAt(server)
			nova.CAFile, nova.CertFile, nova.KeyFile = certificate, certificate, key
			c.change(&nova)
			expect(t, newTenant(t, run(t, Options{Server: new(cloud), Nova: nova}), guest.MetadataEndpoint{NetworkID: red}).guest, url4, c.status)
		})
	}
	if err := (Nova{HTTPS: true, CAFile: key}).Check(); err == nil || !strings.Contains(err.Error(), "auth_ca_cert") {
		t.Errorf("a key in the place of a CA: %v", err)
	}
}

func stockAgent(t *testing.T, path string) *http.Server {
	server, listener := &http.Server{Handler: http.HandlerFunc(echo)}, must(net.Listen("unix", path))
	listener.(*net.UnixListener).SetUnlinkOnClose(false)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() { _ = server.Close() })
	return server
}

func TestWithoutTheRoleTheStockAgentIsAsked(t *testing.T) {
	socket := Socket{Path: filepath.Join(t.TempDir(), "proxy")}
	s := run(t, Options{Socket: socket})
	network, router := newTenant(t, s, guest.MetadataEndpoint{NetworkID: red}), newTenant(t, s, guest.MetadataEndpoint{RouterID: redRouter})
	expect(t, network.guest, url4, "status=503")
	stockAgent(t, socket.Path)
	forged := "-H 'X-Forwarded-For: 10.0.0.11' -H 'X-Neutron-Router-ID: forged' -H 'X-Neutron-Network-ID: forged' " + url4
	expect(t, network.guest, forged, "X-Neutron-Network-Id: "+string(red), "X-Forwarded-For: 10.0.0.10\n", "!forged", "!10.0.0.11")
	expect(t, router.guest, forged, "X-Neutron-Router-Id: "+string(redRouter), "!Network-Id", "!forged")
}

func TestStockProxiesAreServedOnceTheSocketIsFree(t *testing.T) {
	nova := newNova(t)
	socket := Socket{Path: filepath.Join(t.TempDir(), "proxy"), Mode: "group"}
	if err := os.Chown(filepath.Dir(socket.Path), 123, 456); err != nil {
		t.Fatal(err)
	}
	stock := stockAgent(t, socket.Path)
	if _, err := socket.listen(); !errors.Is(err, errSocketTaken) {
		t.Fatalf("beside a live agent: %v", err)
	}
	run(t, Options{Server: new(cloud), Nova: nova, Socket: socket})
	ask := func(headers ...string) string {
		return fmt.Sprintf("--unix-socket %s -H '%s' http://localhost/", socket.Path, strings.Join(headers, "' -H '"))
	}
	fromNetwork, fromRouter, guest := "X-Neutron-Network-ID: "+string(red), "X-Neutron-Router-ID: "+string(redRouter), "X-Forwarded-For: ::ffff:10.0.0.10"
	expect(t, "", ask(fromNetwork, guest), "status=200", "!red-vm")
	_ = stock.Close()
	nettest.Eventually(t, "the socket is taken up", func() bool { return strings.Contains(curl("", ask(fromNetwork, guest)), "red-vm") })

	expect(t, "", ask(fromRouter, "X-Forwarded-For: 10.0.0.11", guest), "X-Instance-Id: red-vm\n", "X-Forwarded-For: 10.0.0.10\n")
	expect(t, "", ask(fromRouter, fromNetwork, guest), "status=400")
	expect(t, "", ask(guest), "status=400")
	expect(t, "", ask(fromNetwork), "status=400")
	info := must(os.Stat(socket.Path))
	if owner := info.Sys().(*syscall.Stat_t); info.Mode().Perm() != 0o664 || owner.Uid != 123 || owner.Gid != 456 {
		t.Errorf("the socket has mode %s and owner %d:%d", info.Mode(), owner.Uid, owner.Gid)
	}
}

func TestSocketMode(t *testing.T) {
	for socket, want := range map[Socket]fs.FileMode{
		{}: 0o644, {Mode: "all"}: 0o666, {Mode: "user", User: "7"}: 0o644, {Mode: "deduce", User: "root"}: 0o644,
		{User: "123"}: 0o644, {User: "7"}: 0o664, {User: "7", Group: "456"}: 0o664, {User: "7", Group: "8"}: 0o666,
	} {
		if got := socket.permissions("123", "456"); got != want {
			t.Errorf("%+v: got %o, want %o", socket, got, want)
		}
	}
}

// FuzzRequest checks that nothing of a guest's request but its method, target and body can reach Nova.
func FuzzRequest(f *testing.F) {
	f.Add([]byte("GET /latest/meta-data?x=%20 HTTP/1.1\r\nHost: a\r\nX-Forwarded-For: 1.2.3.4, ::1\r\nX-Neutron-Router-ID: " + redRouter + "\r\n\r\n"))
	f.Add([]byte("POST http://other.test//a%0d%0aX-Tenant-ID:b HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\nX-Instance-ID: y\r\n\r\n"))
	f.Fuzz(func(t *testing.T, sent []byte) {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		received, err := http.ReadRequest(bufio.NewReader(bytes.NewReader(sent)))
		if err != nil {
			return
		}
		proxiedGuest(received.Header)
		request, _ := upstreamRequest(t.Context(), httptest.NewRecorder(), received)
		if runtime.ReadMemStats(&after); after.TotalAlloc-before.TotalAlloc > uint64(1<<20+100*len(sent)) {
			t.Fatalf("allocated %d bytes", after.TotalAlloc-before.TotalAlloc)
		}
		if request == nil {
			return
		}
		Nova{Host: "nova.test", Port: 8775}.sign(request, neutron.Port{DeviceID: "vm", ProjectID: "project"})
		var wire bytes.Buffer
		if request.Write(&wire) != nil {
			return
		}
		rest := bufio.NewReader(&wire)
		seen, err := http.ReadRequest(rest)
		if err != nil {
			t.Fatalf("Nova cannot read it: %v", err)
		}
		must(io.Copy(io.Discard, seen.Body))
		seen.Header.Del("Content-Length")
		seen.Header.Del("User-Agent")
		if seen.Host != "nova.test:8775" || len(seen.Header) != 3 || seen.Header.Get("X-Instance-ID") != "vm" || rest.Buffered() > 0 {
			t.Fatalf("Nova sees %+v, and %d more bytes", seen, rest.Buffered())
		}
	})
}

// BenchmarkRequest includes the guest's and Nova's work.
func BenchmarkRequest(b *testing.B) {
	s := run(b, Options{Server: new(cloud), Nova: newNova(b)})
	s.rates = budget.NewRatePool(budget.Rates{Assured: 1e6, Each: 1e6, Total: 1e7})
	inside := spec.Namespace(newTenant(b, s, guest.MetadataEndpoint{NetworkID: red}).guest)
	for b.Loop() {
		conn := must(namespace.Dial(b.Context(), inside, "tcp", netip.AddrPortFrom(guest.MetadataIPv4, 80)))
		must(io.WriteString(conn, "GET / HTTP/1.0\r\n\r\n"))
		must(io.Copy(io.Discard, conn))
		_ = conn.Close()
	}
}
