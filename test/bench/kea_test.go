//go:build e2e

package bench

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"netagent/test/bench/figures"
	"netagent/test/internal/kit"
)

// Reservations only, and the options that Neutron gives dnsmasq.
const keaConfig = `{"Dhcp4": {
	"interfaces-config": {"interfaces": ["server"], "service-sockets-max-retries": 100, "service-sockets-retry-wait-time": 100},
	"lease-database": {"type": "memfile", "persist": %t, "name": "%s/leases", "lfc-interval": 0},
	"multi-threading": {"enable-multi-threading": %t},
	"host-reservation-identifiers": ["hw-address"], "reservations-out-of-pool": true, "valid-lifetime": 86400,
	"loggers": [{"name": "kea-dhcp4", "severity": "ERROR", "output_options": [{"output": "stderr"}]}],
	"subnet4": [{
		"id": 1, "subnet": "10.0.0.0/16",
		"option-data": [
			{"name": "routers", "data": "10.0.0.1"}, {"name": "domain-name-servers", "data": "10.0.0.2"},
			{"name": "domain-name", "data": "lab.test"}, {"name": "interface-mtu", "data": "1400"}],
		"reservations": [%s]}]}}`

// TestKea puts Kea, the fastest other DHCP server, under the same client, with a reservation for each port of the big
// network.
func TestKea(t *testing.T) {
	noteVersions(t, "Kea")
	kit.Controller.Sh(t, `ip netns add kea; ip netns add client
		ip -n kea link add server up type veth peer name eth0 netns client
		ip -n kea address add 10.0.0.2/16 dev server; ip -n client link set eth0 up`)
	clients := numberedClients(1, *portCount)
	var reservations []string
	for _, c := range clients {
		reservations = append(reservations, fmt.Sprintf(`{"hw-address": "%s", "ip-address": "%s"}`, c.mac, c.address))
	}
	for _, setup := range []struct {
		name             string
		persist, threads bool
	}{{"lease file", true, false}, {"memory only", false, false}, {"memory and threads", false, true}} {
		step(t, setup.name, func(t *testing.T) {
			folder := t.TempDir()
			config := filepath.Join(folder, "kea.json")
			text := fmt.Sprintf(keaConfig, setup.persist, folder, setup.threads, strings.Join(reservations, ","))
			kit.Check(t, os.WriteFile(config, []byte(text), 0o644))
			kea, place := newMeter(t, "Kea", 0), kit.Controller.Namespace("client")
			server := kea.start(t, kit.Controller.Namespace("kea"), "env", "KEA_PIDFILE_DIR="+folder, "KEA_DHCP_DATA_DIR="+folder,
				"KEA_LOCKFILE_DIR=none", "kea-dhcp4", "-c", config)
			defer server.mustRun(t)
			clients[0].offerProbe(t, place, "eth0").firstAnswer(t)
			sheet{figures.Kea, figures.Column(setup.name)}.storm(t, packetSocket(t, place, "eth0"), clients, kea)
		})
	}
}
