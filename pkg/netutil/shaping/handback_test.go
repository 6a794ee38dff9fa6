package shaping

import (
	"regexp"
	"strings"
	"testing"

	"netagent/pkg/netutil/spec"
)

// stockFilterID finds the gateway's filter under a parent by the command and the words that the stock agent goes by.
func (l limitLab) stockFilterID(t *testing.T, parent string) (ids []string) {
	listed := l.router.Sh(t, "tc -p -s -d filter show dev qg-1 parent %s prio 1", parent)
	for _, filter := range strings.Split(listed, "filter protocol ip u32 ") {
		if id := regexp.MustCompile(`^chain \d+ fh (\w+::\w+)`).FindStringSubmatch(filter); id != nil && strings.Contains(filter, " 203.0.113.2/32") {
			ids = append(ids, id[1])
		}
	}
	return ids
}

func TestAStockAgentCanLiftALimitWithoutAHandBack(t *testing.T) {
	lab := newLimitLab(t)
	lab.apply(t, limitsBothWays...)
	for _, parent := range []string{"4e41:", "ffff:"} {
		ids := lab.stockFilterID(t, parent)
		if len(ids) != 1 {
			t.Fatalf("under %s it finds the filters %q", parent, ids)
		}
		lab.router.Sh(t, "tc filter del dev qg-1 parent %s prio 1 handle %s u32", parent, ids[0])
	}
	inbound, _ := limitPasses(t, lab.outside, "203.0.113.1", lab.router, "203.0.113.2")
	outbound, _ := limitPasses(t, lab.router, "203.0.113.2", lab.outside, "203.0.113.1")
	if !inbound || !outbound {
		t.Errorf("all passes inbound: %t, outbound: %t", inbound, outbound)
	}
}

func TestFiltersOfTheFormerPriorityAreReplaced(t *testing.T) {
	lab := newLimitLab(t)
	lab.apply(t, limitsBothWays...)
	lab.router.Sh(t, `tc filter del dev qg-1 parent 4e41:; tc filter del dev qg-1 parent ffff:
		tc filter add dev qg-1 parent 4e41: protocol ip prio 20033 u32 match ip src 203.0.113.2 flowid 4e41:7102
		tc filter add dev qg-1 parent ffff: protocol ip prio 20033 u32 match ip dst 203.0.113.2 action mirred egress redirect dev %s`, ifbName("qg-1"))
	lab.apply(t, limitsBothWays...)
	for _, parent := range []string{"4e41:", "ffff:"} {
		if all := lab.router.Sh(t, "tc filter show dev qg-1 parent %s", parent); len(lab.stockFilterID(t, parent)) != 1 || strings.Count(all, "match") != 1 {
			t.Errorf("under %s:\n%s", parent, all)
		}
	}
}

// test/real/kernel has tc police for sure, and measures the rates.
func TestAHandBackLeavesOnlyTheStockAgentsFilters(t *testing.T) {
	lab := newLimitLab(t)
	clean := lab.state(t)
	_, lacksPolice := lab.router.Try(`tc qdisc add dev qg-1 ingress; trap 'tc qdisc del dev qg-1 ingress' EXIT
		tc filter add dev qg-1 parent ffff: protocol ip u32 match ip dst 192.0.2.1 police rate 1mbit burst 1mbit drop`)
	lab.apply(t, limitsBothWays...)
	for _, wantChanges := range []int{3, 0} {
		if changes, err := HandBack(spec.Namespace(lab.router)); err != nil || len(changes) != wantChanges {
			t.Fatalf("got %v, %v", changes, err)
		}
	}
	if lacksPolice != nil {
		if lab.state(t) != clean {
			t.Errorf("left:\n%s", lab.state(t))
		}
		return
	}
	for _, parent := range []string{"4e41:", "ffff:"} {
		if all := lab.router.Sh(t, "tc filter show dev qg-1 parent %s", parent); len(lab.stockFilterID(t, parent)) != 1 || !strings.Contains(all, "rate 80Kbit burst 8000b") {
			t.Errorf("under %s:\n%s", parent, all)
		}
	}
	if left := lab.router.Sh(t, "ip -br link show type ifb; tc class show dev qg-1"); left != "" {
		t.Errorf("left:\n%s", left)
	}
}

func TestAHandBackDoublesNoFilterThatAStockAgentHasWritten(t *testing.T) {
	lab := newLimitLab(t)
	lab.apply(t, limitsBothWays...)
	// The police action is left out, as not every kernel has it.
	lab.router.Sh(t, `tc filter add dev qg-1 parent 4e41: protocol ip prio 1 u32 match ip src 203.0.113.2 flowid :1
		tc filter add dev qg-1 parent ffff: protocol ip prio 1 u32 match ip dst 203.0.113.2 flowid :1`)
	theirs := map[string]string{"4e41:": lab.stockFilterID(t, "4e41:")[1], "ffff:": lab.stockFilterID(t, "ffff:")[1]}
	if _, err := HandBack(spec.Namespace(lab.router)); err != nil {
		t.Fatal(err)
	}
	for parent, id := range theirs {
		if ids := lab.stockFilterID(t, parent); len(ids) != 1 || ids[0] != id {
			t.Errorf("under %s are %q, want %s", parent, ids, id)
		}
	}
	if left := lab.router.Sh(t, "ip -br link show type ifb; tc class show dev qg-1"); left != "" {
		t.Errorf("left:\n%s", left)
	}
}
