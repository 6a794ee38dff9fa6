//go:build e2e

package firewall

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/gophercloud/gophercloud/v2"

	"netagent/test/internal/kit"
)

// create makes a resource that gophercloud lacks, and returns its ID and URL. It goes with the test.
func create(t *testing.T, collection, kind string, fields map[string]any) (id, url string) {
	t.Helper()
	var made map[string]struct{ ID string }
	response, err := kit.API.Post(t.Context(), kit.API.ServiceURL(collection), map[string]any{kind: fields}, &made, nil)
	kit.Check(t, err)
	kit.Check(t, response.Body.Close())
	url = kit.API.ServiceURL(collection, made[kind].ID)
	t.Cleanup(func() { kit.Controller.Sh(t, "curl -fsS -X DELETE %s", url) })
	return made[kind].ID, url
}

// linesOf returns those of a host's log that have all the parts.
func linesOf(host kit.Host, log string, parts ...string) []string {
	text, _ := os.ReadFile(kit.Path("log", host.Name+"-"+log+".log"))
	return slices.DeleteFunc(slices.Collect(strings.Lines(string(text))), func(line string) bool {
		return slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(line, part) })
	})
}

func hostOf(t *testing.T, router *kit.Router) kit.Host {
	hosts := kit.Hosts()
	return hosts[slices.IndexFunc(hosts, func(h kit.Host) bool { return slices.Contains(h.Namespaces(t), "qrouter-"+router.ID) })]
}

func TestALogGoesOnThroughATakeoverAndARestart(t *testing.T) {
	kit.Begin(t, kit.Stock)
	tenant := kit.NewTenant(t, kit.RouterKind{}, computeHost(), "10.73.0.0/24")
	host, group := hostOf(t, tenant.Router), guard(t, tenant)
	log, url := create(t, "log/logs", "log", map[string]any{
		"project_id": kit.Project, "resource_type": "firewall_group", "resource_id": group.ID, "event": "ALL",
	})
	knock := func(port uint16) {
		conn, err := kit.Outside.Dial("udp", netip.AddrPortFrom(tenant.Floating.Address, port))
		kit.Check(t, err)
		defer conn.Close()
		_, _ = conn.Write([]byte("."))
	}
	logged := func(action string, port uint16) int {
		head := fmt.Sprintf("action=%s, project_id=%s, log_resource_ids=['%s'], port=%s, pkt=ethernet(", action, kit.Project, log, group.Ports[0])
		return len(linesOf(host, "packets", head, fmt.Sprintf("dst='%s'", tenant.Guest.Address), fmt.Sprintf("dst_port=%d,", port)))
	}
	awaitLine := func(action string, port uint16) {
		t.Helper()
		kit.Await(t, fmt.Sprint("port ", port, " is logged"), func() error {
			knock(port)
			return kit.Expect(logged(action, port) > 0, true)
		})
	}
	stockReaders := func() int {
		commandLines := host.Sh(t, "for p in $(ip netns pids qrouter-%s); do cat /proc/$p/cmdline || :; done", tenant.Router.ID)
		return strings.Count(commandLines, "neutron_fwaas.privileged.default")
	}
	awaitLine("DROP", 6000)

	host.Kill(t)
	if stockReaders() == 0 {
		t.Fatalf("the stock agent has left no reader, only %v", host.Programs(t, "qrouter-"))
	}
	host.Switch(t, kit.Netagent, kit.Native)
	kit.Await(t, "the stock agent's readers end", func() error { return kit.Expect(stockReaders(), 0) })
	awaitLine("DROP", 6001)
	awaitLine("ACCEPT", allowedPort)
	host.AwaitNoDiff(t)

	const burst = 20
	host.Stop(t)
	for range burst {
		knock(6002)
	}
	host.Switch(t, kit.Netagent, kit.Native)
	kit.Await(t, "what came during the stop is logged", func() error { return kit.Expect(logged("DROP", 6002), burst) })

	response, err := kit.API.Put(t.Context(), url, map[string]any{"log": map[string]bool{"enabled": false}}, nil, &gophercloud.RequestOpts{OkCodes: []int{200}})
	kit.Check(t, err)
	kit.Check(t, response.Body.Close())
	kit.Await(t, "a disabled log leaves no rule", func() error {
		return kit.Expect(host.Namespace("qrouter-"+tenant.Router.ID).Sh(t, "iptables -S | grep -c NFLOG || :"), "0")
	})
}

func TestTheStockMeterCountsWhatAFirewallAllows(t *testing.T) {
	kit.Begin(t, kit.Netagent, kit.Native)
	tenant := kit.NewTenant(t, kit.RouterKind{}, computeHost(), "10.74.0.0/24")
	host := hostOf(t, tenant.Router)
	label, _ := create(t, "metering/metering-labels", "metering_label", map[string]any{"project_id": kit.Project, "name": "out"})
	create(t, "metering/metering-label-rules", "metering_label_rule", map[string]any{
		"metering_label_id": label, "direction": "egress", "source_ip_prefix": tenant.Guest.Address.String() + "/32",
	})
	reports := func() []string { return linesOf(host, "metering", "notification.l3.meter", label) }
	counted := func() (packets int) {
		for _, line := range reports() {
			var report struct{ Payload struct{ Pkts int } }
			kit.Check(t, json.NewDecoder(strings.NewReader(line[strings.Index(line, "{"):])).Decode(&report))
			packets += report.Payload.Pkts
		}
		return packets
	}
	settled := func() int {
		enough := len(reports()) + 2
		kit.Await(t, "two more reports", func() error { return kit.Expect(len(reports()) >= enough, true) })
		return counted()
	}
	kit.Await(t, "the label counts", func() error {
		tenant.Guest.AwaitPing(t, kit.OutsideAddress)
		return kit.Expect(counted() > 0, true)
	})
	// The firewall comes second, since whoever writes last could put its chain first.
	group := kit.NewFirewall(t, kit.FirewallOptions{Networks: []*kit.Network{tenant.Network}, Egress: []kit.FirewallRule{kit.Rule("allow", "icmp", 0)}})

	before := settled()
	ping := func() { tenant.Guest.Sh(t, "ping -nq -c20 -i0.02 %s", kit.OutsideAddress) }
	ping()
	group.SetIngress(t, allowDatagrams)
	ping()
	host.Switch(t, kit.Netagent, kit.Native)
	ping()
	kit.Check(t, kit.Expect(settled()-before, 60))
}
