//go:build e2e

// Package kernel tests two hosts on Open vSwitch's kernel datapath, under Debian's kernel, with checksum offload on.
package kernel

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"testing"
	"time"

	"netagent/test/internal/kit"
)

func TestMain(m *testing.M) {
	kit.Main(m, kit.Lab{
		Suite: "trixie", Datapath: "kernel", Modes: []string{"legacy", "legacy"}, Extensions: []string{"fip_qos"},
	})
}

// The machine is emulated, and its switch answers late.
const slowSwitch = "[ovs]\novsdb_timeout = 120"

// mustOffload fails unless the guest's port is in the kernel's datapath and leaves its checksums unfinished.
func mustOffload(t *testing.T, host kit.Host, guest *kit.Guest) {
	t.Helper()
	host.Sh(t, "ovs-dpctl show system@ovs-system | grep tap%s", guest.Port.ID[:11])
	guest.Sh(t, "ethtool -k eth0 | grep -x 'tx-checksumming: on'")
}

// mustFinishChecksums looks at DHCP replies, as udhcpc forgives an unfinished checksum and other clients do not.
// It takes several leases, since the datapath itself finishes the first packets of a flow, which go to ovs-vswitchd.
func mustFinishChecksums(t *testing.T, guest *kit.Guest) {
	t.Helper()
	const leases, replies = 4, 8
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	capture := guest.Command(ctx, "sh", "-c", fmt.Sprintf("exec tcpdump -Z root -lnvv -c%d -i eth0 udp src port 67 2>&1", replies))
	pipe, err := capture.StdoutPipe()
	kit.Check(t, err)
	kit.Check(t, capture.Start())
	output := bufio.NewReader(pipe)
	listening, err := output.ReadString('\n')
	kit.Check(t, err)
	for range leases {
		guest.AwaitLease(t)
	}
	seen, err := io.ReadAll(output)
	err = errors.Join(err, capture.Wait())
	if err != nil || strings.Count(string(seen), "udp sum ok") != replies {
		t.Fatalf("want %d replies with finished checksums: %v\n%s%s", replies, err, listening, seen)
	}
}

func TestServicesAndRestart(t *testing.T) {
	for _, backEnd := range []struct{ name, setting string }{{"dnsmasq", kit.Dnsmasq}, {"native", kit.Native}} {
		t.Run(backEnd.name, func(t *testing.T) {
			host := kit.Begin(t, kit.Netagent, backEnd.setting, slowSwitch)
			kit.Nova(t)
			kit.Outside.Mirror(t)
			isolated := kit.NewGuest(t, kit.NewNetwork(t, "10.71.0.0/24"), host)
			tenant := kit.NewTenant(t, kit.RouterKind{}, host, "10.70.0.0/24", "2001:db8:70::/64")
			plain := kit.NewGuest(t, tenant.Network, host).Boot(t)
			isolated.Boot(t)
			mustOffload(t, host, plain)
			plain.Sh(t, "ip route replace %s via %s", kit.MetadataAddress.Addr(), tenant.Network.Gateway())

			served := func() {
				mustFinishChecksums(t, plain)
				kit.Await(t, "DNS answers", plain.ResolvesItself)
				kit.Await(t, "the router advertises", func() error { return plain.HearsPrefix("2001:db8:70::/64") })
				plain.AwaitIdentified(t)
				isolated.AwaitIdentified(t)
				plain.AwaitReach(t, kit.OutsideAddress, tenant.Router.Address)
				tenant.Guest.AwaitReach(t, kit.OutsideAddress, tenant.Floating.Address)
				kit.Outside.AwaitReach(t, tenant.Floating.Address, kit.OutsideAddress)
			}
			served()

			pings, uncut := kit.Outside.Watch(t, tenant.Floating.Address), plain.Flow(t, kit.OutsideAddress)
			for _, host := range kit.Hosts() {
				host.Kill(t)
			}
			kit.Begin(t, kit.Netagent, backEnd.setting, slowSwitch)
			pings.NoneLost(t, "the restart")
			uncut()
			served()
			for _, host := range kit.Hosts() {
				host.AwaitNoDiff(t)
			}
		})
	}
}

func TestHARouter(t *testing.T) {
	host := kit.Begin(t, kit.Netagent, kit.Native, slowSwitch)
	kit.Outside.Mirror(t)
	tenant := kit.NewTenant(t, kit.RouterKind{HA: true}, host, "10.72.0.0/24")
	hosts := kit.Hosts()
	leads := func(active, standby kit.Host) error {
		states := tenant.Router.HAStates(t)
		holds := func(host kit.Host) bool {
			return host.Sh(t, "ip -n qrouter-%s -br address show to %s", tenant.Router.ID, tenant.Router.Address) != ""
		}
		return errors.Join(
			kit.Expect(states[active.Name]+" "+states[standby.Name], "active standby"),
			kit.Expect([2]bool{holds(active), holds(standby)}, [2]bool{true, false}))
	}
	active, standby := hosts[0], hosts[1]
	kit.Await(t, "one host is active and one stands by", func() error {
		active, standby = standby, active
		return leads(active, standby)
	})
	standby.AwaitIdle(t)

	uncut := tenant.Guest.Flow(t, kit.OutsideAddress)
	active.Order(t, "drain")
	kit.Await(t, "the router has moved", func() error { return leads(standby, active) })
	kit.Outside.AwaitReach(t, tenant.Floating.Address, kit.OutsideAddress)
	uncut()
	active.Order(t, "undrain")
	for _, host := range hosts {
		host.AwaitNoDiff(t)
	}
}
