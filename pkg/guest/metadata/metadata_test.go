package metadata_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"netagent/internal/addr"
	"netagent/internal/nettest"
	"netagent/pkg/guest"
	"netagent/pkg/guest/budget"
	"netagent/pkg/guest/metadata"
	agent "netagent/pkg/metadata"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

func TestGuestsAreKnownByListenerAndAddress(t *testing.T) {
	s := run(t, agent.Options{Server: new(cloud), Nova: newNova(t)})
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
	s := run(t, agent.Options{Server: new(cloud), Nova: newNova(t)})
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
	s := run(t, agent.Options{Server: new(cloud), Nova: newNova(t)})
	n, second := newTenant(t, s, guest.MetadataEndpoint{NetworkID: red, IPv6: true}), nettest.NewPlace(t)
	nettest.Join(t, n.inside, "tap1", second, "eth0")
	n.inside.Sh(t, "ip address add %s/64 dev tap1", guest.MetadataIPv6)
	second.Sh(t, "ip address flush dev eth0; ip address add %s/64 dev eth0", addr.LinkLocal(must(neutron.ParseMAC(guestMAC))))
	n.endpoint.Devices = []string{"tap0", "tap1"}
	n.serve(t, s)
	expect(t, n.guest, url6, "red-vm")
	expect(t, second, url6, "red-vm")
}

func TestARequestNamesItsNamespaceUnlessAProxySentIt(t *testing.T) {
	nettest.NeedRoot(t)
	s := metadata.New(metadata.Options{Logger: slog.Default(), Ask: func(_ context.Context, r *metadata.Request, _ func()) metadata.Response {
		text := fmt.Sprintf("%s in [%s]", r.Network, r.Namespace)
		return metadata.Response{Result: metadata.Answered, Body: io.NopCloser(strings.NewReader(text))}
	}})
	n, socket := newTenant(t, s, guest.MetadataEndpoint{NetworkID: red}), newProxySocket(t)
	socket.serve(t, s)
	early := n.send(t, heldRequest)
	go func() { _ = s.Run(t.Context()) }()
	for conn, namespace := range map[net.Conn]nettest.Place{early: n.inside, sendAsProxy(t, socket): ""} {
		if got := ending(t, conn); !strings.Contains(got, fmt.Sprintf("%s in [%s]", red, namespace)) {
			t.Errorf("got %q", got)
		}
	}
}

func TestNoSocketOutlivesCloseOrAFailedStart(t *testing.T) {
	s := run(t, agent.Options{Server: new(cloud), Nova: newNova(t)})
	n := newTenant(t, s, guest.MetadataEndpoint{NetworkID: red, IPv6: true})
	n.listener.Close()
	if _, err := s.Start(string(n.inside), guest.MetadataEndpoint{}, n.open()); err == nil {
		t.Error("started for neither a router nor a network")
	}
	if _, err := s.StartProxies(n.open()); err == nil {
		t.Error("started for proxies on two sockets")
	}
	if sockets := n.inside.Sh(t, "ss -Hltn"); sockets != "" {
		t.Errorf("still open: %s", sockets)
	}
}

func TestStatusesAndLimits(t *testing.T) {
	n := newTenant(t, run(t, agent.Options{Server: new(cloud), Nova: newNova(t)}), guest.MetadataEndpoint{NetworkID: red})
	for nova, guest := range map[int]int{302: 500, 400: 400, 401: 500, 403: 403, 404: 404, 409: 409, 500: 500, 503: 503} {
		expect(t, n.guest, fmt.Sprintf("-i %s/status/%d", url4, nova), fmt.Sprint("status=", guest), "!inner detail", "!elsewhere")
	}
	expect(t, n.guest, "-o /dev/null "+url4+"/cut", "!exit=0")
	big := strings.Repeat("x", metadata.MaxBodyBytes+1)
	expect(t, n.guest, "-d "+big+" "+url4, "status=413")
	expect(t, n.guest, "-H 'Transfer-Encoding: chunked' -d "+big+" "+url4, "status=413")
	expect(t, n.guest, "-H 'Long: "+big[:2*metadata.MaxHeaderBytes]+"' "+url4, "status=431")
	expect(t, n.guest, "-X CONNECT --request-target other.test:80 "+url4, "status=400")
}

func TestAPanicIsNoEmptyAnswer(t *testing.T) {
	nettest.NeedRoot(t)
	s := metadata.New(metadata.Options{Logger: slog.Default(), Ask: func(context.Context, *metadata.Request, func()) metadata.Response {
		panic("boom")
	}})
	socket := newProxySocket(t)
	socket.serve(t, s)
	if got := ending(t, sendAsProxy(t, socket)); got != "" {
		t.Errorf("got %q", got)
	}
	if panics := count(s, "panic"); panics != 1 {
		t.Errorf("%d panics are counted", panics)
	}
}

func TestRateLimitIsPerSource(t *testing.T) {
	limit := guest.MetadataRateLimit{IPv4: true, Base: guest.RateWindow{Duration: time.Hour, Requests: 100}, Burst: guest.RateWindow{Duration: time.Hour, Requests: 2}}
	s := run(t, agent.Options{Server: new(cloud), Nova: newNova(t)})
	n := newTenant(t, s, guest.MetadataEndpoint{NetworkID: red, IPv6: true, RateLimit: limit})
	for _, status := range []string{"status=200", "status=200", "status=429"} {
		expect(t, n.guest, url4, status)
		expect(t, n.guest, url6, "status=200")
		n.serve(t, s)
	}
	expect(t, n.guest, "--interface 10.0.0.11 "+url4, "status=200")
}

func TestAFloodHarmsNoOtherNetwork(t *testing.T) {
	server := &cloud{stalled: blue}
	s := run(t, agent.Options{Server: server, Nova: newNova(t)})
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
	// Its guests are many, and so take the reserve too.
	lookups := metadata.LookupSizes.Each + metadata.LookupSizes.Assured
	nettest.Eventually(t, "the flood meets its limits", func() bool {
		return s.Connections() == metadata.ConnectionSizes.Each+metadata.ConnectionSizes.Assured && int(server.inFlight.Load()) >= lookups
	})
	expect(t, quiet.guest, url4, "red-vm")
	if inFlight := int(server.inFlight.Load()); inFlight != lookups {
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
		change func(*agent.Nova)
		status string
	}{
		"CA file":               {func(*agent.Nova) {}, "status=200"},
		"CA directory":          {func(n *agent.Nova) { n.CAFile = directory }, "status=200"},
		"unknown CA":            {func(n *agent.Nova) { n.CAFile = "" }, "status=503"},
		"wrong host":            {func(n *agent.Nova) { n.Host = "localhost" }, "status=503"},
		"insecure":              {func(n *agent.Nova) { n.CAFile, n.Insecure = "", true }, "status=200"},
		"no client certificate": {func(n *agent.Nova) { n.KeyFile = "" }, "status=503"},
	} {
		t.Run(name, func(t *testing.T) {
			nova := novaAt(server)
			nova.CAFile, nova.CertFile, nova.KeyFile = certificate, certificate, key
			c.change(&nova)
			expect(t, newTenant(t, run(t, agent.Options{Server: new(cloud), Nova: nova}), guest.MetadataEndpoint{NetworkID: red}).guest, url4, c.status)
		})
	}
	if err := (agent.Nova{HTTPS: true, CAFile: key}).Check(); err == nil || !strings.Contains(err.Error(), "auth_ca_cert") {
		t.Errorf("a key in the place of a CA: %v", err)
	}
}

func stockAgent(t *testing.T, path string) {
	server, listener := &http.Server{Handler: http.HandlerFunc(echo)}, must(net.Listen("unix", path))
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() { _ = server.Close() })
}

func TestWithoutTheRoleTheStockAgentIsAsked(t *testing.T) {
	socket := agent.Socket{Path: filepath.Join(t.TempDir(), "proxy")}
	s := run(t, agent.Options{Socket: socket})
	network, router := newTenant(t, s, guest.MetadataEndpoint{NetworkID: red}), newTenant(t, s, guest.MetadataEndpoint{RouterID: redRouter})
	expect(t, network.guest, url4, "status=503")
	stockAgent(t, socket.Path)
	forged := "-H 'X-Forwarded-For: 10.0.0.11' -H 'X-Neutron-Router-ID: forged' -H 'X-Neutron-Network-ID: forged' " + url4
	expect(t, network.guest, forged, "X-Neutron-Network-Id: "+string(red), "X-Forwarded-For: 10.0.0.10\n", "!forged", "!10.0.0.11")
	expect(t, router.guest, forged, "X-Neutron-Router-Id: "+string(redRouter), "!Network-Id", "!forged")
}

func TestStockProxiesNameTheirGuests(t *testing.T) {
	socket := newProxySocket(t)
	socket.serve(t, run(t, agent.Options{Server: new(cloud), Nova: newNova(t)}))
	ask := func(headers ...string) string {
		return fmt.Sprintf("--unix-socket %s -H '%s' http://localhost/", socket.path, strings.Join(headers, "' -H '"))
	}
	fromNetwork, fromRouter, guest := "X-Neutron-Network-ID: "+string(red), "X-Neutron-Router-ID: "+string(redRouter), "X-Forwarded-For: ::ffff:10.0.0.10"
	expect(t, "", ask(fromNetwork, guest), "red-vm")
	expect(t, "", ask(fromRouter, "X-Forwarded-For: 10.0.0.11", guest), "X-Instance-Id: red-vm\n", "X-Forwarded-For: 10.0.0.10\n")
	expect(t, "", ask(fromRouter, fromNetwork, guest), "status=400")
	expect(t, "", ask(guest), "status=400")
	expect(t, "", ask(fromNetwork), "status=400")
}

// BenchmarkRequest includes the guest's and Nova's work.
func BenchmarkRequest(b *testing.B) {
	s := run(b, agent.Options{Server: new(cloud), Nova: newNova(b)})
	s.SetRates(budget.Rates{Assured: 1e6, Each: 1e6, Shared: 1e7})
	inside := spec.Namespace(newTenant(b, s, guest.MetadataEndpoint{NetworkID: red}).guest)
	for b.Loop() {
		conn := must(namespace.Dial(b.Context(), inside, "tcp", netip.AddrPortFrom(guest.MetadataIPv4, 80)))
		must(io.WriteString(conn, "GET / HTTP/1.0\r\n\r\n"))
		must(io.Copy(io.Discard, conn))
		_ = conn.Close()
	}
}
