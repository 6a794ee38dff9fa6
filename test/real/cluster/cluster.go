//go:build e2e

// Package cluster fails one of three RabbitMQ nodes under netagent. Each kind of queue needs a lab of its own, and so
// has a package below this one.
package cluster

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/agents"

	"netagent/test/internal/kit"
)

// recovery is how long after the node's failure, or netagent's start, all must work again.
const recovery = 15 * time.Second

// Neutron's own programs stay on node 1, so that their recovery is no part of what is timed. netagent gets the others.
const otherNodes = "transport_url = rabbit://lab:lab@198.51.100.1:5673,lab:lab@198.51.100.1:5674/"

// Main starts a lab with a kind of queue. Call it from TestMain.
func Main(m *testing.M, queues string) {
	if err := os.Setenv("LAB_BROKERS_LISTED", "1"); err != nil {
		panic(err)
	}
	kit.Main(m, kit.Lab{Brokers: 3, Queues: queues})
}

// FailNode kills the node in use and leaves it down, starts netagent anew, and then lets the node return.
func FailNode(t *testing.T) {
	kit.BeyondStock(t)
	log := kit.Follow("host1-netagent")
	host := kit.Begin(t, kit.Netagent, otherNodes)
	tenant := kit.NewTenant(t, kit.RouterKind{}, host, "10.1.0.0/24")
	healthy := queues(t)

	status, err := host.Control().Status(t.Context())
	kit.Check(t, err)
	node := fmt.Sprint("broker", netip.MustParseAddrPort(status.Broker.Address).Port()-5671)
	killed := time.Now()
	restore := kit.Outage(t, node)
	wantRecovery(t, tenant, "the node's failure", killed)
	awaitNoLeak(t, healthy, true)

	host.Stop(t)
	started := time.Now()
	host.Start(t, kit.Netagent, otherNodes)
	wantRecovery(t, tenant, "a start while the node is down", started)
	awaitNoLeak(t, healthy, true)

	restore()
	awaitNoLeak(t, healthy, false)
	tenant.Grow(t)
	if lines := log.Lines("another agent"); len(lines) > 0 {
		t.Errorf("netagent took the lost consumer for an agent: %s", lines[0])
	}
}

func wantRecovery(t *testing.T, tenant *kit.Tenant, event string, since time.Time) {
	t.Helper()
	passed := func(what string) {
		t.Helper()
		took := time.Since(since).Round(100 * time.Millisecond)
		t.Logf("%s after %s: %s", took, event, what)
		if took > recovery {
			t.Errorf("that is more than %s", recovery)
		}
	}
	guest := kit.NewGuest(t, tenant.Network, tenant.Host)
	kit.Await(t, "each role reports in", func() error {
		for _, agent := range kit.All(t, agents.List(kit.API, agents.ListOpts{Host: tenant.Host.Name}), agents.ExtractAgents) {
			if agent.Binary != "neutron-openvswitch-agent" && agent.HeartbeatTimestamp.Before(since) {
				return errors.New("no word from the " + agent.AgentType)
			}
		}
		return nil
	})
	passed("reports work")
	// The port turns ACTIVE only by a call of the DHCP role's.
	guest.Boot(t)
	passed("calls work, and a new port is served")
	// Once the resync is over, only the server's casts can bring news.
	tenant.Host.AwaitIdle(t)
	tenant.Grow(t)
}

// queues asks the metadata store, since list_queues leaves out or waits for the queues of a failed node.
func queues(t *testing.T) []string {
	t.Helper()
	const script = `[io:format("~s~n", [element(4, Q)]) || Q <- rabbit_amqqueue:list_names()], ok.`
	return strings.Fields(kit.Run(t, "rabbitmqctl", "eval", script))
}

// awaitNoLeak counts queues, since private ones get new names with each connection.
func awaitNoLeak(t *testing.T, healthy []string, standIns bool) {
	t.Helper()
	kit.Await(t, "there are no more queues than before", func() error {
		now := queues(t)
		allowed := len(healthy)
		if standIns && os.Getenv("LAB_QUEUES") == "durable" {
			allowed += 2 // one for each host queue
		}
		if len(now) <= allowed {
			return nil
		}
		added := slices.DeleteFunc(now, func(name string) bool { return slices.Contains(healthy, name) })
		return errors.New("new are " + strings.Join(added, " "))
	})
}
