//go:build e2e

package bench

import (
	"encoding/json"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"netagent/internal/addr"
	"netagent/pkg/control"
	"netagent/pkg/inspect"
	"netagent/test/internal/kit"
)

// Every router's announcements reach all others on its external network, which is work that grows with the square.
const tenantsPerExternalNetwork = 50

// The addresses that netagent takes in each tenant's subnet.
var (
	routersAddress = netip.MustParseAddr("10.0.0.1")
	serversAddress = netip.MustParseAddr("10.0.255.254")
)

func identifier(n int) string           { return fmt.Sprintf("%08x-0000-4000-8000-000000000000", n) }
func routerID(tenant int) string        { return identifier(tenant + 0x10000) }
func routerNamespace(tenant int) string { return "qrouter-" + routerID(tenant) }
func bridgeOf(tenant int) string        { return "brq" + identifier(tenant)[:11] }
func externalOf(tenant int) string {
	return fmt.Sprint("external", (tenant-1)/tenantsPerExternalNetwork)
}

// numberedClient is a tenant's nth port.
func numberedClient(tenant, n int) client {
	return client{net.HardwareAddr{0xfa, 0x16, byte(tenant >> 8), byte(tenant), byte(n >> 8), byte(n)}, addr.After(netip.MustParseAddr("10.0.1.0"), n)}
}

func numberedClients(tenant, count int) (clients []client) {
	for n := range count {
		clients = append(clients, numberedClient(tenant, n))
	}
	return clients
}

// deviceOn returns a device of the box on a tenant's network, whose bridge passes nothing to the box itself.
func deviceOn(t testing.TB, tenant int) string {
	name := fmt.Sprint("probe", tenant)
	if _, err := net.InterfaceByName(name); err != nil {
		kit.Controller.Sh(t, "ip link add v%[1]s up master %[2]s type veth peer name %[1]s; ip link set %[1]s addrgenmode none up", name, bridgeOf(tenant))
	}
	return name
}

func siteProbe(t testing.TB, tenant, port int) probe {
	return numberedClient(tenant, port).offerProbe(t, kit.Controller, deviceOn(t, tenant))
}

// site is netagent in standalone mode, in the box of `lab exec`. Its tenants count from 1.
type site struct {
	*daemon
	meter  *meter
	folder string
	// topology holds the entries under each key of the file, and addresses those that each namespace must get.
	topology  map[string][]string
	addresses map[string][]netip.Addr
}

func newSite(t testing.TB, tenants, portsEach, floatingEach int) *site {
	// The clean-up deletes namespaces and links wholesale.
	if links, err := net.Interfaces(); err != nil || len(links) != 1 {
		t.Fatal("this runs only in an empty box: make bench-growth")
	}
	s := &site{folder: t.TempDir(), topology: map[string][]string{}, addresses: map[string][]netip.Addr{}}
	t.Cleanup(func() { emptyBox(t) })
	s.meter = newMeter(t, "netagent", 0.01)
	for tenant := 1; tenant <= tenants; tenant++ {
		s.addTenant(tenant)
		for n := range portsEach {
			s.addPort(tenant, n)
		}
		for n := range floatingEach {
			s.addFloatingIP(tenant, n)
		}
	}
	s.save(t)
	return s
}

func emptyBox(t testing.TB) {
	kit.Controller.Sh(t, `ip -all netns delete; rm -rf /run/netagent /run/netagent-firewall
		ip -br link show type veth | sed -n 's/^\(probe[0-9]*\).*/link delete \1/p' | ip -batch -`)
	poll(t, "the namespaces are gone", time.Second, func() bool { return kit.Controller.Sh(t, "ip -o link show type veth") == "" })
	// One request for all the bridges: each takes the kernel some 20 ms by itself.
	kit.Controller.Sh(t, `ip link add last type bridge
		ip -br link show type bridge | sed 's/ .*/ group 1/; s/^/link set /' | ip -batch -
		ip link delete group 1`)
}

func (s *site) add(key, format string, args ...any) {
	s.topology[key] = append(s.topology[key], "- {"+fmt.Sprintf(format, args...)+"}\n")
}

func (s *site) addTenant(tenant int) {
	external := externalOf(tenant)
	if (tenant-1)%tenantsPerExternalNetwork == 0 {
		s.add("networks", `name: %s, "router:external": true`, external)
		s.add("subnets", "name: %[1]s, network: %[1]s, cidr: 198.18.0.0/15, enable_dhcp: false, "+
			"allocation_pools: [{start: 198.18.0.2, end: 198.18.255.254}]", external)
	}
	s.add("networks", "name: t%d, id: %s", tenant, identifier(tenant))
	s.add("subnets", "name: t%[1]d, network: t%[1]d, cidr: 10.0.0.0/16", tenant)
	s.add("routers", "name: t%[1]d, id: %s, interfaces: [{subnet: t%[1]d}], external_gateway_info: {network: %[3]s}",
		tenant, routerID(tenant), external)
	s.addresses["qdhcp-"+identifier(tenant)] = []netip.Addr{serversAddress}
	s.addresses[routerNamespace(tenant)] = []netip.Addr{routersAddress}
}

func (s *site) addPort(tenant, n int) {
	c := numberedClient(tenant, n)
	s.add("ports", `name: t%d-%d, network: t%[1]d, dns_name: guest%[2]d, mac_address: "%s", fixed_ips: [{ip_address: %s}]`,
		tenant, n, c.mac, c.address)
}

func (s *site) addFloatingIP(tenant, port int) netip.Addr {
	address := addr.After(netip.MustParseAddr("198.19.0.1"), len(s.topology["floatingips"]))
	s.add("floatingips", "floating_network: %s, floating_ip_address: %s, port: t%d-%d", externalOf(tenant), address, tenant, port)
	s.addresses[routerNamespace(tenant)] = append(s.addresses[routerNamespace(tenant)], address)
	return address
}

func (s *site) path(name string) string { return filepath.Join(s.folder, name) }

func (s *site) write(t testing.TB, name, text string) string {
	kit.Check(t, os.WriteFile(s.path(name), []byte(text), 0o644))
	return s.path(name)
}

func (s *site) save(t testing.TB) {
	var text strings.Builder
	for key, entries := range s.topology {
		text.WriteString(key + ":\n" + strings.Join(entries, ""))
	}
	s.write(t, "topology.yaml", text.String())
}

func (s *site) start(t testing.TB, setting string) {
	s.daemon = s.meter.start(t, kit.Controller, os.Getenv("NETAGENT"), "--role=l3,dhcp,metadata", "--topology", s.path("topology.yaml"),
		"--state-path", s.path("state"), "--config-file", s.write(t, "settings.ini", "[DEFAULT]\n"+setting+"\n"))
}

// reload saves the file, and returns the time at which netagent was told.
func (s *site) reload(t testing.TB) time.Time {
	s.save(t)
	told := time.Now()
	kit.Check(t, s.Signal(syscall.SIGHUP))
	return told
}

func (s *site) awaitAddress(t testing.TB, namespace string, address netip.Addr, every time.Duration) {
	poll(t, namespace+" has "+address.String(), every, func() bool {
		s.mustRun(t)
		return holds(kit.Controller.Namespace(namespace), address)
	})
}

func (s *site) awaitAddresses(t testing.TB) {
	for namespace, addresses := range s.addresses {
		s.awaitAddress(t, namespace, addresses[len(addresses)-1], 50*time.Millisecond)
	}
}

// settle waits for quiet, and returns the CPU time so far.
func (s *site) settle(t testing.TB, seconds int) time.Duration {
	return meters{s.meter}.settle(t, seconds)[s.meter]
}

// verify makes sure that the work was done, without which no figure counts.
func (s *site) verify(t testing.TB) {
	var status control.Status
	// The exit code also tells of the gateways, which nothing answers for here.
	kit.Check(t, json.Unmarshal([]byte(kit.Controller.Sh(t, `"$NETAGENT" status --json || [ $? = 1 ]`)), &status))
	if len(status.Roles) == 0 {
		t.Fatal("netagent has no role")
	}
	for _, role := range status.Roles {
		kit.Check(t, kit.Expect(role.Sync.Ready, true))
		for _, resource := range role.Resources {
			kit.Check(t, kit.Expect(resource.State, inspect.OK))
		}
	}
	for namespace, addresses := range s.addresses {
		if !holds(kit.Controller.Namespace(namespace), addresses...) {
			t.Fatalf("%s lacks an address", namespace)
		}
	}
}
