//go:build e2e

package kernel

import (
	"encoding/json"
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/gophercloud/gophercloud/v2"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/layer3/floatingips"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/qos/policies"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/qos/rules"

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

// gophercloud's own options lack the policy. Nil takes it away.
type policyOptions struct {
	ID *string `json:"qos_policy_id"`
}

func (o policyOptions) ToFloatingIPUpdateMap() (map[string]any, error) {
	return gophercloud.BuildRequestBody(o, "floatingip")
}

func setPolicy(t *testing.T, floating *kit.FloatingIP, id *string) {
	t.Helper()
	kit.Check(t, floatingips.Update(t.Context(), kit.API, floating.ID, policyOptions{id}).Err)
}

func TestFloatingIPQoS(t *testing.T) {
	tenant := kit.NewTenant(t, kit.RouterKind{}, kit.Begin(t, kit.Netagent, kit.Native, slowSwitch), "10.73.0.0/24")
	kit.Outside.Background(t, "iperf3", "--server")
	policy, err := policies.Create(t.Context(), kit.API, policies.CreateOpts{Name: "limit", ProjectID: kit.Project}).Extract()
	kit.Check(t, err)
	for direction, kbps := range limitsInKbps {
		kit.Check(t, rules.CreateBandwidthLimitRule(t.Context(), kit.API, policy.ID, rules.CreateBandwidthLimitRuleOpts{
			Direction: direction, MaxKBps: kbps, MaxBurstKBps: kbps * 8 / 10,
		}).Err)
	}

	// The stock agent's filters need tc police, which few build machines have. Left in place, these would hold the rates down.
	hosts := kit.Hosts()
	namespace := "qrouter-" + tenant.Router.ID
	host := hosts[slices.IndexFunc(hosts, func(host kit.Host) bool { return slices.Contains(host.Namespaces(t), namespace) })]
	host.Stop(t)
	setPolicy(t, tenant.Floating, &policy.ID)
	host.Namespace(namespace).Sh(t, `device=$(basename /sys/class/net/qg-*)
		police='police rate 300kbit burst 300kbit mtu 64kb drop flowid :1'
		tc qdisc add dev $device ingress
		tc qdisc add dev $device root handle 1: htb
		tc filter add dev $device parent ffff: protocol ip prio 1 u32 match ip dst %[1]s $police
		tc filter add dev $device parent 1: protocol ip prio 1 u32 match ip src %[1]s $police`, tenant.Floating.Address)
	host.Switch(t, kit.Netagent, kit.Native, slowSwitch)
	awaitRates(t, tenant.Guest, 0.7, 1.3)
	host.AwaitNoDiff(t)

	setPolicy(t, tenant.Floating, nil)
	awaitRates(t, tenant.Guest, 2, math.Inf(1))
}
