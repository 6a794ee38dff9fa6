package cli

import (
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"netagent/pkg/inspect"
)

func TestAPlanFoldsEmptyChainsAndShowsEveryRule(t *testing.T) {
	var changes []inspect.ForecastChange
	for _, change := range []string{
		"-N neutron-l3-agent-OUTPUT", "-A OUTPUT -j neutron-l3-agent-OUTPUT", "-A neutron-l3-agent-OUTPUT -j DROP", "-A neutron-l3-agent-FORWARD -j neutron-l3-agent-scope",
	} {
		changes = append(changes, inspect.ForecastChange{Namespace: "qrouter-1", Change: "remove firewall iptables -t filter " + change})
	}
	result := planResult{"net1", []inspect.Forecast{
		{Kind: "router", ID: "1", Fate: inspect.Adopt, Changes: changes}, {Kind: "network", ID: "2", Fate: inspect.Unknown, Reason: "no MAC"},
	}}
	var printed strings.Builder
	if err := show(output{Writer: &printed}, result, printPlan, nil); err != nil {
		t.Fatal(err)
	}
	const want = `NAMESPACE  CHANGE
qrouter-1  remove firewall iptables -t filter -A neutron-l3-agent-OUTPUT -j DROP
qrouter-1  remove firewall iptables -t filter -A neutron-l3-agent-FORWARD -j neutron-l3-agent-scope
qrouter-1  remove firewall: 2 empty chains and jumps to them

KIND     ID  FATE     CHANGES  REASON
router   1   adopt    4        -
network  2   unknown  0        no MAC

A takeover of net1 would adopt 1, build 0 and remove 0; 1 cannot be compared.
`
	if diff := cmp.Diff(want, printed.String()); diff != "" {
		t.Error(diff)
	}
}
