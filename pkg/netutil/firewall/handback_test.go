package firewall

import (
	"testing"

	"netagent/internal/nettest"
	"netagent/pkg/netutil/spec"
)

func TestAHandBackMovesTheRulesToTheStockAgentsBackEnd(t *testing.T) {
	onBothBackEnds(t, func(t *testing.T, f *Reconciler, place nettest.Place, variant string) {
		tools, _ := f.tools(t.Context())
		other := tools.other().variant
		plan := l3Firewall(floatJump, gatewaySNAT, floatingRules("203.0.113.9", "10.0.0.9"))
		plan.IPv6 = []spec.FirewallRule{{Table: spec.Filter, Chain: "scope", Match: spec.Match{In: "qr-1"}, Target: spec.Drop{}}}
		writeFirewall(t, f, place, plan)
		const foreign = "iptables%s -t nat -%s OUTPUT -d 192.0.2.1 -j ACCEPT"
		for _, v := range []string{variant, other} {
			place.Sh(t, foreign, v, "A")
		}
		for _, step := range []struct {
			to      string
			changes int
		}{{variant, 0}, {other, 2}, {other, 0}} {
			if changes, err := HandBack(t.Context(), spec.Namespace(place), l3Chains, step.to); err != nil || len(changes) != step.changes {
				t.Fatalf("to %s: %v, %v", step.to, changes, err)
			}
		}
		place.Sh(t, "! (iptables%[1]s-save; ip6tables%[1]s-save) | grep neutron", variant)
		expectFirewall(t, firewallOn(t, other), place, plan)
		for _, v := range []string{variant, other} {
			place.Sh(t, foreign, v, "C")
		}
	})
}

func TestAHandBackKeepsWhatAStockAgentHasWrittenSince(t *testing.T) {
	onBothBackEnds(t, func(t *testing.T, f *Reconciler, place nettest.Place, variant string) {
		tools, _ := f.tools(t.Context())
		other := tools.other().variant
		writeFirewall(t, f, place, l3Firewall(floatJump, gatewaySNAT, floatingRules("203.0.113.99", "10.0.0.99")))
		loadRules(t, place, other, stockNAT)
		before := place.Sh(t, "iptables%s -t nat -S", other)
		if _, err := HandBack(t.Context(), spec.Namespace(place), l3Chains, other); err != nil {
			t.Fatal(err)
		}
		place.Sh(t, "! iptables%s-save | grep neutron", variant)
		if after := place.Sh(t, "iptables%s -t nat -S", other); after != before {
			t.Errorf("the stock agent's rules are now:\n%s", after)
		}
	})
}
