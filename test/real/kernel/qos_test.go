//go:build e2e

package kernel

import (
	"encoding/json"
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"

	"netagent/test/internal/kit"
)

var limitsInKbps = map[string]int{"egress": 1000, "ingress": 2000}

// awaitRates waits until TCP runs, in each direction, between two multiples of the limit.
func awaitRates(t *testing.T, guest *kit.Guest, least, most float64) {
	t.Helper()
	for direction, flags := range map[string]string{"egress": "", "ingress": "--reverse"} {
		kit.Await(t, "the rate of "+direction, func() error {
			// The first second, which spends the burst, is left out.
			output, err := guest.Try("iperf3 --json --client %s --omit 1 --time 4 --bitrate 20M %s", kit.OutsideAddress, flags)
			if err != nil {
				return err
			}
			var report struct {
				End struct {
					Received struct {
						Rate float64 `json:"bits_per_second"`
					} `json:"sum_received"`
				}
			}
			kit.Check(t, json.Unmarshal([]byte(output), &report))
			kbps, limit := report.End.Received.Rate/1000, float64(limitsInKbps[direction])
			t.Logf("%s: %.0f kbit/s", direction, kbps)
			if kbps < least*limit || kbps > most*limit {
				return fmt.Errorf("%.0f kbit/s, want %.0f to %.0f", kbps, least*limit, most*limit)
			}
			return nil
		})
	}
}

func TestFloatingIPQoS(t *testing.T) {
	tenant := kit.NewTenant(t, kit.RouterKind{}, kit.Begin(t, kit.Netagent, kit.Native, slowSwitch), "10.73.0.0/24")
	kit.Outside.Background(t, "iperf3", "--server")
	policy := kit.NewPolicy(t, limitsInKbps)

	// The stock agent's filters need tc police, which few build machines have. Left in place, these would hold the rates down.
	hosts := kit.Hosts()
	namespace := "qrouter-" + tenant.Router.ID
	host := hosts[slices.IndexFunc(hosts, func(host kit.Host) bool { return slices.Contains(host.Namespaces(t), namespace) })]
	host.Stop(t)
	tenant.Floating.SetPolicy(t, &policy)
	host.Namespace(namespace).Sh(t, `device=$(basename /sys/class/net/qg-*)
		police='police rate 300kbit burst 300kbit mtu 64kb drop flowid :1'
		tc qdisc add dev $device ingress
		tc qdisc add dev $device root handle 1: htb
		tc filter add dev $device parent ffff: protocol ip prio 1 u32 match ip dst %[1]s $police
		tc filter add dev $device parent 1: protocol ip prio 1 u32 match ip src %[1]s $police`, tenant.Floating.Address)
	host.Switch(t, kit.Netagent, kit.Native, slowSwitch)
	awaitRates(t, tenant.Guest, 0.7, 1.3)
	host.AwaitNoDiff(t)

	// After a hand-back, the same limits hold by the stock agent's filters alone. Policing costs TCP more than shaping does.
	host.Stop(t)
	host.Order(t, "release")
	left := host.Namespace(namespace).Sh(t, `device=$(basename /sys/class/net/qg-*)
		ip -br link show type ifb; tc class show dev $device; tc filter show dev $device; tc filter show dev $device ingress`)
	if strings.Contains(left, "ifb-") || strings.Contains(left, "class htb") || strings.Count(left, "match") != 2 ||
		!strings.Contains(left, "rate 1Mbit burst 100000b mtu 64Kb action drop") || !strings.Contains(left, "rate 2Mbit burst 200000b mtu 64Kb action drop") {
		t.Errorf("after the hand-back:\n%s", left)
	}
	awaitRates(t, tenant.Guest, 0.5, 1.3)
	host.Switch(t, kit.Netagent, kit.Native, slowSwitch)
	host.AwaitNoDiff(t)

	tenant.Floating.SetPolicy(t, nil)
	awaitRates(t, tenant.Guest, 2, math.Inf(1))
}
