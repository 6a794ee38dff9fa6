//go:build e2e

package onehost

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/ports"

	"netagent/test/internal/kit"
)

func dhcpPorts(t *testing.T, network *kit.Network) (ids string) {
	options := ports.ListOpts{NetworkID: network.ID, DeviceOwner: "network:dhcp"}
	for _, port := range kit.All(t, ports.List(kit.API, options), ports.ExtractPorts) {
		ids += port.ID + " "
	}
	return ids
}

func awaitPrograms(t *testing.T, host kit.Host, want string) {
	t.Helper()
	kit.Await(t, "the programs in the host's namespaces", func() error {
		return kit.Expect(strings.Join(slices.Compact(host.Programs(t, "")), " "), want)
	})
}

// The stock agents run as the user neutron, and so must be able to write whatever netagent leaves.
func TestTakeoverAndHandBack(t *testing.T) {
	const prefix6 = "2001:db8:10::/64"
	host := kit.Begin(t, kit.Stock)
	kit.Nova(t)
	kit.Outside.Mirror(t)
	tenant := kit.NewTenant(t, kit.RouterKind{}, host, "10.10.0.0/24", prefix6)
	plain, mover := kit.NewGuest(t, tenant.Network, host), kit.NewGuest(t, tenant.Network, host)
	moving := kit.NewFloatingIP(t, mover.Port.ID)
	plain.Boot(t)
	mover.Boot(t).AwaitReach(t, kit.OutsideAddress, moving.Address)
	awaitPrograms(t, host, "dnsmasq haproxy radvd")
	ownPorts := dhcpPorts(t, tenant.Network)

	inbound, outbound := kit.Outside.Watch(t, tenant.Floating.Address), plain.Watch(t, kit.OutsideAddress)
	uncutInbound, uncutOutbound := kit.Outside.Flow(t, tenant.Floating.Address), plain.Flow(t, kit.OutsideAddress)

	var plan kit.Plan
	if kit.UnderTest() == kit.Netagent {
		plan = planBesideStock(t, host, tenant)
	}

	var young *kit.Tenant
	var guestServices int
	for _, step := range []struct {
		name, setting, programs string
		agents                  kit.Agents
	}{
		{"takeover", kit.Dnsmasq, "dnsmasq", kit.Netagent},
		{"switch to native", kit.Native, "", kit.Netagent},
		{"switch to dnsmasq", kit.Dnsmasq, "dnsmasq", kit.Netagent},
		{"switch to native again", kit.Native, "", kit.Netagent},
		{"hand-back", "", "dnsmasq haproxy radvd", kit.Stock},
		{"second takeover", kit.Dnsmasq, "dnsmasq", kit.Netagent},
		{"hand-back from dnsmasq", "", "dnsmasq haproxy radvd", kit.Stock},
	} {
		if step.agents == kit.Netagent && kit.UnderTest() == kit.Stock {
			continue
		}
		// Nothing but the stock agents' own start tells the guest-services process to make way.
		host.Stop(t)
		kit.Check(t, kit.Expect(len(host.GuestServices(t)), guestServices))
		host.Switch(t, step.agents, step.setting)
		guestServices = map[kit.Agents]int{kit.Netagent: 1, kit.Stock: 0}[step.agents]
		host.AwaitGuestServices(t, guestServices)
		if step.name == "takeover" {
			plan.CameTrue(t)
			printed, _ := host.Ask(t, "--version")
			version := strings.Fields(printed)[2]
			kit.Check(t, kit.Expect(host.ReportedVersions(t), [3]string{version, version, version}))
		}
		if step.name == "takeover" || step.name == "hand-back" {
			// Each side must be able to undo what the other set up.
			moving.MoveTo(t, "")
			mover.AwaitReach(t, kit.OutsideAddress, tenant.Router.Address)
			moving.MoveTo(t, mover.Port.ID)
			mover.AwaitReach(t, kit.OutsideAddress, moving.Address)
			tenant.Grow(t)
		}
		if young == nil {
			// All files of this one are netagent's work.
			young = kit.NewTenant(t, kit.RouterKind{}, host, "10.11.0.0/24", "2001:db8:11::/64")
		}
		awaitPrograms(t, host, step.programs)
		tenant.AwaitServed(t, prefix6)
		young.AwaitServed(t, "2001:db8:11::/64")
		tenant.Guest.AwaitIdentified(t)
		young.Guest.AwaitIdentified(t)
		inbound.NoneLost(t, step.name)
		outbound.NoneLost(t, step.name)
	}
	young.Grow(t)
	uncutInbound()
	uncutOutbound()
	kit.Check(t, kit.Expect(dhcpPorts(t, tenant.Network), ownPorts))
	kit.Check(t, kit.Expect(host.Sh(t, "find %s -type d ! -user neutron", kit.Path(host.Name, "state")), ""))
}

func TestWaitsForTheStockAgents(t *testing.T) {
	kit.BeyondStock(t)
	host := kit.Begin(t, kit.Stock)
	tenant := kit.NewTenant(t, kit.RouterKind{}, host, "10.12.0.0/24")
	// By name, because the stock agents' short commands, such as arping, come and go in the same namespaces.
	children := func() string {
		return host.Sh(t, `named() { for p in $(ip netns pids $2); do ! grep -qsx $1 /proc/$p/comm || echo $1=$p; done; }
			named dnsmasq qdhcp-%s; named haproxy qrouter-%s`, tenant.Network.ID, tenant.Router.ID)
	}
	var before string
	kit.Await(t, "the stock agents run one dnsmasq and one haproxy", func() error {
		before = children()
		return kit.Expect([2]int{strings.Count(before, "dnsmasq"), strings.Count(before, "haproxy")}, [2]int{1, 1})
	})
	pings := kit.Outside.Watch(t, tenant.Floating.Address)

	log := kit.Follow("host1-netagent")
	host.Start(t, kit.Netagent, kit.Native)
	kit.Await(t, "netagent says that it waits", func() error { return log.Says("another agent") })
	kit.Holds(t, "the stock agents' children are left alone", 3*time.Second, func() error { return kit.Expect(children(), before) })
	// Had netagent joined the queues, it would swallow half of these notices.
	tenant.Grow(t)
	if output, code := host.Ask(t, "status"); code == 0 || !strings.Contains(output, "another agent") {
		t.Errorf("status does not tell of the wait: exit code %d\n%s", code, output)
	}

	since := time.Now()
	kit.Controller.Sh(t, "kill %d %d %d", kit.PID("host1-l3"), kit.PID("host1-dhcp"), kit.PID("host1-metadata"))
	host.AwaitAgents(t, kit.Netagent, since)
	awaitPrograms(t, host, "")
	tenant.Grow(t)
	pings.NoneLost(t, "waiting and taking over")
}
