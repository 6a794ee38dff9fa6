//go:build e2e

package kernel

import (
	"os"
	"testing"
	"time"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/agents"

	"netagent/test/internal/kit"
)

// awaitStock is kit.Await for what Python does in the emulated machine.
func awaitStock(t *testing.T, what string, probe func() error) {
	t.Helper()
	began := time.Now()
	for probe() != nil && time.Since(began) < 10*time.Minute {
		time.Sleep(2 * time.Second)
	}
	kit.Await(t, what, probe)
	t.Logf("%s, after %s", what, time.Since(began).Round(time.Second))
}

// startStockL3 leaves the other two agents out, as each takes minutes to start.
func startStockL3(t *testing.T, host kit.Host) {
	kit.Check(t, os.WriteFile(kit.Path(host.Name, "extra.ini"), []byte(slowSwitch+"\n"), 0o644))
	argv := []string{"neutron-l3-agent", "--log-file", kit.Path("log", host.Name+"-l3.log")}
	for _, file := range []string{"neutron.conf", "l3_agent.ini", "as-root.ini", "extra.ini"} {
		argv = append(argv, "--config-file", kit.Path(host.Name, file))
	}
	host.Background(t, argv...)
}

func TestAgainstTheStockAgent(t *testing.T) {
	ours, theirs := kit.Hosts()[0], kit.Hosts()[1]
	startStockL3(t, theirs)
	ours.Switch(t, kit.Netagent, kit.Native, slowSwitch)
	near := kit.NewSite(t, kit.RouterKind{}, ours, "10.74.0.0/24")
	far := kit.NewSite(t, kit.RouterKind{}, ours, "10.74.1.0/24")
	awaitStock(t, "the stock L3 agent reports", func() error {
		options := agents.ListOpts{Host: theirs.Name, AgentType: "L3 agent"}
		return kit.Expect(len(kit.All(t, agents.List(kit.API, options), agents.ExtractAgents)), 1)
	})
	near.Router.MoveTo(t, ours)
	far.Router.MoveTo(t, theirs)
	far.Dial(t, near, kit.TunnelOptions{})
	toStock := near.Dial(t, far, kit.TunnelOptions{})
	awaitStock(t, "the stock agent starts charon", func() error {
		_, err := os.Stat(kit.Path(theirs.Name, "state", "ipsec", far.Router.ID, "var", "run", "charon.pid"))
		return err
	})
	toStock.AwaitStatus(t, "ACTIVE")
	near.AwaitTunnel(t, far)
	mustCarry(t, ours.Namespace("qrouter-"+near.Router.ID), "esp")
}
