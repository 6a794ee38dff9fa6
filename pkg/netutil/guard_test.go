package netutil_test

import (
	"slices"
	"strings"
	"testing"

	. "netagent/pkg/netutil"
	"netagent/pkg/netutil/firewall"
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

func TestFiltersWithoutAnApply(t *testing.T) {
	bothBackEnds(t, func(t *testing.T, h rig, own, _ string) {
		plan := guardedPlan(h.namespace())
		plan.Firewall.Guarded, plan.Firewall.Confines = []spec.GuardedDevice{{Name: "qr-1"}}, true
		inside, chain := in(plan.Namespace), plan.Firewall.Prefix+"-INPUT"
		isClosed := func() bool { return strings.Contains(inside.Sh(t, "ip rule"), "blackhole") }
		keep := func() []spec.Change {
			changes, err := h.KeepFilters(t.Context(), plan.Namespace, func() {})
			if err != nil {
				t.Fatal(err)
			}
			return changes
		}
		h.apply(plan)
		inside.Sh(t, "iptables%[1]s -N foreign; iptables%[1]s -A FORWARD -j foreign", own)
		if closed, _, err := h.CloseUnlessFiltered(t.Context(), plan); closed || err != nil || len(keep()) > 0 || isClosed() {
			t.Fatalf("rules that stand are not left alone: %v", err)
		}

		inside.Sh(t, "iptables%[1]s -F %[2]s; iptables%[1]s -A %[2]s -s 192.0.2.1 -j DROP", own, chain)
		if changes := keep(); len(changes) > 0 || isClosed() {
			t.Errorf("another agent's rules are changed: %v", changes)
		}
		inside.Sh(t, "iptables%s -F %s", own, chain)
		keep()
		if differences, err := h.Diff(t.Context(), plan); err != nil || slices.ContainsFunc(differences, firewall.ChangesFilter) || !isClosed() {
			t.Errorf("after a flush, the device is open or the rules differ: %v, %v", differences, err)
		}

		h.apply(plan)
		inside.Sh(t, "iptables%s -F %s", own, chain)
		if closed, _, err := h.CloseUnlessFiltered(t.Context(), plan); !closed || err != nil || !isClosed() {
			t.Errorf("the device stays open without its rules: %v", err)
		}
	})
}
