//go:build e2e

package bench

import (
	"fmt"
	"net/netip"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"netagent/test/bench/figures"
	"netagent/test/internal/kit"
)

var answeredWithoutError = regexp.MustCompile(`NOERROR (\d+)`)

// join makes a namespace on the first tenant's network.
func join(t testing.TB, name string, address netip.Addr) kit.Place {
	kit.Controller.Sh(t, `ip netns add %[1]s
		ip link add v%[1]s up master %[2]s type veth peer name eth0 netns %[1]s
		ip -n %[1]s address add %[3]s/16 dev eth0; ip -n %[1]s link set eth0 up; ip -n %[1]s link set lo up`, name, bridgeOf(1), address)
	return kit.Controller.Namespace(name)
}

func lines(count int, line func(n int) string) string {
	var text strings.Builder
	for n := range count {
		text.WriteString(line(n) + "\n")
	}
	return text.String()
}

// compareDNS runs dnsperf against a network's resolver, and against a dnsmasq with the same names and upstream server.
func compareDNS(t *testing.T) {
	// dnsmasq's cache holds 150 names.
	const guests, outsideNames = 1000, 50
	noteVersions(t, "dnsmasq")
	upstream, peer := netip.MustParseAddr("10.0.0.10"), netip.MustParseAddr("10.0.0.20")
	dnsmasq := func(options ...string) []string {
		return append(strings.Fields("dnsmasq --keep-in-foreground --user=root --pid-file= --conf-file=/dev/null --no-resolv --no-hosts"), options...)
	}
	s := newSite(t, 1, guests, 1)
	s.start(t, "dnsmasq_dns_servers = "+upstream.String())
	s.awaitAddresses(t)
	asker := join(t, "client", upstream)
	asker.Background(t, dnsmasq("--address=/example.org/192.0.2.1", "--local-ttl=3600")...)
	hosts := s.write(t, "hosts", lines(guests, func(n int) string {
		return fmt.Sprintf("%s guest%d.openstacklocal guest%[2]d", numberedClient(1, n).address, n)
	}))
	other := newMeter(t, "dnsmasq", 0)
	other.start(t, join(t, "peer", peer), dnsmasq("--addn-hosts="+hosts, "--server="+upstream.String(), "--bind-dynamic", "--local-service")...)
	servers := []struct {
		column  figures.Column
		address netip.Addr
		meter   *meter
	}{{figures.Netagent, serversAddress, s.meter}, {figures.PlainDnsmasq, peer, other}}
	for _, server := range servers {
		kit.Await(t, string(server.column)+" resolves a name", func() error {
			answer, _ := asker.Try("dig +short +time=1 @%s example.org", server.address)
			return kit.Expect(answer, "192.0.2.1")
		})
	}
	s.settle(t, 3)

	local := s.write(t, "local", lines(guests, func(n int) string { return fmt.Sprintf("guest%d.openstacklocal A", n) }))
	outside := s.write(t, "outside", lines(outsideNames, func(n int) string { return fmt.Sprintf("n%d.example.org A", n) }))
	for _, load := range []struct {
		figure      figures.Figure
		names, pace string
	}{{figures.LocalNames, local, "-q 100"}, {figures.PacedNames, local, "-Q 2000"}, {figures.CachedNames, outside, "-q 100"}} {
		for _, server := range servers {
			before := server.meter.cpu(t)
			output := asker.Sh(t, "dnsperf -s %s -d %s -l %g -t 1 %s", server.address, load.names, sample(3*time.Second).Seconds(), load.pace)
			spent := server.meter.cpu(t) - before
			found := answeredWithoutError.FindStringSubmatch(output)
			if found == nil {
				t.Fatal(output)
			}
			answered, err := strconv.ParseFloat(found[1], 64)
			kit.Check(t, err)
			sheet{figures.DNS, server.column}.record(t, load.figure, answered/spent.Seconds())
		}
	}
}
