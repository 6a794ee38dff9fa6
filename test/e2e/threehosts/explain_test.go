//go:build e2e

package threehosts

import (
	"errors"
	"slices"
	"testing"

	"netagent/test/internal/kit"
)

func awaitNextHost(t *testing.T, on, next kit.Host, subject string) {
	t.Helper()
	got := on.AwaitExplanation(t, "incomplete", "run this on "+next.Name, subject)
	kit.Check(t, kit.Expect(got.NextHost, next.Name))
}

func TestExplainNamesEachFaultAndTheNextHost(t *testing.T) {
	kit.BeyondStock(t)
	kit.Begin(t, kit.Netagent, kit.Native)

	t.Run("HA", func(t *testing.T) {
		tenant := kit.NewTenant(t, kit.RouterKind{HA: true}, computeHost(), "10.63.0.0/24")
		plain := kit.NewGuest(t, tenant.Network, computeHost()).Boot(t)
		active, standby := awaitPair(t, tenant.Router)
		awaitNextHost(t, standby, active, plain.Address.String())
		awaitNextHost(t, standby, active, tenant.Floating.Address.String())
		tenant.Host = active
		kit.Trouble{Tenant: tenant, Plain: plain, Exit: active.Namespace("qrouter-" + tenant.Router.ID)}.ExplainsFaults(t)
	})

	t.Run("distributed", func(t *testing.T) {
		tenant := &kit.Tenant{Network: kit.NewNetwork(t, "10.64.0.0/24")}
		tenant.Router = kit.NewRouter(t, kit.RouterKind{Distributed: true}, tenant.Network)
		remote, snat := kit.NewGuest(t, tenant.Network, computeHost()), "snat-"+tenant.Router.ID
		kit.Await(t, "a host does the SNAT", func() error {
			for _, tenant.Host = range networkHosts() {
				if slices.Contains(tenant.Host.Namespaces(t), snat) {
					return nil
				}
			}
			return errors.New("none has " + snat)
		})
		tenant.Guest = kit.NewGuest(t, tenant.Network, tenant.Host)
		tenant.Floating = kit.NewFloatingIP(t, tenant.Guest.Port.ID)
		plain := kit.NewGuest(t, tenant.Network, tenant.Host).Boot(t)
		tenant.Guest.Boot(t)
		remote.Boot(t)
		awaitNextHost(t, computeHost(), tenant.Host, remote.Port.DeviceID)
		awaitNextHost(t, tenant.Host, computeHost(), remote.Port.DeviceID)
		kit.Trouble{Tenant: tenant, Plain: plain, Exit: tenant.Host.Namespace(snat)}.ExplainsFaults(t)
	})
}
