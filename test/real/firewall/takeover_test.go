//go:build e2e

package firewall

import (
	"slices"
	"testing"

	"netagent/test/internal/kit"
)

// stockPolicy is in FORWARD only while the stock agent's rules for a group are.
const stockPolicy = "iptables -S neutron-l3-agent-FORWARD | grep fwaas-defau"

func TestTakeoverAndHandBackWithAFirewallUp(t *testing.T) {
	kit.Begin(t, kit.Stock)
	tenant := kit.NewTenant(t, kit.RouterKind{}, computeHost(), "10.72.0.0/24")
	namespace := "qrouter-" + tenant.Router.ID
	hosts := kit.Hosts()
	host := hosts[slices.IndexFunc(hosts, func(h kit.Host) bool { return slices.Contains(h.Namespaces(t), namespace) })]
	awaitStockRules := func() {
		kit.Await(t, "the stock agent has written the group", func() error {
			_, err := host.Namespace(namespace).Try(stockPolicy)
			return err
		})
	}
	group := guard(t, tenant)
	awaitStockRules()
	inbound := inboundProbe(t, "inbound", tenant)
	uncut := kit.Outside.Flow(t, tenant.Floating.Address)
	inbound.wantTight(t, "under the stock agent")

	host.Switch(t, kit.Netagent, kit.Native)
	awaitEnforced(t, tenant.Router, group, host)
	host.AwaitNoDiff(t)
	inbound.wantTight(t, "through the takeover")

	host.Kill(t)
	endOutage := kit.Outage(t, "broker")
	host.Start(t, kit.Netagent, kit.Native)
	kit.Await(t, "netagent runs without a broker", func() error {
		_, err := host.Control().Status(t.Context())
		return err
	})
	inbound.wantTight(t, "through a restart with the broker down")
	endOutage()
	awaitEnforced(t, tenant.Router, group, host)
	group.SetIngress(t, allowDatagrams, allowMirror)
	uncut()

	host.Stop(t)
	host.Order(t, "release") // as the stock unit's drop-in does
	host.Switch(t, kit.Stock)
	awaitStockRules()
	inbound.wantTight(t, "through the hand-back")
	kit.Outside.AwaitReach(t, tenant.Floating.Address, kit.OutsideAddress)

	// What netagent left does not stand in the way of the stock agent's changes.
	group.SetIngress(t, allowDatagrams, kit.Rule("allow", "icmp", 0))
	wantShut(t, kit.Outside, tenant.Floating.Address)
	kit.Outside.AwaitPing(t, tenant.Floating.Address)

	host.Switch(t, kit.Netagent, kit.Native)
	awaitEnforced(t, tenant.Router, group, host)
	inbound.wantTight(t, "through a second takeover")
	kit.Check(t, kit.Expect(host.Namespace(namespace).Sh(t, "iptables -S | grep -c netagent-hold || :"), "0"))
}
