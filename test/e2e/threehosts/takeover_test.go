//go:build e2e

package threehosts

import (
	"slices"
	"strconv"
	"strings"
	"testing"

	"netagent/test/internal/kit"
)

// droppedByScope counts the packets that a router's address scope rules have dropped since they were written.
//
// At every start, whatever ran before it, the stock L3 agent removes these rules and writes them again: first the
// filter table, which drops unmarked packets, and some milliseconds later the mangle table, which marks them.
func droppedByScope(t *testing.T, router *kit.Router) (packets int) {
	for _, host := range kit.Hosts() {
		for _, namespace := range host.Namespaces(t) {
			if !strings.HasSuffix(namespace, router.ID) {
				continue
			}
			counters := host.Namespace(namespace).Sh(t, `iptables -nvxL neutron-l3-agent-scope | awk '$3 == "DROP" {print $1}'`)
			for counter := range strings.FieldsSeq(counters) {
				n, err := strconv.Atoi(counter)
				kit.Check(t, err)
				packets += n
			}
		}
	}
	return packets
}

// withLimits gives netagent an extension that the stock agents here lack, as few kernels of build machines have tc police.
const withLimits = "[agent]\nextensions = port_forwarding,fip_qos"

// newLimitedRouter carries no pings, since the kernel may drop a packet while a device gains or loses a qdisc.
func newLimitedRouter(t *testing.T) *kit.Router {
	network := kit.NewNetwork(t, "10.64.0.0/24")
	router := kit.NewRouter(t, kit.RouterKind{HA: true}, network)
	policy := kit.NewPolicy(t, map[string]int{"ingress": 2000, "egress": 1000})
	kit.NewFloatingIP(t, kit.NewGuest(t, network, computeHost()).Port.ID).SetPolicy(t, &policy)
	return router
}

// ownThings lists what only netagent keeps on a host.
func ownThings(t *testing.T, host kit.Host) string {
	found := host.Sh(t, "find /run/netagent %s -name 'conntrackd*'", kit.Path(host.Name, "state"))
	for _, namespace := range host.Namespaces(t) {
		found += host.Namespace(namespace).Sh(t, `for device in $(ls /sys/class/net); do tc class show dev $device; done; ip -br link show type ifb`)
	}
	if slices.Contains(host.Programs(t, ""), "conntrackd") {
		found += " a running conntrackd"
	}
	return found
}

func takeOver(t *testing.T, host kit.Host) {
	plan := host.Plan(t, kit.Native, withLimits)
	if plan.ExitCode != 0 {
		t.Errorf("the plan on %s: %+v", host.Name, plan.Resources)
	}
	host.Switch(t, kit.Netagent, kit.Native, "metrics_address = "+metricsAddressOf(host), withLimits)
	plan.CameTrue(t)
}

// handBack does what the stock agents' units do.
func handBack(t *testing.T, host kit.Host) {
	host.Stop(t)
	if kit.UnderTest() == kit.Netagent {
		before := ownThings(t, host)
		enough := strings.Contains(before, "class htb") && strings.Contains(before, "ifb-") && strings.Contains(before, "a running conntrackd")
		if !enough && host != computeHost() {
			t.Errorf("there is too little to hand back on %s: %s", host.Name, before)
		}
		output, code := host.Ask(t, "release")
		t.Logf("release on %s:\n%s", host.Name, output)
		kit.Check(t, kit.Expect(code, 0))
	}
	host.Switch(t, kit.Stock)
	kit.Check(t, kit.Expect(ownThings(t, host), ""))
}

// watchForLostVRID returns the cure for a stock agent that fetched a new HA router before it had a VRID. Such an agent
// fails on that router until it is restarted.
func watchForLostVRID(t *testing.T) (restartStuck func()) {
	var cures []func()
	for _, host := range kit.Hosts() {
		log := kit.Follow(host.Name + "-l3")
		cures = append(cures, func() {
			if log.Says("'NoneType' object has no attribute 'remove_vip_by_ip_address'") == nil {
				host.Switch(t, kit.Stock)
			}
		})
	}
	return func() {
		for _, cure := range cures {
			cure()
		}
	}
}

// One host after the other, as operators would, with an HA router and a distributed one both carrying traffic.
func TestRollingTakeoverAndHandBack(t *testing.T) {
	kit.Begin(t, kit.Stock)
	kit.Outside.Mirror(t)
	restartStuck := watchForLostVRID(t)
	limited := newLimitedRouter(t)
	ha := kit.NewTenant(t, kit.RouterKind{HA: true}, computeHost(), "10.62.0.0/24")
	distributed := kit.NewTenant(t, kit.RouterKind{Distributed: true}, computeHost(), "10.63.0.0/24")
	plain := kit.NewGuest(t, distributed.Network, computeHost()).Boot(t)
	restartStuck()
	awaitPair(t, limited)
	active, standby := awaitPair(t, ha.Router)
	kit.Await(t, "the stock agent has finished the distributed router", func() error {
		return kit.Expect(slices.Contains(computeHost().Programs(t, "qrouter-"+distributed.Router.ID), "haproxy"), true)
	})

	toHA, toDistributed := kit.Outside.Watch(t, ha.Floating.Address), kit.Outside.Watch(t, distributed.Floating.Address)
	bySNAT := plain.Watch(t, kit.OutsideAddress)
	flows := []func(){ha.Guest.Flow(t, kit.OutsideAddress), distributed.Guest.Flow(t, kit.OutsideAddress), plain.Flow(t, kit.OutsideAddress)}
	roll := func(successor kit.Agents) {
		for _, host := range []kit.Host{standby, computeHost(), active} {
			if successor == kit.Stock {
				handBack(t, host)
				continue
			}
			if host == active {
				t.Run("watching beside a stock agent", func(t *testing.T) { expectWatched(t, standby, ha, distributed) })
			}
			takeOver(t, host)
		}
		ha.Grow(t)
		distributed.Grow(t)
		now, _ := awaitPair(t, ha.Router)
		kit.Check(t, kit.Expect(now.Name, active.Name))
	}

	if kit.UnderTest() == kit.Netagent {
		roll(kit.Netagent)
		for _, pinger := range []*kit.Pinger{toHA, toDistributed, bySNAT} {
			pinger.NoneLost(t, "the takeover")
		}
	}

	roll(kit.Stock)
	toHA.NoneLost(t, "the hand-back")
	inbound, outbound := toDistributed.Loss(t), bySNAT.Loss(t)
	lost, dropped := inbound.Lost+outbound.Lost, droppedByScope(t, distributed.Router)
	t.Logf("the hand-back: %d of %d pings through the distributed router lost; the stock agent's rules dropped %d packets",
		lost, inbound.Sent+outbound.Sent, dropped)
	if lost > dropped {
		t.Errorf("pings were lost for another reason: %+v inbound, %+v outbound", inbound, outbound)
	}
	for _, uncut := range flows {
		uncut()
	}
}
