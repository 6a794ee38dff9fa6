package firewall

import (
	"strings"
	"testing"
	"time"

	"netagent/internal/nettest"
	"netagent/pkg/netutil/spec"
)

func TestHeldChainsFilterWithoutThePrefixUntilTheirTime(t *testing.T) {
	router, near, far := nettest.NewPlace(t), nettest.NewPlace(t), nettest.NewPlace(t)
	nettest.Join(t, router, "qr-1", near, "eth0")
	nettest.Join(t, router, "qr-2", far, "eth0")
	router.Sh(t, "ip address add 10.0.1.1/24 dev qr-1; ip address add 10.0.2.1/24 dev qr-2; echo 1 >/proc/sys/net/ipv4/ip_forward")
	near.Sh(t, "ip address add 10.0.1.2/24 dev eth0; ip route add default via 10.0.1.1")
	far.Sh(t, "ip address add 10.0.2.2/24 dev eth0; ip route add default via 10.0.2.1")
	f, ns := New(""), spec.Namespace(router)
	plan := l3Firewall([]spec.FirewallRule{
		{Table: spec.Filter, Chain: "FORWARD", Target: spec.Jump{Chain: "scope"}},
		{Table: spec.Filter, Chain: "FORWARD", Match: spec.Match{Out: "qr-2"}, Target: spec.Jump{Chain: "group-1"}},
		{Table: spec.Filter, Chain: "group-1", Target: spec.NFLog{}},
		{Table: spec.Filter, Chain: "group-1", Target: spec.Reject{}},
	})
	hold := func(sign string, period time.Duration) []spec.Change {
		changes, err := Hold(t.Context(), ns, l3Chains, Held{Starts: []string{"group-"}, Sign: sign, Until: time.Now().Add(period)})
		if err != nil {
			t.Fatal(err)
		}
		return changes
	}
	for period, want := range map[time.Duration]string{time.Hour: "Port Unreachable", -time.Hour: "1 received"} {
		writeFirewall(t, f, router, plan)
		if changes := hold("other", period); len(changes) > 0 {
			t.Errorf("without the sign: %v", changes)
		}
		hold("group", time.Minute)
		hold("group", period)
		router.Sh(t, "iptables -F %s-FORWARD", l3Chains)
		if got, _ := near.Try("ping -c1 -W20 10.0.2.2"); !strings.Contains(got, want) {
			t.Errorf("with %s to go: %s", period, got)
		}
		if held := router.Sh(t, "iptables -S | grep %s", holdPrefix); strings.Count(held, "\n") != 4 {
			t.Errorf("the copies are:\n%s", held)
		}

		writeFirewall(t, f, router, plan)
		expectFirewall(t, f, router, plan)
		if left := router.Sh(t, "iptables -S"); strings.Contains(left, holdPrefix) {
			t.Errorf("a reconcile left:\n%s", left)
		}
	}

	tools, _ := f.tools(t.Context())
	other := tools.other().variant
	if _, err := HandBack(t.Context(), ns, l3Chains, other); err != nil {
		t.Fatal(err)
	}
	hold("group", time.Hour)
	router.Sh(t, "iptables%s -S | grep -q %s", other, holdPrefix)
	writeFirewall(t, f, router, plan)
	router.Sh(t, "! iptables%s -S | grep -e neutron -e %s", other, holdPrefix)
}
