//go:build e2e

package onehost

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/agents"

	"netagent/test/internal/kit"
)

func TestAWrongHostNameRemovesNothing(t *testing.T) {
	kit.BeyondStock(t)
	// The DHCP port's device_id follows from the first label, so this name would also replace that port.
	const wrong = "node7.example.org"
	host := kit.Begin(t, kit.Netagent, kit.Native)
	tenant := kit.NewTenant(t, kit.RouterKind{}, host, "10.14.0.0/24")
	namespaces, ownPorts := host.Namespaces(t), dhcpPorts(t, tenant.Network)
	pings := kit.Outside.Watch(t, tenant.Floating.Address)
	agentsOf := func(name string) []agents.Agent {
		return kit.All(t, agents.List(kit.API, agents.ListOpts{Host: name}), agents.ExtractAgents)
	}
	deleteAgents := func(name string) {
		for _, agent := range agentsOf(name) {
			kit.Check(t, agents.Delete(t.Context(), kit.API, agent.ID).ExtractErr())
		}
	}
	forget := func() {
		host.Sh(t, "cd %s && rm -rf netagent/routers netagent/networks netagent/*-host.json /run/netagent/*-host.json", kit.Path(host.Name, "state"))
	}
	startWrongly := func(reason string) {
		t.Helper()
		host.Start(t, kit.Netagent, kit.Native, "host = "+wrong)
		kit.Await(t, "status tells of the doubt", func() error {
			if output, code := host.Ask(t, "status"); code != 1 || !strings.Contains(output, reason) {
				return errors.New(output)
			}
			return nil
		})
		kit.Holds(t, "the namespaces stay", 3*time.Second, func() error { return kit.Expect(slices.Equal(host.Namespaces(t), namespaces), true) })
		for _, command := range []string{"resync", "diff"} {
			if output, code := host.Ask(t, command); code != 1 || !strings.Contains(output, "in doubt") {
				t.Errorf("%s: exit code %d\n%s", command, code, output)
			}
		}
	}

	host.Stop(t)
	startWrongly(`last ran here as "host1"`)
	tenant.Guest.AwaitLease(t)
	kit.Check(t, kit.Expect(len(agentsOf(wrong)), 0))

	// As on a host that only the stock agents have served.
	host.Stop(t)
	forget()
	startWrongly("the server had no")
	host.Kill(t)
	startWrongly("not proven")
	host.Stop(t)
	deleteAgents(wrong)

	// The right name is in doubt too, but the ports that are here prove it.
	forget()
	host.Sh(t, `echo '{"unproven": ["host1"]}' | tee /run/netagent/l3-host.json >/run/netagent/dhcp-host.json`)
	log := kit.Follow("host1-netagent")
	host.Switch(t, kit.Netagent, kit.Native)
	kit.Check(t, log.Says("ports that are here"))
	pings.NoneLost(t, "the starts under a wrong name")
	kit.Check(t, kit.Expect(dhcpPorts(t, tenant.Network), ownPorts))
}

func TestAConfirmedHostNameSweeps(t *testing.T) {
	kit.BeyondStock(t)
	const stale = "qrouter-11111111-1111-4111-8111-111111111111"
	host := kit.Begin(t, kit.Netagent, kit.Native)
	swept := func() error { return kit.Expect(slices.Contains(host.Namespaces(t), stale), false) }

	// An evacuated host has only what is no longer its own.
	host.Stop(t)
	host.Sh(t, "ip netns add %s", stale)
	host.Switch(t, kit.Netagent, kit.Native)
	kit.Await(t, "a known host sweeps", swept)

	host.Stop(t)
	host.Sh(t, `ip netns add %s; echo '{"host": "former"}' >/run/netagent/l3-host.json`, stale)
	host.Start(t, kit.Netagent, kit.Native)
	kit.Await(t, "the name is confirmed", func() error {
		if output, code := host.Ask(t, "confirm-host"); code != 0 {
			return errors.New(output)
		}
		return nil
	})
	kit.Await(t, "a confirmed host sweeps", swept)
}
