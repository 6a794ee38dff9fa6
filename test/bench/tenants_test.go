//go:build e2e

package bench

import (
	"fmt"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/layer3/floatingips"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/ports"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/subnets"

	"netagent/internal/addr"
	"netagent/test/bench/figures"
	"netagent/test/internal/kit"
)

const portsPerTenant = 3

// lasting keeps what the kit makes. It goes with the lab, where deleting it would take minutes.
type lasting struct{ testing.TB }

func (lasting) Cleanup(func()) {}

// newTenantNetworks makes a network with DHCP, behind a router with a gateway, for each tenant.
func newTenantNetworks(t testing.TB) (networks []*kit.Network) {
	t.Helper()
	// A tenant takes two of the addresses of the external network's first subnet.
	if *tenantCount > 100 {
		(&kit.Network{ID: kit.External(t)}).AddSubnet(t, subnets.CreateOpts{CIDR: "198.18.0.0/16", EnableDHCP: new(false)})
		kit.Outside.Sh(t, "ip address add 198.18.0.1/16 dev eth0")
	}
	for range *tenantCount {
		network := kit.NewNetwork(lasting{t}, "10.0.0.0/24")
		kit.NewRouter(lasting{t}, kit.RouterKind{}, network)
		networks = append(networks, network)
	}
	return networks
}

// insertPorts puts running machines' ports straight into the database, while no agent runs: even in bulk the API takes
// 0.2 s a port. They are bound, as the server sleeps for seconds on each unbound port that is declared ready.
func insertPorts(t testing.TB, network *kit.Network, count int) (clients []client) {
	t.Helper()
	var script strings.Builder
	for n := range count {
		c := client{net.HardwareAddr{0xfa, 0x16, 0x3f, 0, byte(n >> 8), byte(n)}, addr.After(netip.MustParseAddr("10.0.0.100"), n)}
		clients = append(clients, c)
		fmt.Fprintf(&script, `set @id = uuid(), @ip = '%s';
			insert standardattributes (resource_type, created_at, updated_at) values ('ports', now(), now());
			insert ports set id = @id, project_id = '%s', name = 'bench', network_id = '%s',
				mac_address = '%s', admin_state_up = 1, status = 'ACTIVE',
				device_id = uuid(), device_owner = 'compute:nova', standard_attr_id = last_insert_id();
			insert ml2_port_bindings (port_id, host, vif_type) values (@id, 'elsewhere', 'ovs');
			insert portsecuritybindings (port_id, port_security_enabled) values (@id, 1);
			insert ipallocations (port_id, ip_address, subnet_id, network_id) values (@id, @ip, '%s', '%[3]s');
			insert ipamallocations (ip_address, status, ipam_subnet_id)
				select @ip, 'ALLOCATED', id from ipamsubnets where neutron_subnet_id = '%[5]s';
			`, c.address, kit.Project, network.ID, c.mac, network.Subnets[0].ID)
	}
	command := kit.Controller.Command(t.Context(), "mariadb", "neutron")
	command.Stdin = strings.NewReader(script.String())
	if output, err := command.CombinedOutput(); err != nil {
		t.Fatalf("mariadb: %v\n%s", err, output)
	}
	return clients
}

func listPorts(t testing.TB, filter ports.ListOpts) []ports.Port {
	t.Helper()
	return kit.All(t, ports.List(kit.API, filter), ports.ExtractPorts)
}

// timeFloatingIP makes a floating IP, and deletes it again. It returns the time until the API answered, and from then
// until the guest did.
func timeFloatingIP(t testing.TB, guest *kit.Guest) (api, rest time.Duration) {
	t.Helper()
	// The usual second between ARP requests would round the time up.
	defer hastenARP(t, 10*time.Millisecond)()
	options := floatingips.CreateOpts{ProjectID: kit.Project, FloatingNetworkID: kit.External(t), PortID: guest.Port.ID}
	began := time.Now()
	made, err := floatingips.Create(t.Context(), kit.API, options).Extract()
	kit.Check(t, err)
	api = time.Since(began)
	defer (&kit.FloatingIP{ID: made.ID}).Delete(t)
	return api, pingProbe(t, netip.MustParseAddr(made.FloatingIP)).latency(t)
}

func hastenARP(t testing.TB, every time.Duration) (undo func()) {
	const set = "sysctl -qw net.ipv4.neigh.eth0.retrans_time_ms=%d"
	kit.Outside.Sh(t, set, every.Milliseconds())
	return func() { kit.Outside.Sh(t, set, time.Second.Milliseconds()) }
}

// unplugAll leaves the host as a reboot would, once its agents have ended. Guests keep their namespaces.
func unplugAll(t testing.TB, host kit.Host) {
	t.Helper()
	host.Sh(t, `ovs-vsctl show $(ovs-vsctl list-ports br-int | grep -Ev '^(int|patch)-' | sed 's/^/-- del-port /') >/dev/null`)
	for _, namespace := range host.Namespaces(t) {
		host.Sh(t, "ip netns delete %s", namespace)
	}
	host.Sh(t, `find %s -mindepth 1 -maxdepth 1 ! -name lock -exec rm -r {} +
		rm -rf /run/netagent /run/netagent-firewall`, kit.Path(host.Name, "state"))
}

// unwired lists the ports that still have the dead VLAN, which they are plugged with.
func unwired(t testing.TB, host kit.Host) []string {
	t.Helper()
	return strings.Fields(host.Sh(t, "ovs-vsctl --bare --columns=name find Port tag=4095"))
}

// The shares of a core under which a program counts as quiet.
const quietAgents, quietPython = 0.03, 0.1

func newServerMeter(t testing.TB) *meter {
	return newMeter(t, figures.Server, quietPython, "neutron-server", "neutron-rpc-server", "neutron-periodic-workers")
}
