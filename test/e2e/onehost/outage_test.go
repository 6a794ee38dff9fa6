//go:build e2e

package onehost

import (
	"errors"
	"strings"
	"testing"
	"time"

	"netagent/test/internal/kit"
)

// awaitCause waits until a subcommand fails and names a cause.
func awaitCause(t *testing.T, host kit.Host, cause string, args ...string) {
	t.Helper()
	kit.Await(t, "netagent "+args[0]+" names the cause: "+cause, func() error {
		output, code := host.Ask(t, args...)
		if code == 0 || !strings.Contains(output, cause) {
			return errors.New(output)
		}
		return nil
	})
}

func TestRestartWithBrokerAndServerDown(t *testing.T) {
	const prefix6 = "2001:db8:20::/64"
	host := kit.Begin(t, kit.UnderTest(), kit.Native)
	tenant := kit.NewTenant(t, kit.RouterKind{}, host, "10.20.0.0/24", prefix6)
	tenant.AwaitServed(t, prefix6)
	pings := kit.Outside.Watch(t, tenant.Floating.Address)

	endOutage := kit.Outage(t, "broker", "server")
	for signal, stop := range map[string]func(testing.TB){"SIGKILL": host.Kill, "SIGTERM": host.Stop} {
		stop(t)
		if kit.UnderTest() == kit.Netagent {
			tenant.AwaitServed(t, prefix6)
			// From here on, only the saved state knows the tenant.
			host.Order(t, "release")
			host.AwaitGuestServices(t, 0)
		}
		start := time.Now()
		host.Start(t, kit.UnderTest(), kit.Native)
		kit.Await(t, "DNS answers", tenant.Guest.ResolvesItself)
		t.Logf("after %s, DNS answers %s from the start", signal, time.Since(start).Round(time.Millisecond))
		tenant.AwaitServed(t, prefix6)
	}
	if kit.UnderTest() == kit.Netagent {
		// This agent finds a predecessor, which serves until the server has been heard.
		host.Stop(t)
		host.Start(t, kit.Netagent, kit.Native)
		awaitCause(t, host, "broker", "status")
		awaitCause(t, host, "broker", "explain", tenant.Guest.Address.String())
		tenant.AwaitServed(t, prefix6)
	}

	endOutage()
	tenant.Grow(t)
	if kit.UnderTest() == kit.Netagent {
		host.AwaitGuestServices(t, 1)
	}
	pings.NoneLost(t, "the outage")
}

func TestOpenVSwitchRestarts(t *testing.T) {
	host := kit.Begin(t, kit.UnderTest(), kit.Native)
	tenant := kit.NewTenant(t, kit.RouterKind{}, host, "10.21.0.0/24")

	// The userspace datapath forwards nothing while its database is away, so this judges the devices and not a ping.
	t.Run("ovsdb-server", func(t *testing.T) {
		devices := func() string {
			return host.Sh(t, "ip -n qrouter-%s -4 -o address; ip -n qdhcp-%s -4 -o address", tenant.Router.ID, tenant.Network.ID)
		}
		before, log := devices(), kit.Follow("host1-netagent")
		endOutage := kit.Outage(t, "host1-ovsdb")
		late := kit.NewNetwork(t, "10.22.0.0/24")
		if kit.UnderTest() == kit.Netagent {
			kit.Await(t, "the log names the cause", func() error { return log.Says("OVSDB is unreachable at") })
			host.AwaitExplanation(t, "wiring-unknown", "OVSDB is unreachable", tenant.Guest.Port.ID)
			host.AwaitExplanation(t, "wiring-unknown", "OVSDB is unreachable", tenant.Floating.Address.String())
		}
		endOutage()
		kit.NewGuest(t, late, host).Boot(t)
		tenant.Guest.AwaitLease(t)
		kit.Outside.AwaitReach(t, tenant.Floating.Address, kit.OutsideAddress)
		kit.Check(t, kit.Expect(devices(), before))
	})

	// On the userspace datapath all traffic stops with ovs-vswitchd, and internal ports have to be plugged anew.
	t.Run("ovs-vswitchd", func(t *testing.T) {
		kit.BeyondStock(t)
		// A running L2 agent does not always put its flows back, least of all just after ovsdb-server's restart.
		kit.Outage(t, "host1-vswitchd", "host1-l2")()
		kit.Outside.AwaitReach(t, tenant.Floating.Address, kit.OutsideAddress)
		tenant.Guest.AwaitLease(t)
		kit.Await(t, "DNS answers", tenant.Guest.ResolvesItself)
		tenant.Grow(t)
		host.AwaitNoDiff(t)
	})
}

func TestFullDisk(t *testing.T) {
	kit.BeyondStock(t)
	host := kit.Begin(t, kit.Netagent, kit.Native)
	state := kit.Path(host.Name, "state")
	host.Stop(t)
	host.Sh(t, "mount -t tmpfs -o size=1m,mode=755,uid=$(id -u neutron),gid=$(id -g neutron) tmpfs %s", state)
	t.Cleanup(func() {
		host.Stop(t)
		host.Sh(t, "umount %s", state)
	})
	host.Switch(t, kit.Netagent, kit.Native)
	tenant := kit.NewTenant(t, kit.RouterKind{}, host, "10.23.0.0/24")
	pings := kit.Outside.Watch(t, tenant.Floating.Address)

	log := kit.Follow("host1-netagent")
	host.Sh(t, "! head -c 2M /dev/zero >%s/filler", state)
	guest := tenant.Grow(t)
	late := kit.NewTenant(t, kit.RouterKind{}, host, "10.24.0.0/24")
	kit.Await(t, "the log names the cause", func() error { return log.Says("no space left") })
	// At most once for each of two networks and two routers.
	if lines := log.Lines("no space left"); len(lines) > 4 {
		t.Errorf("the log repeats itself:\n%s", strings.Join(lines, "\n"))
	}
	tenant.Guest.AwaitLease(t)

	host.Sh(t, "rm %s/filler", state)
	for _, news := range []string{guest.Port.ID, late.Guest.Port.ID, late.Router.ID} {
		kit.Await(t, "saved state catches up", func() error {
			_, err := host.Try("grep -rq %s %s/netagent", news, state)
			return err
		})
	}
	host.AwaitIdle(t)
	pings.NoneLost(t, "with the disk full")
}

func TestExplainsAPortOnTheDeadVLAN(t *testing.T) {
	kit.BeyondStock(t)
	host := kit.Begin(t, kit.Netagent, kit.Native)
	// Only the L2 agent takes a port off the dead VLAN.
	resume := kit.PauseL2(t, host)
	guest := kit.NewGuest(t, kit.NewNetwork(t, "10.25.0.0/24"), host)
	awaitCause(t, host, "dead VLAN", "explain", guest.Port.MACAddress)

	resume()
	guest.Boot(t)
	host.Order(t, "explain", guest.Port.MACAddress, guest.Resolver().String())
}
