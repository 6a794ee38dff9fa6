package l3

import (
	"context"
	"errors"
	"net/netip"
	"sync/atomic"
	"testing"

	"netagent/internal/nettest"
	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
)

// forgetfulCloud counts the reports of prefixes, and keeps none.
type forgetfulCloud struct {
	*cloud
	reports atomic.Int32
}

func (c *forgetfulCloud) SetDelegatedPrefixes(context.Context, map[neutron.ID]netip.Prefix) error {
	c.reports.Add(1)
	return nil
}

// The server follows each report with a notice, so one for each failed fetch would never end.
func TestAPrefixIsReportedAgainOnlyAgainstANewAnswer(t *testing.T) {
	router := plainRouter(1)
	subnet := &router.Interfaces[0].Subnets[1]
	subnet.SubnetPoolID = "prefix_delegation"
	server := &forgetfulCloud{cloud: newCloud(router)}
	options := newOptions(t, server.cloud)
	options.Server = server
	agent, _ := start(t, options)
	nettest.Eventually(t, "no apply is due", idle(agent))
	allSent := func() bool { return agent.node.reports.prefixes.Len() == 0 }
	agent.node.reports.prefixDelegated(subnet.ID, prefix("2001:db8:7::/64"))
	nettest.Eventually(t, "the prefix is reported", allSent)

	server.change(func() { server.invalid[router.ID] = errors.New("bad data") })
	server.put(agent, router)
	nettest.Eventually(t, "the router is failing", inState(agent, inspect.Failing))
	nettest.Eventually(t, "nothing is unsent", allSent)
	if reports := server.reports.Load(); reports != 1 {
		t.Fatalf("the prefix was reported %d times", reports)
	}

	server.change(func() { clear(server.invalid) })
	server.put(agent, router)
	nettest.Eventually(t, "an answer without the prefix is corrected", func() bool { return server.reports.Load() > 1 })
}
