//go:build e2e

// Package upgrade moves a host from the released build to this one, and back.
package upgrade

import (
	"os"
	"testing"
	"time"

	"netagent/test/internal/kit"
)

func TestMain(m *testing.M) { kit.Main(m, kit.Lab{}) }

func TestUpgradeAndDowngrade(t *testing.T) {
	kit.BeyondStock(t)
	released, current := os.Getenv("NETAGENT_RELEASED"), os.Getenv("NETAGENT")
	if released == "" {
		t.Fatal("NETAGENT_RELEASED must name the binary: run `make real-upgrade`")
	}
	t.Run("native", func(t *testing.T) { upgradeAndDowngrade(t, released, current, kit.Native) })
	t.Run("dnsmasq", func(t *testing.T) { upgradeAndDowngrade(t, released, current, kit.Dnsmasq) })
}

func upgradeAndDowngrade(t *testing.T, released, current, driver string) {
	const prefix6 = "2001:db8:40::/64"
	t.Setenv("NETAGENT", released)
	host := kit.Begin(t, kit.Netagent, driver)
	kit.Nova(t)
	tenant := kit.NewTenant(t, kit.RouterKind{}, host, "10.40.0.0/24", prefix6)
	pings := kit.Outside.Watch(t, tenant.Floating.Address)
	uncut := kit.Outside.Flow(t, tenant.Floating.Address)
	expectAtWork := func(step, binary string, guestServices int) {
		t.Helper()
		running, err := os.Readlink(host.Process("exe"))
		kit.Check(t, err)
		kit.Check(t, kit.Expect(running, binary))
		host.AwaitGuestServices(t, guestServices)
		tenant.AwaitServed(t, prefix6)
		tenant.Guest.AwaitIdentified(t)
		tenant.Grow(t)
		host.AwaitNoDiff(t)
		pings.NoneLost(t, step)
	}
	expectAtWork("the released build", released, 0)

	// Without the broker, this build knows only what the released one has saved.
	endOutage := kit.Outage(t, "broker")
	host.Stop(t)
	t.Setenv("NETAGENT", current)
	host.Start(t, kit.Netagent, driver)
	tenant.AwaitServed(t, prefix6)
	since := time.Now()
	endOutage()
	host.AwaitAgents(t, kit.Netagent, since)
	expectAtWork("the upgrade", current, 1)

	// The released build knows of no guest-services process, and needs its ports.
	host.Stop(t)
	kit.Check(t, kit.Expect(len(host.GuestServices(t)), 1))
	t.Setenv("NETAGENT", released)
	host.Switch(t, kit.Netagent, driver)
	expectAtWork("the downgrade", released, 0)
	kit.Check(t, kit.Expect(host.Sh(t, "find %s -name '*.rejected'", kit.Path(host.Name, "state")), ""))
	uncut()
}
