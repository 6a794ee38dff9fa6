package l3

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"netagent/internal/nettest"
	"netagent/pkg/inspect"
	"netagent/pkg/netutil/nud"
	"netagent/pkg/netutil/spec"
)

func describeLayout(layout inspect.Layout) string {
	var devices []string
	for _, d := range layout.Devices {
		prefix, _, _ := strings.Cut(d.Name, "-")
		devices = append(devices, fmt.Sprint(prefix, " ", d.Side, d.Subnets, d.Gateways))
	}
	return strings.Join(devices, ", ")
}

func TestADistributedRoutersLayoutHasEachNamespace(t *testing.T) {
	router := distributedRouter(1)
	agent, _ := start(t, newOptions(t, newCloud(router)))
	const want = "qr inside[10.0.0.0/24 2001:db8:1::/64] [], rfp outside[] [], sg inside[10.0.0.0/24] [], qg outside[] [203.0.113.1], fg shared-outside[] [203.0.113.1 2001:db8:ffff::1]"
	if got := describeLayout(agent.Layouts()[0]); got != want {
		t.Errorf("got %s\nwant %s", got, want)
	}
}

func TestAStandbyUsesNoGatewayAndHearsTheActivePeer(t *testing.T) {
	agent, _ := start(t, haOptions(t, newCloud(haPeer(1), haPeer(2))))
	const active, standby = "qr inside[10.0.0.0/24 2001:db8:1::/64] [], qg outside[] [203.0.113.1], ha peers[] []", "qr inside[] [], qg outside[] [], ha peers[] []"
	nettest.Eventually(t, "one peer is active, and the other hears it", func() bool {
		layouts := agent.Layouts()
		at := slices.IndexFunc(layouts, func(l inspect.Layout) bool { return describeLayout(l) == standby })
		if at < 0 || describeLayout(layouts[1-at]) != active {
			return false
		}
		own := layouts[at].Devices[2]
		peer := nud.Neighbour{Namespace: spec.Namespace(own.Namespace), Device: own.Name, Address: own.PrimaryVIP, OwnMAC: true}
		return nud.Ask(t.Context(), [][]nud.Neighbour{{peer}})[0].From != nil
	})
}
