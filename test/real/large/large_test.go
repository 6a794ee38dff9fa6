//go:build e2e

// Package large gives a host more ports than the broker carries in one answer. The ports are put straight into Neutron's
// database. There are a fifth of 20,000 and the broker's limit is a fifth of 16 MiB, unless LARGE_FULL_SIZE is set.
package large

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/ports"

	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
	"netagent/test/internal/kit"
)

// The first sync outwaits three calls that get no answer.
func TestMain(m *testing.M) { kit.Main(m, kit.Lab{Patience: 6 * time.Minute}) }

func sql(t *testing.T, format string, args ...any) string {
	t.Helper()
	output, err := exec.Command("mariadb", "--batch", "--skip-column-names", "neutron", "-e", fmt.Sprintf(format, args...)).CombinedOutput()
	if err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	return strings.TrimSpace(string(output))
}

// crowd adds running machines' ports to a network whose first subnet is a /16. They begin far above the first addresses,
// which the server gives out.
func crowd(t *testing.T, network *kit.Network, count int) {
	t.Helper()
	subnet := network.Subnets[0]
	sql(t, `set @base = (select max(id) from standardattributes);
		create temporary table made as select seq, @base + seq attr, concat(left('%[1]s', 24), lpad(seq, 12, '0')) id from seq_1_to_%[4]d;
		insert into standardattributes (id, resource_type, created_at, updated_at, description, revision_number)
			select attr, 'ports', now(), now(), '', 4 from made;
		insert into ports (project_id, id, name, network_id, mac_address, admin_state_up, status, device_id, device_owner, standard_attr_id, ip_allocation)
			select '%[5]s', id, '', '%[1]s', lower(concat('fa:16:3f:00:', lpad(hex(seq div 256), 2, '0'), ':', lpad(hex(seq mod 256), 2, '0'))),
			1, 'ACTIVE', uuid(), 'compute:nova', attr, 'immediate' from made;
		insert into ipallocations (port_id, ip_address, subnet_id, network_id)
			select id, inet_ntoa(inet_aton('%[3]s') + 4096 + seq), '%[2]s', '%[1]s' from made;
		insert into ml2_port_bindings (port_id, host, vif_type, vnic_type, profile, vif_details, status)
			select id, 'elsewhere', 'ovs', 'normal', '',
			'{"connectivity": "l2", "port_filter": true, "ovs_hybrid_plug": false, "datapath_type": "system", "bridge_name": "br-int"}', 'ACTIVE' from made;`,
		network.ID, subnet.ID, strings.TrimSuffix(subnet.CIDR, "/16"), count, kit.Project)
	t.Cleanup(func() {
		sql(t, "delete s from standardattributes s join ports p on p.standard_attr_id = s.id where p.network_id = '%s' and p.mac_address like 'fa:16:3f:%%'", network.ID)
	})
}

// limitMessages takes effect on new channels.
func limitMessages(t *testing.T, size int) {
	t.Helper()
	kit.Run(t, "rabbitmqctl", "eval", fmt.Sprintf(
		`application:set_env(rabbit, max_message_size, %[1]d), persistent_term:put(max_message_size, %[1]d),
		[rabbit_networking:close_connection(C, "a new limit") || C <- rabbit_networking:connections()].`, size))
}

func TestALargeHostSyncsAtItsFirstStart(t *testing.T) {
	kit.BeyondStock(t)
	share, timeout := 5, 25
	if os.Getenv("LARGE_FULL_SIZE") != "" {
		share, timeout = 1, 60
	}
	settings := []string{kit.Native, fmt.Sprint("rpc_response_timeout = ", timeout)}
	limitMessages(t, 16<<20/share)
	// No DHCP agent is known yet, so the networks are neither scheduled nor have a DHCP port.
	sizes := []int{16_000 / share, 2000 / share, 2000 / share}
	var networks []*kit.Network
	for i, size := range sizes {
		networks = append(networks, kit.NewNetwork(t, fmt.Sprintf("10.%d.0.0/16", 100+i)))
		crowd(t, networks[i], size)
	}
	elsewhere := kit.External(t)

	log, brokerLog, began := kit.Follow("host1-netagent"), kit.Follow("rabbitmq"), time.Now()
	host := kit.Begin(t, kit.Netagent, settings...)
	kit.Await(t, "netagent turns to small calls", func() error { return log.Says("asking in pieces") })
	for i := len(networks) - 1; i >= 0; i-- {
		kit.Await(t, "a network is served with all its ports", func() error {
			shown, err := host.Control().Show(t.Context(), inspect.Query{Text: networks[i].ID})
			if err != nil {
				return err
			}
			return kit.Expect(len(shown.Ports), sizes[i]+1)
		})
	}
	host.AwaitIdle(t)
	t.Logf("synced after %v; the broker refused %d answers", time.Since(began).Round(time.Second), len(brokerLog.Lines("is larger than")))
	kit.Check(t, brokerLog.Says("is larger than"))
	kit.Check(t, kit.Expect(len(kit.All(t, ports.List(kit.API, ports.ListOpts{DeviceID: neutron.ReservedDHCPPort}), ports.ExtractPorts)), 0))
	if _, err := host.Control().Show(t.Context(), inspect.Query{Text: elsewhere}); err == nil {
		t.Error("a network that is not scheduled here is served")
	}
	kit.NewGuest(t, networks[0], host).Boot(t)
}
