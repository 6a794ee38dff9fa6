//go:build e2e

// Package kernel tests tunnels with the ESP and AH of Debian's kernel.
package kernel

import (
	"fmt"
	"net/netip"
	"os"
	"regexp"
	"testing"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/subnets"

	"netagent/test/internal/kit"
)

func TestMain(m *testing.M) {
	kit.Main(m, kit.Lab{Suite: "trixie", Datapath: "kernel", Modes: []string{"legacy", "legacy"}, Services: []kit.Service{kit.VPNaaS}})
}

// The machine is emulated, and its switch answers late.
const slowSwitch = "[ovs]\novsdb_timeout = 120"

// mustCarry fails unless SAs of the kernel's have counted packets in both directions.
func mustCarry(t *testing.T, router kit.Place, protocol string) {
	t.Helper()
	states := router.Sh(t, "ip -s xfrm state list proto %s", protocol)
	if counted := regexp.MustCompile(`\(bytes\), [1-9]\d*\(packets\)`).FindAllString(states, -1); len(counted) < 2 {
		t.Fatalf("the kernel's %s carries nothing:\n%s", protocol, states)
	}
	t.Logf("the kernel's %s carries the tunnel", protocol)
}

// stockConf is what the stock agent writes for the far end of kit.Site.Dial, less leftfirewall.
const stockConf = `config setup
conn %%default
 keylife=20m
 rekeymargin=3m
 keyingtries=1
 authby=psk
 mobike=no
conn far
 keyexchange=ikev2
 left=%[1]s
 leftid=%[1]s
 leftsubnet=10.73.9.0/24
 right=%[2]s
 rightid=%[2]s
 rightsubnet=10.73.0.0/24
 auto=route
 dpdaction=hold
 dpddelay=30s
 dpdtimeout=120s
 ike=aes128-sha256-modp2048
 ikelifetime=3600s
 esp=aes128-sha256-modp2048
 lifetime=3600s
 type=tunnel
`

// startStarter makes the outside a site, whose machine is an address of its own.
func startStarter(t *testing.T, near *kit.Site) *kit.Site {
	machine, folder := netip.MustParseAddr("10.73.9.1"), t.TempDir()
	kit.Check(t, os.WriteFile(folder+"/ipsec.conf", fmt.Appendf(nil, stockConf, kit.OutsideAddress, near.Router.Address), 0o600))
	kit.Check(t, os.WriteFile(folder+"/ipsec.secrets", []byte(`: PSK "a secret"`+"\n"), 0o600))
	kit.Outside.Sh(t, "ip address add %s dev lo; cp -r /etc/strongswan.* %s; mkdir %[2]s/run", machine, folder)
	ipsec := func(command string) {
		kit.Outside.Sh(t, "unshare -m sh -ec 'mount --bind %[1]s /etc; mount --bind %[1]s/run /run; ipsec %[2]s' >/dev/null 2>&1", folder, command)
	}
	ipsec("start")
	t.Cleanup(func() { ipsec("stop") })
	return &kit.Site{
		Router: &kit.Router{Address: kit.OutsideAddress}, Guest: &kit.Guest{Place: kit.Outside, Address: machine},
		Network: &kit.Network{Subnets: []*subnets.Subnet{{CIDR: "10.73.9.0/24"}}},
	}
}

func TestTheKernelsESPAndAH(t *testing.T) {
	host := kit.Hosts()[0]
	host.Switch(t, kit.Netagent, kit.Native, slowSwitch)
	kit.Outside.Mirror(t)
	near := kit.NewSite(t, kit.RouterKind{}, host, "10.73.0.0/24")
	far := startStarter(t, near)
	second := kit.NewSite(t, kit.RouterKind{}, host, "10.73.1.0/24")
	floating := kit.NewFloatingIP(t, near.Guest.Port.ID)
	router := host.Namespace("qrouter-" + near.Router.ID)

	toFar := near.Dial(t, far, kit.TunnelOptions{MTU: 1200})
	toFar.AwaitStatus(t, "ACTIVE")
	near.Guest.AwaitReach(t, kit.OutsideAddress, floating.Address)
	near.AwaitTunnel(t, far)
	mustCarry(t, router, "esp")
	router.Sh(t, "iptables-save -c -t mangle | grep '^.[1-9].*set-mss 1160'")

	const spis = "ip xfrm state list proto esp | grep -o 'spi 0x[0-9a-f]*'"
	before, uncut := router.Sh(t, spis), near.Guest.Flow(t, far.Guest.Address)
	ah := kit.TunnelOptions{Version: "v1", Protocol: "ah"}
	second.Dial(t, near, ah).AwaitStatus(t, "DOWN")
	toSecond := near.Dial(t, second, ah)
	near.AwaitTunnel(t, second)
	mustCarry(t, router, "ah")
	host.Switch(t, kit.Netagent, kit.Native, slowSwitch)
	toSecond.Delete(t)
	kit.Await(t, "the deleted connection's SAs go", func() error { return kit.Expect(router.Sh(t, "ip xfrm state list proto ah"), "") })
	host.AwaitNoDiff(t)
	uncut()
	kit.Check(t, kit.Expect(router.Sh(t, spis), before))
	router.Sh(t, "ip rule | grep 'lookup 220'; ip route show table 220 | grep 10.73.9.0/24")

	toFar.SetAdminState(t, false)
	toFar.AwaitStatus(t, "DOWN")
	leaks := kit.CountLeaks(t)
	if near.Guest.Pings(far.Guest.Address) == nil || leaks() != "0" {
		t.Error("without a tunnel, the far site is reached or packets leave in clear text")
	}
}
