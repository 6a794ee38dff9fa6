//go:build e2e

// Package firewall tests firewall groups on HA and distributed routers, on two network hosts and a compute host.
package firewall

import (
	"errors"
	"net/netip"
	"strings"
	"testing"

	"netagent/test/internal/kit"
)

func TestMain(m *testing.M) {
	kit.Main(m, kit.Lab{Suite: "sid", Modes: []string{"dvr_snat", "dvr_snat", "dvr"}, Services: []kit.Service{kit.FWaaS, kit.FirewallLog, kit.Metering}})
}

func computeHost() kit.Host { return kit.Hosts()[2] }

// Every group of these tests allows one port of UDP and forbids the next.
const allowedPort, forbiddenPort = 5000, 5001

var (
	allowMirror    = kit.Rule("allow", "tcp", kit.MirrorPort)
	allowDatagrams = kit.Rule("allow", "udp", allowedPort)
)

func guard(t *testing.T, tenant *kit.Tenant) *kit.Firewall {
	t.Helper()
	rules := []kit.FirewallRule{allowMirror, allowDatagrams}
	return kit.NewFirewall(t, kit.FirewallOptions{Networks: []*kit.Network{tenant.Network}, Ingress: rules, Egress: rules})
}

// probe sends forbidden datagrams beside allowed ones, which show that the way itself works.
type probe struct {
	name               string
	allowed, forbidden *kit.Datagrams
}

func newProbe(t *testing.T, name string, from kit.Place, address netip.Addr, to kit.Place) probe {
	t.Helper()
	send := func(port uint16) *kit.Datagrams { return from.SendDatagrams(t, netip.AddrPortFrom(address, port), to) }
	return probe{name, send(allowedPort), send(forbiddenPort)}
}

func inboundProbe(t *testing.T, name string, tenant *kit.Tenant) probe {
	t.Helper()
	return newProbe(t, name, kit.Outside, tenant.Floating.Address, tenant.Guest.Place)
}

// leaked waits for a second's worth of allowed datagrams, and then counts the forbidden ones that ever arrived.
func (p probe) leaked(t *testing.T) int64 {
	t.Helper()
	enough := p.allowed.Arrived.Load() + 200
	kit.Await(t, p.name+": allowed datagrams arrive", func() error { return kit.Expect(p.allowed.Arrived.Load() >= enough, true) })
	return p.forbidden.Arrived.Load()
}

func (p probe) wantTight(t *testing.T, during string) {
	t.Helper()
	leaked := p.leaked(t)
	t.Logf("%s, %s: %d of %d forbidden datagrams arrived", p.name, during, leaked, p.forbidden.Sent.Load())
	if leaked > 0 {
		t.Fail()
	}
}

// awaitEnforced waits for every host, since the first to finish reports the status.
func awaitEnforced(t *testing.T, router *kit.Router, group *kit.Firewall, hosts ...kit.Host) {
	t.Helper()
	for _, host := range hosts {
		kit.Await(t, host.Name+" enforces the group", func() error {
			if shown, _ := host.Ask(t, "show", router.ID); !strings.Contains(shown, group.ID) {
				return errors.New(shown)
			}
			return nil
		})
		host.AwaitIdle(t)
	}
}

func wantShut(t *testing.T, from kit.Place, address netip.Addr) {
	t.Helper()
	if conn, err := from.Dial("tcp", netip.AddrPortFrom(address, kit.MirrorPort)); err == nil {
		conn.Close()
		t.Errorf("%s takes connections", address)
	}
}

func TestAnHARouterFiltersThroughAFailover(t *testing.T) {
	kit.Begin(t, kit.Netagent, kit.Native)
	tenant := kit.NewTenant(t, kit.RouterKind{HA: true}, computeHost(), "10.70.0.0/24")
	active, standby := tenant.Router.AwaitPair(t)
	group := guard(t, tenant)
	inbound := inboundProbe(t, "inbound", tenant)
	inbound.wantTight(t, "before the failover")
	awaitEnforced(t, tenant.Router, group, active, standby)

	// The standby filters from its first packet, with no agent to help it.
	standby.Stop(t)
	mend := kit.Cut(t, active)
	inbound.wantTight(t, "after the failover")
	mend()
	standby.Switch(t, kit.Netagent, kit.Native)
	kit.Outside.AwaitReach(t, tenant.Floating.Address, kit.OutsideAddress)

	group.SetIngress(t, allowDatagrams)
	awaitEnforced(t, tenant.Router, group, active, standby)
	inbound.wantTight(t, "after a change")
	wantShut(t, kit.Outside, tenant.Floating.Address)
}

func TestADistributedRouterFiltersOnEachWayOut(t *testing.T) {
	kit.Begin(t, kit.Netagent, kit.Native)
	kit.Outside.Mirror(t)
	tenant := kit.NewTenant(t, kit.RouterKind{Distributed: true}, computeHost(), "10.71.0.0/24")
	plain := kit.NewGuest(t, tenant.Network, computeHost()).Boot(t)
	plain.AwaitPing(t, kit.OutsideAddress)
	group := guard(t, tenant)
	for _, host := range kit.Hosts() {
		if strings.Contains(strings.Join(host.Namespaces(t), " "), tenant.Router.ID) {
			awaitEnforced(t, tenant.Router, group, host)
		}
	}

	inboundProbe(t, "inbound", tenant).wantTight(t, "by the floating IP")
	for name, guest := range map[string]*kit.Guest{"by the floating IP": tenant.Guest, "by SNAT": plain} {
		t.Run(name, func(t *testing.T) {
			newProbe(t, "outbound", guest.Place, kit.OutsideAddress, kit.Outside).wantTight(t, name)
		})
	}
	kit.Outside.AwaitReach(t, tenant.Floating.Address, kit.OutsideAddress)
	uncut := plain.Flow(t, kit.OutsideAddress)
	group.SetIngress(t)
	kit.Await(t, "the compute host has the change", func() error {
		shown, _ := computeHost().Ask(t, "show", tenant.Router.ID)
		return kit.Expect(strings.Contains(shown, "0 ingress and 2 egress rules"), true)
	})
	wantShut(t, kit.Outside, tenant.Floating.Address)
	uncut()
	for _, host := range kit.Hosts() {
		host.AwaitNoDiff(t)
	}
}
