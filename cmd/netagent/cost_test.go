package main

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"netagent/internal/nettest"
	"netagent/pkg/guest/link"
)

// tenantsTopology gives each tenant a network with DHCP and three ports, a router with a gateway, and a floating IP.
func tenantsTopology(tenants int) string {
	// Every router's announcements reach all others on its external network.
	const tenantsPerExternalNetwork = 50
	lists := map[string]string{}
	add := func(list, format string, args ...any) { lists[list] += "  - {" + fmt.Sprintf(format, args...) + "}\n" }
	for n := range tenants {
		external := n / tenantsPerExternalNetwork
		if n%tenantsPerExternalNetwork == 0 {
			add("networks", "name: external%d, 'router:external': true", external)
			add("subnets", "network: external%d, cidr: 198.18.%[1]d.0/24, enable_dhcp: false", external)
		}
		add("networks", "name: net%d", n)
		add("subnets", "name: sub%d, network: net%[1]d, cidr: 10.0.0.0/24", n)
		add("routers", "name: r%d, interfaces: [{subnet: sub%[1]d}], external_gateway_info: {network: external%d}", n, external)
		for guest := range 3 {
			add("ports", "name: guest%d-%d, network: net%[1]d", n, guest)
		}
		add("floatingips", "floating_network: external%d, port: guest%d-0", external, n)
	}
	var text strings.Builder
	for list, items := range lists {
		text.WriteString(list + ":\n" + items)
	}
	return text.String()
}

// agentsCPU is that of a daemon, its children and the guest-services processes that it has inherited.
func agentsCPU(daemon process) (total time.Duration) {
	const tick = 10 * time.Millisecond
	all, _ := procfs.AllProcs()
	for _, each := range all {
		words, _ := each.CmdLine()
		if stat, err := each.Stat(); err == nil && (each.PID == daemon.Process.Pid || slices.Contains(words, link.Command)) {
			total += time.Duration(int(stat.UTime+stat.STime)+stat.CUTime+stat.CSTime) * tick
		}
	}
	return total
}

// startCPU starts a daemon, and stops it when it has synced and gone quiet.
func startCPU(b *testing.B, flags string) time.Duration {
	const quietSeconds, quietCPU = 5, 100 * time.Millisecond
	daemon := spawn(b, program(b, strings.Fields(flags)...))
	var history []time.Duration
	for len(history) <= quietSeconds || history[len(history)-1]-history[len(history)-1-quietSeconds] > quietCPU {
		time.Sleep(time.Second)
		history = append(history, agentsCPU(daemon))
	}
	if code, output := run(b, "status"); code != 0 {
		b.Fatalf("the start is not over:\n%s", output)
	}
	_ = daemon.Process.Signal(unix.SIGTERM)
	if err := daemon.Wait(); err != nil {
		b.Fatal(err)
	}
	return history[len(history)-1]
}

// BenchmarkStart gives the CPU of a cold start, and of the restart after it.
func BenchmarkStart(b *testing.B) {
	nettest.NeedRoot(b)
	for _, tenants := range []int{50, 500} {
		b.Run(fmt.Sprint("tenants=", tenants), func(b *testing.B) {
			var cold, warm time.Duration
			for b.Loop() {
				topology := write(b, filepath.Join(b.TempDir(), "cloud.yaml"), tenantsTopology(tenants))
				flags := "--topology " + topology + " --state-path " + b.TempDir()
				cold += startCPU(b, flags)
				warm += startCPU(b, flags)
				run(b, "release")
				// One request for all the bridges, since each takes the kernel some 20 ms by itself.
				box.Sh(b, `ip -all netns delete; ip -brief link show type bridge | sed 's/ .*/ group 1/; s/^/link set /' | ip -batch -
					ip link delete group 1`)
				nettest.Eventually(b, "the namespaces are gone", func() bool { return box.Sh(b, "ip link show type veth") == "" })
				_ = os.RemoveAll("/run/netagent-firewall")
			}
			b.ReportMetric(cold.Seconds()/float64(b.N), "cold-cpu-s")
			b.ReportMetric(warm.Seconds()/float64(b.N), "warm-cpu-s")
		})
	}
}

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
