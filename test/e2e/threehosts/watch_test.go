//go:build e2e

package threehosts

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	"netagent/internal/promtest"
	"netagent/test/internal/kit"
)

func metricsAddressOf(host kit.Host) string {
	return "198.51.100.1" + strings.TrimPrefix(host.Name, "host") + ":9698"
}

// expectWatched needs a cloud in which only the HA router's standby and the compute host run netagent.
func expectWatched(t *testing.T, standby kit.Host, ha, distributed *kit.Tenant) {
	if os.Getenv("LAB_SUITE") == "sid" {
		t.Skip("this root has no Prometheus")
	}
	prometheus := promtest.Start(t, "../../../etc", metricsAddressOf(standby), metricsAddressOf(computeHost()))
	awaitData := func(query string) {
		kit.Await(t, "Prometheus has data", func() error { _, err := prometheus.Query(query); return err })
	}
	awaitData(fmt.Sprintf(`netagent_router_ha_peer_active{router=%q} == 1 and netagent_router_ha_active == 0`, ha.Router.ID))
	for _, query := range prometheus.DashboardQueries(t) {
		if promtest.NeedsNeutron.MatchString(query) {
			awaitData(query)
		}
	}
	awaitData(fmt.Sprintf(`absent(ALERTS{alertname="NetagentHANoActive",router=%q})`, ha.Router.ID))
	awaitData(fmt.Sprintf(`netagent_gateway_up{instance=%q,address=%q} == 1`, metricsAddressOf(computeHost()), kit.OutsideAddress))

	floating := distributed.Floating.Address.String()
	kit.Await(t, "top has the guest that is being pinged", func() error {
		output, _ := computeHost().Ask(t, "top", "--json", "--interval=300ms", distributed.Router.ID)
		var reading struct {
			Guests []struct {
				Address string
				In      float64 `json:"in_bits_per_second"`
			}
		}
		kit.Check(t, json.Unmarshal([]byte(output), &reading))
		for _, guest := range reading.Guests {
			if guest.Address == distributed.Guest.Address.String() && guest.In > 0 {
				return nil
			}
		}
		return errors.New(output)
	})
	packets := computeHost().Sh(t, "%s capture %s --count 60 | tcpdump -nr -", os.Getenv("NETAGENT"), floating)
	for _, address := range []string{floating, distributed.Guest.Address.String()} {
		if !strings.Contains(packets, "> "+address+": ICMP echo request") {
			t.Errorf("the capture has no ping to %s:\n%s", address, packets)
		}
	}
}
