package l3

import (
	"strings"
	"testing"

	"netagent/internal/nettest"
	"netagent/pkg/l3/plan"
	"netagent/pkg/neutron"
	"netagent/pkg/stock"
)

func TestAHandBackLeavesOnlyKeepalived(t *testing.T) {
	router := haPeer(1)
	router.FloatingIPs = []neutron.FloatingIP{floating(11, "10.0.0.10")}
	router.FloatingIPs[0].QoSPolicyID = id(5)
	options := haOptions(t, newCloud(router))
	agent, stop := start(t, options)
	nettest.Eventually(t, "it is active", shownAs(agent, 1, "active"))
	nettest.Eventually(t, "no pass is due", idle(agent))
	stop()
	leftovers := func() string {
		return peerPlace(1).Sh(t, `ip -br link show type ifb; tc class show dev %s; find /run/ha /run/netagent/ha -name 'conntrackd*'`, id(101).Device("qg-")) +
			daemonOf(1, "conntrackd")
	}
	if found := leftovers(); !strings.Contains(found, "ifb-") || !strings.Contains(found, "class htb") || !runs(1, "conntrackd")() {
		t.Fatalf("there is too little to hand back: %s", found)
	}
	undisturbed := neverResigns(t, 1)
	for _, wantChanges := range []int{4, 0} {
		changes, err := HandBack(t.Context(), plan.RouterNamespace(id(1)), options.HA.RunPath, options.Store)
		if err != nil || len(changes) != wantChanges || leftovers() != "" {
			t.Errorf("the changes are %v, %v, and left is: %s", changes, err, leftovers())
		}
	}
	undisturbed()

	agent, _ = start(t, options)
	nettest.Eventually(t, "a second takeover puts all back", func() bool { return len(agent.Diff(t.Context())) == 0 && runs(1, "conntrackd")() })
}

func TestADrainListsWhatStaysAndEndsWithAStockAgentsStart(t *testing.T) {
	options := haOptions(t, newCloud(haPeer(1), plainRouter(2)))
	agent, stop := start(t, options)
	nettest.Eventually(t, "it is active", shownAs(agent, 1, "active"))
	if drain := agent.Status().Drain; drain != nil {
		t.Errorf("before the drain: %v", drain)
	}
	box.Sh(t, "touch -d '1 minute ago' %s", options.Store.Path(stock.L3AgentSocket))
	_ = agent.Drain(t.Context()) // the HA router has no peer
	stop()

	agent, stop = start(t, options)
	drain := agent.Status().Drain
	if drain == nil || len(drain.Staying) != 2 || !strings.Contains(drain.Staying[0].Reason, "no peer") || !strings.Contains(drain.Staying[1].Reason, "no HA router") {
		t.Errorf("after a restart: %v", drain)
	}
	stop()

	box.Sh(t, "touch -d '1 second' %s", options.Store.Path(stock.L3AgentSocket))
	agent, _ = start(t, options)
	if drain := agent.Status().Drain; drain != nil {
		t.Errorf("after a stock agent's turn: %v", drain)
	}
	box.Sh(t, "! test -e %s", options.Store.Path("netagent", "drained"))
}
