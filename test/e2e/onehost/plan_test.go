//go:build e2e

package onehost

import (
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/agents"

	"netagent/pkg/inspect"
	"netagent/test/internal/kit"
)

// The server has never had these.
const orphanRouter, orphanNetwork = "0badc0de-0000-4000-8000-000000000001", "0badc0de-0000-4000-8000-000000000002"

// planBesideStock runs `netagent plan` while the stock agents are held still, so that any change would be the plan's.
func planBesideStock(t *testing.T, host kit.Host, tenant *kit.Tenant) (plan kit.Plan) {
	resume := host.PauseStock(t)
	defer resume()
	t.Run("plan", func(t *testing.T) {
		// A listing by the agents' own calls would schedule these two, whose notices now wait in the stock agents' queues.
		network := kit.NewNetwork(t, "10.13.0.0/24")
		router := kit.NewRouter(t, kit.RouterKind{})
		kit.Check(t, agents.RemoveDHCPNetwork(t.Context(), kit.API, host.AgentID(t, "DHCP agent"), network.ID).Err)
		kit.Check(t, agents.RemoveL3Router(t.Context(), kit.API, host.AgentID(t, "L3 agent"), router.ID).Err)

		kit.Await(t, "the notices wait", func() error { return kit.Expect(host.WaitingMessages(t) > 0, true) })
		before, waiting := host.Everything(t), host.WaitingMessages(t)
		table, code := host.Ask(t, append(host.ConfigFlags(), "plan")...)
		t.Logf("exit code %d:\n%s", code, table)
		kit.Check(t, kit.Expect(code, 0))
		if diff := cmp.Diff(before, host.Everything(t)); diff != "" {
			t.Errorf("the plan has changed:\n%s", diff)
		}
		if left := host.WaitingMessages(t); left < waiting {
			t.Errorf("the stock agents had %d messages, and have %d", waiting, left)
		}

		output, code := host.Ask(t, append(host.ConfigFlags(), "--config-file", host.WriteSettings(t, "misspelt.ini", "host = misspelt"), "plan")...)
		if code != 1 || !strings.Contains(output, `knows no neutron-l3-agent on the host "misspelt"`) {
			t.Errorf("under a wrong name: exit code %d\n%s", code, output)
		}

		host.Sh(t, "ip netns add qrouter-%s; ip netns add qdhcp-%s", orphanRouter, orphanNetwork)
		plan = host.Plan(t, kit.Dnsmasq)
		kit.Check(t, kit.Expect(plan.ExitCode, 1))
		for id, want := range map[string]struct {
			fate   inspect.Fate
			change string
		}{
			tenant.Router.ID:  {inspect.Adopt, "remove process radvd"},
			tenant.Network.ID: {inspect.Adopt, ""},
			orphanRouter:      {inspect.Remove, "remove namespace qrouter-" + orphanRouter},
			orphanNetwork:     {inspect.Remove, "remove namespace qdhcp-" + orphanNetwork},
		} {
			if fate, changes := plan.Of(id); fate != want.fate || want.change != "" && !slices.Contains(changes, want.change) {
				t.Errorf("%s: %s with %q, want %v", id, fate, changes, want)
			}
		}
	})
	return plan
}
