package netutil_test

import (
	"slices"
	"testing"

	. "netagent/pkg/netutil"
	"netagent/pkg/netutil/spec"
)

func TestGuardedDevicesAreClosedWhileTheirFiltersAreRefused(t *testing.T) {
	bothBackEnds(t, func(t *testing.T, h rig, _, _ string) {
		good := guardedPlan(h.namespace())
		good.Firewall.Guarded = []spec.GuardedDevice{{Name: "qr-1", Behind: cidrs("10.0.0.0/24", "0.0.0.0/0", "2001:db8::/64")}}
		refused := good
		refused.Firewall.IPv6 = slices.Concat(good.Firewall.IPv6, []spec.FirewallRule{{Table: spec.Filter, Chain: "INPUT", Target: spec.Jump{Chain: "INPUT"}}})
		wantClosing := func(count string) {
			t.Helper()
			if got := in(good.Namespace).Sh(t, "(ip rule; ip -6 rule) | grep -c blackhole || :"); got != count {
				t.Fatalf("%s blackhole rules, want %s", got, count)
			}
		}
		reopen := func() {
			if _, err := Reopen(good.Namespace); err != nil {
				t.Fatal(err)
			}
		}
		for _, end := range []func(){reopen, func() { h.apply(good) }} {
			for range 2 {
				if _, err := h.Apply(t.Context(), refused); err == nil || h.Filters(&refused) {
					t.Fatalf("the kernel took a loop: %v", err)
				}
				wantClosing("6")
			}
			end()
			wantClosing("0")
		}
		if !h.Filters(&good) {
			t.Error("the good plan is not in force")
		}
	})
}
