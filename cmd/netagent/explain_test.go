package main

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"netagent/internal/nettest"
)

func TestExplainFollowsAGuestByName(t *testing.T) {
	c := newCloud(t)
	c.boot(t)
	await(t, "explain web", 0, `Port "web" is healthy`, "the source 10.0.0.10 becomes "+webFloating, "the upstream gateway 203.0.113.1 answers")
	await(t, "explain "+webFloating+":22 --from 203.0.113.1 --json", 0, `"verdict": "healthy"`, "reaches 10.0.0.10:22")
	await(t, "explain web db:5432", 1, "The first cause: the destination 10.0.0.20", "does not answer ARP")
	await(t, "explain db", 1, "The first cause: the guest 10.0.0.20 does not answer")
	await(t, "explain private", 0, `Network "private" is healthy`)
	await(t, "explain 10.0.0.1", 0, "the router's own")
	expect(t, "explain nobody", 4, `"nobody" is not on this host`)
	expect(t, "explain web example.org", 4, "no name in DNS")
	for line, complaint := range map[string]string{
		"web db:0": "no port from 1", "web db --protocol udp": "needs a port", "web 2001:db8::1": "IP version",
		"10.0.0.10:22": "floating IP", "router db": "is no guest", "web 224.0.0.1": "no router forwards",
	} {
		expect(t, "explain "+line, 2, complaint)
	}
}

func TestExplainTellsOfNovaAndTheDNSUpstream(t *testing.T) {
	c := newFullCloud(t, "OS_DEFAULT__DNSMASQ_DNS_SERVERS="+gatewayAddress)
	await(t, "explain web", 0, "is healthy", "not checked: DNS, metadata,")
	c.askMetadata(t, "/")
	await(t, "explain web --json", 1, `"cause": "metadata"`, novaAddress)
	mockNova(t, "")
	c.askMetadata(t, "/")

	_, _ = c.web.Try("dig +tries=1 +time=1 @%s example.org", serverAddress)
	await(t, "status", 1, "DNS upstream")
	await(t, "explain web --json", 1, `"cause": "dns-upstream"`, gatewayAddress+":53")
	mockUpstream(t, c.outside, gatewayAddress)
	await(t, "status", 0)
	await(t, "explain web", 0, "is healthy", "not checked: security groups and all beyond")
}

func TestExplainGoesByTheKernelAfterARestartWithTheBrokerDown(t *testing.T) {
	c := newCloud(t)
	c.boot(t)
	await(t, "explain web", 0, `network private`)
	router := nettest.Place("qrouter-" + routerID(t))
	c.stop(t)
	settings := "[DEFAULT]\ntransport_url = rabbit://127.0.0.1:5999/\ninterface_driver = linuxbridge\ndhcp_driver = native\n"
	file := write(t, filepath.Join(t.TempDir(), "neutron.conf"), settings)
	flags := fmt.Sprintf("--state-path %s --config-file %s --l3-config-file %[2]s --dhcp-config-file %[2]s", c.statePath, file)
	t.Cleanup(func() { expect(t, flags+" cleanup", 0) })
	start(t, flags)
	await(t, "explain web --network private", 1, "the upstream gateway 203.0.113.1 answers", "NAT and firewall are not followed", "but the broker is not connected")
	router.Sh(t, "iptables -A FORWARD -j DROP")
	await(t, "explain web", 1, "The first cause: a rule that is not netagent's")
	expect(t, "explain "+webFloating, 4, "saved state has no floating IPs")
}

func TestNamesAreTakenAndShownAsText(t *testing.T) {
	c := newCloud(t)
	router := routerID(t)
	await(t, "status", 0, "PROJECT", "standalone", "private")
	expect(t, "show router router", 0, "SNAT", "203.0.113.2", "next hop", "0.0.0.0/0", "10.0.0.0/24", "network:router_gateway")
	expect(t, "show qrouter-"+router, 0, router)
	expect(t, "show private", 0, webMAC, "web", "db", "DHCP")
	expect(t, "show router router --project other", 4, "not on this host")
	expect(t, "diff private", 0, "No differences")
	if log := read(t, c.logPath); !strings.Contains(log, "name=router project=standalone") {
		t.Errorf("the log has no names:\n%s", log)
	}

	c.edit(t, "  - name: db\n", "  - name: router\n")
	await(t, "explain router", 2, "fits 2 things", router, `"router" 10.0.0.20 on network "private"`)
}
