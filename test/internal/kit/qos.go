package kit

import (
	"testing"

	"github.com/gophercloud/gophercloud/v2"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/layer3/floatingips"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/qos/policies"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/qos/rules"
)

// NewPolicy makes a QoS policy with a limit in kbit/s for each direction named, and returns its ID.
func NewPolicy(t testing.TB, limits map[string]int) string {
	t.Helper()
	policy, err := policies.Create(t.Context(), API, policies.CreateOpts{Name: "limit", ProjectID: Project}).Extract()
	Check(t, err)
	for direction, kbps := range limits {
		Check(t, rules.CreateBandwidthLimitRule(t.Context(), API, policy.ID, rules.CreateBandwidthLimitRuleOpts{
			Direction: direction, MaxKBps: kbps, MaxBurstKBps: kbps * 8 / 10,
		}).Err)
	}
	return policy.ID
}

// gophercloud's own options lack the policy.
type policyOptions struct {
	ID *string `json:"qos_policy_id"`
}

func (o policyOptions) ToFloatingIPUpdateMap() (map[string]any, error) {
	return gophercloud.BuildRequestBody(o, "floatingip")
}

// SetPolicy gives the floating IP a QoS policy, or with nil takes it away.
func (f *FloatingIP) SetPolicy(t testing.TB, id *string) {
	t.Helper()
	Check(t, floatingips.Update(t.Context(), API, f.ID, policyOptions{id}).Err)
}
