package netutil_test

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	. "netagent/pkg/netutil"
	"netagent/pkg/netutil/spec"
)

const chainPrefix = "neutron-l3-agent"

// bothBackEnds runs a test with a host that writes with one back end and never sweeps.
func bothBackEnds(t *testing.T, test func(t *testing.T, h rig, own, other string)) {
	for own, other := range map[string]string{"-nft": "-legacy", "-legacy": "-nft"} {
		t.Run(own[1:], func(t *testing.T) { test(t, startHostOn(t, own), own, other) })
	}
}

func startHostOn(t *testing.T, variant string) rig {
	return startHost(t, Options{Driver: OwnBridges}, func(h *Host) {
		h.SetSweepInterval(time.Hour)
		h.UseIptables(variant)
	})
}

// guardedPlan has a drop in each family, and a floating IP 203.0.113.N for 10.0.0.N.
func guardedPlan(ns spec.Namespace, hosts ...int) spec.Plan {
	drop := spec.FirewallRule{Table: spec.Filter, Chain: "INPUT", Match: spec.Match{Protocol: 6, Ports: spec.Ports{First: 9697}}, Target: spec.Drop{}}
	rules := []spec.FirewallRule{drop}
	for _, n := range hosts {
		floating, fixed := fmt.Sprint("203.0.113.", n), fmt.Sprint("10.0.0.", n)
		rules = append(rules,
			spec.FirewallRule{Table: spec.NAT, Chain: "PREROUTING", Match: spec.Match{Destination: cidr(floating + "/32")}, Target: spec.DNAT{To: ip(fixed)}},
			spec.FirewallRule{Table: spec.NAT, Chain: "snat", Match: spec.Match{Source: cidr(fixed + "/32")}, Target: spec.SNAT{To: ip(floating)}})
	}
	return spec.Plan{Namespace: ns, Firewall: spec.Firewall{Prefix: chainPrefix, IPv4: rules, IPv6: []spec.FirewallRule{drop}}}
}

func savedRules(t *testing.T, ns spec.Namespace, variant string) string {
	return in(ns).Sh(t, "(iptables%[1]s-save; ip6tables%[1]s-save) 2>/dev/null | grep -e ^-A -e ^:neutron | sort", variant)
}

// trackFloating makes the entry of an inbound flow to each floating IP.
func trackFloating(t *testing.T, ns spec.Namespace, hosts ...int) {
	for _, n := range hosts {
		in(ns).Sh(t, "conntrack -I -p udp -t 600 -s 192.0.2.1 -d 203.0.113.%[1]d --sport 1 --dport 7 "+
			"-r 10.0.0.%[1]d -q 192.0.2.1 --reply-port-src 7 --reply-port-dst 1", n)
	}
}

func trackedFlows(t *testing.T, ns spec.Namespace) string { return in(ns).Sh(t, "conntrack -L") }

func TestAChangedFirewallIsNoticedWithoutASweep(t *testing.T) {
	bothBackEnds(t, func(t *testing.T, h rig, own, _ string) {
		damages := []string{
			"iptables%s -F", "ip6tables%s -F INPUT", "iptables%s -t nat -F",
			// The table keeps its size.
			"iptables%s -R neutron-l3-agent-INPUT 1 -p tcp --dport 9698 -j DROP",
		}
		var plans []spec.Plan
		var awaits []func(string)
		for range damages {
			plan := guardedPlan(h.namespace(), 10)
			_, await := h.watch(plan.Namespace)
			h.apply(plan)
			plans, awaits = append(plans, plan), append(awaits, await)
		}
		before := savedRules(t, plans[0].Namespace, own)

		bystander := guardedPlan(h.namespace(), 10)
		calls, _ := h.watch(bystander.Namespace)
		h.apply(bystander)
		h.apply(guardedPlan(bystander.Namespace, 11))
		mustPing(t, bystander.Namespace, "127.0.0.1") // moves the counters

		for i, damage := range damages {
			in(plans[i].Namespace).Sh(t, damage, own)
		}
		for i, damage := range damages {
			awaits[i](damage)
			h.apply(plans[i])
			if after := savedRules(t, plans[i].Namespace, own); after != before {
				t.Errorf("after %s:\n%s", damage, after)
			}
		}
		h.quiet(bystander.Namespace)
		if calls.Load() > 0 {
			t.Error("own writes or traffic counted as drift")
		}
	})
}

func TestAFlushWhileTheNamespaceIsBusyIsNotForgotten(t *testing.T) {
	h := startHostOn(t, "-nft")
	plan, witness := guardedPlan(h.namespace()), guardedPlan(h.namespace())
	h.apply(plan)
	h.apply(witness)
	_, await := h.watch(plan.Namespace)
	_, awaitWitness := h.watch(witness.Namespace)
	h.quiet(plan.Namespace)
	release := h.Occupy(plan.Namespace)
	in(plan.Namespace).Sh(t, "nft flush ruleset")
	in(witness.Namespace).Sh(t, "nft flush ruleset")
	awaitWitness("the later flush")
	release()
	await("the flush")
}

func TestARuleThatIsolatesAndCannotBeRenderedCommitsNothing(t *testing.T) {
	h := startHostOn(t, "-nft")
	good := guardedPlan(h.namespace(), 10)
	h.apply(good)
	before := savedRules(t, good.Namespace, "-nft")
	for name, bad := range map[string]spec.FirewallRule{
		"drop":      {Table: spec.Filter, Chain: "INPUT", Match: spec.Match{In: "no such name"}, Target: spec.Drop{}},
		"jump":      {Table: spec.Filter, Chain: "INPUT", Target: spec.Jump{Chain: "a b"}},
		"no target": {Table: spec.Filter, Chain: "INPUT"},
	} {
		plan := guardedPlan(good.Namespace, 11)
		plan.Firewall.IPv6 = []spec.FirewallRule{bad}
		if changes, err := h.Apply(t.Context(), plan); err == nil || errors.As(err, new(*spec.ItemError)) || len(changes) > 0 {
			t.Errorf("%s: changes %v, error %v", name, changes, err)
		}
		if after := savedRules(t, good.Namespace, "-nft"); after != before {
			t.Fatalf("%s: the rules became:\n%s", name, after)
		}
	}
}

func TestATakeoverClearsTheOtherBackEnd(t *testing.T) {
	bothBackEnds(t, func(t *testing.T, h rig, own, other string) {
		ns, stock := h.namespace(), startHostOn(t, other)
		stock.apply(guardedPlan(ns, 10, 11))
		const foreign = "-A FORWARD -s 192.0.2.9/32 -j DROP"
		in(ns).Sh(t, "iptables%s %s", other, foreign)
		// A stock agent keeps no files of ours.
		box.Sh(t, "rm /run/netagent-firewall/%s.*", ns)
		trackFloating(t, ns, 10, 11)

		unsound := guardedPlan(ns, 10)
		unsound.Firewall.IPv4 = append(unsound.Firewall.IPv4, spec.FirewallRule{Table: spec.Filter, Chain: "INPUT", Target: spec.Jump{Chain: "INPUT"}})
		if _, err := h.Apply(t.Context(), unsound); err == nil {
			t.Fatal("the kernel took a loop")
		}
		wantText(t, savedRules(t, ns, other), "--dport 9697 -j DROP", "203.0.113.11")

		plan := guardedPlan(ns, 10)
		planned, err := h.Diff(t.Context(), plan)
		if err != nil {
			t.Fatal(err)
		}
		wantText(t, fmt.Sprint(planned), "remove firewall iptables"+other+" -t nat -A neutron-l3-agent-PREROUTING -d 203.0.113.11/32",
			"remove firewall ip6tables"+other+" -t filter")
		if made := h.apply(plan); !slices.Equal(planned, made) {
			t.Errorf("diff told %v, and apply made %v", planned, made)
		}
		if left := savedRules(t, ns, other); left != foreign {
			t.Errorf("the other back end has:\n%s", left)
		}
		wantText(t, savedRules(t, ns, own), "203.0.113.10", "!203.0.113.11")
		wantText(t, trackedFlows(t, ns), "203.0.113.10", "!203.0.113.11")
	})
}

func TestAChangeOfBackEndLosesNoPacket(t *testing.T) {
	hosts := []rig{startHostOn(t, "-legacy"), startHostOn(t, "-nft")}
	h := hosts[0]
	router := guardedPlan(h.namespace(), 10)
	router.Sysctls = []spec.Sysctl{{Path: "ipv4/ip_forward", Value: 1}}
	router.Links = []spec.Link{newPort("qr-", "moved-in", "10.0.0.1/24"), newPort("qg-", "moved-out", "203.0.113.10/24")}
	scope := spec.Mark{Value: 0x4000000, Mask: 0xffff0000}
	router.Firewall.IPv4 = append(router.Firewall.IPv4,
		spec.FirewallRule{Table: spec.Mangle, Chain: "PREROUTING", Target: spec.SetMark(scope)},
		spec.FirewallRule{Table: spec.Filter, Chain: "FORWARD", Match: spec.Match{NotMark: scope}, Target: spec.Drop{}})
	guest := spec.Plan{Namespace: h.namespace(), Links: []spec.Link{newPort("ns-", "moved-in", "10.0.0.10/24")}, Routes: []spec.Route{via("0.0.0.0/0", "10.0.0.1")}}
	outside := spec.Plan{Namespace: h.namespace(), Links: []spec.Link{newPort("ns-", "moved-out", "203.0.113.1/24")}}
	for _, plan := range []spec.Plan{router, guest, outside} {
		h.apply(plan)
	}
	mustPing(t, guest.Namespace, "203.0.113.1")

	moved := make(chan error, 1)
	go func() {
		_, there := hosts[1].Apply(t.Context(), router)
		_, back := hosts[0].Apply(t.Context(), router)
		moved <- errors.Join(there, back)
	}()
	// Each ping is a new flow, which meets the nat tables. The outside has no route to the guest's own address.
	for len(moved) == 0 {
		if output, err := in(guest.Namespace).Try("for i in $(seq 20); do ping -q -c1 -W20 203.0.113.1; done"); err != nil {
			t.Errorf("%v\n%s", err, output)
		}
	}
	if err := <-moved; err != nil {
		t.Fatal(err)
	}
	wantText(t, savedRules(t, router.Namespace, "-nft"), "!neutron")
}

func TestTheOtherBackEndsProgramsAreNeededOnlyForItsRules(t *testing.T) {
	bothBackEnds(t, func(t *testing.T, h rig, own, other string) {
		clean, mixed := guardedPlan(h.namespace(), 10), guardedPlan(h.namespace(), 10)
		startHostOn(t, other).apply(mixed)
		box.Sh(t, "ip netns add %[1]s; ip netns exec %[1]s iptables%s -A FORWARD -j DROP", clean.Namespace, other)
		dir := t.TempDir()
		box.Sh(t, "for p in $(which sh ip iptables%[1]s iptables%[1]s-save iptables%[1]s-restore ip6tables%[1]s-save ip6tables%[1]s-restore); do ln -s $p %s; done", own, dir)
		t.Setenv("PATH", dir)
		h.apply(clean)
		mixed.Links = []spec.Link{newPort("qr-", "mixed", "10.0.0.1/24")}
		_, err := h.Apply(t.Context(), mixed)
		if !errors.Is(err, exec.ErrNotFound) || !errors.As(err, new(*spec.ItemError)) || !strings.Contains(err.Error(), "iptables"+other+"-save") {
			t.Errorf("got %v", err)
		}
		wantText(t, in(mixed.Namespace).Sh(t, "ip address; iptables%s-save", own), "10.0.0.1/24", "203.0.113.10")
	})
}

func TestFlowsEndAfterAKillBetweenTheCommitAndTheirDeletion(t *testing.T) {
	const victimVariable = "NETAGENT_TEST_VICTIM"
	if own, ns, isVictim := strings.Cut(os.Getenv(victimVariable), " "); isVictim {
		plan := guardedPlan(spec.Namespace(ns), 10, 12)
		changes, err := startHostOn(t, own).Apply(t.Context(), plan)
		t.Fatalf("still alive after %v, %v", changes, err)
	}
	name := t.Name()
	bothBackEnds(t, func(t *testing.T, h rig, own, _ string) {
		ns := h.namespace()
		h.apply(guardedPlan(ns, 10, 11))
		box.Sh(t, "rm /run/netagent-firewall/%s.*", ns) // as after a stock agent
		trackFloating(t, ns, 10, 11)
		in(ns).Sh(t, "conntrack -I -p udp -t 600 -s 192.0.2.1 -d 203.0.113.12 --sport 1 --dport 7")

		dir, program := t.TempDir(), "iptables"+own+"-restore"
		script := fmt.Sprintf("#!/bin/sh\n%s \"$@\" && kill -KILL $PPID\n", box.Sh(t, "which %s", program))
		if err := os.WriteFile(filepath.Join(dir, program), []byte(script), 0o755); err != nil {
			t.Fatal(err)
		}
		victim := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+name+"$")
		victim.Env = append(os.Environ(), "PATH="+dir+":"+os.Getenv("PATH"), fmt.Sprintf("%s=%s %s", victimVariable, own, ns))
		if output, _ := victim.CombinedOutput(); victim.ProcessState.Exited() {
			t.Fatalf("%s", output)
		}
		wantText(t, trackedFlows(t, ns), "203.0.113.11", "203.0.113.12")

		if changes := startHostOn(t, own).apply(guardedPlan(ns, 10, 12)); len(changes) > 0 {
			t.Errorf("the commit had not been made: %v", changes)
		}
		wantText(t, trackedFlows(t, ns), "203.0.113.10", "!203.0.113.11", "!203.0.113.12")

		// The duty is done, so the next start looks at no flow.
		trackFloating(t, ns, 11)
		startHostOn(t, own).apply(guardedPlan(ns, 10, 12))
		wantText(t, trackedFlows(t, ns), "203.0.113.11")
	})
}

func TestFlowsEndWithAMappingThatSomeoneElseRemoved(t *testing.T) {
	bothBackEnds(t, func(t *testing.T, h rig, own, _ string) {
		ns := h.namespace()
		h.apply(guardedPlan(ns, 10, 11))
		trackFloating(t, ns, 10, 11)
		in(ns).Sh(t, "iptables%s -t nat -F", own)
		startHostOn(t, own).apply(guardedPlan(ns, 10))
		wantText(t, trackedFlows(t, ns), "203.0.113.10", "!203.0.113.11")
	})
}

func TestFlowsOfARemovedAddressEndAfterAKill(t *testing.T) {
	h := startHostOn(t, "-nft")
	plan := guardedPlan(h.namespace())
	plan.Links = []spec.Link{newPort("qg-", "killed", "10.0.0.1/24", "10.0.0.2/32"), newPort("qr-", "killed", "10.1.0.3/24")}
	h.apply(plan)
	in(plan.Namespace).Sh(t, "for to in 10.0.0.1 10.0.0.2 10.1.0.3; do conntrack -I -p udp -t 600 -s 192.0.2.1 -d $to --sport 1 --dport 7; done")
	plan.Links = []spec.Link{plan.Links[0]}
	plan.Links[0].Addresses = cidrs("10.0.0.1/24")
	if err := h.ApplyUntilTheFlows(t.Context(), plan); err != nil {
		t.Fatal(err)
	}
	wantText(t, trackedFlows(t, plan.Namespace), "10.0.0.2", "10.1.0.3")
	if changes := startHostOn(t, "-nft").apply(plan); len(changes) > 0 {
		t.Errorf("the addresses had not gone: %v", changes)
	}
	wantText(t, trackedFlows(t, plan.Namespace), "10.0.0.1", "!10.0.0.2", "!10.1.0.3")
}

func TestAPlanWhoseFiltersCannotBeWrittenLeavesTheLastGoodRules(t *testing.T) {
	bothBackEnds(t, func(t *testing.T, h rig, own, _ string) {
		for name, bad := range map[string]spec.FirewallRule{
			"invalid": {Table: spec.Filter, Chain: "INPUT", Match: spec.Match{In: "no such name"}, Target: spec.Drop{}},
			"refused": {Table: spec.Filter, Chain: "INPUT", Target: spec.Jump{Chain: "INPUT"}},
		} {
			good := guardedPlan(h.namespace(), 10)
			h.apply(good)
			before := savedRules(t, good.Namespace, own)
			plan := guardedPlan(good.Namespace, 11)
			// The old filters would read this mark in their own way.
			mark := spec.FirewallRule{Table: spec.Mangle, Chain: "PREROUTING", Target: spec.SetMark{Value: 0x4010000, Mask: 0xffff0000}}
			plan.Firewall.IPv4 = append(plan.Firewall.IPv4, mark, bad)
			for _, damage := range []string{"true", "iptables" + own + " -F; ip6tables" + own + " -F"} {
				in(good.Namespace).Sh(t, "%s", damage)
				if _, err := h.Apply(t.Context(), plan); err == nil || errors.As(err, new(*spec.ItemError)) {
					t.Errorf("%s, after %q: error %v", name, damage, err)
				}
				if after := savedRules(t, good.Namespace, own); after != before {
					t.Errorf("%s, after %q, the rules became:\n%s", name, damage, after)
				}
			}
		}
	})
}
