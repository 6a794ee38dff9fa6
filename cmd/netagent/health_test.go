package main

import (
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"netagent/internal/nettest"
)

const (
	// novaAddress is on the sealed box's own loopback device.
	novaAddress    = "127.0.0.1:8775"
	gatewayAddress = "203.0.113.1"
	withMetrics    = "OS_DEFAULT__METRICS_ADDRESS=" + metricsAddress
)

// mockNova answers with the status that it holds, but with 500 for the path /crash.
func mockNova(t *testing.T, body string) (status *atomic.Int32, stop func()) {
	t.Helper()
	nettest.NeedRoot(t)
	listener, err := net.Listen("tcp", novaAddress)
	if err != nil {
		t.Fatal(err)
	}
	status = new(atomic.Int32)
	status.Store(http.StatusOK)
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/crash" {
			w.WriteHeader(http.StatusInternalServerError)
			return
		}
		w.WriteHeader(int(status.Load()))
		fmt.Fprint(w, body)
	})}
	go func() { _ = server.Serve(listener) }()
	stop = func() { _ = server.Close() }
	t.Cleanup(stop)
	return status, stop
}

// withDriver also lets dnsmasq's user into the test's folders.
func withDriver(t *testing.T, driver string) string {
	box.Sh(t, "chmod 711 %s", filepath.Dir(t.TempDir()))
	return "OS_DEFAULT__DHCP_DRIVER=" + driver
}

// newFullCloud has all three roles, and a booted guest.
func newFullCloud(t *testing.T, environment ...string) cloud {
	t.Helper()
	c := newCloud(t, append(environment, "OS_DEFAULT__NOVA_METADATA_HOST=127.0.0.1")...)
	c.stop(t)
	c.flags += " --role=l3,dhcp,metadata"
	c.restart(t)
	c.boot(t)
	return c
}

// askMetadata returns the status that the guest gets from its router's listener.
func (c cloud) askMetadata(t *testing.T, path string) string {
	t.Helper()
	return c.web.Sh(t, "curl -s -o /dev/null -m 60 -w '%%{http_code}' http://169.254.169.254%s", path)
}

func TestFailingMetadataShowsUnlessAGuestIsToBlame(t *testing.T) {
	c := newFullCloud(t, withMetrics)
	if output := expect(t, "status", 0); strings.Contains(output, "Nova") {
		t.Errorf("Nova is judged before any guest has needed it:\n%s", output)
	}
	if got := c.askMetadata(t, "/"); got != "503" {
		t.Fatalf("without Nova a guest gets %s", got)
	}
	await(t, "status", 1, "FAILING", "guests get no metadata", novaAddress, "connection refused")
	expectPage(t, "/metrics", http.StatusOK, "netagent_metadata_up 0")
	expectPage(t, "/readyz", http.StatusOK)

	// No guest has to ask for the fault to change, or to end.
	nova, _ := mockNova(t, "")
	nova.Store(http.StatusForbidden)
	await(t, "status", 1, "metadata_proxy_shared_secret")
	nova.Store(http.StatusNotFound)
	await(t, "status", 0, "Nova at "+novaAddress+" answers")

	if got := c.askMetadata(t, "/crash"); got != "500" {
		t.Fatalf("a request that Nova fails on gets %s", got)
	}
	expect(t, "status", 0)
	expectPage(t, "/metrics", http.StatusOK, "netagent_metadata_up 1")
}

func TestCheckTriesNovaAndNamesAnEmptySecret(t *testing.T) {
	nettest.NeedRoot(t)
	flags := "check --role=metadata --topology " + samplePath + " --state-path " + t.TempDir() +
		" --config-file " + write(t, filepath.Join(t.TempDir(), "nova.conf"), "[DEFAULT]\nnova_metadata_host = 127.0.0.1\n")
	expect(t, flags, 0, "metadata_proxy_shared_secret", "is empty", "Nova at "+novaAddress, "connection refused")
	t.Setenv("OS_DEFAULT__METADATA_PROXY_SHARED_SECRET", "hunter2")
	nova, _ := mockNova(t, "")
	nova.Store(http.StatusForbidden)
	expect(t, flags, 0, "warning", "the same as Nova's")
	nova.Store(http.StatusNotFound)
	if output := expect(t, flags, 0, "Nova at "+novaAddress); strings.Contains(output, "warning") {
		t.Errorf("a Nova that works is warned of:\n%s", output)
	}
}

func TestADeadGatewayShows(t *testing.T) {
	c := newCloud(t, withMetrics)
	c.boot(t)
	await(t, "status", 0, "the gateway "+gatewayAddress+" answers ARP")
	c.outside.Sh(t, "ip address flush dev eth0")
	await(t, "status", 1, "FAILING", "the gateway "+gatewayAddress, "does not answer ARP")
	expectPage(t, "/metrics", http.StatusOK, `netagent_gateway_up{address="203.0.113.1",network="00000001-0000-4000-8000-000000000000",project=""} 0`)
	expectPage(t, "/readyz", http.StatusOK)
	c.outside.Sh(t, "ip address add %s/24 dev eth0", gatewayAddress)
	await(t, "status", 0, "answers ARP")
	expectPage(t, "/metrics", http.StatusOK, `netagent_repairs_total{role="l3"} 0`)
}

func TestADeadDNSUpstreamShowsUnlessATenantIsToBlame(t *testing.T) {
	for _, driver := range []string{"native", "dnsmasq"} {
		t.Run(driver, func(t *testing.T) {
			c := newCloud(t, withMetrics, withDriver(t, driver), "OS_DEFAULT__DNSMASQ_DNS_SERVERS="+gatewayAddress)
			c.boot(t)
			if output := expect(t, "status", 0); strings.Contains(output, "DNS upstream") {
				t.Errorf("the upstream is judged before any guest has needed it:\n%s", output)
			}
			_, _ = c.web.Try("dig +tries=1 +time=1 @%s example.org", serverAddress)
			await(t, "status", 1, "the DNS upstream 203.0.113.1:53 does not answer: connection refused")
			mockUpstream(t, c.outside, gatewayAddress)
			await(t, "status", 0, "the DNS upstream 203.0.113.1:53 answers")

			c.outside.Sh(t, "iptables -A INPUT -p udp -j DROP")
			await(t, "status", 1, "the DNS upstream 203.0.113.1:53 does not answer")
			expectPage(t, "/metrics", http.StatusOK, `netagent_dns_upstream_up{server="203.0.113.1:53"} 0`)

			// The tenant's own route now swallows its queries, and so nobody can tell how the upstream fares.
			c.edit(t, "    interfaces:\n", "    routes: [{destination: 203.0.113.1/32, nexthop: 10.0.0.10}]\n    interfaces:\n")
			nettest.Eventually(t, "the upstream is no longer judged", func() bool {
				_, output := run(t, "status")
				return !strings.Contains(output, "DNS upstream")
			})
		})
	}
}

func TestTheHostsOwnResolverIsJudgedFromTheHost(t *testing.T) {
	// The mount and the loopback device are the sealed box's own.
	box.Sh(t, "mount --bind %s /etc/resolv.conf", write(t, filepath.Join(t.TempDir(), "resolv.conf"), "nameserver 127.0.0.1\n"))
	t.Cleanup(func() { box.Sh(t, "umount /etc/resolv.conf") })
	c := newCloud(t, "OS_DEFAULT__DNSMASQ_LOCAL_RESOLV=true")
	c.boot(t)
	expect(t, "status", 0)
	_, _ = c.web.Try("dig +tries=1 +time=1 @%s example.org", serverAddress)
	await(t, "status", 1, "the DNS upstream 127.0.0.1:53 does not answer")
	mockUpstream(t, box, "127.0.0.1")
	await(t, "status", 0)
}

// openConnections has the guest send a datagram to so many ports outside, where they are dropped.
func (c cloud) openConnections(t *testing.T, router string, count int) {
	t.Helper()
	nettest.Place("qrouter-"+router).Sh(t, "echo 600 >/proc/sys/net/netfilter/nf_conntrack_udp_timeout")
	c.outside.Sh(t, "iptables -t raw -A PREROUTING -p udp -j DROP")
	conn := listen(t, c.web, "udp4", ":0")
	const ports = 50_000
	for i := range count {
		to := netip.AddrFrom4([4]byte{198, 51, 100, byte(1 + i/ports)})
		if _, err := conn.WriteTo([]byte{0}, udpAddress(to.String(), uint16(10_000+i%ports))); err != nil {
			t.Fatal(err)
		}
	}
}

func TestARoutersFullConntrackTableShowsAndIsNoFaultOfTheHost(t *testing.T) {
	c := newCloud(t)
	c.boot(t)
	limit := decode[int](t, read(t, "/proc/sys/net/netfilter/nf_conntrack_max"))
	c.openConnections(t, routerID(t), limit*85/100)
	await(t, "status", 0, "warning", `the conntrack table of router "router" is nearly full`)
	if busiest := topOnce(t, "--sort connections").Guests[0]; busiest.Name != "web" || busiest.Connections < limit*80/100 {
		t.Errorf("the guest with the most connections is %+v", busiest)
	}
}
