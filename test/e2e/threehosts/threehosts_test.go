//go:build e2e

// Package threehosts tests HA routers, distributed routers and distributed DHCP on two network hosts and a compute host.
package threehosts

import (
	"errors"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/agents"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/ports"

	"netagent/test/internal/kit"
)

func TestMain(m *testing.M) { kit.Main(m, kit.Lab{Modes: []string{"dvr_snat", "dvr_snat", "dvr"}}) }

// vrrpSilence is longer than a standby waits before it takes over: three adverts, 2 s apart.
const vrrpSilence = 8 * time.Second

func networkHosts() []kit.Host { return kit.Hosts()[:2] }

func computeHost() kit.Host { return kit.Hosts()[2] }

// holders returns the hosts whose router has an address.
func holders(t *testing.T, router *kit.Router, address netip.Addr) string {
	var names []string
	for _, host := range networkHosts() {
		if slices.Contains(host.Namespaces(t), "qrouter-"+router.ID) && host.Sh(t, "ip -n qrouter-%s -br address show to %s", router.ID, address) != "" {
			names = append(names, host.Name)
		}
	}
	return strings.Join(names, " ")
}

// awaitPair waits until an HA router has an active and a standby host, on which the API and the kernels agree.
func awaitPair(t *testing.T, router *kit.Router) (active, standby kit.Host) {
	t.Helper()
	return router.AwaitPair(t, func(active, standby kit.Host) error {
		options := ports.ListOpts{DeviceID: router.ID, DeviceOwner: "network:router_ha_interface", Status: "ACTIVE"}
		return errors.Join(
			kit.Expect(holders(t, router, router.Address), active.Name),
			kit.Expect(len(kit.All(t, ports.List(kit.API, options), ports.ExtractPorts)), 2),
			kit.Expect(slices.Contains(standby.Programs(t, "qrouter-"+router.ID), "keepalived"), true))
	})
}

// pauseL2WhenWired keeps Neutron's own race out of a measurement. After a move the server binds the router's ports
// anew, and an L2 agent that looks meanwhile puts them on the dead VLAN until its next round.
func pauseL2WhenWired(t *testing.T) (resume func()) {
	kit.Await(t, "no port is on the dead VLAN", func() (err error) {
		resume = kit.PauseL2(t, networkHosts()...)
		for _, host := range networkHosts() {
			err = errors.Join(err, kit.Expect(host.Sh(t, "ovs-vsctl --bare --columns=name find port tag=4095"), ""))
		}
		if err != nil {
			resume()
		}
		return err
	})
	return resume
}

func TestDrainAndFailover(t *testing.T) {
	kit.Begin(t, kit.UnderTest(), kit.Native)
	kit.Outside.Mirror(t)
	tenant := kit.NewTenant(t, kit.RouterKind{HA: true}, computeHost(), "10.60.0.0/24")
	plain := kit.NewGuest(t, tenant.Network, computeHost()).Boot(t)
	awaitPair(t, tenant.Router)

	resume := pauseL2WhenWired(t)
	// The second drain can only succeed if the first undrain made its host a candidate again.
	for _, name := range []string{"drain", "drain the other host"} {
		t.Run(name, func(t *testing.T) {
			kit.BeyondStock(t)
			active, standby := awaitPair(t, tenant.Router)
			inbound, outbound := kit.Outside.Watch(t, tenant.Floating.Address), plain.Watch(t, kit.OutsideAddress)
			uncut := plain.Flow(t, kit.OutsideAddress)

			start := time.Now()
			active.Order(t, "drain")
			took := time.Since(start).Round(time.Millisecond)
			tenant.Router.AwaitActive(t, standby)
			kit.Check(t, kit.Expect(holders(t, tenant.Router, tenant.Router.Address), standby.Name))
			active.Order(t, "undrain")
			kit.Holds(t, "the router stays where it went", vrrpSilence, func() error {
				return kit.Expect(holders(t, tenant.Router, tenant.Router.Address), standby.Name)
			})

			in, out := inbound.Loss(t), outbound.Loss(t)
			t.Logf("drain took %s; traffic stopped for %s inbound and %s outbound", took, in.Outage, out.Outage)
			if max(in.Outage, out.Outage) >= time.Second {
				t.Errorf("a second or more was lost: %+v inbound, %+v outbound", in, out)
			}
			uncut()
		})
	}
	resume()

	t.Run("failover", func(t *testing.T) {
		active, standby := awaitPair(t, tenant.Router)
		pings := kit.Outside.Watch(t, tenant.Floating.Address)
		uncut := plain.Flow(t, kit.OutsideAddress)
		if kit.UnderTest() == kit.Netagent {
			port := plain.Sh(t, `ss -Htn state established dport %d | awk '{sub(/.*:/, "", $3); print $3}'`, kit.MirrorPort)
			kit.Await(t, "the standby has heard of the connection", func() error {
				_, err := standby.Namespace("qrouter-"+tenant.Router.ID).Try("conntrack -L -p tcp --sport %s | grep ESTABLISHED", port)
				return err
			})
		}
		kit.Cut(t, active)
		tenant.Router.AwaitActive(t, standby)
		t.Logf("in a failover, traffic stopped for %s", pings.Loss(t).Outage)
		plain.AwaitReach(t, kit.OutsideAddress, tenant.Router.Address)
		if kit.UnderTest() == kit.Netagent {
			uncut()
		}
	})
}

// serveCentrally moves a network's DHCP service to the network hosts.
func serveCentrally(t *testing.T, network *kit.Network) {
	bound := func() string {
		var hosts []string
		for _, host := range kit.Hosts() {
			if slices.Contains(host.Namespaces(t), "qdhcp-"+network.ID) {
				hosts = append(hosts, host.Name)
			}
		}
		return strings.Join(hosts, " ")
	}
	kit.Await(t, "two hosts serve the network", func() error { return kit.Expect(len(strings.Fields(bound())), 2) })
	if first, found := strings.CutSuffix(bound(), " "+computeHost().Name); found {
		spare := slices.DeleteFunc(networkHosts(), func(host kit.Host) bool { return host.Name == first })[0]
		kit.Check(t, agents.RemoveDHCPNetwork(t.Context(), kit.API, computeHost().AgentID(t, "DHCP agent"), network.ID).Err)
		kit.Check(t, agents.ScheduleDHCPNetwork(t.Context(), kit.API, spare.AgentID(t, "DHCP agent"),
			agents.ScheduleDHCPNetworkOpts{NetworkID: network.ID}).Err)
	}
	kit.Await(t, "the network hosts serve the network", func() error { return kit.Expect(bound(), "host1 host2") })
}

func TestDistributedDHCP(t *testing.T) {
	kit.BeyondStock(t)
	kit.Begin(t, kit.Netagent, kit.Native)
	compute := computeHost()
	compute.Switch(t, kit.Netagent, kit.Native, "distributed_dhcp = true")
	tenant := kit.NewTenant(t, kit.RouterKind{Distributed: true}, compute, "10.61.0.0/24")
	serveCentrally(t, tenant.Network)

	kit.Cut(t, networkHosts()...)
	newcomer := kit.NewGuest(t, tenant.Network, compute).Boot(t)
	kit.Check(t, kit.Expect(newcomer.Lease["serverid"], tenant.Network.Gateway().String()))
	kit.Check(t, kit.Expect(newcomer.Lease["router"], tenant.Network.Gateway().String()))

	kit.Check(t, tenant.Guest.Renews(tenant.Network.Gateway()))
}
