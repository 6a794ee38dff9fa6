//go:build e2e

// Package vpn tests site connections on three hosts of Neutron 29. charon does ESP in user space there.
package vpn

import (
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"netagent/test/internal/kit"
)

func TestMain(m *testing.M) {
	kit.Main(m, kit.Lab{Suite: "sid", Modes: []string{"dvr_snat", "dvr_snat", "dvr"}, Services: []kit.Service{kit.VPNaaS, kit.FWaaS}})
}

// With no poll, a compute host must learn of a VPN from the server's notice to the SNAT host.
const noPoll = "[ipsec]\nipsec_status_check_interval = 3600"

func computeHost() kit.Host { return kit.Hosts()[2] }

// charonHosts names the hosts that run a charon in a namespace.
func charonHosts(t *testing.T, namespace string) string {
	var names []string
	for _, host := range kit.Hosts() {
		if slices.Contains(host.Namespaces(t), namespace) && slices.Contains(host.Programs(t, namespace), "charon") {
			names = append(names, host.Name)
		}
	}
	return strings.Join(names, " ")
}

func TestATunnelReturnsAfterAFailover(t *testing.T) {
	kit.Begin(t, kit.Netagent, kit.Native)
	ha := kit.NewSite(t, kit.RouterKind{HA: true}, computeHost(), "10.70.0.0/24")
	far := kit.NewSite(t, kit.RouterKind{}, computeHost(), "10.70.1.0/24")
	active, standby := ha.Router.AwaitPair(t)
	far.Router.MoveTo(t, standby)
	leaks := kit.CountLeaks(t)
	near := ha.Dial(t, far, kit.TunnelOptions{})
	near.AwaitStatus(t, "DOWN")
	far.Dial(t, ha, kit.TunnelOptions{}).AwaitStatus(t, "ACTIVE")
	ha.AwaitTunnel(t, far)
	kit.Check(t, kit.Expect(charonHosts(t, "qrouter-"+ha.Router.ID), active.Name))

	// Only the far end sends, so no traffic of the HA router's can raise the tunnel.
	pings := far.Guest.Watch(t, ha.Guest.Address)
	mend := kit.Cut(t, active)
	ha.Router.AwaitActive(t, standby)
	far.Guest.AwaitPing(t, ha.Guest.Address)
	t.Logf("in a failover, the tunnel carried nothing for %s", pings.Loss(t).Outage)

	// The host that was cut off is still active, and may stay so, with SAs that the peer has dropped.
	mend()
	mended := time.Now()
	kit.Await(t, "only the active host runs charon", func() error {
		running := charonHosts(t, "qrouter-"+ha.Router.ID)
		return kit.Expect(ha.Router.HAStates(t)[running], "active")
	})
	ha.AwaitTunnel(t, far)
	t.Logf("the tunnel carries %s after the hosts hear each other again", time.Since(mended).Round(time.Second))
	near.AwaitStatus(t, "ACTIVE")
	kit.Check(t, kit.Expect(leaks(), "0"))
}

func TestADistributedRouterWithAFirewall(t *testing.T) {
	kit.Begin(t, kit.Netagent, kit.Native, noPoll)
	kit.Outside.Mirror(t)
	dvr := kit.NewSite(t, kit.RouterKind{Distributed: true}, computeHost(), "10.71.0.0/24")
	far := kit.NewSite(t, kit.RouterKind{}, computeHost(), "10.71.1.0/24")
	exposed := kit.NewGuest(t, dvr.Network, computeHost())
	floating := kit.NewFloatingIP(t, exposed.Port.ID)
	exposed.Boot(t).Mirror(t)
	exposed.AwaitReach(t, kit.OutsideAddress, floating.Address)

	near, farEnd := dvr.Dial(t, far, kit.TunnelOptions{}), far.Dial(t, dvr, kit.TunnelOptions{})
	dvr.AwaitTunnel(t, far)
	exposed.AwaitReach(t, far.Guest.Address, exposed.Address)
	far.Guest.AwaitReach(t, exposed.Address, far.Guest.Address)
	exposed.AwaitReach(t, kit.OutsideAddress, floating.Address)
	if charonHosts(t, "snat-"+dvr.Router.ID) == "" || charonHosts(t, "qrouter-"+dvr.Router.ID) != "" {
		t.Error("charon does not run in the SNAT namespace alone")
	}
	farEnd.AwaitStatus(t, "ACTIVE")
	for _, host := range kit.Hosts() {
		host.AwaitNoDiff(t)
	}

	for _, sites := range [][2]*kit.Site{{far, dvr}, {dvr, far}} {
		t.Run("a group filters the tunnel", func(t *testing.T) {
			guarded, other := sites[0], sites[1]
			kit.NewFirewall(t, kit.FirewallOptions{
				Networks: []*kit.Network{guarded.Network},
				Ingress:  []kit.FirewallRule{kit.Rule("allow", "icmp", 0)}, Egress: []kit.FirewallRule{kit.Rule("allow", "any", 0)},
			})
			mirror := netip.AddrPortFrom(guarded.Guest.Address, kit.MirrorPort)
			// With a distributed router, the status is that of the first host that has the rules.
			kit.Await(t, "TCP is refused", func() error { return kit.Expect(other.Guest.Reaches(mirror, other.Guest.Address) != nil, true) })
			other.Guest.AwaitPing(t, guarded.Guest.Address)
			guarded.Guest.AwaitReach(t, other.Guest.Address, guarded.Guest.Address)
		})
		dvr.AwaitTunnel(t, far)
	}

	leaks := kit.CountLeaks(t)
	began := time.Now()
	near.SetAdminState(t, false)
	farEnd.AwaitStatus(t, "DOWN")
	t.Logf("the far end is DOWN %s after the request that turns the near one off", time.Since(began).Round(time.Millisecond))
	for _, guest := range []*kit.Guest{dvr.Guest, exposed} {
		if guest.Pings(far.Guest.Address) == nil {
			t.Errorf("%s still reaches the far site", guest.Address)
		}
	}
	kit.Check(t, kit.Expect(leaks(), "0"))
}

func TestTakeoverAndHandBack(t *testing.T) {
	host, other := kit.Hosts()[0], kit.Hosts()[1]
	kit.Begin(t, kit.Netagent, kit.Native)
	near := kit.NewSite(t, kit.RouterKind{}, computeHost(), "10.72.0.0/24")
	far := kit.NewSite(t, kit.RouterKind{}, computeHost(), "10.72.1.0/24")
	near.Router.MoveTo(t, host)
	far.Router.MoveTo(t, other)
	toStock := func() {
		host.Stop(t)
		host.Order(t, "release")
		host.Switch(t, kit.Stock)
	}
	toStock()
	farEnd := far.Dial(t, near, kit.TunnelOptions{})
	farEnd.AwaitStatus(t, "DOWN")
	nearEnd := near.Dial(t, far, kit.TunnelOptions{})
	near.AwaitTunnel(t, far)
	farEnd.AwaitStatus(t, "ACTIVE")

	pings, uncut := near.Guest.Watch(t, far.Guest.Address), far.Guest.Flow(t, near.Guest.Address)
	host.Switch(t, kit.Netagent, kit.Native)
	nearEnd.AwaitStatus(t, "ACTIVE")
	host.AwaitNoDiff(t)
	pings.NoneLost(t, "the takeover")
	uncut()

	// After this, the charon is one that netagent has started.
	nearEnd.SetAdminState(t, false)
	nearEnd.AwaitStatus(t, "DOWN")
	nearEnd.SetAdminState(t, true)
	nearEnd.AwaitStatus(t, "ACTIVE")
	near.AwaitTunnel(t, far)
	if shown, _ := host.Ask(t, "show", near.Router.ID); !strings.Contains(shown, "ESP AES_CBC-128") || strings.Contains(shown, "a secret") {
		t.Errorf("show prints:\n%s", shown)
	}

	charon := kit.Follow(host.Name + "-charon")
	pings, uncut = near.Guest.Watch(t, far.Guest.Address), far.Guest.Flow(t, near.Guest.Address)
	toStock()
	kit.Await(t, "the stock agent reloads charon", func() error { return charon.Says("delete connection '" + nearEnd.ID) })
	// The stock agent may lose a few, as it rewrites its firewall at each start.
	t.Logf("the hand-back: %+v", pings.Loss(t))
	uncut()
	if lines := charon.Lines("deleting IKE_SA"); len(lines) > 0 {
		t.Errorf("the hand-back has ended the tunnel: %s", lines)
	}

	nearEnd.Delete(t)
	farEnd.AwaitStatus(t, "DOWN")
	kit.Await(t, "the stock agent ends charon", func() error {
		return kit.Expect(charonHosts(t, "qrouter-"+near.Router.ID), "")
	})
}
