package netutil_test

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"time"

	"netagent/internal/nettest"
	. "netagent/pkg/netutil"
	"netagent/pkg/netutil/spec"
)

// itemPlans makes plans from choices. Each item is absent, or has one of a few forms, which may clash with others'.
type itemPlans struct {
	ns           spec.Namespace
	inner, outer spec.Link
	choices      [5][12]int
	farEnds      int
}

func newItemPlans(h rig) *itemPlans {
	return &itemPlans{ns: h.namespace(), inner: newPort("qr-", "a", "10.0.0.1/24", "2001:db8::1/64"), outer: newPort("qg-", "b", "203.0.113.2/24")}
}

func (s *itemPlans) plan() spec.Plan {
	plan := spec.Plan{Namespace: s.ns, Links: []spec.Link{s.inner, s.outer}, Firewall: spec.Firewall{Prefix: "neutron-l3-agent"}}
	for kind, choices := range s.choices {
		for n, form := range choices {
			if form == 0 {
				continue
			}
			fixed, floating := cidr(fmt.Sprintf("10.0.0.%d/32", 10+n/2)), cidr(fmt.Sprintf("203.0.113.%d/32", 10+n/2))
			switch kind {
			case 0:
				link := &plan.Links[form%2]
				link.Addresses = append(slices.Clip(link.Addresses), floating)
			case 1:
				address := []netip.Addr{fixed.Addr(), ip(fmt.Sprintf("2001:db8::%d", 10+n))}[form%2]
				plan.Neighbours = append(plan.Neighbours, spec.Neighbour{Device: s.inner.Name, Address: address, MAC: [6]byte{2, 5: byte(form)}})
			case 2:
				route := via(fmt.Sprintf("198.18.0.%d/32", n*3/4), fmt.Sprint("10.0.0.", 100+form))
				route.Table = uint32(form % 2 * 16)
				plan.Routes = append(plan.Routes, route)
			case 3:
				plan.Rules = append(plan.Rules, spec.Rule{Priority: uint32(40000 + n/4), Source: fixed, Table: uint32(16 + form%2)})
			case 4:
				plan.Firewall.IPv4 = append(plan.Firewall.IPv4,
					spec.FirewallRule{Table: spec.NAT, Chain: "PREROUTING", Match: spec.Match{Destination: floating}, Target: spec.DNAT{To: fixed.Addr()}})
			}
		}
	}
	if s.choices[2][0] == 3 {
		// It draws the next hops of routes that stay as they are.
		plan.Routes = append(plan.Routes, spec.Route{Destination: cidr("10.0.0.100/31"), Device: s.outer.Name})
	}
	for n := range s.farEnds {
		name, table := fmt.Sprint("fpr-", n), uint32(100+n)
		plan.Links = append(plan.Links, spec.Link{Name: name, MTU: 1400, Addresses: cidrs(fmt.Sprintf("169.254.%d.1/31", n))})
		plan.Neighbours = append(plan.Neighbours, spec.Neighbour{Device: name, Address: ip(fmt.Sprintf("169.254.%d.0", n)), MAC: [6]byte{2, 5: 9}})
		plan.Routes = append(plan.Routes, via(fmt.Sprintf("198.19.0.%d/32", n), fmt.Sprintf("169.254.%d.0", n)),
			spec.Route{Destination: cidr("::/0"), Via: []netip.Addr{ip("2001:db8::2")}, Table: table})
		plan.Rules = append(plan.Rules, spec.Rule{Priority: table, InputDevice: name, Table: table}, spec.Rule{Priority: table, InputDevice: name, IPv6: true, Table: table})
	}
	return plan
}

func TestAComparisonAfterAnyPatchesFindsNothing(t *testing.T) {
	h := startHost(t, Options{Driver: LinuxBridge})
	plans, elsewhere := newItemPlans(h), nettest.NewPlace(t)
	drifts, _ := h.watch(plans.ns)
	h.apply(plans.plan())
	random := rand.New(rand.NewPCG(1, 0))
	const steps = 300
	patches := 0
	for step := range steps {
		for range 1 + random.IntN(3) {
			plans.choices[random.IntN(len(plans.choices))][random.IntN(len(plans.choices[0]))] = max(0, random.IntN(6)-2)
		}
		newLink := step%50 == 0
		if newLink {
			elsewhere.Sh(t, "ip link add rfp-%d up type veth peer name fpr-%[1]d netns %s", plans.farEnds, plans.ns)
			plans.farEnds++
		}
		plan := plans.plan()
		changes, done := h.Patch(t.Context(), plan)
		if done {
			patches++
		} else {
			h.apply(plan)
		}
		if left, err := h.Diff(t.Context(), plan); err != nil || len(left) > 0 {
			t.Fatalf("step %d: after %v, a comparison finds %v, %v", step, changes, left, err)
		}
		if drifts.Swap(0) > 0 && !newLink {
			t.Fatalf("step %d: %v counts as drift", step, changes)
		}
	}
	if patches < steps/2 {
		t.Errorf("only %d of %d steps were patches", patches, steps)
	}
}

func TestAPatchPromptsNoComparisonAndHidesNoDamage(t *testing.T) {
	h := startHost(t, Options{Driver: LinuxBridge}, func(h *Host) { h.SetSweepInterval(time.Hour) })
	plans := newItemPlans(h)
	plans.inner.Addresses = plans.inner.Addresses[:1]
	without := plans.plan()
	for kind := range 4 {
		plans.choices[kind][0] = 2
	}
	with := plans.plan()
	h.apply(without)
	if _, done := h.Patch(t.Context(), with); done {
		t.Fatal("a namespace that nobody watches was patched")
	}
	_, await := h.watch(plans.ns)
	patch := func(plan spec.Plan) {
		t.Helper()
		if changes, done := h.Patch(t.Context(), plan); !done || len(changes) != 4 {
			t.Fatalf("the patch made %v, and is done: %t", changes, done)
		}
	}
	// The kernel may still tell of the new devices.
	nettest.Eventually(t, "patches leave the namespace clean", func() bool {
		h.quiet(plans.ns)
		patch(with)
		patch(without)
		nettest.Eventually(t, "their notices are read", func() bool { return !h.ExpectsNotices(plans.ns) })
		return !h.IsDirty(plans.ns)
	})

	for _, damage := range []string{
		"address del 203.0.113.10/32 dev " + plans.inner.Name, "neigh del 10.0.0.10 dev " + plans.inner.Name, "route del 198.18.0.0", "rule del priority 40000",
	} {
		patch(with)
		in(plans.ns).Sh(t, "ip %s", damage)
		await(damage)
		if _, done := h.Patch(t.Context(), with); done {
			t.Errorf("after ip %s, a patch stood in for the repair", damage)
		}
		h.apply(without)
		h.quiet(plans.ns)
	}
}
