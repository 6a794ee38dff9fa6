//go:build e2e

package onehost

import (
	"strings"
	"testing"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/layer3/portforwarding"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/layer3/routers"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/networks"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/ports"

	"netagent/test/internal/kit"
)

func TestExplainNamesEachFault(t *testing.T) {
	kit.BeyondStock(t)
	host := kit.Begin(t, kit.Netagent, kit.Native)
	tenant := kit.NewTenant(t, kit.RouterKind{}, host, "10.26.0.0/24")
	s := kit.Trouble{Tenant: tenant, Plain: kit.NewGuest(t, tenant.Network, host).Boot(t), Exit: host.Namespace("qrouter-" + tenant.Router.ID)}
	plain := s.Plain.Port.ID

	// The server tells no agent of a port's new name.
	kit.Check(t, ports.Update(t.Context(), kit.API, plain, ports.UpdateOpts{Name: new("db")}).Err)
	kit.Check(t, networks.Update(t.Context(), kit.API, tenant.Network.ID, networks.UpdateOpts{Name: new("private")}).Err)
	s.UpdateRouter(t, routers.UpdateOpts{Name: "edge"})
	host.AwaitExplanation(t, "healthy", `Port "db" is healthy`, "db", "--network", "private", "--project", kit.Project)
	host.AwaitExplanation(t, "healthy", `Port "db" is healthy`, s.Plain.Port.DeviceID)
	host.AwaitExplanation(t, "healthy", `Router "edge" is healthy`, "edge")
	for _, line := range []string{"explain db", "explain " + tenant.Floating.Address.String() + ":22", "show edge", "status"} {
		output, _ := host.Ask(t, strings.Fields(line)...)
		t.Logf("netagent %s\n%s", line, output)
		if !strings.Contains(output, "edge") || !strings.Contains(output, "private") {
			t.Errorf("netagent %s lacks a name", line)
		}
	}

	s.Claim(t, tenant.Guest.Place, tenant.Network.Gateway(), "duplicate-address", plain)
	s.Plain.Sh(t, "sysctl -qw net.ipv4.conf.all.arp_ignore=8")
	s.Claim(t, tenant.Guest.Place, s.Plain.Address, "wrong-holder", plain)
	s.Plain.Sh(t, "sysctl -qw net.ipv4.conf.all.arp_ignore=0")
	s.Spoil(t, s.Exit, "iptables -P FORWARD DROP", "iptables -P FORWARD ACCEPT", "foreign-rule", "-P FORWARD DROP", plain)
	device := s.Exit.Sh(t, "ls /sys/class/net | grep ^qg-")
	tag := host.Sh(t, "ovs-vsctl get port %s tag", device)
	s.Spoil(t, host.Place, "ovs-vsctl set port "+device+" tag=4095", "ovs-vsctl set port "+device+" tag="+tag, "port-unwired", device, plain)

	s.UpdateRouter(t, routers.UpdateOpts{Routes: &[]routers.Route{{DestinationCIDR: "172.16.0.0/24", NextHop: "10.26.0.250"}}})
	host.AwaitExplanation(t, "next-hop-down", "10.26.0.250", plain, "172.16.0.5")
	s.UpdateRouter(t, routers.UpdateOpts{Routes: &[]routers.Route{}})

	forwarded := kit.NewFloatingIP(t, "")
	rule, err := portforwarding.Create(t.Context(), kit.API, forwarded.ID, portforwarding.CreateOpts{
		InternalPortID: plain, InternalIPAddress: s.Plain.Address.String(), Protocol: "tcp", InternalPort: 22, ExternalPort: 2222,
	}).Extract()
	kit.Check(t, err)
	host.AwaitExplanation(t, "healthy", "reaches "+s.Plain.Address.String()+":22", forwarded.Address.String()+":2222")
	host.AwaitExplanation(t, "no-forwarding", "only 2222/TCP", forwarded.Address.String()+":22")
	kit.Check(t, portforwarding.Delete(t.Context(), kit.API, forwarded.ID, rule.ID).Err)
	forwarded.Delete(t)

	s.ExplainsFaults(t)

	kit.Check(t, ports.Update(t.Context(), kit.API, plain, ports.UpdateOpts{AdminStateUp: new(false)}).Err)
	host.AwaitExplanation(t, "port-down", "is DOWN on host1", plain)
}
