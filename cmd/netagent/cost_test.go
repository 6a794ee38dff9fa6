package main

import (
	"fmt"
	"strings"
	"testing"
	"time"
)

// BenchmarkCommandsOn500Routers times each command as an operator would, with the start of its process. The sample's
// guests are there beside 500 routers and their networks.
func BenchmarkCommandsOn500Routers(b *testing.B) {
	lists := map[string]string{
		"networks": "  - {name: wide, 'router:external': true}\n",
		"subnets":  "  - {network: wide, cidr: 198.18.0.0/16, enable_dhcp: false}\n",
	}
	for n := range 500 {
		lists["networks"] += fmt.Sprintf("  - {name: net%d}\n", n)
		lists["subnets"] += fmt.Sprintf("  - {name: sub%d, network: net%[1]d, cidr: 10.0.0.0/24}\n", n)
		lists["routers"] += fmt.Sprintf("  - {name: r%d, external_gateway_info: {network: wide}, interfaces: [{subnet: sub%[1]d}]}\n", n)
		for guest := range 20 {
			lists["ports"] += fmt.Sprintf("  - {name: guest%d-%d, network: net%[1]d}\n", n, guest)
		}
	}
	topology, folder := read(b, samplePath), b.TempDir()
	for key, items := range lists {
		topology = strings.Replace(topology, "\n"+key+":\n", "\n"+key+":\n"+items, 1)
	}
	start(b, "--topology "+write(b, folder+"/cloud.yaml", topology)+" --state-path "+folder, "OS_DEFAULT__DNSMASQ_DNS_SERVERS=198.18.0.1")
	for code, deadline := 1, time.Now().Add(15*time.Minute); code != 0; code, _ = run(b, "status") {
		if time.Sleep(2 * time.Second); time.Now().After(deadline) {
			b.Fatal("the routers are not built")
		}
	}
	plug(b, publicBridge, "02:00:00:00:00:01").Sh(b, "ip address add 203.0.113.1/24 dev eth0")
	plug(b, privateBridge, webMAC).Sh(b, "ip address add %s/24 dev eth0", webAddress)

	measure := func(commands ...[2]string) {
		for _, c := range commands {
			b.Run(c[0], func(b *testing.B) {
				for b.Loop() {
					b.StopTimer()
					time.Sleep(time.Second) // so that no verdict is fresh
					b.StartTimer()
					if _, output := run(b, strings.Fields(c[0])...); !strings.Contains(output, c[1]) {
						b.Fatalf("no %q in:\n%.2000s", c[1], output)
					}
				}
			})
		}
	}
	status, top, report := [2]string{"status", "r499"}, [2]string{"top --json", "bits_per_second"}, [2]string{"bugreport --output -", "\x1f\x8b"}
	measure(status, top, report, [2]string{"capture r250 --duration 100ms"}, [2]string{"capture wide --duration 100ms"},
		[2]string{"explain web", "is healthy"}, [2]string{"explain db", "does not answer"}, [2]string{"explain guest499-19", "The first cause"},
		[2]string{"show r499", "next hop"}, [2]string{"diff r499", "No differences"})
	// Each router now needs the gateway, which is not there, and has a connection.
	box.Sh(b, "for ns in /run/netns/qrouter-*; do nsenter --net=$ns bash -c 'echo 600 >/proc/sys/net/netfilter/nf_conntrack_udp_timeout; echo >/dev/udp/198.18.0.1/9'; done")
	measure(status, top, report)
}
